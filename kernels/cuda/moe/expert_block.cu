/* expert_block. The arithmetic is in kernels/numerics/expert_block.h. The router's kernel runs first, and then one
 * persistent kernel routes the tokens and takes all the products.
 * Split   a block on each SM takes a stretch of each product's warp tiles. A stage of its pipeline holds whole rows of a
 *         few tiles. The pipeline runs on from one product into the next, so the down weights arrive while the block
 *         waits for the hidden values of other blocks.
 * Bound   by latency for one token, and for more by memory or by dequantization. */
#include "kernels/cuda/moe/expert_block_consumer.cuh"
#include "kernels/cuda/moe/expert_block_producer.cuh"
#include "kernels/cuda/moe/expert_block_schedule.cuh"

#include <stdio.h>
#include <stdlib.h>

constexpr int THREADS = (PRODUCERS + CONSUMERS) * WARP;

/* What the warps do while the tokens are routed. Cold code runs at a third of its speed, so warps that have time go
 * through the later steps side by side, to warm the instruction cache. Those are the producers whose turn comes last:
 * from the last down they take the last products. */
enum producer_task { WARMING_PRODUCER = 3, WARMING_CONVERSION, FIRST_WARMING_PRODUCT };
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

/* With 72 registers, a block of the weighted sum fits beside it. Only Hopper's code has no spill then. */
#if __CUDA_ARCH__ == 900
constexpr int REGISTERS = 72;
#else
constexpr int REGISTERS = 80;
#endif

static __global__ void __maxnreg__(REGISTERS)
    expert_block_kernel(kernel_context ctx, const __grid_constant__ ls_expert_block_args args, int flags,
                        unsigned *stamps) {
    __shared__ expert_shared shared;
    if (!HAS_CP_ASYNC) { /* Turing has too little shared memory, and is never given this kernel */
        __trap();
    }
    const int warp = warp_index();
    if (threadIdx.x < 32) {
        shared.stamps[threadIdx.x] = threadIdx.x ? 0 : clock();
    }
    init_shared(args, shared, warp);
    __syncthreads();
    const int task = warp - PRODUCERS;
    if (task >= 0) {
        const bool routes = task >= FIRST_ROUTING && task < FIRST_ROUTING + args.route.tokens;
        const bool warms = HAS_PDL && !(flags & 4);
        if (task >= COPYING) {
            STAMP(task == DEALING, 7);
            pdl_wait(ctx);
            STAMP(task == DEALING, 1);
            mbarrier_arrive_if(task == COPYING, shared.barrier(WAITED));
        }
        if (routes || (warms && task == WARMING_ROUTE)) {
            args.route.experts <= FEW_SLOTS *WARP
                ? route_token<FEW_SLOTS>(args, shared, task - FIRST_ROUTING, routes, flags)
                : route_token<MANY_SLOTS>(args, shared, task - FIRST_ROUTING, routes, flags);
        } else if (task == DEALING || (warms && task == WARMING_DEALER)) {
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
    bool is_early = HAS_PDL && task < 0 && warp >= WARMING_PRODUCER;
    if (is_early && !(flags & 128)) {
        __nanosleep(200);
        is_early = !__any_sync(ALL_LANES, mbarrier_test(shared.barrier(WAITED), 0));
    }
    const int warmed = warp == WARMING_CONVERSION ? 0 : args.product_count - PRODUCERS + warp;
    if (task >= 0 || (is_early && !(flags & 2) && warp >= WARMING_CONVERSION && warmed >= 0)) {
        const bool real = task >= 0;
        expert_consumer{args, ctx, shared, real ? task : warp, real, flags}.take_products(
            real ? 0 : warmed, real ? args.product_count : warmed + 1, real || warp == WARMING_CONVERSION);
        STAMP(warp == 7, 6);
    }
    if (warp < args.memory.stages) {
        expert_producer{args, ctx, shared, warp, flags, !is_early || flags & 1 || warp != WARMING_PRODUCER}.run();
    }
    if (stamps) {
        __syncthreads();
        if (threadIdx.x < 32) {
            stamps[blockIdx.x * 32 + threadIdx.x] = shared.stamps[threadIdx.x];
        }
    }
}

static unsigned *all_stamps;
static int stamped_blocks;

static void print_stamps() {
    static const char *const names[] = {"start", "waited", "routed", "team", "dealt", "issued", "warm", "prewait"};
    for (int kind = 0; kind < 16; kind++) {
        const unsigned *stamps = all_stamps + kind * 32 * 512;
        if (!stamps[1]) {
            continue;
        }
        fprintf(stderr, "tokens %d kind %d (min/mean/max ns after the wait):", kind / 2 + 1, kind % 2);
        for (int i = 0; i < 28; i++) {
            int low = 1 << 30, high = -low, sum = 0, count = 0;
            for (int b = 0; b < stamped_blocks; b++) {
                if (stamps[b * 32 + i] && stamps[b * 32 + 1]) {
                    const int t = static_cast<int>(static_cast<int>(stamps[b * 32 + i] - stamps[b * 32 + 1]) / 1.98);
                    low = t < low ? t : low, high = t > high ? t : high, sum += t, count++;
                }
            }
            static const char *const steps[] = {"x", "conv", "full", "done"};
            if (count && i != 1) {
                fprintf(stderr, " %s%.0d %d/%d/%d",
                        i < 8    ? names[i]
                        : i < 24 ? steps[i % 4]
                                 : "stored",
                        i < 8    ? 0
                        : i < 24 ? i / 4 - 1
                                 : i - 23,
                        low, sum / count, high);
            }
        }
        fprintf(stderr, "\n");
    }
}

int ls_cuda_expert_block(const ls_expert_block_args *args, const ls_launch_config *how) {
    const ls_expert_block_args placed = ls_place_expert_block(args, how->scratch);
    const ls_launch_config next = config_for_next_kernel(how);
    const router_extras extras = {args->addend, reinterpret_cast<float *>(how->scratch + args->residual_at),
                                  static_cast<int>(args->logits_at), !!getenv("LSX_COLD")};
    if (const int code = launch_router(placed.router, extras, how)) {
        return code;
    }
    const int blocks = getenv("LSX_GRID") ? atoi(getenv("LSX_GRID")) : how->sm_count;
    if (getenv("LSX_STAMP") && !all_stamps) {
        cudaHostAlloc(reinterpret_cast<void **>(&all_stamps), 16 * 32 * 512 * 4, cudaHostAllocMapped);
        memset(all_stamps, 0, 16 * 32 * 512 * 4);
        stamped_blocks = blocks;
        atexit(print_stamps);
    }
    const int type = args->products[args->product_count - 1].type;
    const int kind = (static_cast<int>(args->route.tokens) - 1) * 2 + (type == LS_Q6_K || type == LS_Q8_0);
    return launch<expert_block_kernel>(&next, {blocks, THREADS, args->memory.bytes}, placed,
                                       getenv("LSX_BLOCK") ? atoi(getenv("LSX_BLOCK")) : 0,
                                       all_stamps ? all_stamps + kind * 32 * 512 : nullptr);
}
