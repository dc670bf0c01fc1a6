/* The sm_90 GEMM: matmul for more than 16 tokens, with wgmma and TMA. It is persistent and warp-specialized.
 * Split   a block takes tiles of 128 weight rows in turn. When tiles are few, several blocks share the K slices of one
 *         (split-K), and split_k.cu adds them.
 * Sums    a K slice in one set of accumulators, and the total in another.
 * Bound   by the tensor cores, as long as one warpgroup dequantizes a quarter of a K block during the other's wgmmas.
 *
 *   producers                                  pipelines                     consumers
 *   last warp but one: TMA, or         ----->  weights, still quantized  --> warps 0 to 7, a warp tile each:
 *   warps 8 to 11: cp.async, if the            (128 rows, one K block)       dequantize into registers (A)
 *                  rows are misaligned                                            |
 *                                                                                 v
 *   last warp: TMA                     ----->  activations, as smem tiles -> wgmma (B), then the epilogue
 *                                              (the tokens, 64 of K)
 *
 * With tiles of 128 tokens, two blocks form a cluster. Each loads half of the activations and multicasts them to both,
 * since L2 could not supply each block alone. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"
#include "kernels/cuda/gemm/weight_tma.cuh"

#include <type_traits>

constexpr int ROWS = 128;
constexpr int WARP_TILES = ROWS / WARP_TILE_ROWS;
constexpr int CONSUMERS = WARP_TILES * WARP;
constexpr int MOST_SMEM_TILES = LS_MOST_SMEM_TILES; /* each is a quarter of a K block of the tokens */
constexpr int MOST_STAGES = 8; /* each is a K block of the tile's rows, or a quarter of one for 16-bit weights */

template <int TYPE> constexpr int K_BLOCK_PITCH = ls_row_pitch(LS_GEMM_SM90, TYPE);
template <int TYPE_GROUP> constexpr bool IN_SMEM_TILES = TYPE_GROUP == LS_TYPE_GROUP_HALVES;
template <int TOKENS> constexpr int BLOCKS = ls_tile_blocks(LS_GEMM_SM90, TOKENS);
template <int TYPE_GROUP, int TOKENS>
constexpr bool TAKES_MISALIGNED_ROWS = !IN_SMEM_TILES<TYPE_GROUP> && BLOCKS<TOKENS> == 1;
template <int TOKENS> constexpr int THREADS = CONSUMERS + 2 * WARPGROUP / BLOCKS<TOKENS>;

struct gemm_sm90_shared {
    pipeline_barriers<MOST_SMEM_TILES> smem_tiles;
    pipeline_barriers<MOST_STAGES> stages;
    /* Nothing writes here. A job's last quarter dequantizes this in place of a next K block, and the result is not
     * used. */
    alignas(SMEM_TILE_ROW) char idle[2 * LS_K_BLOCK];
};
static_assert(sizeof(gemm_sm90_shared) <= LS_STATIC_SHARED, "the tile tables leave this much");

/* A stage is two TMA tiles. They hold the tile's rows in order, or its gate rows and then its up rows. */
DEVICE int stage_row(bool gated, int warp_tile, int half) {
    return gated ? half * TMA_TILE_ROWS + warp_tile * HALF_ROWS : warp_tile * WARP_TILE_ROWS + half * HALF_ROWS;
}

/* Calls take(job) for each of this block's jobs. */
template <typename Taker>
DEVICE void for_each_job(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout, Taker take) {
#pragma unroll 1
    for (int number = static_cast<int>(blockIdx.x >> (layout.cluster - 1)); number < layout.jobs;
         number += layout.clusters) {
        const tile_job work(args, ctx, layout, number);
        if (work.expert_tile.count == 0) {
            break;
        }
        take(work);
    }
}

template <int TOKENS>
DEVICE void produce_activations(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                pipeline_state<MOST_SMEM_TILES> pipeline, uint32_t smem_tiles) {
    constexpr int BYTES = gemm_sm90_loads::smem_tile_bytes(TOKENS);
    const int offset = static_cast<int>(blockIdx.x) & (layout.cluster - 1) ? BYTES / 2 : 0;
    for_each_job(args, ctx, layout, [&](tile_job work) {
#pragma unroll 1
        for (; !work.is_done(); work.advance(layout)) {
#pragma unroll 1
            for (int quarter = work.k_block * QUARTERS; quarter < (work.k_block + 1) * QUARTERS;
                 quarter++, pipeline.advance()) {
                const char *from =
                    ctx.scratch + offset +
                    (static_cast<int64_t>(quarter) * args.padded_tokens + work.expert_tile.first) * SMEM_TILE_ROW;
                const uint32_t to = smem_tiles + pipeline.stage * BYTES + offset;
                pipeline.wait_empty();
                mbarrier_expect_tx(pipeline.full(), BYTES);
                layout.cluster == 1 ? tma_load(to, from, BYTES, pipeline.full())
                                    : tma_load_multicast(to, from, BYTES / 2, pipeline.full(), 3);
            }
        }
    });
#pragma unroll 1
    for (int i = 0; i < pipeline.stages;
         /* The barriers must outlive the arrivals of the cluster's other block. */
         i++, pipeline.advance()) {
        pipeline.wait_empty();
    }
}

/* With few tokens, the pipeline first fills while earlier small kernels still run, and their loads would queue behind
 * all of it. So it is filled one stage at a time. */
template <int K_BLOCK_STAGES, int TOKENS>
DEVICE void produce_weights(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                            const weight_tensor_maps &tma, pipeline_state<MOST_STAGES> pipeline, uint32_t stages) {
    int begun = 0;
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const warp_tile rows(args, layout.tiles, work.row_tile, ROWS, 0);
        const int part = static_cast<int>(rows.part - args.parts);
        const int k_block_bytes = ls_k_block_bytes(rows.part->type);
        const int tma_tile_bytes = TMA_TILE_ROWS * ls_row_pitch(LS_GEMM_SM90, rows.part->type);
#pragma unroll 1
        for (; !work.is_done(); work.advance(layout)) {
#pragma unroll 1
            for (int stage = 0; stage < K_BLOCK_STAGES; stage++, pipeline.advance()) {
                if (TOKENS <= 32 && begun < pipeline.stages && begun++) {
                    pipeline.before().wait_full();
                }
                pipeline.wait_empty();
                mbarrier_expect_tx(pipeline.full(), 2 * tma_tile_bytes);
#pragma unroll
                for (int tma_tile = 0; tma_tile < 2; tma_tile++) {
                    tma.copy(stages + pipeline.stage * args.memory.stage_bytes + tma_tile * tma_tile_bytes,
                             rows.gated ? tma_tile : part,
                             (work.k_block * k_block_bytes & -VEC16) + stage * SMEM_TILE_ROW,
                             rows.first_row + (rows.gated ? 0 : tma_tile * TMA_TILE_ROWS), work.expert_tile.expert,
                             pipeline.full());
                }
            }
        }
    });
}

/* Without a tensor map, four lanes load a row's K block with cp.async. They load zeros past the end of the row. */
template <int TYPE, bool ENDS_ROW> DEVICE void fetch_k_block(const char *k_block, int bytes_left, uint32_t row) {
    /* The lanes start at the edge of a 32-byte sector, so that no sector is split between two instructions. */
    const int offset = low_bits(k_block, 31);
    const int start = lane_index() % ROW_LANES * VEC16 - offset;
    const int vec16 = lane_index() % ROW_LANES - offset / VEC16;
    constexpr int END = gemm_sm90_loads::turns_end(TYPE);
#pragma unroll
    for (int turn = 0; turn < END; turn += ROW_LANES) {
        const uint32_t to = row + gemm_sm90_loads::vec16_at(vec16, turn);
        const char *from = k_block + start + turn * VEC16;
        if (gemm_sm90_loads::is_wanted(TYPE, vec16, turn)) {
            ENDS_ROW ? cp_async(to, from, min(max(bytes_left - start - turn * VEC16, 0), VEC16)) : cp_async(to, from);
        }
    }
}

template <int TYPE_GROUP>
DEVICE void produce_misaligned_weights(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                       pipeline_state<MOST_STAGES> pipeline, uint32_t stages, int first_warp_tile) {
    constexpr int HALVES = 2 * WARP_TILES * WARP / WARPGROUP;
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const ls_matmul_part *part = nullptr;
        const char *rows[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            const warp_tile of(args, layout.tiles, work.row_tile, ROWS, first_warp_tile + half / 2);
            rows[half] = of.weights_of(work.expert_tile.expert, half % 2, lane_index() / 4);
            part = of.part;
        }
        with_weight_type<TYPE_GROUP>(part->type, [&](auto tag) {
            using format = k_block_format<tag.value>;
            const bool gated = args.gate != LS_IDENTITY;
            const int row_at =
                (stage_row(gated, first_warp_tile, 0) + opaque(lane_index()) / 4) * K_BLOCK_PITCH<tag.value>;
#pragma unroll 1
            for (; !work.is_done(); work.advance(layout), pipeline.advance()) {
                const int at = work.k_block * format::BYTES;
                const int left = static_cast<int>(part->row_bytes) - at;
                const auto fetch = [&](auto ends_row) {
#pragma unroll
                    for (int half = 0; half < HALVES; half++) {
                        fetch_k_block<tag.value, ends_row.value>(
                            rows[half] + at, left,
                            stages + pipeline.stage * args.memory.stage_bytes + row_at +
                                stage_row(gated, half / 2, half % 2) * K_BLOCK_PITCH<tag.value>);
                    }
                };
                pipeline.wait_empty();
                const bool is_whole = format::IS_ALIGNED && format::ELEMENTS == LS_K_BLOCK;
                is_whole || left >= gemm_sm90_loads::vec16s(tag.value) * VEC16 ? fetch(type_tag<false>())
                                                                               : fetch(type_tag<true>());
                cp_async_mbarrier_arrive(pipeline.full());
            }
        });
    });
    cp_async_wait_all();
}

template <int TOKENS> struct consumer {
    const job_layout &layout;
    const ls_tile_memory &memory;
    pipeline_state<MOST_SMEM_TILES> smem_tiles;
    pipeline_state<MOST_STAGES> stages;
    uint64_t first_smem_tile;
    const char *first_stage, *codebook, *idle;

    /* `start` is the offset of the lane's row in a stage, plus the misalignment of that row's first K block. */
    template <int TYPE>
    METHOD fragment_source source_of(int start, int k_block, int fragment, bool exists = true) const {
        using format = k_block_format<TYPE>;
        const int row_at = format::IS_ALIGNED ? start : (start & -VEC16) | ((start + k_block * format::BYTES) & 15);
        const char *bytes = first_stage + stages.stage * memory.stage_bytes + row_at;
        return fragment_source{exists ? bytes : idle, fragment, codebook};
    }

    /* Arrives at the empty barrier in every block of the cluster, since each produces a part of the smem tile. */
    METHOD void release_smem_tile(uint32_t barrier) const {
        mbarrier_arrive_in_cluster(barrier, lane_index() & (layout.cluster - 1), lane_index() < layout.cluster);
    }

    /* Calls take(acc) for each K slice. One quarter is dequantized while the one before it is in the tensor cores. No
     * wgmma is in flight from one K block to the next, because ptxas would then reserve its operands' registers for the
     * whole kernel, for each type. */
    template <int TYPE, typename Taker>
    METHOD void mainloop(tile_job work, const warp_tile &rows, int warp, Taker take) {
        /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
        const int lane = opaque(lane_index());
        constexpr bool BY_QUARTERS = ls_stages_are_smem_tiles(LS_GEMM_SM90, TYPE);
        int starts[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            starts[half] = BY_QUARTERS ? smem_tile_offset(0, stage_row(rows.gated, warp, half) + lane % 8, lane / 8)
                                       : (stage_row(rows.gated, warp, half) + lane / 4) * K_BLOCK_PITCH<TYPE> +
                                             low_bits(rows.weights_of(work.expert_tile.expert, half, lane / 4),
                                                      k_block_format<TYPE>::IS_ALIGNED ? 0 : 15);
        }
        float acc[TOKENS / 2] = {};
        uint32_t a[2][QUARTER_MMAS][4];
        stages.wait_full();
        std::conditional_t<BY_QUARTERS, smem_tile_dequantizer, dequantizer<TYPE>> halves[2] = {
            source_of<TYPE>(starts[0], work.k_block, lane % 4), source_of<TYPE>(starts[1], work.k_block, lane % 4)};
        fetch_quarter(halves, 0);
        dequantize_quarter(halves, 0, a[0]);
        bool keep = false;
#pragma unroll 1
        do {
            const bool ends_k_slice = work.advance(layout);
            uint32_t in_use = 0; /* the empty barrier of the smem tile before */
            fence_operand(acc);
#pragma unroll
            for (int quarter = 0; quarter < QUARTERS; quarter++) {
                fence_operand(a[quarter % 2]);
                if (BY_QUARTERS || quarter == QUARTERS - 1) {
                    const bool follows = quarter < QUARTERS - 1 || !work.is_done();
                    mbarrier_arrive_if(true, stages.empty());
                    stages.advance();
                    if (follows) {
                        stages.wait_full();
                    }
                    halves[0] = source_of<TYPE>(starts[0], work.k_block, lane % 4, follows);
                    halves[1] = source_of<TYPE>(starts[1], work.k_block, lane % 4, follows);
                }
                fetch_quarter(halves, (quarter + 1) % QUARTERS);
                smem_tiles.wait_full();
                const uint64_t smem_tile = first_smem_tile + smem_tiles.stage * (TOKENS * SMEM_TILE_ROW / VEC16);
                wgmma_fence();
#pragma unroll
                for (int s = 0; s < QUARTER_MMAS; s++) {
                    wgmma<TYPE == LS_BF16>(acc, a[quarter % 2][s], smem_tile + s * 2, quarter || s || keep);
                }
                wgmma_commit();
                if (quarter > 0) {
                    wgmma_wait<1>();
                    release_smem_tile(in_use);
                }
                dequantize_quarter(halves, (quarter + 1) % QUARTERS, a[(quarter + 1) % 2]);
                in_use = smem_tiles.empty();
                smem_tiles.advance();
            }
            fence_operand(a[0]);
            wgmma_wait<0>();
            fence_operand(acc);
            release_smem_tile(in_use);
            if (ends_k_slice) {
                take(acc);
            }
            keep = !ends_k_slice;
        } while (!work.is_done());
    }
};

template <int TYPE_GROUP, int TOKENS>
DEVICE void consume_tiles(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                          consumer<TOKENS> self, int warp) {
    for_each_job(args, ctx, layout, [&](const tile_job &work) {
        const warp_tile rows(args, layout.tiles, work.row_tile, ROWS, warp);
        float total[TOKENS / 2] = {};
        float4 *k_slice = work.acc_in_scratch(args, ctx, layout);
        const auto take = [&](const float(&acc)[TOKENS / 2]) {
            if (args.split_k == 1) {
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i++) {
                    total[i] += acc[i];
                }
                return;
            }
#pragma unroll
            for (int i = 0; i < TOKENS / 2; i += 4, k_slice += CONSUMERS) {
                *k_slice = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
            }
        };
        with_weight_type<TYPE_GROUP>(rows.part->type,
                                     [&](auto tag) { self.template mainloop<tag.value>(work, rows, warp, take); });
        if (args.split_k == 1) {
            rows.gated ? store_tile<true>(args, ctx, rows, work.expert_tile, total)
                       : store_tile<false>(args, ctx, rows, work.expert_tile, total);
        }
    });
}

template <int TYPE_GROUP, int TOKENS>
static __global__ void __launch_bounds__(THREADS<TOKENS>, BLOCKS<TOKENS>)
    gemm_sm90_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                     const __grid_constant__ job_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    extern __shared__ __align__(16) char memory[];
    __shared__ gemm_sm90_shared shared;
    pdl_trigger();
    char *smem_tiles = align_to_smem_tile(memory);
    const char *stages = smem_tiles + args.memory.smem_tiles * gemm_sm90_loads::smem_tile_bytes(TOKENS);
    load_codebook<TYPE_GROUP>(args, smem_tiles + args.memory.codebook_at);
    shared.smem_tiles.init(1, WARP_TILES * layout.cluster);
    shared.stages.init(tma.exist ? 1 : WARPGROUP, CONSUMERS);
    fence_barrier_init();
    layout.cluster == 1 ? __syncthreads() : sync_cluster();
    const int warp = warp_index();
    if (warp < WARP_TILES) {
        setmaxnreg_inc<BLOCKS<TOKENS> == 1 ? 216 : 104>();
        pdl_wait(ctx);
        consume_tiles<TYPE_GROUP, TOKENS>(args, ctx, layout,
                                          {layout,
                                           args.memory,
                                           {shared.smem_tiles, args.memory.smem_tiles},
                                           {shared.stages, args.memory.stages},
                                           smem_tile_descriptor(shared_address(smem_tiles)),
                                           stages,
                                           smem_tiles + args.memory.codebook_at,
                                           shared.idle},
                                          warp);
        return;
    }
    const pipeline_state<MOST_STAGES> pipeline(shared.stages, args.memory.stages);
    const bool can_prefetch = args.weights_prefetchable && args.dispatch == LS_DENSE;
    if (BLOCKS<TOKENS> == 1 && warp < WARP_TILES + 4) {
        setmaxnreg_dec<48>();
        if (TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS> && !tma.exist) {
            if (!can_prefetch) {
                pdl_wait(ctx);
            }
            produce_misaligned_weights<TYPE_GROUP>(args, ctx, layout, pipeline, shared_address(stages),
                                                   (warp - WARP_TILES) * 2);
        }
        return;
    }
    setmaxnreg_dec<32>();
    if (threadIdx.x == THREADS<TOKENS> - WARP) {
        pdl_wait(ctx);
        produce_activations<TOKENS>(args, ctx, layout, {shared.smem_tiles, args.memory.smem_tiles},
                                    shared_address(smem_tiles));
    } else if (threadIdx.x == THREADS<TOKENS> - 2 * WARP && tma.exist) {
        if (!can_prefetch) {
            pdl_wait(ctx);
        }
        produce_weights<IN_SMEM_TILES<TYPE_GROUP> ? QUARTERS : 1, TOKENS>(args, ctx, layout, tma, pipeline,
                                                                          shared_address(stages));
    }
}

template <int TYPE_GROUP, int TOKENS> static int launch_tiles(const ls_matmul_args &args, const ls_launch_config *how) {
    const bool paired = TOKENS == 128 && args.split_k == 1 && args.dispatch == LS_DENSE &&
                        ls_matmul_all_row_tiles(&args) > 1 && how->sm_count > 1;
    job_layout layout = lay_out_jobs(args, paired ? 2 : 1);
    layout.clusters = static_cast<int>(ls_min(layout.jobs, how->sm_count * BLOCKS<TOKENS> / layout.cluster));
    const weight_tensor_maps tma = tensor_maps_of(args);
    if (!tma.exist && !TAKES_MISALIGNED_ROWS<TYPE_GROUP, TOKENS>) {
        return cudaErrorNotSupported;
    }
    return launch<gemm_sm90_kernel<TYPE_GROUP, TOKENS>>(
        how, {layout.clusters * layout.cluster, THREADS<TOKENS>, args.memory.bytes, layout.cluster}, args, layout, tma);
}

template <int TYPE_GROUP> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch_config *how) {
#define LAUNCH(table, kind, rows, width, stages)                                                                       \
    if constexpr (kind == LS_GEMM_SM90) {                                                                              \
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
