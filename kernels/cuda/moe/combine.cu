/* moe_combine, the weighted sum of the experts' outputs. The arithmetic is in kernels/numerics/route.h.
 * Split   a thread for each element.
 * Bound   by latency for a few tokens, so a thread issues all its loads at once. */
#include "kernels/cuda/moe/expert_bias.cuh"

constexpr int THREADS = 128;

template <bool BIASED>
static __global__ void __launch_bounds__(THREADS)
    moe_combine_kernel(kernel_context ctx, const __grid_constant__ ls_moe_combine_args args) {
    constexpr int BATCH = BIASED ? 4 : 8; /* experts at a time */
    pdl_trigger();
    int64_t token = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x;
    const int64_t i = ls_peel(&token, args.dst.ne[0]);
    const char *outputs = reinterpret_cast<const char *>(ls_float_at(&args.experts, i, 0, token, 0));
    const char *weights = reinterpret_cast<const char *>(ls_float_at(&args.weights, 0, 0, token, 0));
    const float *addends[] = {ls_float_at(&args.addends[0], i, token, 0, 0),
                              ls_float_at(&args.addends[1], i, token, 0, 0)};
    float *dst = ls_float_at(&args.dst, i, token, 0, 0);
    const bool is_small = gridDim.x <= 256;
    if (BIASED && is_small && token < args.dst.ne[1] && lane_index() < args.experts.ne[1]) {
        prefetch_bias(args.bias, ls_id_at(&args.bias.experts, lane_index(), token), args.dst.ne[0], i);
    }
    warm_icache_and_run(ctx, is_small, [&](bool real) {
        const bool exists = real && token < args.dst.ne[1];
        const int count = exists ? static_cast<int>(args.experts.ne[1]) : 0;
        const float last[] = {load_if(exists && args.addends[0].data, addends[0], -0.0F),
                              load_if(exists && args.addends[1].data, addends[1], -0.0F)};
        float sum = -0.0F;
#pragma unroll 1
        for (int first = 0; first == 0 || first < count; first += BATCH) {
            float x[BATCH], w[BATCH];
            int32_t ids[BATCH];
#pragma unroll
            for (int n = 0; n < BATCH; n++) { /* past the last, a term is -0 */
                const int expert = first + n;
                x[n] = load_if(expert < count, reinterpret_cast<const float *>(outputs + expert * args.experts.nb[1]),
                               -0.0F);
                w[n] = load_if(expert < count, reinterpret_cast<const float *>(weights + expert * args.weights.nb[1]),
                               1.0F);
                ids[n] = BIASED ? load_if(expert < count, ls_id_at(&args.bias.experts, expert, token), 0) : 0;
            }
            bool valid = true;
#pragma unroll
            for (int n = 0; BIASED && n < BATCH; n++) {
                const ls_bias_row bias = ls_bias_row_for(&args.bias, ids[n], args.dst.ne[0]);
                x[n] += load_if(first + n < count && bias.row, bias.row + i, bias.otherwise);
                valid &= bias.valid;
            }
            if (!valid) {
                ctx.trace->bad_index = ctx.tag;
            }
#pragma unroll
            for (int n = 0; n < BATCH; n++) {
                sum += x[n] * w[n];
            }
        }
        store_if(exists, dst, sum + last[0] + last[1]); /* a GPU's own NaN is the canonical one */
    });
}

int ls_cuda_moe_combine(const ls_moe_combine_args *args, const ls_launch_config *how) {
    const grid_shape shape = {ls_ceil_div(ls_moe_combine_items(args), THREADS), THREADS};
    return args->bias.table ? launch<moe_combine_kernel<true>>(how, shape, *args)
                            : launch<moe_combine_kernel<false>>(how, shape, *args);
}

int ls_cuda_late_moe_combine(const ls_moe_combine_args *args, const ls_launch_config *how) {
    ls_moe_combine_args combine = *args;
    const ls_place_args copy = ls_set_aside(&combine.weights, how->scratch);
    const ls_launch_config next = config_for_next_kernel(how);
    if (const int code = ls_cuda_place(&copy, how)) {
        return code;
    }
    return ls_cuda_moe_combine(&combine, &next);
}
