/* rms_norm. The arithmetic is in kernels/numerics/norm.h.
 * Split   one block per row.
 * Bound   by memory: one read and one write per element. */
#include "kernels/cuda/rows.cuh"

template <int RUNS>
static __global__ void __launch_bounds__(ROW_THREADS)
    norm_kernel(ticket job, const __grid_constant__ ls_norm_args args) {
    admit_next_kernel();
    prefetch_gain(args.rows);
    await_earlier_kernels(job);
    for (int64_t row = blockIdx.x; row < ls_rows(&args.dst); row += gridDim.x) {
        row_reader<RUNS> reader(args.rows, row);
        float *dst = reinterpret_cast<float *>(ls_row(&args.dst, row));
        const int length = reader.length;
        reader.for_each_run(length, [&](int first, const float(&x)[LS_NORM_RUN]) {
            if (first + LS_NORM_RUN <= length && reinterpret_cast<uintptr_t>(dst) % sizeof(float4) == 0) {
#pragma unroll
                for (int i = 0; i < LS_NORM_RUN; i += 4) {
                    *reinterpret_cast<float4 *>(dst + first +
                                                i) = {ls_canonical(x[i]), ls_canonical(x[i + 1]),
                                                      ls_canonical(x[i + 2]), ls_canonical(x[i + 3])};
                }
                return;
            }
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                if (first + i < length) {
                    dst[first + i] = ls_canonical(x[i]);
                }
            }
        });
        __syncthreads(); /* the next row reuses the sums in shared memory */
    }
}

int ls_cuda_norm(const ls_norm_args *args, const ls_launch *how) {
    const grid_shape shape = {blocks_for(ls_rows(&args->dst), 1), ROW_THREADS};
    return is_short_row(args->dst.ne[0]) ? launch<norm_kernel<SHORT_RUNS>>(how, shape, *args)
                                         : launch<norm_kernel<LONG_RUNS>>(how, shape, *args);
}
