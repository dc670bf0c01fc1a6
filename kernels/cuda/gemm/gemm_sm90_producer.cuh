/* The producers of the sm_90 GEMM: of activations and of weights. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_PRODUCER_CUH
#define LS_CUDA_GEMM_GEMM_SM90_PRODUCER_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"

/* Brings the columns and the factors of a routed job's tokens to L1, where the epilogue then finds them. A prefetch would
 * stop at L2. Returns zero, once the loads have ended. */
DEVICE uint32_t warm_tokens(const ls_matmul_args &args, const kernel_context &ctx, const ls_expert_tile &tokens) {
    constexpr int SECTOR_TOKENS = 8;
    const int token = lane_index() / 2 * SECTOR_TOKENS;
    const char *array = ctx.scratch + (lane_index() % 2 ? args.factors_at : args.sorted_ids_at);
    const bool wanted = args.dispatch == LS_SORTED && token < tokens.count;
    return load_if(wanted, reinterpret_cast<const int32_t *>(array) + tokens.first + token, 0) & args.k >> 31;
}

/* Loads a buffer, and perhaps the header of its K block. One thread calls it. */
template <int TOKENS>
DEVICE void load_buffer(const ls_matmul_args &args, const kernel_context &ctx,
                        const activation_pipeline<TOKENS> &pipeline, const tile_job &work, int quarter, bool is_low,
                        bool has_header) {
    const bool has_sums = args.memory.header_bytes == gemm_loads::header_bytes(TOKENS, true);
    const int width = ls_sm90_width(TOKENS, work.expert_tile.count);
    const int bytes = gemm_loads::smem_tile_bytes(width);
    const int first = work.expert_tile.first;
    const char *limbs = ctx.scratch + (is_low ? args.low_limbs_at : 0);
    pipeline.wait_empty();
    pipeline.refines() = is_low;
    mbarrier_expect_tx(pipeline.full(),
                       BUFFER_QUARTERS * bytes + has_header * gemm_loads::header_bytes(width, has_sums));
#pragma unroll
    for (int i = 0; i < BUFFER_QUARTERS; i++) {
        tma_load(pipeline.buffer() + i * pipeline.SMEM_TILE_BYTES,
                 limbs + smem_tile_at(args, work.k_block * QUARTERS + quarter + i, first), bytes, pipeline.full());
    }
    if (has_header) {
        const header_layout from{args};
        tma_load(pipeline.scales(), ctx.scratch + from.scale_at(work.k_block, first), width * sizeof(float),
                 pipeline.full());
#pragma unroll
        for (int limb = 0; limb < 2 && has_sums; limb++) {
            tma_load(pipeline.sums(limb), ctx.scratch + from.sums_at(work.k_block, first, limb), width * VEC16,
                     pipeline.full());
        }
    }
}

/* A whole warp calls it, to read the scales one K block ahead. Where a token is refined, the low limbs come first. */
template <int TOKENS>
DEVICE void produce_activations(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                activation_pipeline<TOKENS> pipeline) {
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const auto load_scales = [&](int k_block) {
            const int token = lane_index() * 4;
            uint4 four = {};
            load_if(token < work.expert_tile.count && k_block < work.end_k_block,
                    ctx.scratch + header_layout{args}.scale_at(k_block, work.expert_tile.first + token), four);
            return four;
        };
        uint4 scales = load_scales(work.k_block);
        scales.x |= warm_tokens(args, ctx, work.expert_tile);
#pragma unroll 1
        for (; !work.is_done(); work.advance(), pipeline.next_header()) {
            const bool refines =
                __any_sync(ALL_LANES, is_refined(ls_from_bits(scales.x | scales.y | scales.z | scales.w)));
            const int first = refines ? -QUARTERS : 0;
            scales = load_scales(work.k_block + 1);
#pragma unroll 1
            for (int quarter = first; quarter < QUARTERS; quarter += BUFFER_QUARTERS, pipeline.advance()) {
                if (elect_one()) {
                    load_buffer(args, ctx, pipeline, work, quarter & (QUARTERS - 1), quarter < 0, quarter == first);
                }
                __syncwarp();
            }
        }
    });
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
                tma.copy_stage(args, stages + pipeline.stage * args.memory.stage_bytes, pitch, STAGE_ROWS, part,
                               work.k_block * k_block_bytes, rows.first_row + (first >> rows.gated),
                               work.expert_tile.expert, pipeline.full());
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

constexpr int COPYING_WARPS = 2;

/* Copying warp `index` loads what is the same TMA tile of every stage: a run of rows of one matrix. */
template <int TYPE_GROUP>
DEVICE void produce_misaligned_weights(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                       pipeline_state<MOST_STAGES> pipeline, uint32_t stages, int index) {
    constexpr int RUN = STAGE_ROWS / COPYING_WARPS;
    for_each_job(args, ctx, layout, [&](tile_job work) {
        const warp_tile of(args, layout.tiles, work.row_tile, ROWS, 0);
        const ls_matmul_part &part = of.part[of.gated ? index : 0];
        const auto row_bytes = static_cast<uint32_t>(part.row_bytes);
        const char *matrix = part.weights + int64_t{work.expert_tile.expert} * part.rows * row_bytes;
        const int first_row = of.first_row + (of.gated ? 0 : index * RUN) + lane_index() / ROW_LANES;
        with_weight_type<TYPE_GROUP>(part.type, [&](auto tag) {
            using format = k_block_format<tag.value>;
            constexpr int PITCH = K_BLOCK_PITCH<tag.value>;
            const int row_at = (index * RUN + fresh_lane_index() / ROW_LANES) * PITCH;
            const auto fetch = [&](int first, auto ends_row) {
                const int at = work.k_block * format::BYTES;
                const uint32_t to = stages + pipeline.stage * args.memory.stage_bytes + row_at;
#pragma unroll
                for (int row = 0; row < RUN; row += HALF_ROWS) {
                    const uint32_t number = min(first + row, part.rows - 1);
                    fetch_k_block<tag.value, ends_row.value>(matrix + at + uint64_t{number} * row_bytes, row_bytes - at,
                                                             to + row * PITCH);
                }
            };
#pragma unroll 1
            for (; !work.is_done(); work.advance()) {
                const int left = static_cast<int>(row_bytes) - work.k_block * format::BYTES;
                const bool is_whole = format::IS_ALIGNED && format::ELEMENTS == LS_K_BLOCK;
                const bool is_inside = is_whole || left >= gemm_sm90_loads::vec16s(tag.value) * VEC16;
#pragma unroll 1
                for (int first = 0; first < ROWS; first += STAGE_ROWS, pipeline.advance()) {
                    pipeline.wait_empty();
                    const int row = first_row + (first >> of.gated);
                    is_inside ? fetch(row, type_tag<false>()) : fetch(row, type_tag<true>());
                    cp_async_mbarrier_arrive(pipeline.full());
                }
            }
        });
    });
    cp_async_wait_all();
}

#endif
