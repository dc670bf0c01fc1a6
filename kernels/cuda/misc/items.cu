/* The elementwise kernels. Each applies one function of kernels/numerics/ to every item, with a thread for each. */
#include "kernels/cuda/common/launch.cuh"

constexpr int THREADS = 128;

#define ITEM_KERNEL(name)                                                                                              \
    static __global__ void __launch_bounds__(THREADS)                                                                  \
        name##_kernel(kernel_context ctx, const __grid_constant__ ls_##name##_args args, int64_t items) {              \
        pdl_trigger();                                                                                                 \
        pdl_wait(ctx);                                                                                                 \
        for (int64_t item = blockIdx.x * THREADS + threadIdx.x; item < items; item += gridDim.x * THREADS) {           \
            if (!ls_##name##_item(&args, item)) {                                                                      \
                ctx.trace->bad_index = ctx.tag;                                                                        \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
    int ls_cuda_##name(const ls_##name##_args *args, const ls_launch_config *how) {                                    \
        const int64_t items = ls_##name##_items(args);                                                                 \
        return items ? launch<name##_kernel>(how, {blocks_for(items, THREADS), THREADS}, *args, items) : 0;            \
    }

LS_ITEM_KERNELS(ITEM_KERNEL)

int ls_cuda_patch(const ls_patch_args *args, const ls_launch_config *how) {
    const bool copies = args->whole.dst.data != args->whole.src.data;
    const ls_launch_config next = copies ? config_for_next_kernel(how) : *how;
    const int code = copies ? ls_cuda_copy(&args->whole, how) : 0;
    if (code) {
        return code;
    }
    return args->adds ? ls_cuda_binary(&args->window.add, &next) : ls_cuda_copy(&args->window.set, &next);
}
