/* Lets a product read through a copy of its activations. After latent attention, the host copies each token's heads
 * next to each other. */
#include "ops/fusion/fusion.h"

/* Describes the copy's source as rows of `k` floats, if each is made of segments that a conversion can read. */
static bool take_segments(const struct gg_tensor *source, int64_t k, struct ls_segments *segments) {
    const struct ls_view view = ls_view_of(source);
    const int64_t length = view.ne[0];
    if (!ls_has_rows_of(source, LS_F32) || length * view.ne[1] != k || view.ne[3] != 1 || length < LS_NORM_RUN ||
        length & (length - 1) || ls_row_offsets(&view) % LS_VEC16) {
        return false;
    }
    segments->data = source->data;
    segments->row_stride = view.nb[2] / (int64_t)sizeof(float);
    segments->gap = view.nb[1] / (int64_t)sizeof(float) - length;
    segments->length_bits = __builtin_ctzll((uint64_t)length);
    return true;
}

int ls_fuse_copied_product(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_copy || window->count < 2 || window->launches[1].kernel != LS_KERNEL_matmul ||
        window->launches[1].args.matmul.dispatch != LS_DENSE || !ls_is_op(window->nodes[0], "CONT")) {
        return 0;
    }
    const struct gg_tensor *copy = window->nodes[0];
    const struct gg_tensor *source = copy->src[0];
    if (!ls_is_only_reader(window, copy, window->nodes[1]->src[1]) || ls_overlap(copy, source) ||
        (uintptr_t)copy->data % LS_VEC16) {
        return 0;
    }
    const int products = ls_take_products(window, 1, launch);
    struct ls_matmul_args *args = &launch->args.matmul;
    if (ls_is_dense_f32(source)) {
        args->activations.x.data = source->data;
    } else if (!take_segments(source, args->k, &args->prologue.copied)) {
        return 0;
    }
    launch->scratch = ls_tile_matmul(window->target, args);
    return 1 + products;
}
