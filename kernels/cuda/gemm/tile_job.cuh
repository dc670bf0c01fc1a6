/* The tile scheduler of both GEMMs. A job is one split-K share of one tile. */
#ifndef LS_CUDA_GEMM_TILE_JOB_CUH
#define LS_CUDA_GEMM_TILE_JOB_CUH

#include "kernels/cuda/gemm/warp_tile.cuh"

/* A GPU takes some hundred cycles to divide. */
struct divisor {
    uint64_t reciprocal; /* times 2^63, rounded up */
    int value;

    /* Exact for numbers under 2^31. */
    METHOD int quotient(unsigned number) const {
        return static_cast<int>(__umul64hi(2 * number, reciprocal));
    }
};

static inline divisor divisor_of(int value) {
    return {INT64_MAX / static_cast<uint64_t>(ls_max(value, 1)) + 1, value};
}

struct job_layout {
    tile_numbers tiles;
    int jobs;         /* 0 if they are too many to number */
    int first_halved; /* from this job on, two jobs share the tokens of a tile */
    int k_blocks, split_k_terms;
    divisor shares, inner_tiles; /* split_k, and the tiles that vary fastest */
};

static inline job_layout lay_out_jobs(const ls_matmul_args &args) {
    job_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.shares = divisor_of(args.split_k);
    layout.inner_tiles = divisor_of(args.dispatch == LS_DENSE ? args.expert_tiles : layout.tiles.count);
    layout.k_blocks = ls_matmul_k_blocks(args.k);
    layout.split_k_terms = ls_split_k_terms(&args);
    const int64_t jobs = int64_t{layout.tiles.count} * args.expert_tiles * args.split_k;
    layout.jobs = jobs > INT32_MAX / 2 ? 0 : static_cast<int>(jobs);
    layout.first_halved = layout.jobs;
    return layout;
}

/* Where the last wave of a dense product would leave half the blocks idle, each of its tiles becomes two jobs. */
static inline void halve_last_wave(job_layout &layout, int blocks) {
    const int left = layout.jobs % blocks;
    if (2 * left <= blocks) {
        layout.first_halved = layout.jobs - left;
        layout.jobs += left;
    }
}

/* Walks the K blocks of a job. */
struct tile_job {
    int tile, row_tile;
    ls_expert_tile expert_tile;
    int k_block, end_k_block;

    tile_job() = default;

    /* In a dense product tokens vary fastest, so that blocks that run together read the same weights. In a routed
     * one rows do, so that the empty expert tiles come last. */
    METHOD tile_job(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout, unsigned number) {
        const bool dense = args.dispatch == LS_DENSE;
        const int halves = max(static_cast<int>(number) - layout.first_halved, -1);
        const int width = args.tile.tokens >> (halves >= 0);
        number -= (halves + 1) >> 1;
        tile = layout.shares.quotient(number);
        const int slow = layout.inner_tiles.quotient(tile);
        const int fast = tile - slow * layout.inner_tiles.value;
        row_tile = dense ? slow : fast;
        expert_tile = routed_expert_tile(args, ctx, slow, !dense);
        if (dense) {
            expert_tile.first = fast * args.tile.tokens + (halves >= 0 && halves % 2 ? width : 0);
            expert_tile.count = min(width, max(args.tokens - expert_tile.first, 0));
        }
        k_block = (number - tile * args.split_k) * args.split_blocks;
        end_k_block = min(k_block + args.split_blocks, layout.k_blocks);
    }

    METHOD bool is_done() const {
        return k_block == end_k_block;
    }

    /* Returns whether a K slice has ended. */
    METHOD bool advance() {
        return ++k_block % LS_SLICE_BLOCKS == 0 || is_done();
    }

    /* The term of a split-K that K block `block` belongs to. Scratch has them in the order
     * [tile][term][8 tokens][warp tile][lane]. */
    METHOD float4 *term_in_scratch(const ls_matmul_args &args, const kernel_context &ctx, const job_layout &layout,
                                   int block) const {
        const int64_t size = args.tile.rows * args.tile.tokens / 4;
        const int term = ls_splits_k_slices(&args) ? block : block / LS_SLICE_BLOCKS;
        return reinterpret_cast<float4 *>(ctx.scratch + args.split_k_at) +
               (static_cast<int64_t>(tile) * layout.split_k_terms + term) * size;
    }
};

/* The passes over a K block come in falling order. Only a K block with a refined token has those over low limbs. */
enum limb_pass { HIGH_LIMBS, LOW_ACTIVATIONS, LOW_WEIGHTS };

/* Each lane has the bits of four scales. */
DEVICE bool is_any_refined(int4 four) {
    return __any_sync(ALL_LANES, (four.x | four.y | four.z | four.w) < 0);
}

/* From the scales of a header, those of the two tokens that accumulator i and its three neighbours belong to. Without
 * opaque, the compiler would keep the offset of each pair in a register. */
DEVICE float2 scales_of(uint32_t scales, int i) {
    constexpr int PAIR = sizeof(float2);
    return load_shared_pair(opaque(static_cast<int>(scales) + lane_index() % 4 * PAIR) + i / 4 * 4 * PAIR);
}

/* An address that the compiler cannot follow keeps an array out of the registers. */
DEVICE float4 *in_local_memory(const ls_matmul_args &args, float4 *array) {
    return array + (args.k >> 31);
}

#endif
