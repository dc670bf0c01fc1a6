/* Fuses a GELU with the products that read it. Their conversion of the activations then applies it. */
#include "ops/fusion/fusion.h"

static enum ls_gelu gelu_of(const struct ls_launch *launch) {
    const struct ls_binary_args *binary = &launch->args.binary;
    const struct ls_unary_args *unary = &launch->args.unary;
    if (launch->kernel == LS_KERNEL_binary && binary->combine == LS_ALONE && binary->activation == LS_GELU) {
        return LS_TANH_GELU;
    }
    if (launch->kernel == LS_KERNEL_unary && !unary->gated) {
        return unary->function == LS_GELU_ERF     ? LS_ERF_GELU
               : unary->function == LS_GELU_QUICK ? LS_QUICK_GELU
                                                  : LS_NO_GELU;
    }
    return LS_NO_GELU;
}

int ls_fuse_gelu(const struct ls_window *window, struct ls_launch *launch) {
    const enum ls_gelu gelu = gelu_of(launch);
    const struct gg_tensor *node = window->nodes[0];
    const struct gg_tensor *input = node->src[0];
    if (!gelu || window->count < 2 || window->launches[1].kernel != LS_KERNEL_matmul ||
        window->nodes[1]->src[1] != node || !ls_is_dense_f32(input) || (uintptr_t)input->data % LS_VEC16) {
        return 0;
    }
    const int products = ls_take_products(window, 1, launch);
    struct ls_matmul_args *args = &launch->args.matmul;
    /* The GEMV may convert its own activations, and its time is the weights' anyway. */
    if (args->tile.kernel == LS_GEMV || !ls_can_elide(window, node, args->part_count)) {
        return 0;
    }
    args->activations.x = ls_view_of(input);
    args->gelu = gelu;
    return 1 + products;
}
