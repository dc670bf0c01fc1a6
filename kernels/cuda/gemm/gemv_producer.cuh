/* The GEMV's producer warp, which loads the weights with TMA. */
#ifndef LS_CUDA_GEMM_GEMV_PRODUCER_CUH
#define LS_CUDA_GEMM_GEMV_PRODUCER_CUH

#include "kernels/cuda/gemm/gemv_shared.cuh"

constexpr int AHEAD_BYTES = 32 << 20;
constexpr int AHEAD_BYTES_PER_CYCLE = 1700;

/* Prefetches this block's share of the next product's first weights to L2, until the consumers reach its own last
 * stage. That keeps memory busy while the small kernels in between run. The pace stays under memory's bandwidth, since
 * a queue there would delay them. */
DEVICE void prefetch_next_weights(const ls_matmul_args &args, const pipeline_state<MOST_STAGES> &last,
                                  const pipeline_state<MOST_STAGES> &until) {
    constexpr int RUN = 4 << 10;
    last.wait_full();
    unsigned due = clock();
#pragma unroll 1
    for (unsigned run = blockIdx.x; run < AHEAD_BYTES / RUN && args.ahead_count; run += gridDim.x) {
        const ls_bytes &weights = args.ahead[run % args.ahead_count];
        const int64_t at = static_cast<int64_t>(run / args.ahead_count) * RUN;
        do {
            if (until.is_released()) {
                return;
            }
            __nanosleep(64);
        } while (static_cast<int>(clock() - due) < 0);
        due += gridDim.x * RUN / AHEAD_BYTES_PER_CYCLE;
        if (at + RUN <= weights.size) {
            tma_prefetch_l2(weights.data + at, RUN);
        }
    }
}

/* Copies start and end at multiples of 16, so they may read up to 15 bytes of a neighbouring row or of padding. */
template <int GROUPS>
DEVICE void produce_weights(const ls_matmul_args &args, const kernel_context &ctx, const gemv_layout &layout,
                            gemv_shared<GROUPS> &shared, uint32_t stages) {
    const int lane = lane_index();
    pipeline_state<MOST_STAGES> pipeline(shared.weights, args.memory.stages);
    pipeline_state<MOST_STAGES> oldest = pipeline; /* the oldest stage in flight */
    int issued = 0;
    int flying = 0;
    gemv_tile tile(args, ctx, layout, blockIdx.x, true);
    int expert = tile.load_expert(args, ctx);
#pragma unroll 1
    for (unsigned number = blockIdx.x + gridDim.x; tile.expert_tile.count; number += gridDim.x) {
        const gemv_tile next(args, ctx, layout, number, true);
        const int next_expert = next.load_expert(args, ctx);
        const warp_tile rows(args, layout.tiles, tile.row_tile, WARP_TILE_ROWS, 0);
        const auto shape = layout.parts[rows.part - args.parts];
        const char *row =
            rows.weights_of(ls_is_expert(&args.experts, expert) ? expert : 0, lane / HALF_ROWS % 2, lane % HALF_ROWS);
        const int offset = low_bits(row, 15);
        const int row_bytes = static_cast<int>(rows.part->row_bytes);
#pragma unroll 1
        for (int at = 0; at < row_bytes; at += shape.stage_row_bytes, pipeline.advance()) {
            const int size = gemv_loads::copy_size(offset, min(row_bytes - at, shape.stage_row_bytes));
            /* With a single stage, memory would otherwise idle while the consumers read it. */
            if (lane < WARP_TILE_ROWS && pipeline.stages == 1) {
                tma_prefetch_l2(row - offset + at, size);
            }
            if (flying < min(layout.stages_in_flight + (issued++ >= pipeline.stages), pipeline.stages)) {
                flying++;
            } else {
                oldest.wait_full();
                oldest.advance();
            }
            pipeline.wait_empty();
            stage_info &info = shared.infos[pipeline.stage];
            if (lane == 0) {
                *reinterpret_cast<int4 *>(&info) = {rows.part->type, next.expert_tile.first, next.expert_tile.count, 0};
            }
            if (lane < WARP_TILE_ROWS) {
                info.offset[lane % HALF_ROWS][lane / HALF_ROWS] = static_cast<uint8_t>(offset);
                mbarrier_expect_tx(pipeline.full(), size);
                tma_load_evict_first(stages + pipeline.stage * args.memory.stage_bytes + lane * shape.pitch,
                                     row - offset + at, size, pipeline.full());
            }
        }
        tile = next;
        expert = next_expert;
    }
    if (lane == 0 && issued) {
        prefetch_next_weights(args, pipeline.before(),
                              issued > 1 && pipeline.stages > 1 ? pipeline.before().before() : pipeline.before());
    }
}

#endif
