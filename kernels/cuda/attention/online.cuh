/* Attention with an online softmax, as in FlashAttention: f16 products, f32 accumulators and a running maximum. Its
 * bits depend on the batch and on where the keys lie, so only BATCH_INVARIANT=0 selects it. The build makes a source
 * file for each tile.
 * Split   a block takes a tile of query rows and every splits-th tile of keys, and a warp takes 16 or 32 of those rows.
 *         With several splits, each leaves its sums in scratch, and online.cu merges them.
 * Bound   by memory for up to some 64 rows of a KV head. For more it is bound by the latency of a warp's steps, since
 *         the accumulators leave room for only two warps on a scheduler.
 *
 * A turn is one visible tile of keys, and has one barrier:
 *
 *   prepare the stage            each warp its own cells                     online_cells.cuh
 *   ------------------------------------------------------------ barrier, which also frees an earlier stage
 *   copy a later tile there                                                  online_cells.cuh
 *   Q.K, softmax and P.V         each warp its own rows, all in registers    online_rows.cuh
 *
 * In a staggered block the second warpgroup leaves its P.V until after the next barrier. The tensor cores then work for
 * one warpgroup during the softmax of the other. */
#ifndef LS_CUDA_ATTENTION_ONLINE_CUH
#define LS_CUDA_ATTENTION_ONLINE_CUH

#include "kernels/cuda/attention/online_cells.cuh"
#include "kernels/cuda/attention/online_mask.cuh"
#include "kernels/cuda/attention/online_rows.cuh"

/* Waits for the oldest of so many groups of copies. */
DEVICE void wait_for_oldest(int groups) {
    static_assert(LS_MOST_ONLINE_STAGES == 4, "the instruction takes a constant");
    cp_async_wait<2>();
    if (groups < 3) {
        cp_async_wait<1>();
    }
    if (groups < 2) {
        cp_async_wait<0>();
    }
}

/* Calls work(cells) with the reader of the cache's type. */
template <typename Tile, typename Work>
DEVICE void with_cells(const kernel_context &ctx, const online_block<Tile> &block, Work work) {
    if (block.args.k.type == LS_F16) {
        work(online_cells<Tile, LS_F16>{ctx, block});
    } else {
        work(online_cells<Tile, LS_Q8_0>{ctx, block});
    }
}

/* Starts the copies for the first turns, each in a group of its own. place_of(turn) may be past the block's tiles. */
template <typename Tile, typename Places>
DEVICE void fill_first_stages(const kernel_context &ctx, const online_block<Tile> &block, Places place_of) {
    with_cells(ctx, block, [&](const auto &cells) INLINED {
#pragma unroll 1
        for (int turn = 0; turn < block.layout.ahead; turn++) {
            if (block.has_tile(place_of(turn))) {
                cells.copy(block.tile_at(place_of(turn)), block.memory + turn * Tile::STAGE_BYTES);
            }
            cp_async_commit();
        }
    });
}

template <typename Tile, typename Cells>
DEVICE void online_mainloop(const online_block<Tile> &block, const Cells &cells, online_rows<Tile> &rows, int turns) {
    const int ahead = block.layout.ahead;
    const bool lags = Tile::CAN_STAGGER && block.args.online.is_staggered && block.warp >= 4 && rows.has_rows();
    const auto after = [&](int at) INLINED {
        return at + Tile::STAGE_BYTES == block.layout.stash_at ? 0 : at + Tile::STAGE_BYTES;
    };
    const uint32_t keys = shared_address(block.memory);
    typename online_rows<Tile>::weights weights = {};
    int before = 0; /* the offsets of stages */
#pragma unroll 1
    for (int turn = 0, now = 0, vacant = ahead * Tile::STAGE_BYTES; turn < turns; turn++) {
        const int listed = block.listed()[turn];
        wait_for_oldest(ahead);
        cells.prepare(block.memory + now, turn, listed & 1);
        if constexpr (Tile::WGMMA) {
            fence_async_proxy();
        }
        __syncthreads();
        const auto refill = [&]() INLINED {
            if (turn + ahead < turns) {
                cells.copy(block.tile_at(block.listed()[turn + ahead] >> 1), block.memory + vacant);
            }
            cp_async_commit();
        };
        if (rows.has_rows()) {
            if (lags && turn > 0) {
                rows.multiply_values(keys + before + Tile::KEY_BYTES, weights);
            }
            typename online_rows<Tile>::scores scores;
            rows.multiply_keys(keys + now, scores, refill);
            rows.softmax(scores, turn, listed, weights);
            if (!lags) {
                rows.multiply_values(keys + now + Tile::KEY_BYTES, weights);
            }
        } else {
            refill();
        }
        before = now, now = after(now), vacant = after(vacant);
    }
    if (lags && turns > 0) {
        rows.multiply_values(keys + before + Tile::KEY_BYTES, weights);
    }
}

template <typename Tile, int BLOCKS>
static __global__ void __launch_bounds__(Tile::WARPS *WARP, BLOCKS)
    online_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                  const __grid_constant__ ls_online_layout layout) {
    extern __shared__ __align__(SMEM_TILE_ALIGNMENT) char stages[];
    if (!HAS_CP_ASYNC && !Tile::FITS_TURING) { /* never planned there, so no code is made for it */
        __trap();
    }
    pdl_trigger();
    const unsigned number = blockIdx.x / args.splits;
    const online_block<Tile> block = {args, layout, stages, ls_query_tile_at(&args, Tile::ROWS, number),
                                      __shfl_sync(ALL_LANES, static_cast<int>(blockIdx.x - number * args.splits), 0)};
    with_cells(ctx, block, [&](const auto &cells) INLINED { cells.prefetch(block.split); });
    block.describe_rows();
    __syncthreads();
    pdl_wait(ctx);
    /* The block's first tiles are usually visible, so they are copied before the mask is read. */
    online_rows<Tile> rows(block, [&]() INLINED {
        fill_first_stages(ctx, block, [](int turn) { return turn; });
        classify_tiles(block);
    });
    __syncthreads();
    if (block.warp == 0) {
        drop_hidden_tiles(block);
    }
    __syncthreads();
    const int turns = __shfl_sync(ALL_LANES, block.turns(), 0);
    const int guessed = min(turns, layout.ahead);
    if (guessed > 0 && block.listed()[guessed - 1] >> 1 >= guessed) {
        cp_async_wait_all();
        __syncwarp();
        fill_first_stages(ctx, block, [&](int turn) { return block.listed()[min(turn, turns - 1)] >> 1; });
    }
    with_cells(ctx, block, [&](const auto &cells) INLINED { online_mainloop(block, cells, rows, turns); });
    rows.store(ctx);
    cp_async_wait_all(); /* a guess that no turn has used */
}

template <int K_SIZE, int V_SIZE, int KEYS, int WARP_ROWS, int WARPS, int BLOCKS, bool WGMMA>
int launch_online_tiles(const ls_attention_args &args, const ls_launch_config *how) {
    using tile = online_tile<K_SIZE, V_SIZE, KEYS, WARP_ROWS, WARPS, WGMMA>;
    const ls_online_layout layout = ls_online_layout_for(&args);
    const grid_shape shape = {ls_attention_tiles(&args, tile::ROWS) * args.splits, WARPS * WARP, layout.bytes};
    return launch<online_kernel<tile, BLOCKS>>(how, shape, args, layout);
}

#endif
