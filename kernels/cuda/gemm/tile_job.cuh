/* The tile scheduler of both GEMMs. A job is one split-K share of one tile, for each block of a cluster. */
#ifndef LS_CUDA_GEMM_TILE_JOB_CUH
#define LS_CUDA_GEMM_TILE_JOB_CUH

#include "kernels/cuda/gemm/epilogue.cuh"

struct job_layout {
    tile_numbers tiles;
    int cluster, clusters;
    int jobs; /* 0 if they are too many to number */
    int k_blocks, k_slices, slices_per_job;
};

static inline job_layout lay_out_jobs(const ls_matmul_args &args, int cluster) {
    job_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.cluster = cluster;
    layout.k_blocks = ls_matmul_k_blocks(args.k);
    layout.k_slices = ls_matmul_k_slices(args.k);
    layout.slices_per_job = static_cast<int>(ls_ceil_div(layout.k_slices, args.split_k));
    const int64_t jobs = ls_ceil_div(layout.tiles.count, cluster) * args.expert_tiles * args.split_k;
    layout.jobs = jobs > INT32_MAX / 2 ? 0 : static_cast<int>(jobs);
    return layout;
}

/* Walks the K blocks of a job, one K slice after another. */
struct tile_job {
    int tile, row_tile;
    ls_expert_tile expert_tile;
    int k_slice, end_k_slice, k_block;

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
        k_block = k_slice = (number - tile * args.split_k) * layout.slices_per_job;
        end_k_slice = min(k_slice + layout.slices_per_job, layout.k_slices);
    }

    METHOD bool is_done() const {
        return k_slice == end_k_slice;
    }

    /* Returns whether a K slice has ended. */
    METHOD bool advance(const job_layout &layout) {
        const bool ends_k_slice = k_block + LS_K_SLICES >= layout.k_blocks;
        k_slice += ends_k_slice;
        k_block = ends_k_slice ? k_slice : k_block + LS_K_SLICES;
        return ends_k_slice;
    }

    /* Where this thread stores the accumulators of a K slice, in the order [tile][K slice][8 tokens][thread]. */
    METHOD float4 *acc_in_scratch(const ls_matmul_args &args, const kernel_context &ctx,
                                  const job_layout &layout) const {
        const int64_t size = args.tile.rows * args.tile.tokens / 4;
        return reinterpret_cast<float4 *>(ctx.scratch + args.k_slices_at) +
               (static_cast<int64_t>(tile) * layout.k_slices + k_slice) * size + threadIdx.x;
    }
};

#endif
