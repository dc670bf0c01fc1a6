/* The small linear ops: the experts' biases, the convolution before a recurrence, and triangular systems. */
#include "ops/planner.h"

static const char *unless_f32(const struct gg_tensor *node) {
    return ls_is_f32(node) && ls_is_f32(node->src[0]) && ls_is_f32(node->src[1]) ? NULL : "an operand is not f32";
}

const char *ls_plan_add_rows(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_step *step) {
    (void)target, (void)op;
    step->kernel = LS_KERNEL_add_rows;
    step->args.add_rows.dst = ls_view_of(node);
    step->args.add_rows.a = ls_view_of(node->src[0]);
    step->args.add_rows.table = ls_view_of(node->src[1]);
    step->args.add_rows.ids = ls_view_of(node->src[2]);
    return ls_host_type(node->src[2]) == LS_I32 ? unless_f32(node) : "the ids are not i32";
}

const char *ls_plan_convolve(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_step *step) {
    (void)target, (void)op;
    step->kernel = LS_KERNEL_convolve;
    step->args.convolve.dst = ls_view_of(node);
    step->args.convolve.x = ls_view_of(node->src[0]);
    step->args.convolve.taps = ls_view_of(node->src[1]);
    return unless_f32(node);
}

const char *ls_plan_solve(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_step *step) {
    (void)target, (void)op;
    step->kernel = LS_KERNEL_solve;
    step->args.solve.dst = ls_view_of(node);
    step->args.solve.lower = ls_view_of(node->src[0]);
    step->args.solve.b = ls_view_of(node->src[1]);
    return unless_f32(node);
}
