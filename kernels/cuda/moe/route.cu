/* route. The arithmetic is in kernels/numerics/route.h.
 * Split   a warp for each token, with the token's scores in registers.
 * Bound   by latency: one trip to memory, then a warp-wide minimum for each expert chosen. */
#include "kernels/cuda/moe/route.cuh"

constexpr int MOST_THREADS = LS_ROUTE_ONE_BLOCK * WARP;
static_assert(LS_WARP_MEMBERS == WARP, "a token's team is a warp");

template <int SLOTS>
static __global__ void __launch_bounds__(MOST_THREADS)
    route_kernel(kernel_context ctx, const __grid_constant__ ls_route_args args) {
    pdl_trigger();
    const int64_t token = static_cast<int64_t>(blockIdx.x) * ls_route_block_tokens(&args) + warp_index();
    warm_icache_and_run(ctx, gridDim.x == 1, [&](bool real) {
        const bool exists = real && token < args.tokens;
        ls_route_share own;
        ls_route_score(&args, exists ? args.logits + token * args.experts : nullptr, SLOTS, lane_index(), &own);
        __syncthreads(); /* ends the block's reading of the logits */
        ls_route_weigh(&args, exists ? token : -1, lane_index(), true, choose_experts<SLOTS>(args.used, own));
    });
}

int ls_cuda_route(const ls_route_args *args, const ls_launch_config *how) {
    const int tokens = ls_route_block_tokens(args);
    const grid_shape shape = {ls_ceil_div(args->tokens, tokens), tokens * WARP};
    return args->experts <= FEW_SLOTS * WARP ? launch<route_kernel<FEW_SLOTS>>(how, shape, *args)
                                             : launch<route_kernel<MANY_SLOTS>>(how, shape, *args);
}

int ls_cuda_late_route(const ls_route_args *args, const ls_launch_config *how) {
    ls_route_args route = *args;
    const ls_place_args copy = ls_set_logits_aside(&route, how->scratch);
    const ls_launch_config next = config_for_next_kernel(how);
    if (const int code = ls_cuda_place(&copy, how)) {
        return code;
    }
    return ls_cuda_route(&route, &next);
}
