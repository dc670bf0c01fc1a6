/* Hyper-connections: a layer's input from the residual streams, their mixing matrix, and the streams after a layer. */
#include "ops/planner.h"

static const char *const misfit = "an operand is absent, is not f32, or has a shape that this release does not know";

static bool is_f32_of_shape(const struct gg_tensor *tensor, int64_t ne0, int64_t ne1, int64_t ne2) {
    return tensor && ls_is_f32(tensor) && ls_has_shape(tensor, ne0, ne1, ne2, 1);
}

const char *ls_plan_hyper_pre(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                              struct ls_launch *launch) {
    (void)target, (void)op;
    enum { SCALE, GATED };
    struct ls_hyper_pre_args *args = &launch->args.hyper_pre;
    const struct gg_tensor *weights = node->src[1];
    const int64_t size = node->ne[0];
    const int64_t tokens = node->ne[1];
    const int64_t streams = node->src[0]->ne[1];
    launch->kernel = LS_KERNEL_hyper_pre;
    args->dst = ls_view_of(node);
    args->streams = ls_view_of(node->src[0]);
    args->weights = ls_view_of(weights);
    args->gated = node->op_params[GATED];
    /* Hosts from before the gated form leave the scale out. */
    args->scale = args->gated || node->op_params[SCALE] ? ls_float_param(node, SCALE) : 1.0F;
    if (args->gated != 1 && (args->gated || args->scale != 1.0F)) {
        return "it has a form that this release does not know";
    }
    if (!args->gated) {
        args->weights.nb[2] = args->weights.nb[1];
        args->weights.nb[1] = args->weights.nb[0];
        args->weights.nb[0] = 0;
    }
    const bool fits =
        args->gated ? is_f32_of_shape(weights, size, streams, tokens) : is_f32_of_shape(weights, streams, tokens, 1);
    return fits && is_f32_of_shape(node, size, tokens, 1) && is_f32_of_shape(node->src[0], size, streams, tokens)
               ? NULL
               : misfit;
}

const char *ls_plan_hyper_post(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                               struct ls_launch *launch) {
    (void)target, (void)op;
    enum { X, STREAMS, WEIGHTS, MIXING };
    struct gg_tensor *const *src = node->src;
    const int64_t size = node->ne[0];
    const int64_t streams = node->ne[1];
    const int64_t tokens = node->ne[2];
    launch->kernel = LS_KERNEL_hyper_post;
    launch->args.hyper_post = (struct ls_hyper_post_args){.dst = ls_view_of(node),
                                                          .x = ls_view_of(src[X]),
                                                          .streams = ls_view_of(src[STREAMS]),
                                                          .weights = ls_view_of(src[WEIGHTS]),
                                                          .mixing = ls_view_of(src[MIXING])};
    const bool fits = is_f32_of_shape(node, size, streams, tokens) && is_f32_of_shape(src[X], size, tokens, 1) &&
                      is_f32_of_shape(src[STREAMS], size, streams, tokens) &&
                      is_f32_of_shape(src[WEIGHTS], streams, tokens, 1) &&
                      (!src[MIXING] || is_f32_of_shape(src[MIXING], streams, streams, tokens));
    return fits ? NULL : misfit;
}

/* Without the first `count` elements of each row. */
static struct ls_view view_after(const struct gg_tensor *tensor, int64_t count) {
    struct ls_view view = ls_view_of(tensor);
    view.data = (char *)((uintptr_t)view.data + (uintptr_t)(count * view.nb[0]));
    view.ne[0] -= count;
    return view;
}

const char *ls_plan_sinkhorn(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    enum { LOGITS, SCALES, BIAS };
    /* Each operand starts with what the other two ops' weights are made from. */
    enum { OTHER_SCALES = 2, OTHERS = 2 * LS_SINKHORN_STREAMS, LENGTH = OTHERS + LS_SINKHORN_ELEMENTS };
    struct gg_tensor *const *src = node->src;
    struct ls_sinkhorn_args *args = &launch->args.sinkhorn;
    const int64_t tokens = node->ne[2];
    if (!is_f32_of_shape(node, LS_SINKHORN_STREAMS, LS_SINKHORN_STREAMS, tokens) ||
        !is_f32_of_shape(src[LOGITS], LENGTH, tokens, 1) || !is_f32_of_shape(src[BIAS], LENGTH, 1, 1) || !src[SCALES] ||
        !is_f32_of_shape(src[SCALES], ls_max(src[SCALES]->ne[0], OTHER_SCALES + 1), 1, 1)) {
        return misfit;
    }
    launch->kernel = LS_KERNEL_sinkhorn;
    args->dst = ls_view_of(node);
    args->logits = view_after(src[LOGITS], OTHERS);
    args->bias = view_after(src[BIAS], OTHERS);
    args->scale = (const float *)view_after(src[SCALES], OTHER_SCALES).data;
    args->eps = ls_float_param(node, 0);
    args->rounds = node->op_params[1];
    return args->rounds > 0 ? NULL : "the number of iterations is not positive";
}
