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
constexpr int MOST_STAGES = 16; /* each is a K block of one warpgroup's rows */
constexpr int BUFFER_QUARTERS = LS_BUFFER_SMEM_TILES;
constexpr int MOST_BUFFERS = LS_MOST_SMEM_TILES / BUFFER_QUARTERS; /* each is half a K block of the tokens */

template <int TYPE> constexpr int K_BLOCK_PITCH = ls_row_pitch(TYPE);

struct gemm_sm90_shared {
    pipeline_barriers<MOST_STAGES> stages;
    pipeline_barriers<MOST_BUFFERS> buffers;
    uint64_t refines[MOST_BUFFERS]; /* whether the buffer has low limbs */
};
static_assert(sizeof(gemm_sm90_shared) <= LS_STATIC_SHARED, "the tile tables leave this much");

/* One warp's place in the pipeline of activations. A K block's header lands with its first buffer. It is in use for
 * longer than that, but there are so many headers that a free buffer implies a free header. */
template <int TOKENS> struct activation_pipeline : pipeline_state<MOST_BUFFERS> {
    static constexpr int SMEM_TILE_BYTES = gemm_loads::smem_tile_bytes(TOKENS);

    const ls_tile_memory *layout;
    uint32_t memory;
    int header = 0;

    METHOD activation_pipeline(const gemm_sm90_shared &shared, const ls_tile_memory &laid_out, uint32_t smem_tiles)
        : pipeline_state(shared.buffers, laid_out.smem_tiles / BUFFER_QUARTERS), layout(&laid_out), memory(smem_tiles) {
    }

    METHOD uint32_t &refines() const {
        return *shared_pointer<uint32_t>(full() + sizeof(gemm_sm90_shared::buffers));
    }

    METHOD uint32_t buffer() const {
        return memory + stage * BUFFER_QUARTERS * SMEM_TILE_BYTES;
    }

    METHOD uint32_t scales() const {
        return memory + layout->headers_at + header * layout->header_bytes;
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
    for (int number = static_cast<int>(blockIdx.x); number < layout.jobs; number += static_cast<int>(gridDim.x)) {
        const tile_job work(args, ctx, layout, number);
        if (work.expert_tile.count == 0) {
            break;
        }
        take(work);
    }
}

#endif
