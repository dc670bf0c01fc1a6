/* softmax. The arithmetic is in kernels/numerics/softmax.h.
 * Split   one block per row, in three passes. */
#include "kernels/cuda/common/launch.cuh"

#include <cub/block/block_reduce.cuh>

constexpr int THREADS = 256;

template <typename T, typename Combine> static __device__ T reduce_to_all(T mine, Combine combine) {
    using reduction = cub::BlockReduce<T, THREADS>;
    __shared__ typename reduction::TempStorage storage;
    __shared__ T result;
    const T whole = reduction(storage).Reduce(mine, combine);
    if (threadIdx.x == 0) {
        result = whole;
    }
    __syncthreads();
    return result;
}

static __global__ void __launch_bounds__(THREADS)
    softmax_kernel(kernel_context ctx, const __grid_constant__ ls_softmax_args args) {
    pdl_trigger();
    pdl_wait(ctx);
    const int length = static_cast<int>(args.x.ne[0]);
    for (int64_t number = blockIdx.x; number < ls_rows(&args.x); number += gridDim.x) {
        const ls_softmax_row row = ls_softmax_row_at(&args, number);
        float peak = ls_softmax_peak(-INFINITY, row.sink);
        for (int i = threadIdx.x; i < length; i += THREADS) {
            peak = ls_softmax_peak(peak, ls_softmax_logit(&args, &row, i));
        }
        peak = reduce_to_all(peak, [](float a, float b) { return fmaxf(a, b); });
        int64_t units = threadIdx.x == 0 ? ls_softmax_units(row.sink, peak) : 0;
        for (int i = threadIdx.x; i < length; i += THREADS) {
            units += ls_softmax_units(ls_softmax_logit(&args, &row, i), peak);
        }
        units = reduce_to_all(units, [](int64_t a, int64_t b) { return a + b; });
        for (int i = threadIdx.x; i < length; i += THREADS) {
            row.dst[i] = ls_softmax_result(ls_softmax_logit(&args, &row, i), peak, units);
        }
    }
}

int ls_cuda_softmax(const ls_softmax_args *args, const ls_launch_config *how) {
    return launch<softmax_kernel>(how, {blocks_for(ls_rows(&args->x), 1), THREADS}, *args);
}
