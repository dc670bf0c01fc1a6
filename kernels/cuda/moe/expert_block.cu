/* expert_block. The arithmetic is in kernels/numerics/expert_block.h. The router's kernel runs first, and then one
 * persistent kernel routes the tokens and takes all the products.
 * Split   a block on each SM takes a stretch of each product's warp tiles. A stage of its pipeline holds whole rows of a
 *         few tiles. The pipeline runs on from one product into the next, so the down weights arrive while the block
 *         waits for the hidden values of other blocks.
 * Bound   by latency for one token, and for more by memory or by dequantization. */
#include "kernels/cuda/moe/expert_block_consumer.cuh"
#include "kernels/cuda/moe/expert_block_producer.cuh"
#include "kernels/cuda/moe/expert_block_schedule.cuh"

constexpr int THREADS = (PRODUCERS + CONSUMERS) * WARP;

/* What the warps do while the tokens are routed. Cold code runs at a third of its speed, so warps that have time go
 * through the later steps side by side, to warm the instruction cache. Those are the producers whose turn comes last:
 * those after WARMING_CONVERSION take the last products. */
enum producer_task { WARMING_PRODUCER = 3, WARMING_CONVERSION };
enum consumer_task { WARMING_ROUTE = 4, WARMING_DEALER, COPYING, DEALING, FIRST_ROUTING };
static_assert(FIRST_ROUTING + LS_ROUTER_MOST_TOKENS <= CONSUMERS, "a consumer routes a token");

DEVICE void init_shared(const ls_expert_block_args &args, expert_shared &shared, int warp) {
    if (warp < args.memory.stages) {
        shared.pipeline.init_stage(warp, 2 * WARP, CONSUMERS * WARP);
        fence_async_proxy(); /* shows the barriers to TMA */
    }
    const int number = warp - PRODUCERS;
    if (number >= 0 && number < ONE_WAY_BARRIERS && lane_index() == 0) {
        mbarrier_init(shared_address(shared.barriers + number),
                      number == ROUTED ? static_cast<int>(args.route.tokens) * WARP : WARP);
    }
    if (threadIdx.x < sizeof shared.columns_of / LS_VEC16) {
        reinterpret_cast<uint4 *>(shared.columns_of)[threadIdx.x] = {};
    }
    if (threadIdx.x < sizeof shared.zeros / LS_VEC16) {
        reinterpret_cast<uint4 *>(shared.zeros)[threadIdx.x] = {};
    }
}

/* The residual may lie over one of its terms, which all the router's blocks read. So the router leaves it in scratch. */
DEVICE void copy_residual(const ls_expert_block_args &args, const kernel_context &ctx) {
    const int bytes = static_cast<int>(args.route.tokens) * args.products[0].k * sizeof(float);
#pragma unroll 1
    for (int first = blockIdx.x * WARP * LS_VEC16; first < bytes; first += gridDim.x * WARP * LS_VEC16) {
        const int at = first + lane_index() * LS_VEC16;
        uint4 four = {};
        load_if(at < bytes, ctx.scratch + args.residual_at + at, four);
        store_if(at < bytes, reinterpret_cast<char *>(args.residual) + at, four);
    }
}

/* The consumers' tasks before the products. */
DEVICE void start_consumer(const ls_expert_block_args &args, const kernel_context &ctx, expert_shared &shared,
                           int task) {
    const int token = task - FIRST_ROUTING;
    const bool routes = token >= 0 && token < args.route.tokens;
    if (task >= COPYING) {
        pdl_wait(ctx);
        mbarrier_arrive_if(task == COPYING, shared.barrier(WAITED));
    }
    if (routes || (HAS_PDL && task == WARMING_ROUTE)) {
        if (args.route.experts <= FEW_SLOTS * WARP) {
            route_token<FEW_SLOTS>(args, shared, token, routes);
        } else {
            route_token<MANY_SLOTS>(args, shared, token, routes);
        }
    } else if (task == DEALING || (HAS_PDL && task == WARMING_DEALER)) {
        deal_work(args, ctx, shared, task == DEALING);
    } else if (task == COPYING && args.residual) {
        copy_residual(args, ctx);
    }
    pdl_wait(ctx);
    wait_for_work(shared);
    if constexpr (!HAS_PDL) { /* or, on these cards, ptxas takes the warps for diverged from join_team on */
        sync_among<CONSUMERS * WARP>(1);
    }
}

/* Whether the router is still running. A block that had to wait for the router's SM has no time to warm anything. */
DEVICE bool has_time(const expert_shared &shared) {
    __nanosleep(200);
    return !__any_sync(ALL_LANES, mbarrier_test(shared.barrier(WAITED), 0));
}

/* With 72 registers, a block of the weighted sum fits beside it. Other cards' code would spill in its loops. */
#if __CUDA_ARCH__ == 900
constexpr int REGISTERS = 72;
#else
constexpr int REGISTERS = 80;
#endif

static __global__ void __maxnreg__(REGISTERS)
    expert_block_kernel(kernel_context ctx, const __grid_constant__ ls_expert_block_args args) {
    __shared__ expert_shared shared;
    if (!HAS_CP_ASYNC) { /* Turing has too little shared memory, and is never given this kernel */
        __trap();
    }
    const int warp = warp_index();
    init_shared(args, shared, warp);
    __syncthreads();
    const bool consumes = warp >= PRODUCERS;
    if (consumes) {
        start_consumer(args, ctx, shared, warp - PRODUCERS);
    }
    const bool warms = HAS_PDL && !consumes && warp >= WARMING_PRODUCER && has_time(shared);
    const int warmed = warp == WARMING_CONVERSION ? 0 : args.product_count - PRODUCERS + warp;
    if (consumes || (warms && warp >= WARMING_CONVERSION && warmed >= 0)) {
        expert_consumer{args, ctx, shared, consumes ? warp - PRODUCERS : warp, consumes}.take_products(
            consumes ? 0 : warmed, consumes ? args.product_count : warmed + 1, consumes || warp == WARMING_CONVERSION);
    }
    if (warp < args.memory.stages) {
        expert_producer{args, ctx, shared, warp, !warms || warp != WARMING_PRODUCER}.run();
    }
}

int ls_cuda_expert_block(const ls_expert_block_args *args, const ls_launch_config *how) {
    const ls_expert_block_args placed = ls_place_expert_block(args, how->scratch);
    const ls_launch_config next = config_for_next_kernel(how);
    const router_extras extras = {args->addend, reinterpret_cast<float *>(how->scratch + args->residual_at),
                                  static_cast<int>(args->logits_at)};
    if (const int code = launch_router(placed.router, extras, how)) {
        return code;
    }
    return launch<expert_block_kernel>(&next, {how->sm_count, THREADS, args->memory.bytes}, placed);
}
