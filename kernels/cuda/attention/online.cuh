/* Attention with an online softmax, as in FlashAttention: f16 products, f32 accumulators and a running maximum. Its bits
 * depend on the batch and on where the keys lie, so only BATCH_INVARIANT=0 selects it. The build makes a source file for
 * each tile.
 * Split   a block takes a tile of query rows and every splits-th tile of keys, and a warp takes 16 or 32 of those rows.
 *         With several splits, each leaves its sums in scratch, and online.cu merges them.
 * Bound   by memory for up to some 64 rows of a KV head, and for more by the tensor cores.
 *
 * A turn is one visible tile of keys, and has one barrier:
 *
 *   prepare the stage          each warp its own cells                     online_cells.cuh
 *   ---------------------------------------------------------- barrier, which also frees the stage of the turn before
 *   copy a later tile there                                                online_cells.cuh
 *   Q.K, softmax and P.V       each warp its own rows, all in registers    online_rows.cuh */
#ifndef LS_CUDA_ATTENTION_ONLINE_CUH
#define LS_CUDA_ATTENTION_ONLINE_CUH

#include "kernels/cuda/attention/decode_mask.cuh"
#include "kernels/cuda/attention/online_cells.cuh"
#include "kernels/cuda/attention/online_rows.cuh"

/* Waits for the oldest of so many groups of copies. */
DEVICE void wait_for_oldest(int groups) {
    static_assert(LS_MOST_ONLINE_STAGES == 4, "the instruction takes a constant");
    if (groups == 1) {
        cp_async_wait<0>();
    } else if (groups == 2) {
        cp_async_wait<1>();
    }
    cp_async_wait<2>();
}

template <typename Tile>
DEVICE void online_mainloop(const online_block &block, const online_cells<Tile> &cells, online_rows<Tile> &rows) {
    const int stages = block.args.stages;
    const int ahead = stages - 1 - block.args.online.is_staggered;
    const int turns = __shfl_sync(ALL_LANES, block.shared.turns, 0);
    const bool lags = Tile::SHARES == 1 && block.args.online.is_staggered && block.warp & 4 && rows.has_rows();
    const auto stage_at = [&](int slot) INLINED {
        return block.memory + (slot < stages ? slot : slot - stages) * Tile::STAGE_BYTES;
    };
    const auto fill = [&](int turn, int slot) INLINED {
        if (turn < turns) {
            cells.copy(block.tile_at(block.shared.listed[turn] >> 1), shared_address(stage_at(slot)));
        }
        cp_async_commit();
    };
#pragma unroll 1
    for (int turn = 0; turn < ahead; turn++) {
        fill(turn, turn);
    }
    typename online_rows<Tile>::weights weights;
#pragma unroll 1
    for (int turn = 0, slot = 0;; turn++, slot = slot + 1 == stages ? 0 : slot + 1) {
        const int listed = __shfl_sync(ALL_LANES, turn < turns ? block.shared.listed[turn] : 0, 0);
        if (turn < turns) {
            wait_for_oldest(ahead);
            cells.prepare(stage_at(slot), listed & 1);
            if constexpr (Tile::WGMMA) {
                fence_async_proxy();
            }
            __syncthreads();
        }
        if (lags && turn > 0) {
            rows.multiply_values(shared_address(stage_at(slot + stages - 1)) + Tile::KEY_BYTES, weights);
        }
        if (turn == turns) {
            break;
        }
        const auto refill = [&]() INLINED { fill(turn + ahead, slot + ahead); };
        if (!rows.has_rows()) {
            refill();
            memset(weights, 0, sizeof weights);
            continue;
        }
        typename online_rows<Tile>::scores scores;
        rows.multiply_keys(shared_address(stage_at(slot)), scores, refill);
        rows.softmax(scores, listed, weights);
        if (!lags) {
            rows.multiply_values(shared_address(stage_at(slot)) + Tile::KEY_BYTES, weights);
        }
    }
}

template <typename Tile, int MOST_WARPS>
static __global__ void __launch_bounds__(MOST_WARPS *WARP, 1)
    online_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                  const __grid_constant__ ls_online_layout layout) {
    extern __shared__ __align__(SMEM_TILE_ROW) char dynamic[];
    pdl_trigger();
    const unsigned number = blockIdx.x / args.splits;
    const online_block block = {args, layout, Tile::WGMMA ? align_to_smem_tile(dynamic) : dynamic,
                                ls_query_tile_at(&args, layout.rows, number),
                                static_cast<int>(blockIdx.x - number * args.splits)};
    const online_cells<Tile> cells = {ctx, block};
    const mask_scanner<Tile::WARP_ROWS * MOST_WARPS, Tile::KEYS, online_block> scanner = {block};
#pragma unroll 1
    for (int place = 0; place < args.stages - 1 && scanner.has_tile(place) && !args.lists.cells; place++) {
        cells.prefetch(block.tile_at(place));
    }
    if (static_cast<int>(threadIdx.x) < layout.rows) {
        const ls_query query = block.query(static_cast<int>(threadIdx.x));
        block.shared.masks[threadIdx.x] = query.mask;
        block.shared.mask_factors[threadIdx.x] = ls_mask_factor(&args, query.head);
    }
    __syncthreads();
    pdl_wait(ctx);
    online_rows<Tile> rows(block);
    scanner.scan(block.warps() * WARP);
    __syncthreads();
    if (block.warp == 0) {
        scanner.list_visible();
    }
    __syncthreads();
    online_mainloop(block, cells, rows);
    rows.store(ctx);
}

template <int K_SIZE, int V_SIZE, int KEYS, int WARP_ROWS, int MOST_WARPS, bool WGMMA>
int launch_online_tiles(const ls_attention_args &args, const ls_launch_config *how) {
    const ls_online_layout layout = ls_online_layout_for(&args);
    const grid_shape shape = {ls_attention_tiles(&args, layout.rows) * args.splits, args.online.warps * WARP,
                              layout.bytes};
    return launch<online_kernel<online_tile<K_SIZE, V_SIZE, KEYS, WARP_ROWS, WGMMA>, MOST_WARPS>>(how, shape, args,
                                                                                                  layout);
}

#endif
