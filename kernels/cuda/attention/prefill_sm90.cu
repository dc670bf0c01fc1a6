/* Prefill attention on Hopper, for 64 query rows at a time. It reads the cache that prefill_pack_sm90.cu has packed.
 * Split   a block takes a tile of query rows and every splits-th tile of keys. It first lists the tiles that the block
 *         mask does not hide. A turn is one tile of that list.
 * Bound   by computing the softmax weights. With few keys it is bound by the cold instruction cache, so the code that
 *         runs is kept short.
 *
 *   producers              pipelines       consumers
 *   the first      +--TMA-> keys   ------> warpgroups 0 and 1, with 32 rows each: Q.K with wgmma, softmax
 *   two warps of   |                            |
 *   warpgroup 2 ---+        limbs  <------------+  the weights, as bytes
 *                  |          |
 *                  |          +----------> warpgroup 2: P.V with wgmma, for values 0 to 63
 *                  +--TMA-> values ------> warpgroup 3: the same for values 64 to 127
 *
 * prefill_scores.cuh has the first two warpgroups, and prefill_pv.cuh the others. */
#include "kernels/cuda/attention/prefill_packed.cuh"
#include "kernels/cuda/attention/prefill_pv.cuh"
#include "kernels/cuda/attention/prefill_scores.cuh"
#include "kernels/cuda/attention/queries.cuh"

constexpr int THREADS = SCORERS + PV_THREADS;
constexpr int SCORER_REGISTERS = 96;
constexpr int PV_REGISTERS = 160;

using prefill_query = query_converter<ROWS, THREADS / ROWS>;

/* Fills in the rows' addresses, and returns this thread's query. It reads no tensor, so it may run before pdl_wait. A
 * row past the last repeats that one, and is not stored. */
DEVICE const float *describe_rows(const prefill_block &block, ls_query_tile tile, int rows) {
    prefill_shared &shared = block.shared;
    const int row = prefill_query::row();
    const ls_query query = ls_query_at(&block.args, tile, min(row, rows - 1));
    if (prefill_query::vec16_of(0) == 0) {
        shared.heads[row] = query.head;
        shared.masks[row] = query.mask;
        shared.results[row].dst = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&block.args, query.head);
    }
    return query.q;
}

/* Each thread adds one tile to the list, unless it is hidden. The loads of the first tiles start at once. The list is in
 * order, so that the blocks of a head want the same tiles at the same time, and L2 serves all but the first. */
DEVICE void list_tile(const prefill_block &block, const block_mask *block_masks, int split) {
    static_assert(THREADS * KEYS >= LS_ATTENTION_SPLIT_KEYS, "no split has more tiles");
    const int tile = split + static_cast<int>(threadIdx.x) * block.args.splits;
    const block_mask found = tile < block.layout.tiles ? block_masks[tile] : TILE_HIDDEN;
    const uint32_t visible = __ballot_sync(ALL_LANES, found != TILE_HIDDEN);
    const int lane = lane_index();
    const int warp = static_cast<int>(threadIdx.x) / WARP;
    block.shared.counts[warp] = __popc(visible);
    __syncthreads();
    const int turn = __reduce_add_sync(ALL_LANES, lane < warp ? block.shared.counts[lane] : 0) +
                     __popc(visible & ((1U << lane) - 1));
    if (threadIdx.x == THREADS - 1) {
        block.shared.count = turn + (found != TILE_HIDDEN);
    }
    if (found == TILE_HIDDEN) {
        return;
    }
    const int listed = tile * 2 + (found == TILE_UNEVEN);
    block.shared.tiles[turn] = listed;
    if (turn < block.layout.key_stages) {
        block.bring_keys(listed, turn);
    }
    if (turn < STAGES) {
        block.bring_values(listed, turn);
    }
}

/* The scorers complete the rows' records while the last P.V runs. `first` is where a split leaves its first row. */
DEVICE void score(const prefill_block &block, int count, int rows, char *first, int pitch) {
    prefill_scorer scorer{block};
    const ls_split_record record = scorer.run(count);
    if (scorer.first_key() == 0 && scorer.row() < rows) {
        if (block.args.splits == 1) {
            block.shared.results[scorer.row()].scale = unsplit_scale(block.args, record);
        } else {
            *reinterpret_cast<ls_split_record *>(first + scorer.row() * pitch) = record;
        }
    }
    mbarrier_arrive_if(true, shared_address(&block.shared.closed.full));
}

DEVICE void store_sums(const prefill_block &block, const prefill_pv &pv, int rows, char *first, int pitch) {
    if (block.args.splits == 1) {
        pv.for_each(rows, [&](bool exists, int row, int value, const int32_t *limbs) {
            const prefill_result &result = block.shared.results[row];
            store_if(exists, result.dst + value, ls_attention_result(ls_join_limbs(limbs, 0, 0), result.scale));
        });
    } else {
        pv.for_each(rows, [&](bool exists, int row, int value, const int32_t *limbs) {
            store_split_sums(exists, first + row * pitch, value, limbs);
        });
    }
}

static __global__ void __launch_bounds__(THREADS, 1)
    prefill_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                   const __grid_constant__ ls_prefill_layout layout, int first_tile) {
    extern __shared__ __align__(16) char unaligned[];
    __shared__ prefill_shared shared;
    pdl_trigger();
    const unsigned number = blockIdx.x / args.splits;
    const int split = static_cast<int>(blockIdx.x - number * args.splits);
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + number);
    const int rows = min(ls_attention_rows(&args) - tile.first_row, ROWS);
    const int64_t head = tile.stream * args.k.ne[2] + tile.kv_head - args.first_head;
    char *memory = align_to_smem_tile(unaligned);
    /* The address goes through a shuffle, or ptxas would compute it again at each use. */
    const prefill_block block = {args,
                                 layout,
                                 shared,
                                 memory,
                                 __shfl_sync(ALL_LANES, shared_address(memory), 0),
                                 ctx.scratch + args.packed_at + head * layout.head_bytes};
    const int pv_threads = layout.value_bytes / (KEYS * SMEM_TILE_ROW) * WARPGROUP; /* those that have values to sum */
    const float *query = describe_rows(block, tile, rows);
    const block_mask *block_masks = block_mask_of(args, layout, ctx, tile.stream, tile.first_row / layout.band_rows);
    shared.keys.init(1, 1);
    shared.values.init(1, 1);
    shared.limbs.init(SCORERS, pv_threads);
    shared.closed.init(SCORERS, 1);
    fence_async_proxy();
    __syncthreads();
    pdl_wait(ctx);
    const prefill_query mine(args.q, query);
    list_tile(block, block_masks, split);
    shared.factors[mine.row()] = mine.convert(memory, args.score_scale);
    fence_async_proxy();
    __syncthreads();
    const int count = __shfl_sync(ALL_LANES, shared.count, 0);
    const int pitch = args.splits * static_cast<int>(ls_split_bytes(&args));
    if (warp_index() < SCORERS / WARP) {
        setmaxnreg_dec<SCORER_REGISTERS>();
        score(block, count, rows, split_at(args, ctx, number * ROWS, split), pitch);
    } else {
        setmaxnreg_inc<PV_REGISTERS>();
        prefill_pv pv{block};
        pv.run(pv.warp * WARP < pv_threads ? count : 0);
        mbarrier_wait(shared_address(&shared.closed.full), 0);
        store_sums(block, pv, rows, split_at(args, ctx, number * ROWS, split), pitch);
    }
}

static int launch_tiles(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    const ls_prefill_layout layout = ls_prefill_layout_for(&args);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS, SMEM_TILE_ALIGNMENT + layout.bytes};
    return launch<prefill_kernel>(how, shape, args, layout, first);
}

/* Goes through the KV heads in passes, each of which packs as many caches as scratch has room for. */
int launch_prefill_attention(const ls_attention_args &all, const ls_launch_config *how) {
    ls_attention_args args = all;
    const ls_launch_config next = config_for_next_kernel(how);
    const int heads = static_cast<int>(args.k.ne[2] * args.k.ne[3]);
    for (; args.first_head < heads; args.first_head += args.heads, how = &next) {
        args.heads = static_cast<int>(ls_min(args.heads, heads - args.first_head));
        if (const int code = launch_attention_packing(args, how)) {
            return code;
        }
        if (const int code = launch_attention_tiles(args, &next, LS_PREFILL_ROWS, launch_tiles)) {
            return code;
        }
    }
    return 0;
}
