/* What the warps of the sm_90 GEMM share. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_SHARED_CUH
#define LS_CUDA_GEMM_GEMM_SM90_SHARED_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"
#include "kernels/cuda/gemm/weight_tma.cuh"

constexpr int ROWS = 128;
constexpr int WARP_TILES = ROWS / WARP_TILE_ROWS;
constexpr int CONSUMERS = WARP_TILES * WARP;
constexpr int STAGE_ROWS = LS_SM90_STAGE_ROWS;
constexpr int STAGE_WARP_TILES = STAGE_ROWS / WARP_TILE_ROWS;
constexpr int MOST_SMEM_TILES = LS_MOST_SMEM_TILES; /* each is a quarter of a K block of the tokens */
constexpr int MOST_STAGES = 16;                     /* each is a K block of one warpgroup's rows */
constexpr int MOST_HEADERS = 4;                     /* each is for a K block of the tokens */

/* A job loads and multiplies half, three quarters or all of a tile's tokens, since few experts fill a tile. */
template <int TOKENS> DEVICE int width_of(const tile_job &work) {
    return max((work.expert_tile.count + TOKENS / 4 - 1) & -(TOKENS / 4), TOKENS / 2);
}

template <int TYPE> constexpr int K_BLOCK_PITCH = ls_row_pitch(TYPE);

struct gemm_sm90_shared {
    pipeline_barriers<MOST_SMEM_TILES> smem_tiles;
    pipeline_barriers<MOST_STAGES> stages;
    pipeline_barriers<MOST_HEADERS> headers;
};
static_assert(MOST_SMEM_TILES == MOST_STAGES, "one loop makes the barriers of both");
static_assert(sizeof(gemm_sm90_shared) <= LS_STATIC_SHARED, "the tile tables leave this much");

/* One warp's place in the pipeline of headers. */
template <int TOKENS> struct header_pipeline : pipeline_state<MOST_HEADERS> {
    uint32_t first;
    const ls_tile_memory &memory;

    METHOD header_pipeline(const gemm_sm90_shared &shared, const ls_tile_memory &layout, uint32_t smem_tiles)
        : pipeline_state(shared.headers, ls_header_stages(TOKENS)), first(smem_tiles + layout.headers_at),
          memory(layout) {}

    METHOD uint32_t scales() const {
        return first + stage * memory.header_bytes;
    }

    METHOD uint32_t sums(int limb) const {
        return scales() + TOKENS * (static_cast<int>(sizeof(float)) + limb * VEC16);
    }

    /* Whether the K block is refined for one of the first `count` tokens, or for one of the three after them. */
    METHOD bool wait_and_vote(int count) const {
        wait_full();
        return is_any_refined(shared_pointer<const int4>(scales())[min(lane_index(), (count - 1) >> 2)]);
    }

    METHOD void release() {
        mbarrier_arrive_if(true, empty());
        advance();
    }
};

/* Calls take(job) for each of this block's jobs. */
template <typename Taker>
DEVICE void for_each_job(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout, Taker take) {
#pragma unroll 1
    for (int number = static_cast<int>(blockIdx.x >> (layout.cluster - 1 + layout.lsx_quad)); number < layout.jobs;
         number += layout.clusters) {
        const tile_job work(args, ctx, layout, number);
        if (work.expert_tile.count == 0) {
            break;
        }
        take(work);
    }
}

#endif
