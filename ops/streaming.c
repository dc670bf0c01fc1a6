/* What a node would gain if its operands in host memory were copied to a GPU. No answer here changes a result. */
#include "ops/planner.h"

/* A lookup would upload the whole embedding table for every batch. An empty node, as after the last layer's attention
 * in a micro-batch without outputs, needs no weights; and the host, which uploads the experts that ids name, aborts if
 * they name none. */
bool ls_can_stream(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan != ls_plan_get_rows && !ls_is_empty(node);
}

bool ls_is_placed_by_weights(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan != ls_plan_rope && op->plan != ls_plan_attention;
}

struct ls_reuse ls_reuse_of(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    if (op && op->plan == ls_plan_attention) {
        return (struct ls_reuse){node->src[1], node->src[0]->ne[1]};
    }
    if (!op || op->plan != ls_plan_matmul) {
        return (struct ls_reuse){0};
    }
    const int64_t matrices = ls_max(node->src[0]->ne[2] * node->src[0]->ne[3], 1);
    return (struct ls_reuse){node->src[0], node->ne[1] * node->ne[2] * node->ne[3] / matrices};
}

int64_t ls_rows_looked_up(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan == ls_plan_get_rows ? node->ne[1] : 0;
}
