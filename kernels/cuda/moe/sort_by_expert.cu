/* The first kernel of a sorted product: a counting sort of its columns by expert.
 * Split   every block counts all the columns, and then places those of its own experts, since one SM is slow to scatter
 *         them all. The order of an expert's columns varies from run to run, and no result depends on it.
 * Gives   the sorted ids, which name the column in each slot, and the expert tiles. */
#include "kernels/cuda/gemm/matmul.cuh"

#include <cub/block/block_scan.cuh>

constexpr int THREADS = 1024;
constexpr int MOST_BLOCKS = 16;
constexpr int BLOCK_COLUMNS = 256; /* fewer are not worth a block */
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

/* The grid's size is a power of two. */
DEVICE bool is_own(int expert) {
    return (expert & (gridDim.x - 1)) == blockIdx.x;
}

struct sorter {
    using scan = cub::BlockScan<int64_t, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;

    const ls_matmul_args &args;
    ls_expert_tile *expert_tiles;
    int32_t *sorted_ids;
    int *next; /* an expert's count, then its next slot */
    scan::TempStorage &storage;

    /* Gives an expert its slots and tiles from `place` on, which has the tile in its high word and the slot in its low. */
    METHOD void lay_out_expert(int expert, int64_t &place) const {
        const int count = next[expert];
        const int slot = static_cast<int>(place);
        ls_expert_tile *expert_tile = expert_tiles + (place >> 32);
#pragma unroll 1
        for (int done = 0; done < count && is_own(expert); done += args.tile.tokens) {
            *expert_tile++ = {expert, slot + done, min(count - done, args.tile.tokens), 0};
        }
        /* The last expert's padding may have no slots. */
#pragma unroll 1
        for (int padding = slot + count; padding % LS_EXPERT_ALIGNMENT && padding < args.sorted_ids && is_own(expert);
             padding++) {
            sorted_ids[padding] = -1;
        }
        place += needs_of(count);
        next[expert] = slot;
    }

    METHOD int64_t needs_of(int count) const {
        return static_cast<int64_t>((count + args.tile.tokens - 1) / args.tile.tokens) << 32 |
               ((count + LS_EXPERT_ALIGNMENT - 1) & -LS_EXPERT_ALIGNMENT);
    }

    /* Marks the slots and the tiles after the last expert's as empty. */
    METHOD void clear_rest(int64_t used) const {
        const int thread = static_cast<int>(blockIdx.x * THREADS + threadIdx.x);
        const int threads = static_cast<int>(gridDim.x * THREADS);
#pragma unroll 1
        for (int slot = static_cast<int>(used) + thread; slot < args.sorted_ids; slot += threads) {
            sorted_ids[slot] = -1;
        }
#pragma unroll 1
        for (int number = static_cast<int>(used >> 32) + thread; number < args.expert_tiles; number += threads) {
            expert_tiles[number] = {};
        }
    }

    METHOD void run() const {
        const int experts = static_cast<int>(ls_expert_count(&args.experts));
        for_each_column(args, [&](int, int expert) { atomicAdd(&next[expert], 1); });
        __syncthreads();
        int64_t needs = 0;
#pragma unroll 1
        for (int expert = static_cast<int>(threadIdx.x); expert < experts; expert += THREADS) {
            needs += needs_of(next[expert]);
        }
        int64_t place = 0;
        int64_t used = 0;
        scan(storage).ExclusiveSum(needs, place, used);
#pragma unroll 1
        for (int expert = static_cast<int>(threadIdx.x); expert < experts; expert += THREADS) {
            lay_out_expert(expert, place);
        }
        clear_rest(used);
        __syncthreads();
        for_each_column(args, [&](int column, int expert) {
            if (is_own(expert)) {
                sorted_ids[atomicAdd(&next[expert], 1)] = column;
            }
        });
    }
};

static __global__ void __launch_bounds__(THREADS)
    sort_by_expert_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args) {
    __shared__ sorter::scan::TempStorage storage;
    __shared__ int next[LS_MOST_EXPERTS];
    pdl_trigger();
    for (int expert = static_cast<int>(threadIdx.x); expert < LS_MOST_EXPERTS; expert += THREADS) {
        next[expert] = 0;
    }
    __syncthreads();
    const sorter sort = {args, reinterpret_cast<ls_expert_tile *>(ctx.scratch + args.expert_tiles_at),
                         reinterpret_cast<int32_t *>(ctx.scratch + args.sorted_ids_at), next, storage};
    pdl_wait(ctx);
    sort.run();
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
    int blocks = 1;
    while (2 * blocks <= ls_min(ls_min(MOST_BLOCKS, how->sm_count), args.tokens / BLOCK_COLUMNS)) {
        blocks *= 2;
    }
    return launch<sort_by_expert_kernel>(how, {blocks, THREADS}, args);
}
