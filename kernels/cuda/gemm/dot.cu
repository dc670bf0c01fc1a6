/* dot_f32. The arithmetic is in kernels/numerics/dot.h.
 * Split   a warp takes one result, unless the product can go by tiles. */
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

/* Loads the four floats from byte `at` of a row. Those past the row's `bytes` are left as they are. */
template <bool ALIGNED> DEVICE void load_dot_run(const char *row, int at, int bytes, uint4 &run) {
    if constexpr (ALIGNED) {
        load_if(at < bytes, row + at, run);
    } else {
        const auto word = [&](int offset, uint32_t old) -> uint32_t {
            return load_if(at + offset < bytes, reinterpret_cast<const int32_t *>(row + at + offset), old);
        };
        run = {word(0, run.x), word(4, run.y), word(8, run.z), word(12, run.w)};
    }
}

/* A warp's dot product of two rows, with DEPTH runs of each in flight. With no bytes it takes the same path, and
 * touches no memory. */
template <int DEPTH, bool ALIGNED> DEVICE float warp_dot(const ls_dot_operands &operands, int bytes) {
    float sum = 0.0F;
#pragma unroll 1
    for (int first = 0; first == 0 || first < bytes; first += DEPTH * WARP * sizeof(float4)) {
        uint4 runs[DEPTH][2] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            const int at = first + (i * WARP + lane_index()) * sizeof(float4);
            load_dot_run<ALIGNED>(operands.a, at, bytes, runs[i][0]);
            load_dot_run<ALIGNED>(operands.b, at, bytes, runs[i][1]);
        }
        scheduling_barrier(bytes >> 31);
#pragma unroll
        for (const auto &run : runs) {
            sum = add_run(reinterpret_cast<const float4 &>(run[0]), reinterpret_cast<const float4 &>(run[1]), sum);
        }
    }
    return add_lanes<WARP>(sum) + 0.0F; /* no zero keeps a sign, so padding with zeros changes nothing */
}

template <int DEPTH, bool ALIGNED>
static __global__ void __launch_bounds__(THREADS)
    f32_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args, int64_t outputs) {
    pdl_trigger();
    const int bytes = static_cast<int>(args.a.ne[0] * sizeof(float));
    pdl_wait(ctx);
    for (int64_t output = first_warp_item(); output < outputs; output += gridDim.x * WARPS) {
        const ls_dot_operands operands = operands_at(args, output);
        const float sum = warp_dot<DEPTH, ALIGNED>(operands, bytes);
        if (lane_index() == 0) {
            store(ctx, operands, sum);
        }
    }
}

/* An expert router for a few tokens. It is bound by latency, so before pdl_wait it finds its operands, prefetches its
 * weights and warms the icache. A product with expert ids cannot do that. */
static __global__ void __launch_bounds__(THREADS)
    router_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args, int64_t outputs) {
    pdl_trigger();
    const ls_dot_operands mine = operands_at(args, ls_min(first_warp_item(), outputs - 1));
    for (int at = lane_index() * 128; at < args.a.ne[0] * 4; at += WARP * 128) {
        prefetch_l2(mine.a + at);
    }
    warm_icache_and_run(ctx, true, [&](bool real) {
        const float sum = warp_dot<16, true>(mine, real ? static_cast<int>(args.a.ne[0] * sizeof(float)) : 0);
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
