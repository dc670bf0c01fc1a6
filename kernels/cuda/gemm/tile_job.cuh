/* The jobs of the wide and the portable kernel. A job is one split of one tile for each block of a cluster. */
#ifndef LS_CUDA_GEMM_TILE_JOB_CUH
#define LS_CUDA_GEMM_TILE_JOB_CUH

#include "kernels/cuda/gemm/epilogue.cuh"

struct job_layout {
    tile_numbers tiles;
    int cluster, clusters;
    int jobs; /* 0 if they are too many to number */
    int chunks, pieces, split_pieces;
};

static inline job_layout lay_out_jobs(const ls_matmul_args &args, int cluster) {
    job_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.cluster = cluster;
    layout.chunks = ls_matmul_chunks(args.k);
    layout.pieces = ls_matmul_pieces(args.k);
    layout.split_pieces = static_cast<int>(ls_ceil_div(layout.pieces, args.splits));
    const int64_t jobs = ls_ceil_div(layout.tiles.count, cluster) * args.cohorts * args.splits;
    layout.jobs = jobs > INT32_MAX / 2 ? 0 : static_cast<int>(jobs);
    return layout;
}

/* Walks the chunks of a job, piece by piece. */
struct tile_job {
    int tile, row_tile;
    ls_cohort cohort;
    int piece, end_piece, chunk;

    /* In a dense product tokens vary fastest, so that blocks that run together read the same weights. In a routed
     * one rows do, so that the empty cohorts come last. */
    METHOD tile_job(const ls_matmul_args &args, const ticket &job, const job_layout &layout, unsigned number) {
        const bool dense = args.dispatch == LS_DENSE;
        const unsigned inner = dense ? args.cohorts : layout.tiles.count;
        tile = number / args.splits;
        const int slow = tile / inner;
        const int fast = tile - slow * inner;
        row_tile = dense ? slow * layout.cluster + (blockIdx.x & (layout.cluster - 1)) : fast;
        cohort = routed_cohort(args, job, slow, !dense);
        if (dense) {
            cohort.first = fast * args.tile.tokens;
            cohort.count = min(args.tile.tokens, args.tokens - cohort.first);
        }
        chunk = piece = (number - tile * args.splits) * layout.split_pieces;
        end_piece = min(piece + layout.split_pieces, layout.pieces);
    }

    METHOD bool is_done() const {
        return piece == end_piece;
    }

    /* Returns whether a piece has ended. */
    METHOD bool advance(const job_layout &layout) {
        const bool ends_piece = chunk + LS_PIECES >= layout.chunks;
        piece += ends_piece;
        chunk = ends_piece ? piece : chunk + LS_PIECES;
        return ends_piece;
    }

    /* Where this thread leaves the sums of a piece: [tile][piece][8 tokens][thread]. */
    METHOD float4 *sums_in_scratch(const ls_matmul_args &args, const ticket &job, const job_layout &layout) const {
        const int64_t size = args.tile.rows * args.tile.tokens / 4;
        return reinterpret_cast<float4 *>(job.scratch + args.pieces_at) +
               (static_cast<int64_t>(tile) * layout.pieces + piece) * size + threadIdx.x;
    }
};

#endif
