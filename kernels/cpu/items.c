/* The kernels that go item by item in every build, those made of other kernels, and the table of this build's. */
#include "kernels/cpu/items.h"
#include "kernels/conv_gemm.h"

LS_ITEM_KERNEL(LS_VARIANT(solve), solve)
LS_ITEM_KERNEL(LS_VARIANT(hyper_pre), hyper_pre)
LS_ITEM_KERNEL(LS_VARIANT(hyper_post), hyper_post)
LS_ITEM_KERNEL(LS_VARIANT(sinkhorn), sinkhorn)
LS_ITEM_KERNEL(LS_VARIANT(im2col), im2col)
LS_ITEM_KERNEL(LS_VARIANT(col2im), col2im)
LS_ITEM_KERNEL(LS_VARIANT(convolution), convolution)
LS_ITEM_KERNEL(LS_VARIANT(regrid), regrid)
LS_ITEM_KERNEL(LS_VARIANT(interpolate), interpolate)
LS_ITEM_KERNEL(LS_VARIANT(timesteps), timesteps)

int LS_VARIANT(late_moe_combine)(const struct ls_moe_combine_args *args, const struct ls_launch_config *how) {
    struct ls_moe_combine_args combine = *args;
    const struct ls_place_args copy = ls_set_aside(&combine.weights, how->scratch);
    const int code = LS_VARIANT(place)(&copy, how);
    if (code) {
        return code;
    }
    return LS_VARIANT(moe_combine)(&combine, how);
}

int LS_VARIANT(conv_gemm)(const struct ls_conv_gemm_args *args, const struct ls_launch_config *how) {
    const struct ls_conv_gemm_steps steps = {LS_VARIANT(im2col), LS_VARIANT(matmul), LS_VARIANT(copy)};
    return ls_run_conv_gemm(&steps, args, how);
}

int LS_VARIANT(patch)(const struct ls_patch_args *args, const struct ls_launch_config *how) {
    const int code = args->whole.dst.data != args->whole.src.data ? LS_VARIANT(copy)(&args->whole, how) : 0;
    if (code) {
        return code;
    }
    return args->adds ? LS_VARIANT(binary)(&args->window.add, how) : LS_VARIANT(copy)(&args->window.set, how);
}

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)
#define ROW(name, args) LS_VARIANT(name),
const struct ls_simd LS_VARIANT(kernels) = {QUOTE(LS_SIMD), LS_KERNELS(ROW)};
