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
constexpr int MOST_STAGES = 16;                             /* each is a K block of one warpgroup's rows */
constexpr int MOST_BUFFERS = LS_MOST_SMEM_TILES / QUARTERS; /* each is a K block of the tokens, as four smem tiles */

template <int TYPE> constexpr int K_BLOCK_PITCH = ls_row_pitch(TYPE);

/* A job that has at most half of the widest tile's tokens loads and multiplies no more. */
template <int TOKENS> DEVICE int width_of(const tile_job &work) {
    return TOKENS > 64 && 2 * work.expert_tile.count <= TOKENS ? TOKENS / 2 : TOKENS;
}

struct gemm_sm90_shared {
    pipeline_barriers<MOST_STAGES> stages;
    pipeline_barriers<MOST_BUFFERS> buffers; /* their empty barriers are for the first two smem tiles */
    uint64_t rest_empty[MOST_BUFFERS];       /* and these for the other two */
    uint64_t refines[MOST_BUFFERS];          /* whether the buffer has low limbs, and the next one the high limbs */
};
static_assert(sizeof(gemm_sm90_shared) <= LS_STATIC_SHARED, "the tile tables leave this much");

/* In a cluster, ptxas would read a shared address from a special register at each use, which is slow. */
DEVICE uint32_t kept_in_register(uint32_t address) {
    return __shfl_sync(ALL_LANES, address, 0);
}

/* One warp's place in the pipeline of activations. A K block's header lands with its first buffer. It is in use for
 * longer than that, so there is one header more than there are buffers, and they need no barriers of their own. */
template <int TOKENS> struct activation_pipeline : pipeline_state<MOST_BUFFERS> {
    static constexpr int SMEM_TILE_BYTES = gemm_loads::smem_tile_bytes(TOKENS);

    const ls_tile_memory &layout;
    uint32_t memory;
    int header = 0;

    METHOD activation_pipeline(const gemm_sm90_shared &shared, const ls_tile_memory &laid_out, uint32_t smem_tiles)
        : pipeline_state(shared.buffers, laid_out.smem_tiles / QUARTERS), layout(laid_out),
          memory(kept_in_register(smem_tiles)) {
        barriers = kept_in_register(barriers);
    }

    METHOD uint32_t empty(int half) const {
        return pipeline_state::empty() + half * sizeof(gemm_sm90_shared::rest_empty);
    }

    METHOD uint32_t &refines() const {
        return *shared_pointer<uint32_t>(empty(2));
    }

    METHOD uint32_t smem_tile(int quarter) const {
        return memory + (stage * QUARTERS + quarter) * SMEM_TILE_BYTES;
    }

    METHOD uint32_t scales() const {
        return memory + layout.headers_at + header * layout.header_bytes;
    }

    METHOD uint32_t sums(int limb) const {
        return scales() + TOKENS * (static_cast<int>(sizeof(float)) + limb * VEC16);
    }

    METHOD void next_header() {
        header = header + 1 == ls_header_stages(TOKENS) ? 0 : header + 1;
    }
};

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

#endif
