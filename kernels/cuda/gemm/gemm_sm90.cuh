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
template <int TYPE_GROUP, int TOKENS>
constexpr int THREADS = CONSUMERS + (1 + TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>)*WARPGROUP;

template <int TYPE_GROUP, int TOKENS>
static __global__ void __launch_bounds__(THREADS<TYPE_GROUP, TOKENS>, BLOCKS<TOKENS>)
    gemm_sm90_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                     const __grid_constant__ job_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    constexpr bool MISALIGNED = TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>;
    constexpr int LAST_WARP = THREADS<TYPE_GROUP, TOKENS> / WARP - 1;
    extern __shared__ __align__(16) char memory[];
    __shared__ gemm_sm90_shared shared;
    pdl_trigger();
    char *smem_tiles = align_to_smem_tile(memory);
    const char *stages = smem_tiles + args.memory.smem_tiles * gemm_loads::smem_tile_bytes(TOKENS);
    load_codebook<TYPE_GROUP>(args, smem_tiles + args.memory.codebook_at);
    const int warp = warp_index();
#pragma unroll 1
    for (int stage = warp; stage < max(args.memory.stages, args.memory.smem_tiles); stage += LAST_WARP + 1) {
        shared.smem_tiles.init_stage(stage, 1, WARP_TILES * layout.cluster);
        shared.stages.init_stage(stage, tma.exist ? 1 : WARPGROUP, WARPGROUP + 4 * layout.lsx_quad);
    }
    if (warp > LAST_WARP - MOST_HEADERS) {
        shared.headers.init_stage(LAST_WARP - warp, 1, CONSUMERS + WARP);
    }
    fence_barrier_init();
    fence_async_proxy();
    layout.cluster == 1 ? __syncthreads() : sync_cluster();
    const pipeline_state<MOST_STAGES> pipeline(shared.stages, args.memory.stages);
    const pipeline_state<MOST_SMEM_TILES> activations(shared.smem_tiles, args.memory.smem_tiles);
    const header_pipeline<TOKENS> headers(shared, args.memory, shared_address(smem_tiles));
    if (warp < WARP_TILES) {
        setmaxnreg_inc<BLOCKS<TOKENS> == 2 ? 104 : MISALIGNED ? 224 : 232>();
        pdl_wait(ctx);
        consumer<TYPE_GROUP, TOKENS>{args, ctx, layout, activations, pipeline, headers, smem_tiles, warp}.run();
        return;
    }
    const bool can_prefetch = args.weights_prefetchable && args.dispatch == LS_DENSE;
    if (MISALIGNED && warp < WARP_TILES + 4) {
        setmaxnreg_dec<40>();
        if constexpr (MISALIGNED) {
            if (!tma.exist) {
                if (!can_prefetch) {
                    pdl_wait(ctx);
                }
                produce_misaligned_weights<TYPE_GROUP>(args, ctx, layout, pipeline, shared_address(stages),
                                                       warp - WARP_TILES);
            }
        }
        return;
    }
    setmaxnreg_dec<ls_is_wide_group(TYPE_GROUP) ? 40 : MISALIGNED ? 24 : 32>();
    if (warp == LAST_WARP) {
        pdl_wait(ctx);
        produce_activations(args, ctx, layout, headers, activations, shared_address(smem_tiles));
    } else if (warp == LAST_WARP - 1 && lane_index() == 0 && tma.exist) {
        if (!can_prefetch) {
            pdl_wait(ctx);
        }
        produce_weights<TOKENS>(args, ctx, layout, tma, pipeline, shared_address(stages));
    } else if (warp == LAST_WARP - 2 && lane_index() == 0) {
        pdl_wait(ctx);
        produce_headers(args, ctx, layout, headers);
    }
}

#include <stdio.h>
#include <stdlib.h>
static int lsx(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

template <int TYPE_GROUP, int TOKENS>
static int launch_tiles(const ls_matmul_args &given, const ls_launch_config *how) {
    ls_matmul_args args = given;
    if (TOKENS == 128 && lsx("LSX_TILES", 0)) {
        ls_tile_memory &m = args.memory;
        const int headers = m.total_at - m.headers_at;
        const int total = lsx("LSX_TOTAL", 1) ? m.codebook_at - m.total_at : 0;
        const int codebook = ls_codebook_bytes(args.codebook);
        m.smem_tiles = lsx("LSX_TILES", 0);
        m.stages = (int)ls_min((225 * 1024 - headers - total - codebook - m.smem_tiles * 16384) / m.stage_bytes, 16);
        m.headers_at = m.smem_tiles * 16384 + m.stages * m.stage_bytes;
        m.total_at = m.headers_at + headers;
        m.codebook_at = m.total_at + total;
        m.bytes = 1024 + m.codebook_at + codebook;
        m = m.stages < 2 ? given.memory : m;
    }
    const bool paired = TOKENS == 128 && args.split_k == 1 && args.dispatch == LS_DENSE &&
                        ls_matmul_all_row_tiles(&args) > 1 && how->sm_count > 1 && lsx("LSX_PAIR", 1);
    job_layout layout = lay_out_jobs(args, paired ? 2 : 1);
    const weight_tensor_maps tma = tensor_maps_of(args, STAGE_ROWS);
    int resident = how->sm_count * BLOCKS<TOKENS> / layout.cluster;
    if (paired && tma.exist && args.tokens % 256 == 0 && lsx("LSX_QUAD", 0)) {
        constexpr auto kernel = gemm_sm90_kernel<TYPE_GROUP, TOKENS>;
        configure_once<kernel>(how->shared);
        cudaLaunchAttribute attribute = {};
        attribute.id = cudaLaunchAttributeClusterDimension;
        attribute.val.clusterDim = {4, 1, 1};
        cudaLaunchConfig_t config = {};
        config.gridDim = 128;
        config.blockDim = THREADS<TYPE_GROUP, TOKENS>;
        config.dynamicSmemBytes = args.memory.bytes;
        config.attrs = &attribute;
        config.numAttrs = 1;
        static int quads;
        if (!quads) {
            cudaOccupancyMaxActiveClusters(&quads, kernel, &config);
            fprintf(stderr, "quads %d\n", quads);
        }
        resident = quads;
        layout.lsx_quad = 1;
        layout.first_halved = layout.jobs /= 2;
    }
    if (TOKENS == 128 && args.split_k == 1 && args.dispatch == LS_DENSE && lsx("LSX_HALVE", 1)) {
        halve_last_wave(layout, resident);
    }
    layout.clusters = static_cast<int>(ls_min(layout.jobs, resident));
    layout.lsx_turn = lsx("LSX_TURN", 3);
    if (!tma.exist && !TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>) {
        return cudaErrorNotSupported;
    }
#ifdef LSX_CLOCK
    struct dump {
        ~dump() {
            static uint32_t m[2][1024];
            cudaDeviceSynchronize();
            cudaMemcpyFromSymbol(m, lsx_marks, sizeof m);
            for (int w = 0; w < 2; w++) {
                printf("@%d t%d", w, TOKENS);
                for (int i = 1; i < (w ? 30 : 130) && m[w][i]; i++) {
                    printf("%s%d:%u", m[w][i] % 8 ? " " : " |", m[w][i] % 8,
                           ((m[w][i] & ~7U) - (m[w][i - 1] & ~7U)) >> 3);
                }
                printf("\n");
            }
            memset(m, 0, sizeof m);
            cudaMemcpyToSymbol(lsx_marks, m, sizeof m);
        }
    } dumper;
#endif
    return launch<gemm_sm90_kernel<TYPE_GROUP, TOKENS>>(how,
                                                        {layout.clusters * layout.cluster << layout.lsx_quad,
                                                         THREADS<TYPE_GROUP, TOKENS>, args.memory.bytes,
                                                         layout.cluster << layout.lsx_quad},
                                                        args, layout, tma);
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
