#include "compat/ggml/looped_experts.h"

#include "compat/ggml/host.h"

#include <string.h>

/* A copy's `extra` is the backend's to use, and starts as NULL. It holds the first ids, and then this address. */
static char several_ids;

void ls_note_expert_ids(const struct gg_graph *split) {
    for (int i = 0; i < split->n_nodes; i++) {
        struct gg_tensor *experts = split->nodes[i]->src[0];
        struct gg_tensor *ids = split->nodes[i]->src[2];
        const bool is_copy = ids && experts && !experts->src[0] && !gg_buffer_of(experts) && strchr(experts->name, '#');
        if (is_copy && strcmp(ls_host.op_name(split->nodes[i]), "MUL_MAT_ID") == 0) {
            experts->extra = !experts->extra || experts->extra == ids ? (void *)ids : &several_ids;
        }
    }
}

bool ls_is_looped_over(const struct gg_tensor *tensor) {
    return tensor->extra == &several_ids;
}
