/* The tile scheduler of both GEMMs. A job is one split-K share of one tile, for each block of a cluster. */
#ifndef LS_CUDA_GEMM_TILE_JOB_CUH
#define LS_CUDA_GEMM_TILE_JOB_CUH

#include "kernels/cuda/gemm/epilogue.cuh"

struct job_layout {
    tile_numbers tiles;
    int cluster, clusters;
    int jobs; /* 0 if they are too many to number */
    int k_blocks, k_slices, blocks_per_job;
};

static inline job_layout lay_out_jobs(const ls_matmul_args &args, int cluster) {
    job_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.cluster = cluster;
    layout.k_blocks = ls_matmul_k_blocks(args.k);
    layout.k_slices = ls_matmul_k_slices(args.k);
    layout.blocks_per_job = static_cast<int>(ls_ceil_div(layout.k_slices, args.split_k)) * LS_SLICE_BLOCKS;
    const int64_t jobs = ls_ceil_div(layout.tiles.count, cluster) * args.expert_tiles * args.split_k;
    layout.jobs = jobs > INT32_MAX / 2 ? 0 : static_cast<int>(jobs);
    return layout;
}

/* Walks the K blocks of a job, which are whole K slices. */
struct tile_job {
    int tile, row_tile;
    ls_expert_tile expert_tile;
    int k_block, end_k_block;

    /* In a dense product tokens vary fastest, so that blocks that run together read the same weights. In a routed
     * one rows do, so that the empty expert tiles come last. */
    METHOD tile_job(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout, unsigned number) {
        const bool dense = args.dispatch == LS_DENSE;
        const unsigned inner = dense ? args.expert_tiles : layout.tiles.count;
        tile = number / args.split_k;
        const int slow = tile / inner;
        const int fast = tile - slow * inner;
        row_tile = dense ? slow * layout.cluster + (blockIdx.x & (layout.cluster - 1)) : fast;
        expert_tile = routed_expert_tile(args, ctx, slow, !dense);
        if (dense) {
            expert_tile.first = fast * args.tile.tokens;
            expert_tile.count = min(args.tile.tokens, args.tokens - expert_tile.first);
        }
        k_block = (number - tile * args.split_k) * layout.blocks_per_job;
        end_k_block = min(k_block + layout.blocks_per_job, layout.k_blocks);
    }

    METHOD bool is_done() const {
        return k_block == end_k_block;
    }

    /* Returns whether a K slice has ended. */
    METHOD bool advance() {
        return ++k_block % LS_SLICE_BLOCKS == 0 || is_done();
    }

    /* Where this thread stores the accumulators of a K slice, in the order [tile][K slice][8 tokens][thread]. */
    METHOD float4 *acc_in_scratch(const ls_matmul_args &args, const kernel_context &ctx,
                                  const job_layout &layout) const {
        const int64_t size = args.tile.rows * args.tile.tokens / 4;
        return reinterpret_cast<float4 *>(ctx.scratch + args.k_slices_at) +
               (static_cast<int64_t>(tile) * layout.k_slices + k_block / LS_SLICE_BLOCKS) * size + threadIdx.x;
    }
};

/* Takes the finished K slices of a job. With split-K it stores them in scratch. Otherwise it adds them up, and leaves
 * the total in the last one. There are no registers for the running total, so it lies in shared or local memory. */
struct k_slice_sink {
    float4 *first;
    int pitch; /* from one float4 of this thread to its next */
    bool is_first = true;

    /* Only the first `count` accumulators are in use. Unless the job is done, they are cleared. */
    template <int ACC> METHOD void take(const ls_matmul_args &args, float (&slice)[ACC], int count, bool is_done) {
        const bool splits = args.split_k > 1;
        if (!splits && !is_first) {
#pragma unroll
            for (int i = 0; i < ACC; i += 4) {
                const float4 sum = first[i / 4 * pitch];
                slice[i] += sum.x, slice[i + 1] += sum.y, slice[i + 2] += sum.z, slice[i + 3] += sum.w;
            }
        }
        is_first = false;
        if (splits || !is_done) {
#pragma unroll
            for (int i = 0; i < ACC; i += 4) {
                if (!splits || i < count) {
                    first[i / 4 * pitch] = {slice[i], slice[i + 1], slice[i + 2], slice[i + 3]};
                }
                slice[i] = slice[i + 1] = slice[i + 2] = slice[i + 3] = 0.0F;
            }
            first += splits ? count / 4 * pitch : 0;
        }
    }
};

#endif
