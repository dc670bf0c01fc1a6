/* The producers of the sm_90 GEMM: of headers, of activations and of weights. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_PRODUCER_CUH
#define LS_CUDA_GEMM_GEMM_SM90_PRODUCER_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"

/* One thread calls it. */
template <int TOKENS>
DEVICE void produce_headers(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                            header_pipeline<TOKENS> headers) {
    const bool has_sums = args.memory.header_bytes == gemm_loads::header_bytes(TOKENS, true);
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const int width = width_of<TOKENS>(work);
#pragma unroll 1
        for (; !work.is_done(); work.advance(), headers.advance()) {
            const header_layout from{args};
            const int first = work.expert_tile.first;
            headers.wait_empty();
            mbarrier_expect_tx(headers.full(), gemm_loads::header_bytes(width, has_sums));
            tma_load(headers.scales(), ctx.scratch + from.scale_at(work.k_block, first), width * sizeof(float),
                     headers.full());
            if (has_sums) {
                tma_load(headers.sums(0), ctx.scratch + from.sums_at(work.k_block, first, 0), width * VEC16,
                         headers.full());
                tma_load(headers.sums(1), ctx.scratch + from.sums_at(work.k_block, first, 1), width * VEC16,
                         headers.full());
            }
        }
    });
}

/* Brings the columns and the factors of a routed job's tokens to L1, where the epilogue then finds them. */
DEVICE void warm_tokens(const ls_matmul_args &args, const kernel_context &ctx, const ls_expert_tile &tokens) {
    constexpr int SECTOR_TOKENS = 8;
    const int token = lane_index() / 2 * SECTOR_TOKENS;
    const char *array = ctx.scratch + (lane_index() % 2 ? args.factors_at : args.sorted_ids_at);
    prefetch_l1_if(args.dispatch == LS_SORTED && token < tokens.count,
                   reinterpret_cast<const float *>(array) + tokens.first + token);
}

/* A whole warp calls it, to read the headers. Where a token is refined, the K block's low limbs come first. */
template <int TOKENS>
DEVICE void produce_activations(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                header_pipeline<TOKENS> headers, pipeline_state<MOST_SMEM_TILES> pipeline,
                                uint32_t smem_tiles) {
    constexpr int BYTES = gemm_loads::smem_tile_bytes(TOKENS);
    for_each_job(args, ctx, layout, [&](tile_job work) {
        warm_tokens(args, ctx, work.expert_tile);
        const int bytes = gemm_loads::smem_tile_bytes(width_of<TOKENS>(work));
        const int offset = static_cast<int>(blockIdx.x) & (layout.cluster - 1) ? bytes / 2 : 0;
#pragma unroll 1
        for (; !work.is_done(); work.advance()) {
            const int first = headers.wait_and_vote(work.expert_tile.count) ? -QUARTERS : 0;
            headers.release();
#pragma unroll 1
            for (int quarter = first; quarter < QUARTERS && lane_index() == 0; quarter++, pipeline.advance()) {
                const char *from = ctx.scratch + offset + (quarter < 0 ? args.low_limbs_at : 0) +
                                   smem_tile_at(args, work.k_block * QUARTERS + (quarter & 3), work.expert_tile.first);
                const uint32_t to = smem_tiles + pipeline.stage * BYTES + offset;
                pipeline.wait_empty();
                mbarrier_expect_tx(pipeline.full(), bytes);
                layout.cluster == 1
                    ? tma_load(to, from, bytes, pipeline.full())
                    : tma_load_multicast(to, from, bytes / 2, pipeline.full(), 3 << (blockIdx.x & 2 * layout.lsx_quad));
            }
            __syncwarp();
        }
    });
    /* The barriers must outlive the arrivals of the cluster's other block. */
#pragma unroll 1
    for (int i = 0; i < pipeline.stages && lane_index() == 0; i++, pipeline.advance()) {
        pipeline.wait_empty();
    }
}

/* With few tokens, the pipeline first fills while earlier small kernels still run, and their loads would queue behind
 * all of it. So it is filled one K block at a time. */
template <int TOKENS>
DEVICE void produce_weights(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                            const weight_tensor_maps &tma, pipeline_state<MOST_STAGES> pipeline, uint32_t stages) {
    int begun = 0;
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const warp_tile rows(args, layout.tiles, work.row_tile, ROWS, 0);
        const int part = static_cast<int>(rows.part - args.parts);
        const int k_block_bytes = ls_k_block_bytes(rows.part->type);
        const int pitch = ls_row_pitch(rows.part->type);
#pragma unroll 1
        for (; !work.is_done(); work.advance()) {
            if (TOKENS <= 32 && 2 * begun < pipeline.stages && begun++) {
                pipeline.before().wait_full();
            }
#pragma unroll 1
            for (int first = 0; first < ROWS; first += STAGE_ROWS, pipeline.advance()) {
                pipeline.wait_empty();
                if (TOKENS == 128 && layout.lsx_quad) {
                    tma.share_stage(args, stages + pipeline.stage * args.memory.stage_bytes, pitch, STAGE_ROWS, part,
                                    work.k_block * k_block_bytes, rows.first_row + (first >> rows.gated),
                                    pipeline.full());
                    continue;
                }
                tma.copy_stage(args, stages + pipeline.stage * args.memory.stage_bytes, pitch, STAGE_ROWS, part,
                               work.k_block * k_block_bytes, rows.first_row + (first >> rows.gated),
                               work.expert_tile.expert, pipeline.full());
            }
        }
    });
#pragma unroll 1
    for (int i = 0; i < pipeline.stages && layout.lsx_quad; i++, pipeline.advance()) {
        pipeline.wait_empty();
    }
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

/* Each warp of a warpgroup calls it, and loads warp tile `index` of every stage. */
template <int TYPE_GROUP>
DEVICE void produce_misaligned_weights(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                       pipeline_state<MOST_STAGES> pipeline, uint32_t stages, int index) {
    constexpr int TILE_STAGES = ROWS / STAGE_ROWS;
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const ls_matmul_part *part = nullptr;
        const char *rows[TILE_STAGES][2];
#pragma unroll
        for (int i = 0; i < 2 * TILE_STAGES; i++) {
            const warp_tile of(args, layout.tiles, work.row_tile, ROWS, i / 2 * STAGE_WARP_TILES + index);
            rows[i / 2][i % 2] = of.weights_of(work.expert_tile.expert, i % 2, lane_index() / ROW_LANES);
            part = of.part;
        }
        with_weight_type<TYPE_GROUP>(part->type, [&](auto tag) {
            using format = k_block_format<tag.value>;
            constexpr int PITCH = K_BLOCK_PITCH<tag.value>;
            const bool gated = args.gate != LS_IDENTITY;
            const int row_at = (stage_row(gated, STAGE_ROWS, index, 0) + opaque(lane_index()) / ROW_LANES) * PITCH;
#pragma unroll 1
            for (; !work.is_done(); work.advance()) {
                const int at = work.k_block * format::BYTES;
                const int left = static_cast<int>(part->row_bytes) - at;
                const auto fetch = [&](auto ends_row) {
#pragma unroll
                    for (int i = 0; i < TILE_STAGES; i++, pipeline.advance()) {
                        const uint32_t to = stages + pipeline.stage * args.memory.stage_bytes + row_at;
                        pipeline.wait_empty();
#pragma unroll
                        for (int half = 0; half < 2; half++) {
                            fetch_k_block<tag.value, ends_row.value>(
                                rows[i][half] + at, left, to + stage_row(gated, STAGE_ROWS, 0, half) * PITCH);
                        }
                        cp_async_mbarrier_arrive(pipeline.full());
                    }
                };
                const bool is_whole = format::IS_ALIGNED && format::ELEMENTS == LS_K_BLOCK;
                is_whole || left >= gemm_sm90_loads::vec16s(tag.value) * VEC16 ? fetch(type_tag<false>())
                                                                               : fetch(type_tag<true>());
            }
        });
    });
    cp_async_wait_all();
}

#endif
