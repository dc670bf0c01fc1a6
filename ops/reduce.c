/* Sums, pooling, sorts, and the norms other than RMS. */
#include "ops/planner.h"

static const char *const not_f32 = "an operand is not f32";

const char *ls_plan_reduce(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                           struct ls_launch *launch) {
    (void)target;
    struct ls_reduce_args *args = &launch->args.reduce;
    launch->kernel = LS_KERNEL_reduce;
    args->dst = ls_view_of(node);
    args->x = ls_view_of(node->src[0]);
    args->last_length = args->x.ne[0];
    args->reduction = op->variant;
    args->eps = ls_float_param(node, 0);
    return ls_is_f32(node) && ls_is_f32(node->src[0]) ? NULL : not_f32;
}

/* A contiguous tensor with each group of `channels` planes as one row. */
static void make_groups_rows(struct ls_view *view, int64_t channels) {
    const int64_t plane = view->ne[0] * view->ne[1];
    view->nb[0] = sizeof(float);
    view->nb[1] = plane * channels * view->nb[0];
    view->ne[0] = plane * channels;
    view->ne[1] = ls_ceil_div(view->ne[2], channels);
    view->ne[2] = 1;
}

const char *ls_plan_group_norm(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                               struct ls_launch *launch) {
    struct ls_reduce_args *args = &launch->args.reduce;
    const char *why = ls_plan_reduce(target, op, node, launch);
    if (why) {
        return why;
    }
    if (node->op_params[0] < 1 || !ls_is_contiguous(node) || !ls_is_contiguous(node->src[0])) {
        return "there is no group, or an operand is not contiguous";
    }
    const int64_t channels = ls_max(ls_ceil_div(node->ne[2], node->op_params[0]), 1);
    make_groups_rows(&args->dst, channels);
    make_groups_rows(&args->x, channels);
    args->last_length = node->ne[0] * node->ne[1] * (node->ne[2] - (args->x.ne[1] - 1) * channels);
    args->eps = ls_float_param(node, 1);
    return NULL;
}

const char *ls_plan_total(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    launch->kernel = op->variant;
    launch->args.total.dst = ls_view_of(node);
    launch->args.total.x = ls_view_of(node->src[0]);
    if (node->ne[0] > LS_CUMSUM_MAX_LENGTH) {
        return "a row is longer than 2^22";
    }
    if (target->numerics == 1 && op->variant == LS_KERNEL_total && !ls_has_rows_of(node->src[0], LS_F32)) {
        return ls_not_in_numerics1;
    }
    return ls_is_f32(node) && ls_is_f32(node->src[0]) ? NULL : not_f32;
}

/* The variant is the number of dimensions. After the kind, the parameters give each one's size, stride and padding. */
const char *ls_plan_pooling(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                            struct ls_launch *launch) {
    (void)target;
    enum { MAXIMUM, MEAN };
    struct ls_pooling_args *args = &launch->args.pooling;
    const int dimensions = op->variant;
    const int kind = node->op_params[0];
    if (kind != MAXIMUM && kind != MEAN) {
        return "it pools in a way that this release does not know";
    }
    launch->kernel = LS_KERNEL_pooling;
    args->dst = ls_view_of(node);
    args->x = ls_view_of(node->src[0]);
    args->pooling = kind == MAXIMUM ? LS_MAXIMUM : dimensions == 1 ? LS_MEAN_INSIDE : LS_MEAN_OF_WINDOW;
    args->size[1] = args->stride[1] = 1;
    for (int d = 0; d < dimensions; d++) {
        args->size[d] = node->op_params[1 + d];
        args->stride[d] = node->op_params[1 + dimensions + d];
        args->padding[d] = node->op_params[1 + 2 * dimensions + d];
    }
    if (args->size[0] < 1 || args->size[1] < 1) {
        return "the window is empty";
    }
    return ls_is_float(ls_host_type(node->src[0])) && ls_is_f32(node)
               ? NULL
               : "the source is not floats, or the result not f32";
}

const char *ls_plan_sort(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target;
    struct ls_sort_args *args = &launch->args.sort;
    launch->kernel = LS_KERNEL_sort;
    args->dst = ls_view_of(node);
    args->x = ls_view_of(node->src[0]);
    args->descending = op->variant == LS_SORT_ALL ? node->op_params[0] : 1;
    if (op->variant == LS_SORT_LARGEST) { /* its result is one row, with an index for each of the source's */
        args->dst.ne[1] = args->dst.ne[0];
        args->dst.nb[1] = args->dst.nb[0];
        args->dst.ne[0] = 1;
    }
    if (args->descending != 0 && args->descending != 1) {
        return "it has an order that this release does not know";
    }
    if (args->x.ne[0] > INT32_MAX || args->x.ne[0] < ls_max(args->dst.ne[0], 1)) {
        return "a row is empty, shorter than the result or longer than 2^31";
    }
    launch->scratch = ls_sort_scratch(args);
    return ls_is_f32(node->src[0]) && ls_host_type(node) == LS_I32 ? NULL : "the rows are not f32";
}
