/* matmul for up to 16 tokens, with mma.sync.
 * Split   a block takes slabs in turn. One warp feeds a ring, whose slot is a round: the slab's next chunk of every
 *         piece, which is one run of bytes in each row. A warp for each piece sums. One more adds the pieces.
 * Bound   by memory, or under 4 bits a weight by decoding. The ring fills while the small kernels before this one
 *         still run, and the other warps rehearse. Weights come by the copy engine, because ordinary loads return in
 *         order and would hold up the activations. */
#ifndef LS_CUDA_GEMM_GEMV_CUH
#define LS_CUDA_GEMM_GEMV_CUH

#include "kernels/cuda/gemm/gemv_consumer.cuh"
#include "kernels/cuda/gemm/gemv_producer.cuh"

constexpr int MOST_THREADS = (LS_PIECES + 2) * WARP;
constexpr int FLYING_BYTES = 18000; /* for each block. More only makes the small kernels queue behind them. */

template <int GROUPS>
DEVICE void finish(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                   narrow_shared<GROUPS> &shared) {
    ring_cursor<1> handover(shared.handover, 1);
    bool real = opaque(false);
#pragma unroll 1
    for (unsigned number = blockIdx.x;; real = true) {
        const narrow_tile tile(args, job, layout, number, real);
        if (real && tile.cohort.count == 0) {
            return;
        }
        const slab_results<GROUPS * 4> results(args, job, slab(args, layout.tiles, tile.row_tile, SLAB_ROWS, 0),
                                               tile.cohort.first, real ? tile.cohort.count : 0);
        const auto inputs = results.load();
        if (real) {
            handover.await_filled();
        }
        float total[GROUPS * 4];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            add_pieces(total + group * 4, &shared.pieces[0][group][lane_index()], GROUPS * WARP,
                       real ? layout.pieces : 0);
        }
        arrive_if(real, handover.emptied());
        results.store(args.gate, total, inputs);
        if (real) {
            handover.advance();
            number += gridDim.x;
        } else {
            await_earlier_kernels(job);
            admit_next_kernel();
        }
    }
}

template <int FAMILY, int TOKENS>
static __global__ void __launch_bounds__(MOST_THREADS, ls_narrow_blocks(LS_PIECES))
    narrow_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                  const __grid_constant__ narrow_layout layout) {
    extern __shared__ __align__(16) char slots[];
    __shared__ narrow_shared<TOKENS / GROUP_TOKENS> shared;
    static_assert(sizeof shared <= LS_NARROW_STATIC_SHARED, "the tile tables leave this much");
    if (args.dispatch == LS_DENSE) { /* else only after its wait, so that later products find the ids settled */
        admit_next_kernel();
    }
    load_book<FAMILY>(args, slots + args.memory.book_at);
    shared.rounds.init(SLAB_ROWS, layout.pieces * WARP);
    shared.handover.init(layout.pieces * WARP, WARP);
    publish_barriers();
    __syncthreads();
    const int warp = warp_index();
    if (warp == layout.pieces) {
        if (!args.settled || (args.dispatch != LS_DENSE && !args.ids_settled)) {
            await_earlier_kernels(job);
        }
        feed(args, job, layout, shared, shared_address(slots));
    } else if (warp < layout.pieces) {
        const int tile = narrow_tile(args, job, layout, blockIdx.x, false).row_tile;
        const int type = slab(args, layout.tiles, tile, SLAB_ROWS, 0).part->type;
        const uint32_t address = __shfl_sync(ALL_LANES, shared_address(slots), 0); /* or each round finds it anew */
        piece_summer<TOKENS / GROUP_TOKENS> summer{args, job, layout, shared, address, warp, {type, 0, 0, 0}};
        summer.template run<FAMILY>();
    } else {
        finish(args, job, layout, shared);
    }
}

template <int FAMILY> int launch_gemv(const ls_matmul_args &args, const ls_launch *how) {
    narrow_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.chunks = ls_matmul_chunks(args.k);
    layout.short_chunk = args.k / LS_CHUNK;
    layout.pieces = ls_matmul_pieces(args.k);
    layout.rounds_in_flight = static_cast<int>(ls_min(
        args.dispatch == LS_DENSE ? ls_ceil_div(FLYING_BYTES, args.memory.stage_bytes / LS_PIECES * layout.pieces)
                                  : MOST_SLOTS,
        args.memory.stages));
    for (int part = 0; part < args.part_count; part++) {
        layout.parts[part] = {LS_PIECES * ls_chunk_bytes(args.parts[part].type),
                              ls_row_pitch(LS_NARROW, args.parts[part].type)};
    }
    /* Where memory is the limit, no more blocks than it takes to end as early, which leaves room for the next kernel.
     * Where decoding is, every processor gets its share. */
    const int64_t tiles = static_cast<int64_t>(layout.tiles.count) * args.cohorts;
    const int fitting = LS_SHARED_MEMORY / (args.memory.bytes + LS_NARROW_STATIC_SHARED + LS_SHARED_PER_BLOCK);
    const int64_t resident = ls_min(ls_narrow_blocks(layout.pieces), fitting) * how->processors;
    const bool streams = FAMILY == LS_FAMILY_HALVES;
    const grid_shape shape = {streams ? ls_ceil_div(tiles, ls_ceil_div(tiles, resident)) : ls_min(tiles, resident),
                              (layout.pieces + 2) * WARP, args.memory.bytes};
#define LAUNCH(table, kind, rows, width, stages)                                                                       \
    if constexpr (kind == LS_NARROW) {                                                                                 \
        static_assert(kind != LS_NARROW || (rows == SLAB_ROWS && stages <= MOST_SLOTS),                                \
                      "the narrow kernel cannot run this row");                                                        \
        if (args.tile.tokens == width && tiles <= INT32_MAX) {                                                         \
            return launch<narrow_kernel<FAMILY, width>>(how, shape, args, layout);                                     \
        }                                                                                                              \
    }
    LS_TILES_sm_90(LAUNCH, sm_90);
    return cudaErrorInvalidValue;
}

#endif
