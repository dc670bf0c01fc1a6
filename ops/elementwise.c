/* Elementwise ops: arithmetic, activations and gated units. */
#include "ops/planner.h"

static const char *unless_floats(const struct gg_tensor *node, const struct gg_tensor *b) {
    const bool floats = ls_is_float(ls_host_type(node)) && ls_is_float(ls_host_type(node->src[0])) &&
                        (!b || ls_is_float(ls_host_type(b)));
    return floats ? NULL : "an operand is not f32, f16 or bf16";
}

/* Where rows have one element, their stride can be anything. */
static void flatten(struct ls_view *view) {
    view->nb[0] = ls_block_bytes((int)view->type);
    view->ne[0] *= ls_rows(view);
    view->ne[1] = view->ne[2] = view->ne[3] = 1;
}

static const char *plan_binary_kernel(const struct gg_tensor *node, const struct gg_tensor *b,
                                      struct ls_launch *launch) {
    launch->kernel = LS_KERNEL_binary;
    launch->args.binary.dst = ls_view_of(node);
    launch->args.binary.a = ls_view_of(node->src[0]);
    launch->args.binary.b = ls_view_of(b);
    if (ls_is_contiguous(node) && ls_is_contiguous(node->src[0]) &&
        (!b || (ls_is_contiguous(b) && ls_same_shape(b, node)))) {
        flatten(&launch->args.binary.dst); /* which spares each element its divisions */
        flatten(&launch->args.binary.a);
        flatten(&launch->args.binary.b);
    }
    return unless_floats(node, b);
}

const char *ls_plan_binary(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                           struct ls_launch *launch) {
    (void)target;
    launch->args.binary.combine = op->variant;
    return plan_binary_kernel(node, node->src[1], launch);
}

const char *ls_plan_activation(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                               struct ls_launch *launch) {
    (void)target;
    launch->args.binary.activation = op->variant;
    return plan_binary_kernel(node, NULL, launch);
}

const char *ls_plan_scale(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    (void)target, (void)op;
    launch->args.binary.combine = LS_AFFINE;
    launch->args.binary.scale = ls_float_param(node, 0);
    launch->args.binary.bias = ls_float_param(node, 1);
    return plan_binary_kernel(node, NULL, launch);
}

/* A gated unit has two sources, or the two halves of one row, which parameter 1 swaps. */
static const char *take_gate_and_up(const struct gg_tensor *node, struct ls_view *gate, struct ls_view *up) {
    const bool packed = !node->src[1];
    *gate = ls_view_of(node->src[0]);
    *up = ls_view_of(node->src[packed ? 0 : 1]);
    if (packed) {
        struct ls_view *second = node->op_params[1] ? gate : up;
        second->data = (char *)((uintptr_t)second->data + (uintptr_t)(node->ne[0] * second->nb[0]));
        gate->ne[0] = up->ne[0] = node->ne[0];
    }
    return unless_floats(node, node->src[1]);
}

const char *ls_plan_gated(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    (void)target;
    struct ls_binary_args *args = &launch->args.binary;
    launch->kernel = LS_KERNEL_binary;
    args->dst = ls_view_of(node);
    args->activation = op->variant;
    args->combine = LS_MUL;
    return take_gate_and_up(node, &args->a, &args->b);
}

const char *ls_plan_unary(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    (void)target;
    struct ls_unary_args *args = &launch->args.unary;
    launch->kernel = LS_KERNEL_unary;
    args->dst = ls_view_of(node);
    args->a = ls_view_of(node->src[0]);
    args->function = op->variant;
    const int count = ls_constants_of(op->variant);
    for (int i = 0; i < count; i++) { /* they are the op's last parameters */
        args->constants[i] = ls_float_param(node, 32 - __builtin_clz(op->params) - count + i);
    }
    return unless_floats(node, NULL);
}

const char *ls_plan_gated_unary(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                                struct ls_launch *launch) {
    struct ls_unary_args *args = &launch->args.unary;
    const char *why = ls_plan_unary(target, op, node, launch);
    if (why) {
        return why;
    }
    args->gated = 1;
    return take_gate_and_up(node, &args->a, &args->b);
}
