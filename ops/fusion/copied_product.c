/* Lets a product write where a copy of its result would go, if the copy keeps the order of the elements. So it does for
 * the heads of one token after latent attention. */
#include "ops/fusion/fusion.h"

int ls_fuse_copied_product(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_matmul || window->count < 2 || !ls_is_op(window->nodes[1], "CONT")) {
        return 0;
    }
    const struct gg_tensor *product = window->nodes[0];
    const struct gg_tensor *copy = window->nodes[1];
    if (!ls_is_only_reader(window, product, copy->src[0]) || !ls_is_dense_f32(copy) ||
        ls_overlap(copy, product->src[0])) {
        return 0;
    }
    launch->args.matmul.parts[0].dst = copy->data;
    launch->scratch = ls_tile_matmul(window->target, &launch->args.matmul);
    return 2;
}
