/* The kernels that go item by item at every size, and those that are made of other kernels. */
#include "kernels/conv_gemm.h"
#include "kernels/cuda/misc/items.cuh"

#define PLAIN_KERNEL(name)                                                                                             \
    ITEM_KERNEL(name)                                                                                                  \
    int ls_cuda_##name(const ls_##name##_args *args, const ls_launch_config *how) {                                    \
        return launch_##name##_items(args, how);                                                                       \
    }

LS_ITEM_KERNELS(PLAIN_KERNEL)

int ls_cuda_conv_gemm(const ls_conv_gemm_args *args, const ls_launch_config *how) {
    const ls_conv_gemm_steps steps = {ls_cuda_im2col, ls_cuda_matmul, ls_cuda_copy};
    return ls_run_conv_gemm(&steps, args, how);
}

int ls_cuda_patch(const ls_patch_args *args, const ls_launch_config *how) {
    const bool copies = args->whole.dst.data != args->whole.src.data;
    const ls_launch_config next = copies ? config_for_next_kernel(how) : *how;
    const int code = copies ? ls_cuda_copy(&args->whole, how) : 0;
    if (code) {
        return code;
    }
    return args->adds ? ls_cuda_binary(&args->window.add, &next) : ls_cuda_copy(&args->window.set, &next);
}
