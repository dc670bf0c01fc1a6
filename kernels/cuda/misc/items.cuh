/* Defines a kernel that applies one function of kernels/numerics/ to every item, with a thread for each. */
#ifndef LS_CUDA_MISC_ITEMS_CUH
#define LS_CUDA_MISC_ITEMS_CUH

#include "kernels/cuda/common/launch.cuh"

constexpr int ITEM_THREADS = 128;

#define ITEM_KERNEL(name)                                                                                              \
    static __global__ void __launch_bounds__(ITEM_THREADS)                                                             \
        name##_kernel(kernel_context ctx, const __grid_constant__ ls_##name##_args args, int64_t items) {              \
        pdl_trigger();                                                                                                 \
        pdl_wait(ctx);                                                                                                 \
        for (int64_t item = blockIdx.x * ITEM_THREADS + threadIdx.x; item < items; item += gridDim.x * ITEM_THREADS) { \
            if (!ls_##name##_item(&args, item)) {                                                                      \
                ctx.trace->bad_index = ctx.tag;                                                                        \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
    static int launch_##name##_items(const ls_##name##_args *args, const ls_launch_config *how) {                      \
        const int64_t items = ls_##name##_items(args);                                                                 \
        return items ? launch<name##_kernel>(how, {blocks_for(items, ITEM_THREADS), ITEM_THREADS}, *args, items) : 0;  \
    }

#endif
