/* The small linear ops: the experts' biases, the convolution before a recurrence, triangular systems,
 * and sums of outer products. */
#include "ops/planner.h"

static const char *unless_f32(const struct gg_tensor *node) {
    return ls_is_f32(node) && ls_is_f32(node->src[0]) && ls_is_f32(node->src[1]) ? NULL : "an operand is not f32";
}

const char *ls_plan_add_rows(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    launch->kernel = LS_KERNEL_add_rows;
    launch->args.add_rows.dst = ls_view_of(node);
    launch->args.add_rows.a = ls_view_of(node->src[0]);
    launch->args.add_rows.table = ls_view_of(node->src[1]);
    launch->args.add_rows.ids = ls_view_of(node->src[2]);
    launch->args.add_rows.skips = ls_host.skips_experts;
    return ls_host_type(node->src[2]) == LS_I32 ? unless_f32(node) : "the ids are not i32";
}

const char *ls_plan_convolve(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    launch->kernel = LS_KERNEL_convolve;
    launch->args.convolve.dst = ls_view_of(node);
    launch->args.convolve.x = ls_view_of(node->src[0]);
    launch->args.convolve.taps = ls_view_of(node->src[1]);
    return unless_f32(node);
}

const char *ls_plan_solve(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    (void)target, (void)op;
    launch->kernel = LS_KERNEL_solve;
    launch->args.solve.dst = ls_view_of(node);
    launch->args.solve.lower = ls_view_of(node->src[0]);
    launch->args.solve.b = ls_view_of(node->src[1]);
    return unless_f32(node);
}

static struct ls_view transposed(const struct gg_tensor *tensor) {
    struct ls_view view = ls_view_of(tensor);
    for (int d = 0; d < 2; d++) {
        view.ne[d] = tensor->ne[1 - d];
        view.nb[d] = (int64_t)tensor->nb[1 - d];
    }
    return view;
}

/* Models sum values over cells with it, so it is the order-free product of the transposed operands. */
const char *ls_plan_outer_product(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                                  struct ls_launch *launch) {
    (void)target, (void)op;
    const struct gg_tensor *a = node->src[0];
    if (!ls_is_float(ls_host_type(a)) || !ls_is_float(ls_host_type(node->src[1])) || !ls_is_f32(node)) {
        return "an operand is not f32, f16 or bf16, or the result is not f32";
    }
    launch->kernel = LS_KERNEL_dot_exact;
    launch->args.dot_exact = (struct ls_dot_args){
        .dst = ls_view_of(node),
        .a = transposed(a),
        .b = transposed(node->src[1]),
        .experts = {.ne = {node->ne[1], node->ne[2], node->ne[3]}, .stacks = {a->ne[2], a->ne[3]}}};
    return a->ne[1] > LS_DOT_MAX_LENGTH ? "a sum has more than 2^23 terms" : NULL;
}
