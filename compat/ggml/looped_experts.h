/* Of experts in host memory, the host uploads only those that the first product with them chooses. A model that loops
 * over its layers multiplies by that copy again, with other ids, so the plugin uploads all of such a tensor. */
#ifndef LS_COMPAT_GGML_LOOPED_EXPERTS_H
#define LS_COMPAT_GGML_LOOPED_EXPERTS_H

#include "compat/ggml/abi.h"

/* To be called for each split of a graph before it is allocated. */
void ls_note_expert_ids(const struct gg_graph *split);

/* Whether the tensor is the scheduler's copy of experts, and several sets of ids choose from it. */
bool ls_is_looped_over(const struct gg_tensor *tensor);

#endif
