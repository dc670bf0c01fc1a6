/* The sm_90 GEMM: matmul for more than 16 tokens, with wgmma and TMA. It is persistent and warp-specialized.
 * Split   a block takes tiles of 128 weight rows in turn. When tiles are few, several blocks share the K slices of one
 *         (split-K), and split_k.cu adds them.
 * Sums    a K block in one set of accumulators, and its K slice in another.
 * Bound   by wgmmas and other instructions together. On one scheduler they hardly overlap, so a K block takes its tensor
 *         cycles plus nearly one for each instruction that dequantizes or rescales.
 *
 *   producers                                  pipelines                       consumers
 *   warp 10: TMA, or warps 8 and 9:    ----->  stages of weights           --> warps 0 to 7, a warp tile each:
 *   cp.async, if rows are misaligned           (64 rows, one K block)          dequantize into registers (A)
 *                                                                                   |
 *                                                                                   v
 *   warp 11: TMA                       ----->  buffers of activations      --> wgmma (B), rescale, epilogue
 *                                              (the tokens, half a K block),
 *                                              and headers: scales, group sums */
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
    if (warp > LAST_WARP - MOST_BUFFERS) {
        shared.buffers.init_stage(LAST_WARP - warp, 1, CONSUMERS);
    }
    fence_async_proxy(); /* shows the barriers to TMA */
    __syncthreads();
    const pipeline_state<MOST_STAGES> pipeline(shared.stages, args.memory.stages);
    const activation_pipeline<TOKENS> activations(shared, args.memory, shared_address(smem_tiles));
    if (warp < WARP_TILES) {
        setmaxnreg_inc<BLOCKS<TOKENS> == 2 ? 104 : 232>();
        pdl_wait(ctx);
        consumer<TYPE_GROUP, TOKENS>{args, ctx, layout, activations, pipeline, warp}.run();
        return;
    }
    setmaxnreg_dec<BLOCKS<TOKENS> == 2 ? 32 : 40>();
    if (warp == LAST_WARP || !args.weights_prefetchable || args.dispatch != LS_DENSE) {
        pdl_wait(ctx);
    }
    if (warp == LAST_WARP) {
        produce_activations<TOKENS>(args, ctx, layout, activations);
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

template <int TYPE_GROUP, int TOKENS> static int launch_tiles(const ls_matmul_args &args, const ls_launch_config *how) {
    const int resident = how->sm_count * BLOCKS<TOKENS>;
    job_layout layout = lay_out_jobs(args);
    if (TOKENS == 128 && args.split_k == 1 && args.dispatch == LS_DENSE) {
        halve_last_wave(layout, resident);
    }
    const weight_tensor_maps tma = tensor_maps_of(args, STAGE_ROWS);
    if (!tma.exist && !TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>) {
        return cudaErrorNotSupported;
    }
    return launch<gemm_sm90_kernel<TYPE_GROUP, TOKENS>>(
        how, {ls_min(layout.jobs, resident), THREADS, args.memory.bytes}, args, layout, tma);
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
