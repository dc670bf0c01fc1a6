/* Fuses an RMS norm with the multiplication by its gain and the addition of a residual. */
#include "ops/fusion/fusion.h"

int ls_fuse_norm(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_norm) {
        return 0;
    }
    struct ls_norm_args *args = &launch->args.norm;
    int taken = ls_take_gain(window, &args->rows);
    const struct gg_tensor *gain = args->rows.gain ? window->nodes[1]->src[1] : NULL;
    const struct gg_tensor *addend = ls_addend_after(window, taken - 1);
    if (addend && ls_same_shape(addend, window->nodes[0]) && !ls_overlap_partly(window->nodes[taken], addend)) {
        args->addend = ls_view_of(addend);
        taken++;
    }
    const struct gg_tensor *result = window->nodes[taken - 1];
    args->dst = ls_view_of(result);
    return taken == 1 || ls_overlap_partly(result, window->nodes[0]->src[0]) || ls_overlap(result, gain) ? 0 : taken;
}
