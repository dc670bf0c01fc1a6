/* rms_norm. The arithmetic is in kernels/numerics/norm.h.
 * Split   one block per row.
 * Bound   by memory: one read and one write per element. */
#include "kernels/cuda/misc/row_reader.cuh"
#include "kernels/cuda/misc/short_norm.cuh"

template <typename Kind>
static __global__ void __launch_bounds__(ROW_THREADS)
    norm_kernel(kernel_context ctx, const __grid_constant__ ls_norm_args args) {
    pdl_trigger();
    prefetch_gain(args.rows);
    const float *x = reinterpret_cast<const float *>(ls_row(&args.rows.x, blockIdx.x));
    float *dst = reinterpret_cast<float *>(ls_row(&args.dst, blockIdx.x));
    const float *addend = args.addend.data ? reinterpret_cast<const float *>(ls_row(&args.addend, blockIdx.x)) : x;
    warm_icache_and_run(ctx, gridDim.x <= 64, [&](bool real) {
        const int length = real ? static_cast<int>(args.dst.ne[0]) : 0;
        const int added = args.addend.data ? length : 0;
        if (threadIdx.x * WARP < added) { /* the addend is prefetched while the squares are summed */
            prefetch_l1(addend + threadIdx.x * WARP);
        }
        row_reader<Kind>(args.rows, x, length).for_each_run(length, [&](int first, const float(&normed)[LS_NORM_RUN]) {
            float y[LS_NORM_RUN];
            load_run<Kind::ALIGNED>(addend, first, added, -0.0F, y);
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                y[i] += normed[i]; /* a GPU's own NaN is the canonical one */
            }
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i += Kind::ALIGNED ? 4 : 1) {
                if constexpr (Kind::ALIGNED) {
                    store_if(first < length, dst + first + i,
                             uint4{ls_bits(y[i]), ls_bits(y[i + 1]), ls_bits(y[i + 2]), ls_bits(y[i + 3])});
                } else {
                    store_if(first + i < length, dst + first + i, y[i]);
                }
            }
        });
    });
}

int ls_cuda_norm(const ls_norm_args *args, const ls_launch_config *how) {
    if (has_many_short_rows(*args)) {
        return launch_short_norm(*args, how);
    }
    return with_row_kind(args->rows, is_in_runs(args->dst) && is_in_runs(args->addend), [&](auto kind) {
        return launch<norm_kernel<decltype(kind)>>(how, {ls_rows(&args->dst), ROW_THREADS}, *args);
    });
}
