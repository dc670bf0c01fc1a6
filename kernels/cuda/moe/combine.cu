/* moe_combine, the weighted sum of the experts' outputs. The arithmetic is in kernels/numerics/route.h.
 * Split   a thread for each element.
 * Bound   by latency for a few tokens, so a thread issues all its loads at once. */
#include "kernels/cuda/common/launch.cuh"

constexpr int THREADS = 128;
constexpr int BATCH = 8;

static __global__ void __launch_bounds__(THREADS)
    moe_combine_kernel(kernel_context ctx, const __grid_constant__ ls_moe_combine_args args) {
    pdl_trigger();
    int64_t token = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x;
    const int64_t i = ls_peel(&token, args.dst.ne[0]);
    const char *outputs = reinterpret_cast<const char *>(ls_float_at(&args.experts, i, 0, token, 0));
    const char *weights = reinterpret_cast<const char *>(ls_float_at(&args.weights, 0, 0, token, 0));
    const float *addend = ls_float_at(&args.addend, i, token, 0, 0);
    float *dst = ls_float_at(&args.dst, i, token, 0, 0);
    warm_icache_and_run(ctx, gridDim.x <= 256, [&](bool real) {
        const bool exists = real && token < args.dst.ne[1];
        const int count = exists ? static_cast<int>(args.experts.ne[1]) : 0;
        const float last = load_if(exists && args.addend.data, addend, -0.0F);
        float sum = -0.0F;
#pragma unroll 1
        for (int first = 0; first == 0 || first < count; first += BATCH) {
            float x[BATCH], w[BATCH];
#pragma unroll
            for (int n = 0; n < BATCH; n++) { /* past the last, a term is -0 */
                const int expert = first + n;
                x[n] = load_if(expert < count, reinterpret_cast<const float *>(outputs + expert * args.experts.nb[1]),
                               -0.0F);
                w[n] = load_if(expert < count, reinterpret_cast<const float *>(weights + expert * args.weights.nb[1]),
                               1.0F);
            }
#pragma unroll
            for (int n = 0; n < BATCH; n++) {
                sum += x[n] * w[n];
            }
        }
        store_if(exists, dst, sum + last); /* a GPU's own NaN is the canonical one */
    });
}

int ls_cuda_moe_combine(const ls_moe_combine_args *args, const ls_launch_config *how) {
    return launch<moe_combine_kernel>(how, {ls_ceil_div(ls_moe_combine_items(args), THREADS), THREADS}, *args);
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
