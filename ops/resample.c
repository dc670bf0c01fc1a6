/* Ops that lay a signal or an image on another grid. */
#include "ops/planner.h"

static const char *plan_regrid(const struct ls_target *target, const struct gg_tensor *node, enum ls_regrid mode,
                               struct ls_regrid_args *args) {
    args->dst = ls_view_of(node);
    args->x = ls_view_of(node->src[0]);
    args->mode = mode;
    if (target->numerics == 1) {
        return ls_not_in_numerics1;
    }
    if (ls_is_empty(node->src[0]) && !ls_is_empty(node)) {
        return "the source is empty";
    }
    return ls_is_f32(node) && ls_is_f32(node->src[0]) ? NULL : "an operand is not f32";
}

const char *ls_plan_upscale(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                            struct ls_launch *launch) {
    (void)op;
    enum { NEAREST, BILINEAR, BICUBIC, ALIGNS_CORNERS = 1 << 8, ANTIALIASES = 1 << 9 };
    const bool aligns = node->op_params[0] & ALIGNS_CORNERS;
    const int mode = node->op_params[0] & ~ALIGNS_CORNERS;
    if (mode != NEAREST && mode != BILINEAR && mode != BICUBIC && mode != (BILINEAR | ANTIALIASES)) {
        return "it has a filter that this release does not know";
    }
    launch->kernel = mode == NEAREST ? LS_KERNEL_regrid : LS_KERNEL_interpolate;
    struct ls_regrid_args *nearest = mode == NEAREST ? &launch->args.regrid : &launch->args.interpolate.nearest;
    for (int d = 0; d < 4; d++) {
        const int64_t ends = aligns && d < 2 && node->ne[d] > 1 && node->src[0]->ne[d] > 1;
        nearest->scales[d] = (float)(node->ne[d] - ends) / (float)ls_max(node->src[0]->ne[d] - ends, 1);
    }
    if (mode != NEAREST) {
        launch->args.interpolate.filter = mode == BILINEAR  ? LS_BILINEAR
                                          : mode == BICUBIC ? LS_BICUBIC
                                                            : LS_ANTIALIASED;
        launch->args.interpolate.centre = aligns ? 0.0F : 0.5F;
    }
    return plan_regrid(target, node, LS_NEAREST, nearest);
}

const char *ls_plan_reflect(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                            struct ls_launch *launch) {
    (void)op;
    const int64_t length = node->src[0]->ne[0];
    const int64_t before = node->op_params[0];
    if (before < 0 || before >= length || node->ne[0] - before >= 2 * length) {
        return "the padding is negative, or as long as the row";
    }
    launch->kernel = LS_KERNEL_regrid;
    launch->args.regrid.before = before;
    return plan_regrid(target, node, LS_REFLECT, &launch->args.regrid);
}

/* The variant is LS_TO_WINDOWS or LS_FROM_WINDOWS. */
const char *ls_plan_windows(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                            struct ls_launch *launch) {
    const bool cuts = op->variant == LS_TO_WINDOWS;
    const struct gg_tensor *image = cuts ? node->src[0] : node;
    const struct gg_tensor *windows = cuts ? node : node->src[0];
    const int64_t side = node->op_params[cuts ? 2 : 0];
    if (side < 1 || !ls_has_shape(windows, image->ne[0], side, side,
                                  ls_ceil_div(image->ne[1], side) * ls_ceil_div(image->ne[2], side))) {
        return "the windows do not cover the image";
    }
    launch->kernel = LS_KERNEL_regrid;
    launch->args.regrid.side = side;
    launch->args.regrid.across = ls_ceil_div(image->ne[1], side);
    return plan_regrid(target, node, op->variant, &launch->args.regrid);
}
