/* The kernels that are one shared function applied to each item: a thread for each. */
#include "kernels/cuda/common/launch.cuh"

constexpr int THREADS = 128;

#define ITEM_KERNEL(name)                                                                                              \
    static __global__ void __launch_bounds__(THREADS)                                                                  \
        name##_kernel(ticket job, const __grid_constant__ ls_##name##_args args, int64_t items) {                      \
        admit_next_kernel();                                                                                           \
        await_earlier_kernels(job);                                                                                    \
        for (int64_t item = blockIdx.x * THREADS + threadIdx.x; item < items; item += gridDim.x * THREADS) {           \
            if (!ls_##name##_item(&args, item)) {                                                                      \
                job.trace->bad_index = job.tag;                                                                        \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
    int ls_cuda_##name(const ls_##name##_args *args, const ls_launch *how) {                                           \
        const int64_t items = ls_##name##_items(args);                                                                 \
        return items ? launch<name##_kernel>(how, {blocks_for(items, THREADS), THREADS}, *args, items) : 0;            \
    }

ITEM_KERNEL(map)
ITEM_KERNEL(indexer)
ITEM_KERNEL(copy)
ITEM_KERNEL(function)
ITEM_KERNEL(place)
ITEM_KERNEL(add_rows)
ITEM_KERNEL(convolve)
ITEM_KERNEL(solve)
ITEM_KERNEL(hyper_pre)
ITEM_KERNEL(hyper_post)
ITEM_KERNEL(sinkhorn)

int ls_cuda_patch(const ls_patch_args *args, const ls_launch *how) {
    const bool copies = args->whole.dst.data != args->whole.src.data;
    const ls_launch next = copies ? follow_up(how) : *how;
    const int code = copies ? ls_cuda_copy(&args->whole, how) : 0;
    return code ? code : args->adds ? ls_cuda_map(&args->window.add, &next) : ls_cuda_copy(&args->window.set, &next);
}
