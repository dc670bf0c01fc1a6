/* RMS norm. */
#include "ops/planner.h"

const char *ls_plan_rms_norm(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    if (!ls_has_rows_of(node->src[0], LS_F32) || !ls_has_rows_of(node, LS_F32)) {
        return "the rows are not contiguous f32";
    }
    if (node->ne[0] > LS_NORM_MAX_LENGTH) {
        return "a row is longer than 2^24";
    }
    launch->kernel = LS_KERNEL_norm;
    launch->args.norm.rows.x = ls_view_of(node->src[0]);
    launch->args.norm.rows.eps = ls_float_param(node, 0);
    launch->args.norm.rows.normalise = 1;
    launch->args.norm.dst = ls_view_of(node);
    return NULL;
}
