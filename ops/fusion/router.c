/* Fuses an RMS norm and its gain with the product by a router's matrix, for a few tokens. */
#include "ops/fusion/fusion.h"

static bool is_aligned(const struct gg_tensor *tensor) {
    return ls_is_dense_f32(tensor) && (uintptr_t)tensor->data % LS_VEC16 == 0;
}

int ls_fuse_router(const struct ls_window *window, struct ls_launch *launch) {
    if (window->count < 3 || launch->kernel != LS_KERNEL_norm || window->launches[2].kernel != LS_KERNEL_dot_f32) {
        return 0;
    }
    struct ls_router_args *args = &launch->args.router;
    const struct gg_tensor *x = window->nodes[0]->src[0];
    const struct gg_tensor *normed = window->nodes[1];
    const struct gg_tensor *logits = window->nodes[2];
    const struct gg_tensor *matrix = logits->src[0];
    args->norm = window->launches[0].args.norm;
    if (ls_take_gain(window, &args->norm.rows) != 2 || logits->src[1] != normed || logits->src[2] ||
        !ls_has_shape(matrix, x->ne[0], logits->ne[0], 1, 1) || x->ne[0] % LS_NORM_RUN ||
        x->ne[0] > LS_ROUTER_MAX_LENGTH || ls_rows(&args->norm.rows.x) > LS_ROUTER_MOST_TOKENS ||
        !ls_is_constant(window, matrix) || !ls_is_constant(window, normed->src[1])) {
        return 0;
    }
    const struct gg_tensor *tensors[] = {normed, logits, x, normed->src[1], matrix}; /* the first two are written */
    for (size_t i = 0; i < sizeof tensors / sizeof tensors[0]; i++) {
        if (!is_aligned(tensors[i]) || (i > 0 && ls_overlap(tensors[i], normed)) ||
            (i > 1 && ls_overlap(tensors[i], logits))) {
            return 0;
        }
    }
    launch->kernel = LS_KERNEL_router;
    args->norm.dst = ls_view_of(normed);
    args->product = window->launches[2].args.dot_f32;
    return 3;
}
