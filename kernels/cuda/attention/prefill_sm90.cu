/* Prefill attention on Hopper, for 64 query rows at a time. It reads the cache that prefill_pack_sm90.cu has packed.
 * Split   a block takes a tile of query rows and every splits-th tile of keys. It first lists the tiles that the block
 *         mask does not hide. A turn is one tile of that list.
 * Bound   by the tensor cores and by computing the softmax weights. With few keys it is bound by the cold instruction
 *         cache, so the code is kept short.
 *
 *   producer               pipelines       consumers
 *   the first      +--TMA-> keys   ------> warpgroup 0 (even turns) or 1 (odd turns): Q.K with wgmma, softmax
 *   thread of      |                            |
 *   warpgroup 2 ---+        limbs  <------------+  the weights, as bytes
 *                  |          |
 *                  |          +----------> warpgroup 2: P.V with wgmma, for values 0 to 63
 *                  +--TMA-> values ------> warpgroup 3: the same for values 64 to 127
 *
 * prefill_scores.cuh has the first two warpgroups, and prefill_pv.cuh the others. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/prefill_pv.cuh"
#include "kernels/cuda/attention/prefill_scores.cuh"
#include "kernels/cuda/attention/queries.cuh"

constexpr int THREADS = SCORERS + PV_THREADS;
constexpr int SCORER_REGISTERS = 96;
constexpr int PV_REGISTERS = 160;
constexpr int QUERY_SMEM_TILES = LS_PREFILL_MAX_K_SIZE * 2 / SMEM_TILE_ROW;
static_assert(THREADS == ROWS * SMEM_TILE_VEC16S, "a thread takes a vec16 of a query in each smem tile");

/* A whole row fits the registers of its threads, so unlike in decode attention it is read only once. */
using prefill_query = query_vec16s<QUERY_SMEM_TILES, SMEM_TILE_VEC16S>;

DEVICE void convert_query(const prefill_block &block, prefill_query &mine, int first) {
    const int row = static_cast<int>(threadIdx.x) / SMEM_TILE_VEC16S;
    const ls_row_scale scale = ls_row_scale_for(largest_of_lanes<SMEM_TILE_VEC16S>(mine.largest(0)), false);
    mine.store<ROWS>(block.memory, row, first, block.layout.key_bytes / (KEYS * VEC16), scale.in);
    if (first == 0) {
        block.shared.factors[row] = scale.out * block.args.score_scale;
    }
}

/* Fills in the rows' addresses, and returns this thread's query. It reads no tensor, so it may run before pdl_wait. A
 * row past the last repeats that one, and is not stored. */
DEVICE const float *describe_rows(const prefill_block &block, int rows) {
    prefill_shared &shared = block.shared;
    const int row = static_cast<int>(threadIdx.x) / SMEM_TILE_VEC16S;
    const ls_query query = ls_query_at(&block.args, block.queries, min(row, rows - 1));
    if (threadIdx.x % SMEM_TILE_VEC16S == 0) {
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, query.head};
        shared.tops[block.limb_stage(-1)][row] = {LS_NO_TOP, LS_NO_TOP};
        shared.masks[row] = query.mask;
        shared.results[row].dst = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&block.args, query.head);
    }
    return query.q;
}

/* Each thread adds one tile to the list, unless it is hidden. The loads of the first tiles start at once. */
DEVICE void list_tile(const prefill_block &block, const block_mask *block_masks, int split) {
    static_assert(THREADS * KEYS >= LS_ATTENTION_SPLIT_KEYS, "no split has more tiles");
    const int tile = split + static_cast<int>(threadIdx.x) * block.args.splits;
    const block_mask found = tile < block.layout.tiles ? block_masks[tile] : TILE_HIDDEN;
    if (found == TILE_HIDDEN) {
        return;
    }
    const int turn = atomicAdd(&block.shared.count, 1);
    const int listed = tile * 2 + (found == TILE_UNEVEN);
    block.shared.tiles[turn] = listed;
    if (turn < block.layout.key_stages) {
        block.bring_keys(listed, turn);
    }
    if (turn < LS_PREFILL_VALUE_STAGES) {
        block.bring_values(listed, turn);
    }
}

/* The scorers complete the rows' records while the last P.V runs. `first` is where a split leaves its first row. */
DEVICE void close_records(const prefill_block &block, int count, int rows, char *first, int pitch) {
    const int row = static_cast<int>(threadIdx.x);
    sync_among<SCORERS>(AMONG_EVEN_SCORERS);
    if (row < rows) {
        ls_split_record record = block.shared.records[row];
        record.weight_top = block.shared.tops[block.limb_stage(count - 1)][row].x;
        record.value_top = block.shared.tops[block.limb_stage(count - 1)][row].y;
        if (block.args.splits == 1) {
            block.shared.results[row].factor = unsplit_factor(block.args, record);
        } else {
            *reinterpret_cast<ls_split_record *>(first + row * pitch) = record;
        }
    }
}

DEVICE void store_sums(const prefill_block &block, const prefill_pv &pv, int rows, char *first, int pitch) {
    if (block.args.splits == 1) {
        pv.for_each(rows, [&](bool exists, int row, int value, const int32_t *limbs) {
            const prefill_result &result = block.shared.results[row];
            store_if(exists, result.dst + value, ls_attention_result(ls_join_limbs(limbs, 0, 0), result.factor));
        });
    } else {
        pv.for_each(rows, [&](bool exists, int row, int value, const int32_t *limbs) {
            store_split_sums(exists, first + row * pitch, value, limbs);
        });
    }
}

static __global__ void __launch_bounds__(THREADS, 1)
    prefill_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                   const __grid_constant__ ls_prefill_layout layout, const __grid_constant__ key_tensor_map tma,
                   int first_tile) {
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
                                 tma,
                                 tile,
                                 shared,
                                 memory,
                                 __shfl_sync(ALL_LANES, shared_address(memory), 0),
                                 ctx.scratch + args.packed_at + head * layout.head_bytes};
    const int pv_threads = layout.value_bytes / (KEYS * SMEM_TILE_ROW) * WARPGROUP; /* those that have values to sum */
    const float *query = describe_rows(block, rows);
    const block_mask *block_masks = block_mask_of(args, layout, ctx, tile.stream, tile.first_row / layout.band_rows);
    shared.keys.init(1, 1);
    shared.values.init(1, 1);
    shared.limbs.init(WARPGROUP, pv_threads);
    shared.risen.init(WARPGROUP, 1);
    shared.closed.init(SCORERS, 1);
    if (threadIdx.x == 0) {
        shared.count = 0;
    }
    fence_async_proxy();
    __syncthreads();
    pdl_wait(ctx);
    prefill_query mine;
    const int first = threadIdx.x % SMEM_TILE_VEC16S;
    const int size = static_cast<int>(args.k.ne[0]);
    is_in_runs(args.q) ? mine.load<true>(query, first, size) : mine.load<false>(query, first, size);
    list_tile(block, block_masks, split);
    convert_query(block, mine, first);
    fence_async_proxy();
    __syncthreads();
    const int count = __shfl_sync(ALL_LANES, shared.count, 0);
    const int pitch = args.splits * static_cast<int>(ls_split_bytes(&args));
    if (warp_index() < SCORERS / WARP) {
        setmaxnreg_dec<SCORER_REGISTERS>();
        prefill_scorer{block}.run(count);
        close_records(block, count, rows, split_at(args, ctx, number * ROWS, split), pitch);
        mbarrier_arrive_if(true, shared_address(&shared.closed.full));
    } else {
        setmaxnreg_inc<PV_REGISTERS>();
        prefill_pv pv{block};
        pv.run(pv.warp * WARP < pv_threads ? count : 0);
        mbarrier_wait(shared_address(&shared.closed.full), 0);
        store_sums(block, pv, rows, split_at(args, ctx, number * ROWS, split), pitch);
    }
}

int launch_prefill_attention(const ls_attention_args &args, const key_tensor_map &tma, const ls_launch_config *how,
                             int first, int count) {
    const ls_prefill_layout layout = ls_prefill_layout_for(&args);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS, SMEM_TILE_ALIGNMENT + layout.bytes};
    return launch<prefill_kernel>(how, shape, args, layout, tma, first);
}
