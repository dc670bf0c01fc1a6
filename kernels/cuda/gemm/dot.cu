/* The products that use no tensor cores. The arithmetic is in kernels/numerics/dot.h.
 * Split   a warp takes one result, unless dot_f32 can go by tiles. */
#include "kernels/cuda/gemm/dot.cuh"

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / WARP;

DEVICE int64_t first_warp_item() {
    return blockIdx.x * WARPS + threadIdx.x / WARP;
}

DEVICE void store(const kernel_context &ctx, const ls_dot_operands &operands, float result) {
    if (!ls_dot_store(operands, result)) {
        ctx.trace->bad_index = ctx.tag;
    }
}

static __device__ __noinline__ ls_dot_operands operands_at(const ls_dot_args &args, int64_t output) {
    return ls_dot_operands_at(&args, output);
}

/* Past the end of the row, zeros. */
template <bool ALIGNED> DEVICE float4 run_at(const char *row, int k, int length) {
    const float *from = reinterpret_cast<const float *>(row) + k;
    if constexpr (ALIGNED) {
        return k < length ? *reinterpret_cast<const float4 *>(from) : float4{};
    }
    return {k < length ? from[0] : 0.0F, k + 1 < length ? from[1] : 0.0F, k + 2 < length ? from[2] : 0.0F,
            k + 3 < length ? from[3] : 0.0F};
}

/* DEPTH runs of each operand are in flight at once. */
template <int DEPTH, bool ALIGNED>
static __global__ void __launch_bounds__(THREADS)
    f32_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args, int64_t outputs) {
    pdl_trigger();
    const int length = static_cast<int>(args.a.ne[0]);
    pdl_wait(ctx);
    for (int64_t output = first_warp_item(); output < outputs; output += gridDim.x * WARPS) {
        const ls_dot_operands operands = operands_at(args, output);
        float sum = 0.0F;
#pragma unroll 1
        for (int first = 0; first < length; first += DEPTH * WARP * LS_DOT_RUN) {
            float4 runs[DEPTH][2];
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                const int k = first + (i * WARP + lane_index()) * LS_DOT_RUN;
                runs[i][0] = run_at<ALIGNED>(operands.a, k, length);
                runs[i][1] = run_at<ALIGNED>(operands.b, k, length);
            }
            scheduling_barrier(length >> 31);
#pragma unroll
            for (const auto &run : runs) {
                sum = add_run(run[0], run[1], sum);
            }
        }
        sum = add_lanes<WARP>(sum) + 0.0F; /* no zero keeps a sign, so padding with zeros changes nothing */
        if (lane_index() == 0) {
            store(ctx, operands, sum);
        }
    }
}

/* An expert router for a few tokens: a warp for each result. It is bound by latency, so it warms the icache. */
static __global__ void __launch_bounds__(THREADS)
    router_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args, int64_t outputs) {
    constexpr int DEPTH = 16;
    pdl_trigger();
    const ls_dot_operands mine = operands_at(args, ls_min(first_warp_item(), outputs - 1));
    for (int at = lane_index() * 128; at < args.a.ne[0] * 4; at += WARP * 128) {
        prefetch_l2(mine.a + at);
    }
    warm_icache_and_run(ctx, true, [&](bool real) {
        const int bytes = real ? static_cast<int>(args.a.ne[0] * sizeof(float)) : 0;
        float sum = 0.0F;
#pragma unroll 1
        for (int first = 0; first == 0 || first < bytes; first += DEPTH * WARP * sizeof(float4)) {
            uint4 runs[DEPTH][2] = {};
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                const int at = first + (i * WARP + lane_index()) * sizeof(float4);
                load_if(at < bytes, mine.a + at, runs[i][0]);
                load_if(at < bytes, mine.b + at, runs[i][1]);
            }
            scheduling_barrier(bytes >> 31);
#pragma unroll
            for (const auto &run : runs) {
                sum = add_run(reinterpret_cast<const float4 &>(run[0]), reinterpret_cast<const float4 &>(run[1]), sum);
            }
        }
        sum = add_lanes<WARP>(sum) + 0.0F;
        store_if(real && lane_index() == 0 && first_warp_item() < outputs, mine.dst, sum);
    });
}

int ls_cuda_dot_f32(const ls_dot_args *args, const ls_launch_config *how) {
    const int64_t outputs = args->dst.ne[0] * ls_rows(&args->dst);
    const grid_shape shape = {blocks_for(outputs, WARPS), THREADS};
    const uintptr_t low = reinterpret_cast<uintptr_t>(args->a.data) | reinterpret_cast<uintptr_t>(args->b.data) |
                          args->a.ne[0] * sizeof(float) | args->b.nb[1] | args->b.nb[2] | args->b.nb[3];
    if (low % sizeof(float4)) {
        return launch<f32_kernel<2, false>>(how, shape, *args, outputs);
    }
    if (outputs / how->sm_count < 32 && !args->experts.ids) {
        return launch<router_kernel>(how, shape, *args, outputs);
    }
    return args->experts.ids || ls_expert_count(&args->experts) > 1
               ? launch<f32_kernel<4, true>>(how, shape, *args, outputs)
               : launch_dot_tiles(*args, how);
}

static __global__ void __launch_bounds__(THREADS)
    exact_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args, int64_t outputs) {
    pdl_trigger();
    pdl_wait(ctx);
    const int lane = static_cast<int>(threadIdx.x) % WARP;
    for (int64_t output = first_warp_item(); output < outputs; output += gridDim.x * WARPS) {
        const ls_dot_operands operands = operands_at(args, output);
        const double per_unit = ls_dot_per_unit(largest_in_warp(ls_dot_walk(&args, operands, lane, WARP, 0).largest));
        const int64_t units = add_lanes<WARP>(ls_dot_walk(&args, operands, lane, WARP, per_unit).units);
        if (lane == 0) {
            store(ctx, operands, ls_dot_result(units, per_unit));
        }
    }
}

int ls_cuda_dot_exact(const ls_dot_args *args, const ls_launch_config *how) {
    const int64_t outputs = args->dst.ne[0] * ls_rows(&args->dst);
    return launch<exact_kernel>(how, {blocks_for(outputs, WARPS), THREADS}, *args, outputs);
}
