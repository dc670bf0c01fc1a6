/* As it makes a context, llama.cpp splits a few graphs without running them. It then builds other nodes in place of
 * each fused op that has not landed on its layer's device, which changes the bits. So in a dry run such a node is
 * left to that device, even if it is the host's CPU. All of this concerns the calling thread. */
#ifndef LS_COMPAT_GGML_DRY_RUNS_H
#define LS_COMPAT_GGML_DRY_RUNS_H

#include "compat/ggml/abi.h"

/* They last from the opening of a context's backends until the first synchronize, which precedes every reservation. */
void ls_begin_dry_runs(void);
void ls_end_dry_runs(void);
bool ls_in_dry_run(void);

/* Whether the host asks about this node only to pin it to the device that it asks, which is that of its layer. */
bool ls_is_pin(const struct gg_tensor *node);
void ls_note_pin(struct gg_device *device, const struct gg_tensor *node);

/* Whether this is a dry run, and the node one of the fused ops. */
bool ls_is_tried_out(const struct gg_tensor *node);

/* Whether the node is tried out, and pins have shown that its layer is on another device, which takes it. */
bool ls_is_tried_elsewhere(const struct gg_device *device, const struct gg_tensor *node);

#endif
