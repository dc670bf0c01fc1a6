/* pooling. The arithmetic is in kernels/numerics/encoders/pooling.h.
 * Split   a thread for each lane, so a thread or a warp for each window. */
#include "kernels/cuda/common/lanes.cuh"

constexpr int THREADS = 128;
static_assert(LS_POOLING_LANES == WARP, "the windows of a block finish apart, so each must have a whole warp");

template <int LANES>
static __global__ void __launch_bounds__(THREADS)
    pooling_kernel(kernel_context ctx, const __grid_constant__ ls_pooling_args args) {
    constexpr int WINDOWS = THREADS / LANES;
    pdl_trigger();
    pdl_wait(ctx);
    const int lane = static_cast<int>(threadIdx.x) % LANES;
    for (int64_t number = blockIdx.x * WINDOWS + threadIdx.x / LANES; number < ls_pooling_windows(&args);
         number += gridDim.x * WINDOWS) {
        const ls_pooling_window window = ls_pooling_window_at(&args, number);
        const float joined = combine_lanes<LANES>(ls_pooling_lane(&args, &window, lane, LANES),
                                                  [&](float a, float b) { return ls_pooling_join(&args, a, b); });
        if (lane == 0) {
            ls_pooling_finish(&args, &window, joined);
        }
    }
}

int ls_cuda_pooling(const ls_pooling_args *args, const ls_launch_config *how) {
    const int lanes = ls_pooling_lanes(args);
    const grid_shape shape = {blocks_for(ls_pooling_windows(args), THREADS / lanes), THREADS};
    return lanes == 1 ? launch<pooling_kernel<1>>(how, shape, *args)
                      : launch<pooling_kernel<LS_POOLING_LANES>>(how, shape, *args);
}
