/* RMS norm, alone or with the product by its gain. */
#include "ops/planner.h"

const char *ls_plan_rms_norm(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_step *step) {
    (void)target, (void)op;
    if (!ls_has_rows_of(node->src[0], LS_F32) || !ls_has_rows_of(node, LS_F32)) {
        return "the rows are not contiguous f32";
    }
    if (node->ne[0] > LS_NORM_MAX_LENGTH) {
        return "a row is longer than 2^24";
    }
    step->kernel = LS_KERNEL_norm;
    step->args.norm.rows.x = ls_view_of(node->src[0]);
    step->args.norm.rows.eps = ls_float_param(node, 0);
    step->args.norm.rows.normalise = 1;
    step->args.norm.dst = ls_view_of(node);
    return NULL;
}

int ls_take_gain(const struct ls_window *window, struct ls_normed_rows *rows) {
    if (window->count < 2 || ls_op_of(window->nodes[1])->plan != ls_plan_binary ||
        window->steps[1].args.map.combine != LS_MUL) {
        return 1;
    }
    const struct gg_tensor *norm = window->nodes[0];
    const struct gg_tensor *product = window->nodes[1];
    if (product->src[0] != norm || !ls_can_elide(window, norm, 1) || !ls_has_rows_of(product, LS_F32) ||
        !ls_is_f32_vector(product->src[1], norm->ne[0])) {
        return 1;
    }
    rows->gain = product->src[1]->data;
    return 2;
}

int ls_fuse_norm(const struct ls_window *window, struct ls_step *step) {
    if (step->kernel != LS_KERNEL_norm || ls_take_gain(window, &step->args.norm.rows) == 1) {
        return 0;
    }
    const struct gg_tensor *product = window->nodes[1];
    step->args.norm.dst = ls_view_of(product);
    return ls_overlap_askew(product, window->nodes[0]->src[0]) || ls_overlap(product, product->src[1]) ? 0 : 2;
}
