/* biased_unit. The arithmetic is in kernels/numerics/expert_bias.h.
 * Split   a thread for each four elements.
 * Bound   by latency for a few tokens, and else by memory. */
#include "kernels/cuda/moe/expert_bias.cuh"

constexpr int THREADS = 128;
constexpr int RUN = 4;

static __global__ void __launch_bounds__(THREADS)
    biased_unit_kernel(kernel_context ctx, const __grid_constant__ ls_biased_unit_args args, int64_t items) {
    pdl_trigger();
    const int64_t own = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    const int64_t item = ls_min(own, items - 1);
    int64_t token = item;
    const int64_t first = ls_peel(&token, args.length / RUN) * RUN;
    const int64_t choice = ls_peel(&token, args.biases[0].experts.ne[0]);
    const int32_t *id_at = ls_id_at(&args.biases[0].experts, choice, token);
    const bool is_small = gridDim.x <= 256;
    for (int i = 0; i < 2 && is_small; i++) {
        prefetch_bias(args.biases[i], id_at, args.length, first);
    }
    warm_icache_and_run(ctx, is_small, [&](bool real) {
        const bool exists = real && own < items;
        const int32_t id = load_if(exists, id_at, 0);
        float x[2][RUN] = {}, bias[2][RUN];
        load_if(exists, args.gate + item * RUN, reinterpret_cast<uint4 &>(x[0]));
        load_if(exists, args.up + item * RUN, reinterpret_cast<uint4 &>(x[1]));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const ls_bias_row found = ls_bias_row_for(&args.biases[i], id, args.length);
            bias[i][0] = bias[i][1] = bias[i][2] = bias[i][3] = found.otherwise;
            load_if(exists && found.row, found.row + first, reinterpret_cast<uint4 &>(bias[i]));
            if (!found.valid) {
                ctx.trace->bad_index = ctx.tag;
            }
        }
        const auto result = [&](int i) {
            return ls_bits(ls_biased_unit(&args, x[0][i] + bias[0][i], x[1][i] + bias[1][i]));
        };
        store_if(exists, args.dst + item * RUN, uint4{result(0), result(1), result(2), result(3)});
    });
}

int ls_cuda_biased_unit(const ls_biased_unit_args *args, const ls_launch_config *how) {
    const int64_t items = args->length / RUN * args->biases[0].experts.ne[0] * args->biases[0].experts.ne[1];
    return launch<biased_unit_kernel>(how, {ls_ceil_div(items, THREADS), THREADS}, *args, items);
}
