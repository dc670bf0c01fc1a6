/* route. The arithmetic is in kernels/numerics/route.h.
 * Split   a warp for each token, with the token's scores in shared memory.
 * Bound   by latency: one trip to memory, then a warp-wide minimum for each expert chosen. */
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/router.cuh"

constexpr int MOST_THREADS = LS_ROUTE_ONE_BLOCK * WARP;
static_assert(LS_WARP_MEMBERS == WARP, "a token's team is a warp");

static __global__ void __launch_bounds__(MOST_THREADS)
    route_kernel(kernel_context ctx, const __grid_constant__ ls_route_args args) {
    extern __shared__ float rooms[];
    pdl_trigger();
    const ls_team warp = {lane_index(), WARP};
    const int own = warp_index();
    const int64_t token = static_cast<int64_t>(blockIdx.x) * ls_route_block_tokens(&args) + own;
    const ls_route_room room = ls_route_room_at(&args, rooms, own);
    /* Warming the icache routes whatever shared memory holds. It would read the offsets and preferences too early, so
     * it is skipped when there are any. */
    warm_icache_and_run(ctx, gridDim.x == 1 && !args.offsets && !args.preferences, [&](bool real) {
        if (token < args.tokens) {
            if (real) {
                ls_route_fetch(&args, token, room, warp);
            }
            ls_route_score(&args, room, warp);
        }
        __syncthreads(); /* shows each lane the others' scores, and ends the block's reading of the logits */
        if (token < args.tokens) {
            ls_route_choose(&args, real ? token : -1, room, warp);
        }
    });
}

int ls_cuda_route(const ls_route_args *args, const ls_launch_config *how) {
    const int tokens = ls_route_block_tokens(args);
    const int shared_bytes = tokens * ls_route_words(args) * static_cast<int>(sizeof(float));
    return launch<route_kernel>(how, {ls_ceil_div(args->tokens, tokens), tokens * WARP, shared_bytes}, *args);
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

int ls_cuda_router([[maybe_unused]] const ls_router_args *args, [[maybe_unused]] const ls_launch_config *how) {
#ifdef LS_WITH_HOPPER
    return launch_router_sm90(*args, how);
#else
    return cudaErrorInvalidValue;
#endif
}
