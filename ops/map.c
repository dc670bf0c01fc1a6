/* Elementwise ops: arithmetic, activations and gated units. */
#include "ops/planner.h"

static const char *plan_map(const struct gg_tensor *node, const struct gg_tensor *b, struct ls_step *step) {
    step->kernel = LS_KERNEL_map;
    step->args.map.dst = ls_view_of(node);
    step->args.map.a = ls_view_of(node->src[0]);
    step->args.map.b = ls_view_of(b);
    const bool floats = ls_is_float(ls_host_type(node)) && ls_is_float(ls_host_type(node->src[0])) &&
                        (!b || ls_is_float(ls_host_type(b)));
    return floats ? NULL : "an operand is not f32, f16 or bf16";
}

const char *ls_plan_binary(const struct ls_target *target, const struct ls_op *op,
                           const struct gg_tensor *node, struct ls_step *step) {
    (void)target;
    step->args.map.combine = op->variant;
    return plan_map(node, node->src[1], step);
}

const char *ls_plan_unary(const struct ls_target *target, const struct ls_op *op,
                          const struct gg_tensor *node, struct ls_step *step) {
    (void)target;
    step->args.map.activation = op->variant;
    return plan_map(node, NULL, step);
}

const char *ls_plan_scale(const struct ls_target *target, const struct ls_op *op,
                          const struct gg_tensor *node, struct ls_step *step) {
    (void)target, (void)op;
    step->args.map.combine = LS_AFFINE;
    step->args.map.scale = ls_float_param(node, 0);
    step->args.map.bias = ls_float_param(node, 1);
    return plan_map(node, NULL, step);
}

const char *ls_plan_gated(const struct ls_target *target, const struct ls_op *op,
                          const struct gg_tensor *node, struct ls_step *step) {
    (void)target;
    struct ls_map_args *args = &step->args.map;
    const bool packed = !node->src[1];
    const char *why = plan_map(node, node->src[packed ? 0 : 1], step);
    args->activation = op->variant;
    args->combine = LS_MUL;
    if (packed) { /* the two halves of one row; parameter 1 swaps them */
        struct ls_view *second = node->op_params[1] ? &args->a : &args->b;
        second->data = (char *)((uintptr_t)second->data + (uintptr_t)(node->ne[0] * second->nb[0]));
        args->a.ne[0] = args->b.ne[0] = node->ne[0];
    }
    return why;
}
