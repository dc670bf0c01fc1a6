/* The GEMV: matmul for up to 16 tokens on Hopper, with mma.sync and TMA. It is persistent and warp-specialized.
 * Split   a block takes warp tiles of 16 weight rows in turn. A stage of its pipeline holds a K slice of
 *         each row.
 * Bound   by memory, or by dequantizing when a weight has fewer than 4 bits.
 *
 *   producer warp        one stage, 16 rows by 8 K blocks        consumer warps, one for each K block
 *                       +---------+---------+-----+---------+
 *   a TMA copy  ----->  | block 0 | block 1 | ... | block 7 | -> dequantize, mma.sync  <-- activations, through L1
 *   for each row        +---------+---------+-----+---------+         |
 *                                                                     v  the blocks' values, through shared memory
 *                                                                epilogue warp: adds the blocks in order, and stores
 *
 * Before pdl_wait, the producer fills the pipeline and the other warps warm the instruction cache. The weights come by
 * TMA because ordinary loads return in order, and would hold up the activations. */
#ifndef LS_CUDA_GEMM_GEMV_CUH
#define LS_CUDA_GEMM_GEMV_CUH

#include "kernels/cuda/gemm/gemv_consumer.cuh"
#include "kernels/cuda/gemm/gemv_producer.cuh"

constexpr int MOST_THREADS = (LS_GEMV_BLOCKS + 2) * WARP;
constexpr int FLYING_BYTES = 18000; /* in flight for each block; more would only delay the small kernels' loads */

/* Adds a stage, which is a K slice, to the total. Only the first `count` K blocks exist. */
template <int GROUPS>
DEVICE void add_k_slice(const gemv_shared<GROUPS> &shared, int stage, int phase, int count,
                        float (&total)[GROUPS * 4]) {
    float slice[GROUPS * 4] = {};
#pragma unroll
    for (int i = 0; i < LS_GEMV_BLOCKS * GROUPS; i++) {
        const bool exists = i / GROUPS < count;
        const float4 values = exists ? shared.values[i / GROUPS][stage][i % GROUPS][lane_index()] : float4{};
        const float2 scales = exists ? reinterpret_cast<const float2 *>(
                                           shared.scales[i / GROUPS][stage][phase][i % GROUPS])[lane_index() % 4]
                                     : float2{};
        float *sums = slice + i % GROUPS * 4;
        sums[0] = fmaf(values.x, fabsf(scales.x), sums[0]);
        sums[1] = fmaf(values.y, fabsf(scales.y), sums[1]);
        sums[2] = fmaf(values.z, fabsf(scales.x), sums[2]);
        sums[3] = fmaf(values.w, fabsf(scales.y), sums[3]);
    }
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        total[i] += slice[i];
    }
}

template <int GROUPS>
DEVICE void run_epilogue(const ls_matmul_args &args, const kernel_context &ctx, const gemv_layout &layout,
                         gemv_shared<GROUPS> &shared) {
    pipeline_state<gemv_shared<GROUPS>::HANDOVERS> handover(shared.handover, gemv_shared<GROUPS>::HANDOVERS);
    bool real = opaque(false);
#pragma unroll 1
    for (unsigned number = blockIdx.x;; real = true) {
        const gemv_tile tile(args, ctx, layout, number, real);
        if (real && tile.expert_tile.count == 0) {
            return;
        }
        const epilogue<GROUPS * 4> results(args, ctx, warp_tile(args, layout.tiles, tile.row_tile, WARP_TILE_ROWS, 0),
                                           tile.expert_tile.first, real ? tile.expert_tile.count : 0);
        const auto inputs = results.load();
        float total[GROUPS * 4] = {};
        const int k_blocks = real ? layout.k_blocks : 0;
        int k_block = 0;
#pragma unroll 1
        do {
            if (real) {
                handover.wait_full();
            }
            add_k_slice(shared, handover.stage, handover.phase, k_blocks - k_block, total);
            mbarrier_arrive_if(real, handover.empty());
            if (real) {
                handover.advance();
            }
            k_block += LS_GEMV_BLOCKS;
        } while (k_block < k_blocks);
        results.store(args.gate, total, inputs);
        if (real) {
            number += gridDim.x;
        } else {
            pdl_wait(ctx);
            pdl_trigger();
        }
    }
}

template <int TYPE_GROUP, int TOKENS>
static __global__ void __launch_bounds__(MOST_THREADS, ls_gemv_blocks(LS_GEMV_BLOCKS))
    gemv_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                const __grid_constant__ gemv_layout layout) {
    extern __shared__ __align__(16) char stages[];
    __shared__ gemv_shared<TOKENS / GROUP_TOKENS> shared;
    static_assert(sizeof shared <= LS_GEMV_STATIC_SHARED, "the tile tables leave this much");
    /* A routed product triggers only after its pdl_wait, so that later products can prefetch the ids. */
    if (args.dispatch == LS_DENSE) {
        pdl_trigger();
    }
    load_codebook<TYPE_GROUP>(args, stages + args.memory.codebook_at);
    shared.weights.init(WARP_TILE_ROWS, layout.consumers * WARP);
    shared.handover.init(layout.consumers * WARP, WARP);
    fence_barrier_init();
    __syncthreads();
    const int warp = warp_index();
    if (warp == layout.consumers) {
        if (!args.weights_prefetchable || (args.dispatch != LS_DENSE && !args.ids_prefetchable)) {
            pdl_wait(ctx);
        }
        produce_weights(args, ctx, layout, shared, shared_address(stages));
    } else if (warp < layout.consumers) {
        const int tile = gemv_tile(args, ctx, layout, blockIdx.x, false).row_tile;
        const int type = warp_tile(args, layout.tiles, tile, WARP_TILE_ROWS, 0).part->type;
        /* The address goes through a shuffle, or ptxas would compute it again for each stage. */
        const uint32_t address = __shfl_sync(ALL_LANES, shared_address(stages), 0);
        gemv_consumer<TOKENS / GROUP_TOKENS> consumer{args, ctx, layout, shared, address, warp, {type, 0, 0, 0}};
        consumer.template run<TYPE_GROUP>();
    } else {
        run_epilogue(args, ctx, layout, shared);
    }
}

template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how) {
    gemv_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.k_blocks = ls_matmul_k_blocks(args.k);
    layout.short_k_block = args.k / LS_K_BLOCK;
    layout.consumers = ls_gemv_consumers(args.k);
    layout.stages_in_flight = static_cast<int>(
        ls_min(args.dispatch == LS_DENSE
                   ? ls_ceil_div(FLYING_BYTES, args.memory.stage_bytes / LS_GEMV_BLOCKS * layout.consumers)
                   : MOST_STAGES,
               args.memory.stages));
    for (int part = 0; part < args.part_count; part++) {
        layout.parts[part] = {LS_GEMV_BLOCKS * ls_k_block_bytes(args.parts[part].type),
                              ls_gemv_pitch(args.parts[part].type)};
    }
    /* Where memory is the limit, it launches the fewest blocks that end as early, which leaves room for the next
     * kernel. Where dequantizing is the limit, every SM gets its share. */
    const int64_t tiles = static_cast<int64_t>(layout.tiles.count) * args.expert_tiles;
    const int fitting = LS_SHARED_MEMORY / (args.memory.bytes + LS_GEMV_STATIC_SHARED + LS_SHARED_PER_BLOCK);
    const int64_t resident = ls_min(ls_gemv_blocks(layout.consumers), fitting) * how->sm_count;
    const bool streams = ls_is_wide_group(TYPE_GROUP);
    const grid_shape shape = {streams ? ls_ceil_div(tiles, ls_ceil_div(tiles, resident)) : ls_min(tiles, resident),
                              (layout.consumers + 2) * WARP, args.memory.bytes};
#define LAUNCH(table, kind, rows, width, stages)                                                                       \
    if constexpr (kind == LS_GEMV) {                                                                                   \
        static_assert(kind != LS_GEMV || (rows == WARP_TILE_ROWS && stages <= MOST_STAGES),                            \
                      "the GEMV cannot run this row");                                                                 \
        if (args.tile.tokens == width && tiles <= INT32_MAX) {                                                         \
            return launch<gemv_kernel<TYPE_GROUP, width>>(how, shape, args, layout);                                   \
        }                                                                                                              \
    }
    LS_TILES_sm_90(LAUNCH, sm_90);
    return cudaErrorInvalidValue;
}

#endif
