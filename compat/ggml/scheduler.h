/* Steers the host's scheduler, which would keep some of the work on weights in host memory for its own devices. */
#ifndef LS_COMPAT_GGML_SCHEDULER_H
#define LS_COMPAT_GGML_SCHEDULER_H

#include "compat/ggml/abi.h"

/* From the first claim until each has been given up, the host's CPU and BLAS devices decline the work that they
 * would take from `device`. Any thread may call these. */
void ls_claim_work(struct gg_device *device);
void ls_give_up_work(void);

/* Call it for each node that a card accepts. */
void ls_note_accepted(const struct gg_tensor *node);

/* Whether the node's first operand is the scheduler's copy of a tensor that the node's device cannot reach. */
bool ls_has_copied_operand(const struct gg_tensor *node);

/* How numerics 1 told the copy of a view or of a computed node from that of weights. */
bool ls_is_named_as_copied_view(const struct gg_tensor *tensor);

/* Whether the tensor, or what it is a view of, has been allocated in host memory. */
bool ls_is_in_host_memory(const struct gg_tensor *tensor);

/* Whether the tensor lies among weights in host memory. The scheduler places its readers by that. */
bool ls_is_host_weight(const struct gg_tensor *tensor);

#endif
