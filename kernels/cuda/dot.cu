/* The products that use no tensor cores. The arithmetic is in kernels/numerics/dot.h.
 * Split   dot_f32: a warp takes 4 weight rows for 8 tokens. dot_exact: a warp takes one output. */
#include "kernels/cuda/rows.cuh"

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / WARP;
constexpr int ROWS = 4;
constexpr int TOKENS = 8;
static_assert(LS_DOT_LANES == WARP && ROWS * TOKENS == WARP, "a lane is a thread, and stores one result");

DEVICE int64_t first_warp_item() {
    return blockIdx.x * WARPS + threadIdx.x / WARP;
}

static __global__ void __launch_bounds__(THREADS)
    f32_kernel(ticket job, const __grid_constant__ ls_dot_args args, int64_t tiles) {
    admit_next_kernel();
    await_earlier_kernels(job);
    const int lane = static_cast<int>(threadIdx.x) % WARP;
    const int64_t rows = args.dst.ne[0];
    const int64_t tokens = ls_rows(&args.dst);
    for (int64_t tile = first_warp_item(); tile < tiles; tile += gridDim.x * WARPS) {
        int64_t rest = tile;
        const int64_t token = ls_peel(&rest, ls_ceil_div(tokens, TOKENS)) * TOKENS;
        const int64_t row = rest * ROWS;
        const float *a[ROWS];
        const float *b[TOKENS];
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            a[i % ROWS] =
                reinterpret_cast<const float *>(ls_row_at(&args.a, ls_min(row + i % ROWS, rows - 1), 0, 0));
            b[i] = reinterpret_cast<const float *>(ls_row(&args.b, ls_min(token + i, tokens - 1)));
        }
        float sums[WARP] = {};
#pragma unroll 4
        for (int k = lane; k < args.a.ne[0]; k += WARP) {
#pragma unroll
            for (int i = 0; i < WARP; i++) {
                sums[i] = fmaf(a[i % ROWS][k], b[i / ROWS][k], sums[i]);
            }
        }
        float mine = 0.0F;
#pragma unroll
        for (int i = 0; i < WARP; i++) {
            const float sum = sum_in_pairs(sums[i]);
            mine = i == lane ? sum : mine;
        }
        if (row + lane % ROWS < rows && token + lane / ROWS < tokens) {
            reinterpret_cast<float *>(ls_row(&args.dst, token + lane / ROWS))[row + lane % ROWS] =
                ls_canonical(mine);
        }
    }
}

int ls_cuda_dot_f32(const ls_dot_args *args, const ls_launch *how) {
    const int64_t tiles = ls_ceil_div(args->dst.ne[0], ROWS) * ls_ceil_div(ls_rows(&args->dst), TOKENS);
    return launch<f32_kernel>(how, {blocks_for(tiles, WARPS), THREADS}, *args, tiles);
}

static __global__ void __launch_bounds__(THREADS)
    exact_kernel(ticket job, const __grid_constant__ ls_dot_args args, int64_t outputs) {
    admit_next_kernel();
    await_earlier_kernels(job);
    const int lane = static_cast<int>(threadIdx.x) % WARP;
    for (int64_t output = first_warp_item(); output < outputs; output += gridDim.x * WARPS) {
        const ls_dot_operands operands = ls_dot_operands_at(&args, output);
        const double per_unit = ls_dot_per_unit(
            __reduce_max_sync(ALL_LANES, ls_dot_walk(&args, operands, lane, WARP, 0).largest));
        int64_t units = ls_dot_walk(&args, operands, lane, WARP, per_unit).units;
        for (int distance = 1; distance < WARP; distance *= 2) {
            units += __shfl_xor_sync(ALL_LANES, units, distance);
        }
        if (lane == 0) {
            *operands.dst = ls_dot_result(units, per_unit);
        }
    }
}

int ls_cuda_dot_exact(const ls_dot_args *args, const ls_launch *how) {
    const int64_t outputs = args->dst.ne[0] * ls_rows(&args->dst);
    return launch<exact_kernel>(how, {blocks_for(outputs, WARPS), THREADS}, *args, outputs);
}
