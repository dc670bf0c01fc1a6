/* Steers the host's scheduler, which would keep some of the work on weights in host memory for itself. */
#ifndef LS_COMPAT_GGML_SCHEDULER_H
#define LS_COMPAT_GGML_SCHEDULER_H

#include "compat/ggml/abi.h"

/* From the first claim until each has been given up, the host's CPU and BLAS devices decline the work that they
 * would take from `device`. Any thread may call these. */
void ls_claim_work(struct gg_device *device);
void ls_give_up_work(void);

/* Tells of a node that the scheduler gives the device although its weights lie in host memory. */
void ls_note_offload(const struct gg_tensor *node);

/* Whether the node is of a layer in host memory, and the host asks about it for a graph that it will not run. */
bool ls_is_dry_run_of_host_layer(const struct gg_tensor *node);

/* Whether the tensor stands in for a view or a computed node that the device cannot reach. */
bool ls_is_copied_view(const struct gg_tensor *tensor);

/* Whether the tensor, or what it is a view of, has been allocated in host memory. */
bool ls_is_in_host_memory(const struct gg_tensor *tensor);

#endif
