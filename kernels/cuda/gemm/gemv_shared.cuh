/* What the warps of the GEMV share: their memory, and the order of the block's work. */
#ifndef LS_CUDA_GEMM_GEMV_SHARED_CUH
#define LS_CUDA_GEMM_GEMV_SHARED_CUH

#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/config/gemv_tiles.h"
#include "kernels/cuda/gemm/warp_tile.cuh"

constexpr int MOST_CONSUMERS = LS_SLICE_BLOCKS;
constexpr int MMA_PAIRS = QUARTERS * QUARTER_MMAS / 2;

constexpr __host__ __device__ int groups_of(int tokens) {
    return (tokens + GROUP_TOKENS - 1) / GROUP_TOKENS;
}

extern __shared__ __align__(16) char gemv_stages[];

/* Pointers into the stages are derived from the array. With shared_pointer, the compiler's inference of address spaces
 * does not end for some weight types. */
DEVICE char *stage_pointer(uint32_t address) {
    return gemv_stages + static_cast<int>(address - shared_address(gemv_stages));
}

using weight_pipeline = pipeline_state<LS_GEMV_MOST_STAGES>;

/* What the launcher works out, so that the kernel need not. */
struct gemv_layout {
    tile_numbers tiles;
    int k_blocks;
    int short_k_block; /* the K block in which a row ends early, if any */
    int k_block_bytes[LS_MATMUL_PARTS];
    int tile_step;           /* between the row tiles of a run */
    int block_tiles, longer; /* unless sorted: each block's tiles, and the blocks that have one more */
    int top_k;
    int64_t choice_step; /* bytes between the activations of a token's columns */
};

/* The activations of a pass over a run: the slots of its expert tile, and its first K block. */
struct gemv_pass {
    static constexpr int SAME = -1, NONE = 0; /* as counts */
    int first, count, k_block;
};

/* What the producer tells the consumers about a stage, so that they need know nothing of tiles. */
struct alignas(16) stage_info {
    int type;
    gemv_pass next;               /* that of the stage after this one */
    uint8_t offset[HALF_ROWS][2]; /* each row's misalignment, in bytes */
};

/* Where a consumer that converts hands one K fragment to the lanes that multiply it. */
struct alignas(16) converted_fragment {
    uint4 pairs[MMA_PAIRS];
    uint4 padding; /* puts the fragments in different banks */
};

using converted_block = converted_fragment[ROW_LANES];
static_assert(MOST_CONSUMERS * sizeof(converted_block) <= LS_GEMV_LONE_BYTES, "the plan leaves this much");

template <int TOKENS> struct gemv_shared {
    static constexpr int GROUPS = groups_of(TOKENS), HANDOVERS = 2 / GROUPS;
    static constexpr int APART = TOKENS == 1 ? ROW_LANES : 1; /* a lone token's values are in every fourth lane */

    pipeline_barriers<LS_GEMV_MOST_STAGES> weights;
    stage_info infos[LS_GEMV_MOST_STAGES];
    pipeline_barriers<HANDOVERS> handover;
    /* What each consumer hands to the epilogue warp: the values of its K block, and its tokens' scales. */
    float4 values[MOST_CONSUMERS][HANDOVERS][GROUPS][WARP / APART];
    alignas(8) float scales[MOST_CONSUMERS][HANDOVERS][GROUPS][GROUP_TOKENS];
    float squares[WARP]; /* of each K block, for a norm */
};

/* Row tiles that share an expert tile of tokens, and so their activations. */
struct gemv_run {
    int first_tile, tiles;
    ls_expert_tile expert_tile;

    /* The id may be out of range. It is read past L1, which may still hold an earlier layer's ids. */
    METHOD int load_expert(const ls_matmul_args &args, const kernel_context &ctx) const {
        if (args.dispatch != LS_UNSORTED || !tiles) {
            return expert_tile.expert;
        }
        const unsigned top_k = args.experts.ne[0];
        return args.ids_prefetchable || args.gemv.converts
                   ? __ldcg(ls_id_at(&args.experts, expert_tile.first % top_k, expert_tile.first / top_k))
                   : routed_expert_tile(args, ctx, expert_tile.first).expert;
    }
};

/* Gives a block's runs in turn. The blocks take a dense product's row tiles in turn, so that together they move through
 * the weights from the start, where the prefetch has been. In a routed product each takes a stretch of them, so that it
 * meets few experts. */
struct gemv_schedule {
    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_layout &layout;
    int index = 0; /* of the expert tile */
    int row_tile = static_cast<int>(blockIdx.x);
    int left = 0;

    /* A whole warp calls it, and if the product is sorted, only after pdl_wait. */
    METHOD void start() {
        unsigned each = layout.block_tiles;
        unsigned longer = layout.longer;
        if (args.dispatch == LS_SORTED) {
            const unsigned tiles = count_expert_tiles() * layout.tiles.count;
            each = tiles / gridDim.x;
            longer = tiles - each * gridDim.x;
        }
        left = static_cast<int>(each + (blockIdx.x < longer));
        if (args.dispatch != LS_DENSE) {
            const unsigned first = blockIdx.x * each + min(blockIdx.x, longer);
            index = static_cast<int>(first / layout.tiles.count);
            row_tile = static_cast<int>(first) - index * layout.tiles.count;
        }
    }

    METHOD int count_expert_tiles() const {
        constexpr int TURNS = 4;
        int count = 0;
#pragma unroll 1
        for (int first = 0; first == count; first += TURNS * WARP) {
            int counts[TURNS];
#pragma unroll
            for (int turn = 0; turn < TURNS; turn++) {
                counts[turn] = routed_expert_tile(args, ctx, first + turn * WARP + lane_index()).count;
            }
#pragma unroll
            for (const int tokens : counts) {
                count += __popc(__ballot_sync(ALL_LANES, tokens != 0));
            }
        }
        return count;
    }

    /* After the last, a run has no tiles and no tokens. */
    METHOD gemv_run next() {
        gemv_run run = {row_tile, min(left, args.gemv.memory.run_tiles), {0, 0, left ? args.tokens : 0, 0}};
        if (args.dispatch == LS_DENSE) {
            row_tile += run.tiles * layout.tile_step;
        } else {
            run.tiles = min(run.tiles, layout.tiles.count - row_tile);
            run.expert_tile = args.dispatch == LS_UNSORTED ? ls_expert_tile{0, index, left != 0, 0}
                                                           : routed_expert_tile(args, ctx, index, left != 0);
            row_tile += run.tiles;
            index += row_tile == layout.tiles.count;
            row_tile = row_tile == layout.tiles.count ? 0 : row_tile;
        }
        left -= run.tiles;
        return run;
    }
};

#endif
