/* The first kernel of a sorted product: a counting sort of its columns by expert.
 * Split   one block. The order of an expert's columns varies from run to run, and no result depends on it.
 * Gives   the sorted ids, which name the column in each slot, and the expert tiles. */
#include "kernels/cuda/gemm/matmul.cuh"

#include <cub/block/block_scan.cuh>

constexpr int THREADS = 1024;
constexpr int DEALING_THREADS = 128;

/* Calls visit(column, expert) for this thread's columns. Their ids are loaded in batches. */
template <typename Visitor> DEVICE void for_each_column(const ls_matmul_args &args, Visitor visit) {
    constexpr int BATCH = 4;
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x); first < args.tokens; first += BATCH * THREADS) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const unsigned column = min(first + i * THREADS, args.tokens - 1);
            const unsigned top_k = static_cast<unsigned>(args.experts.ne[0]);
            experts[i] = args.experts.ids ? *ls_id_at(&args.experts, column % top_k, column / top_k)
                                          : locate_column(args, column).expert;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * THREADS < args.tokens) {
                visit(first + i * THREADS, ls_is_expert(&args.experts, experts[i]) ? experts[i] : 0);
            }
        }
    }
}

static __global__ void __launch_bounds__(THREADS)
    sort_by_expert_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args) {
    using scan = cub::BlockScan<int64_t, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ scan::TempStorage storage;
    __shared__ int next[LS_MOST_EXPERTS]; /* an expert's count, then its next slot */
    ls_expert_tile *expert_tiles = reinterpret_cast<ls_expert_tile *>(ctx.scratch + args.expert_tiles_at);
    int32_t *sorted_ids = reinterpret_cast<int32_t *>(ctx.scratch + args.sorted_ids_at);
    const int thread = static_cast<int>(threadIdx.x);
    const int tokens = args.tile.tokens;
    pdl_trigger();
    for (int expert = thread; expert < LS_MOST_EXPERTS; expert += THREADS) {
        next[expert] = 0;
    }
    __syncthreads();
    pdl_wait(ctx);
    for (int slot = thread; slot < args.sorted_ids; slot += THREADS) {
        sorted_ids[slot] = -1;
    }
    for_each_column(args, [&](int, int expert) { atomicAdd(&next[expert], 1); });
    __syncthreads();
    int64_t mine = 0; /* expert tiles in the high word, slots in the low */
#pragma unroll 1
    for (int expert = thread; expert < ls_expert_count(&args.experts); expert += THREADS) {
        mine += static_cast<int64_t>((next[expert] + tokens - 1) / tokens) << 32 |
                ls_round_up(next[expert], LS_EXPERT_ALIGNMENT);
    }
    int64_t before = 0;
    int64_t all = 0;
    scan(storage).ExclusiveSum(mine, before, all);
    ls_expert_tile *expert_tile = expert_tiles + (before >> 32);
    int slot = static_cast<int>(before);
#pragma unroll 1
    for (int expert = thread; expert < ls_expert_count(&args.experts); expert += THREADS) {
        const int count = next[expert];
#pragma unroll 1
        for (int done = 0; done < count; done += tokens) {
            *expert_tile++ = {expert, slot + done, min(count - done, tokens), 0};
        }
        next[expert] = slot;
        slot += static_cast<int>(ls_round_up(count, LS_EXPERT_ALIGNMENT));
    }
    for (int number = static_cast<int>(all >> 32) + thread; number < args.expert_tiles; number += THREADS) {
        expert_tiles[number] = {};
    }
    __syncthreads();
    for_each_column(args, [&](int column, int expert) { sorted_ids[atomicAdd(&next[expert], 1)] = column; });
}

/* Without ids, a stack's matrices take equal runs of columns in turn. A thread writes one slot and one expert tile. */
static __global__ void __launch_bounds__(DEALING_THREADS)
    deal_columns_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args, int matrices) {
    pdl_trigger();
    const int own = static_cast<int>(blockIdx.x * DEALING_THREADS + threadIdx.x);
    const int run = args.tokens / matrices;
    const int pitch = static_cast<int>(ls_round_up(run, LS_EXPERT_ALIGNMENT));
    const int tiles = (run + args.tile.tokens - 1) / args.tile.tokens;
    const int done = own % tiles * args.tile.tokens;
    const int column = own / pitch < matrices && own % pitch < run ? own / pitch * run + own % pitch : -1;
    const ls_expert_tile tile = own / tiles < matrices ? ls_expert_tile{own / tiles, own / tiles * pitch + done,
                                                                        min(run - done, args.tile.tokens), 0}
                                                       : ls_expert_tile{};
    pdl_wait(ctx);
    if (own < args.sorted_ids) {
        reinterpret_cast<int32_t *>(ctx.scratch + args.sorted_ids_at)[own] = column;
    }
    if (own < args.expert_tiles) {
        reinterpret_cast<ls_expert_tile *>(ctx.scratch + args.expert_tiles_at)[own] = tile;
    }
}

int launch_sort_by_expert(const ls_matmul_args &args, const ls_launch_config *how) {
    const ls_experts &experts = args.experts;
    if (!experts.ids && experts.stacks[1] == experts.ne[2] && experts.ne[1] % experts.stacks[0] == 0) {
        const int64_t blocks = ls_ceil_div(ls_max(args.sorted_ids, args.expert_tiles), DEALING_THREADS);
        return launch<deal_columns_kernel>(how, {blocks, DEALING_THREADS}, args,
                                           static_cast<int>(ls_expert_count(&experts)));
    }
    return launch<sort_by_expert_kernel>(how, {1, THREADS}, args);
}
