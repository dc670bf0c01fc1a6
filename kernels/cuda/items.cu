/* The kernels that are one shared function applied to each item: a thread for each. */
#include "kernels/cuda/launch.cuh"

constexpr int THREADS = 128;

#define ITEM_KERNEL(name)                                                                                    \
    static __global__ void __launch_bounds__(THREADS)                                                        \
        name##_kernel(ticket job, const __grid_constant__ ls_##name##_args args, int64_t items) {            \
        admit_next_kernel();                                                                                 \
        await_earlier_kernels(job);                                                                          \
        for (int64_t item = blockIdx.x * THREADS + threadIdx.x; item < items; item += gridDim.x * THREADS) { \
            if (!ls_##name##_item(&args, item)) {                                                            \
                job.trace->bad_index = job.tag;                                                              \
            }                                                                                                \
        }                                                                                                    \
    }                                                                                                        \
    int ls_cuda_##name(const ls_##name##_args *args, const ls_launch *how) {                                 \
        const int64_t items = ls_##name##_items(args);                                                       \
        return items ? launch<name##_kernel>(how, {blocks_for(items, THREADS), THREADS}, *args, items) : 0;  \
    }

ITEM_KERNEL(map)
ITEM_KERNEL(copy)
