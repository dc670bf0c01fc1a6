/* rms_norm for many short rows, such as an encoder's heads. The arithmetic is in kernels/numerics/norm.h.
 * Split   a thread for each run, and a power of two of neighbouring threads for each row.
 * Bound   by memory. */
#include "kernels/cuda/misc/short_norm.cuh"

#include "kernels/cuda/common/rows.cuh"

constexpr int THREADS = 256;
constexpr int FEWEST_ROWS = 1024; /* with fewer, a block for each row starts sooner */

static __global__ void __launch_bounds__(THREADS)
    short_norm_kernel(kernel_context ctx, const __grid_constant__ ls_norm_args args, int lane_bits) {
    pdl_trigger();
    const int64_t number = (int64_t{blockIdx.x} * THREADS + threadIdx.x) >> lane_bits;
    const int first = (static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1)) * LS_NORM_RUN;
    const int length = number < ls_rows(&args.dst) ? static_cast<int>(args.dst.ne[0]) : 0;
    const ls_index at = ls_unravel(&args.dst, 1, number);
    const auto row = [&](const ls_view &view) {
        return reinterpret_cast<float *>(ls_row_at(&view, at.i[1], at.i[2], at.i[3]));
    };
    float x[LS_NORM_RUN];
    float gain[LS_NORM_RUN];
    float y[LS_NORM_RUN];
    pdl_wait(ctx);
    load_run<true>(row(args.rows.x), first, length, 0.0F, x);
    load_run<true>(args.rows.gain, first, args.rows.gain ? length : 0, 1.0F, gain);
    load_run<true>(row(args.addend), first, args.addend.data ? length : 0, -0.0F, y);
    float squares = ls_run_squares(x);
    for (int bit = 0; bit < lane_bits; bit++) {
        squares += __shfl_xor_sync(ALL_LANES, squares, 1 << bit);
    }
    const float factor = ls_norm_factor(squares, args.dst.ne[0], args.rows.eps);
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        y[i] += x[i] * factor * gain[i]; /* a GPU's own NaN is the canonical one */
    }
    store_run(first < length, row(args.dst) + first, y);
}

bool has_many_short_rows(const ls_norm_args &args) {
    return args.dst.ne[0] <= WARP * LS_NORM_RUN && ls_rows(&args.dst) >= FEWEST_ROWS && is_in_runs(args.rows.x) &&
           is_in_runs(args.dst) && is_in_runs(args.addend) &&
           reinterpret_cast<uintptr_t>(args.rows.gain) % sizeof(uint4) == 0;
}

int launch_short_norm(const ls_norm_args &args, const ls_launch_config *how) {
    const int lane_bits = lane_bits_for(args.dst.ne[0]);
    return launch<short_norm_kernel>(how, {ls_ceil_div(ls_rows(&args.dst) << lane_bits, THREADS), THREADS}, args,
                                     lane_bits);
}
