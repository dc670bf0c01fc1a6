/* The sm_90 GEMM: matmul for more than 16 tokens, with wgmma and TMA. It is persistent and warp-specialized.
 * Split   a block takes tiles of 128 weight rows in turn. When tiles are few, several blocks share the K slices of one
 *         (split-K), and split_k.cu adds them.
 * Sums    a K block in one set of accumulators, and its K slice in another.
 * Bound   by the tensor cores, as long as one warpgroup scales a K block during the other's wgmmas.
 *
 *   producers                                  pipelines                     consumers
 *   last warp but one: TMA, or         ----->  weights, still quantized  --> warps 0 to 7, a warp tile each:
 *   warps 8 to 11: cp.async, if the            (128 rows, one K block)       dequantize into registers (A)
 *                  rows are misaligned                                            |
 *                                                                                 v
 *   last warp: TMA                     ----->  activations, as smem tiles -> wgmma (B), then the epilogue
 *                                              (the tokens, 64 of K)             ^
 *   last warp but two: TMA             ----->  headers: scales, group sums ------+
 *
 * With tiles of 128 tokens, two blocks form a cluster. Each loads half of the activations and multicasts them to both,
 * since L2 could not supply each block alone. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CUH

#include "kernels/cuda/gemm/gemm_sm90_consumer.cuh"
#include "kernels/cuda/gemm/gemm_sm90_producer.cuh"

template <int TOKENS> constexpr int BLOCKS = ls_tile_blocks(LS_GEMM_SM90, TOKENS);
template <int TYPE_GROUP, int TOKENS>
constexpr bool TAKES_MISALIGNED_ROWS = !ls_is_wide_group(TYPE_GROUP) && BLOCKS<TOKENS> == 1;
constexpr int THREADS = CONSUMERS + WARPGROUP;

template <int TYPE_GROUP, int TOKENS>
static __global__ void __launch_bounds__(THREADS, BLOCKS<TOKENS>)
    gemm_sm90_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                     const __grid_constant__ job_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    constexpr int LAST_WARP = THREADS / WARP - 1;
    extern __shared__ __align__(16) char memory[];
    __shared__ gemm_sm90_shared shared;
    pdl_trigger();
    char *smem_tiles = align_to_smem_tile(memory);
    const char *stages = smem_tiles + args.memory.smem_tiles * gemm_loads::smem_tile_bytes(TOKENS);
    load_codebook<TYPE_GROUP>(args, smem_tiles + args.memory.codebook_at);
    const int warp = warp_index();
#pragma unroll 1
    for (int stage = warp; stage < args.memory.stages; stage += LAST_WARP + 1) {
        shared.stages.init_stage(stage, tma.exist ? 1 : COPYING_WARPS * WARP, WARPGROUP);
    }
    if (warp > LAST_WARP - MOST_BUFFERS && lane_index() == 0) {
        const int readers = CONSUMERS + (layout.cluster - 1) * WARP_TILES;
        shared.buffers.init_stage(LAST_WARP - warp, BUFFER_ARRIVALS, readers);
        mbarrier_init(shared_address(&shared.rest_empty[LAST_WARP - warp]), readers);
    }
    fence_barrier_init();
    fence_async_proxy();
    layout.cluster == 1 ? __syncthreads() : sync_cluster();
    const pipeline_state<MOST_STAGES> pipeline(shared.stages, args.memory.stages);
    if (warp < WARP_TILES) {
        setmaxnreg_inc<BLOCKS<TOKENS> == 2 ? 104 : 232>();
        pdl_wait(ctx);
        consumer<TYPE_GROUP, TOKENS>{args,     ctx, layout, {shared, args.memory, shared_address(smem_tiles)},
                                     pipeline, warp}
            .run();
        return;
    }
    setmaxnreg_dec<BLOCKS<TOKENS> == 2 ? 32 : 40>();
    if (warp == LAST_WARP || !args.weights_prefetchable || args.dispatch != LS_DENSE) {
        pdl_wait(ctx);
    }
    if (warp == LAST_WARP) {
        produce_activations<TOKENS>(args, ctx, layout, {shared, args.memory, shared_address(smem_tiles)});
    } else if (tma.exist) {
        if (warp == LAST_WARP - 1 && elect_one()) {
            produce_weights<TOKENS>(args, ctx, layout, tma, pipeline, shared_address(stages));
        }
    } else if constexpr (TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>) {
        if (warp < WARP_TILES + COPYING_WARPS) {
            produce_misaligned_weights<TYPE_GROUP>(args, ctx, layout, pipeline, shared_address(stages),
                                                   warp - WARP_TILES);
        }
    }
}

#include <stdlib.h>
static int lsx(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

template <int TYPE_GROUP, int TOKENS> static int launch_tiles(const ls_matmul_args &args, const ls_launch_config *how) {
    const bool is_large = TOKENS == 128 && args.split_k == 1 && args.dispatch == LS_DENSE;
    const bool paired = is_large && ls_matmul_all_row_tiles(&args) > 1 && how->sm_count > 1 && lsx("LSX_PAIR", 1);
    job_layout layout = lay_out_jobs(args, paired ? 2 : 1);
    layout.lsx_ahead = lsx("LSX_AHEAD", 0);
    const int resident = how->sm_count * BLOCKS<TOKENS> / layout.cluster;
    if (is_large) {
        halve_last_wave(layout, resident);
    }
    layout.clusters = static_cast<int>(ls_min(layout.jobs, resident));
    const weight_tensor_maps tma = tensor_maps_of(args, STAGE_ROWS);
    if (!tma.exist && !TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>) {
        return cudaErrorNotSupported;
    }
    return launch<gemm_sm90_kernel<TYPE_GROUP, TOKENS>>(
        how, {layout.clusters * layout.cluster, THREADS, args.memory.bytes, layout.cluster}, args, layout, tma);
}

template <int TYPE_GROUP> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch_config *how) {
#define LAUNCH(table, kind, rows, width, stages)                                                                       \
    if constexpr (kind == LS_GEMM_SM90 && (BLOCKS<width> == 1 || !ls_is_wide_group(TYPE_GROUP))) {                     \
        static_assert(kind != LS_GEMM_SM90 || (rows == ROWS && stages <= MOST_STAGES),                                 \
                      "the sm_90 GEMM cannot run this row");                                                           \
        if (args.tile.tokens == width) {                                                                               \
            return launch_tiles<TYPE_GROUP, width>(args, how);                                                         \
        }                                                                                                              \
    }
    LS_TILES_sm_90(LAUNCH, sm_90);
    return cudaErrorInvalidValue;
}

#endif
