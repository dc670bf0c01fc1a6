/* Fuses a LayerNorm with its gain and its bias, and with the addition of a residual before it. */
#include "ops/fusion/fusion.h"

static bool is_in_runs(const struct gg_tensor *tensor) {
    return ls_is_dense_f32(tensor) && (uintptr_t)tensor->data % LS_VEC16 == 0;
}

static bool combines(const struct ls_window *window, int at, enum ls_combine combine) {
    return window->launches[at].kernel == LS_KERNEL_binary && ls_op_of(window->nodes[at])->plan == ls_plan_binary &&
           window->launches[at].args.binary.combine == (int)combine;
}

/* The vector that the node at `at` applies to the result before it, which nothing else reads; or NULL. */
static const struct gg_tensor *vector_at(const struct ls_window *window, int at, enum ls_combine combine) {
    const struct gg_tensor *node = window->nodes[at];
    const bool fits = combines(window, at, combine) && node->src[0] == window->nodes[at - 1] &&
                      ls_can_elide(window, node->src[0], 1) && is_in_runs(node) && is_in_runs(node->src[1]) &&
                      ls_is_f32_vector(node->src[1], node->ne[0]);
    return fits ? node->src[1] : NULL;
}

/* A row is read whole before any of it is written, so a result may take the very place of an operand. */
static bool can_take_sum(const struct gg_tensor *sum, const struct gg_tensor *result) {
    for (int i = 0; i < 2; i++) {
        const struct gg_tensor *term = sum->src[i];
        if (!is_in_runs(term) || !ls_same_shape(term, sum) || ls_overlap_partly(result, term) ||
            ls_overlap_partly(sum, term)) {
            return false;
        }
    }
    return true;
}

int ls_fuse_layer_norm(const struct ls_window *window, struct ls_launch *launch) {
    const int first = combines(window, 0, LS_ADD);
    if (window->count < first + 3 || window->launches[first].kernel != LS_KERNEL_reduce) {
        return 0;
    }
    const struct gg_tensor *norm = window->nodes[first];
    const struct gg_tensor *rows = norm->src[0];
    const struct gg_tensor *result = window->nodes[first + 2];
    const struct gg_tensor *gain = vector_at(window, first + 1, LS_MUL);
    const struct gg_tensor *bias = vector_at(window, first + 2, LS_ADD);
    const struct ls_op *op = ls_op_of(norm);
    if (op->plan != ls_plan_reduce || op->variant != LS_UNIT_VARIANCE || !gain || !bias || !is_in_runs(rows) ||
        rows->ne[0] % LS_LAYER_NORM_RUN || rows->ne[0] > LS_LAYER_NORM_MAX_LENGTH) {
        return 0;
    }
    if (ls_overlap_partly(result, rows) || ls_overlap(result, gain) || ls_overlap(result, bias)) {
        return 0;
    }
    if (first &&
        (window->nodes[0] != rows || !can_take_sum(rows, result) || ls_overlap(rows, gain) || ls_overlap(rows, bias))) {
        return 0;
    }
    memset(&launch->args, 0, sizeof launch->args);
    launch->kernel = LS_KERNEL_layer_norm;
    launch->args.layer_norm = (struct ls_layer_norm_args){.dst = result->data,
                                                          .sum = rows->data,
                                                          .x = first ? rows->src[0]->data : rows->data,
                                                          .addend = first ? rows->src[1]->data : NULL,
                                                          .gain = gain->data,
                                                          .bias = bias->data,
                                                          .rows = rows->ne[1] * rows->ne[2] * rows->ne[3],
                                                          .length = (int)rows->ne[0],
                                                          .eps = ls_float_param(norm, 0)};
    return first + 3;
}
