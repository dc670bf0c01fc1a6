/* What the warps of the GEMV share: the ring of stages, the block's work, and the order of its steps. */
#ifndef LS_CUDA_GEMM_GEMV_SHARED_CUH
#define LS_CUDA_GEMM_GEMV_SHARED_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"
#include "kernels/cuda/config/gemv_tiles.h"
#include "kernels/cuda/gemm/warp_tile.cuh"

/* The table whose registers this code has. */
#if __CUDA_ARCH__ == 900
constexpr int CODE_TABLE = LS_TABLE_sm_90;
#elif __CUDA_ARCH__ == 750
constexpr int CODE_TABLE = LS_TABLE_sm_75;
#else
constexpr int CODE_TABLE = LS_TABLE_sm_80;
#endif
constexpr bool IS_HOPPER = CODE_TABLE == LS_TABLE_sm_90;

constexpr __host__ __device__ int groups_of(int tokens) {
    return (tokens + GROUP_TOKENS - 1) / GROUP_TOKENS;
}

extern __shared__ __align__(16) char gemv_stages[];

/* Pointers into the stages are derived from the array. With shared_pointer, the compiler's inference of address spaces
 * does not end for some weight types. */
DEVICE char *stage_pointer(uint32_t address) {
    return gemv_stages + static_cast<int>(address - shared_address(gemv_stages));
}

/* A stage has 16 rows of weights, and behind them what the consumers make of those:
 *
 *   values   [pair of tokens][K block]   8 rows of [token][half], and then the two tokens' scales */
constexpr int SCALES_AT = HALF_ROWS * sizeof(float4);
static_assert(SCALES_AT + 2 * sizeof(float) <= LS_GEMV_VALUE_BYTES, "the plan leaves this much");

struct gemv_static_shared {
    uint64_t started; /* the consumers have their first activations */
    uint64_t barriers[LS_GEMV_MOST_STAGES][3];
    uint64_t copied[LS_GEMV_MOST_CONSUMERS]; /* TMA has brought a consumer's next K block */
    float squares[WARP];                     /* of each K block, for a norm */
};

/* A warp's place in the ring of stages. A stage has three barriers, which pass it on in turn:
 *
 *   producers --FULL--> consumers --DONE--> adders --EMPTY--> producers */
struct gemv_ring {
    enum kind { FULL, DONE, EMPTY, KINDS };
    static constexpr int STAGE_BARRIERS = KINDS * sizeof(uint64_t);

    const ls_gemv_block &block;
    uint32_t fixed, stages; /* the addresses of the static and the dynamic shared memory */
    int stage = 0;
    uint32_t phase = 0;

    METHOD void move_to(const gemv_ring &other) {
        stage = other.stage;
        phase = other.phase;
    }

    METHOD uint32_t barrier(kind which) const {
        return fixed + offsetof(gemv_static_shared, barriers) + stage * STAGE_BARRIERS + which * sizeof(uint64_t);
    }

    METHOD void make_barriers(int of_stage, int producers) const {
        const gemv_ring at = {block, fixed, stages, of_stage};
        if (lane_index() == 0) {
            mbarrier_init(at.barrier(FULL), producers);
            mbarrier_init(at.barrier(DONE), block.consumers * WARP);
            mbarrier_init(at.barrier(EMPTY), block.adders * WARP);
        }
    }

    METHOD uint32_t started() const {
        return fixed + offsetof(gemv_static_shared, started);
    }

    METHOD uint32_t copied(int consumer) const {
        return fixed + offsetof(gemv_static_shared, copied) + consumer * sizeof(uint64_t);
    }

    METHOD uint32_t squares() const {
        return fixed + offsetof(gemv_static_shared, squares);
    }

    METHOD uint32_t memory() const {
        return stages + stage * block.stage_bytes;
    }

    METHOD void wait(kind which) const {
        mbarrier_wait(barrier(which), phase);
    }

    /* The first time through the stages, it returns at once. */
    METHOD void wait_empty() const {
        mbarrier_wait(barrier(EMPTY), phase ^ 1);
    }

    METHOD void advance() {
        phase ^= stage + 1 == block.stages;
        stage = stage + 1 == block.stages ? 0 : stage + 1;
    }
};

/* What the launcher works out, so that the kernel need not. */
struct gemv_grid {
    struct part {
        int first_block; /* INT32_MAX for a part without results */
        int blocks;
        int tiles, longer; /* each block's, and the blocks that have one more */
        int k_block_bytes;
    } parts[LS_MATMUL_PARTS];
    int blocks; /* of an expert tile */
    int k_blocks;
    int short_k_block; /* the K block in which a row ends early, if any */
    int top_k;
    int64_t ahead_end;   /* the size of the next product's largest matrix */
    int64_t choice_step; /* bytes between the activations of a token's columns */
};

/* A block has warp tiles of one part, for one expert tile. The blocks of a part take its tiles in turn, so that together
 * they move through the weights from the start, where the prefetch has been. */
struct gemv_job {
    const ls_matmul_part *part;
    bool gated;
    int tiles, first_row, row_step, k_block_bytes;
    ls_expert_tile expert_tile; /* its expert is the id, which may be out of range */
    const char *matrices[2];    /* of the two halves of a warp tile */

    METHOD gemv_job(const ls_matmul_args &args, const gemv_grid &grid) : gated(args.gate != LS_IDENTITY) {
        static_assert(LS_MATMUL_PARTS == 3, "two comparisons find the part");
        const int index = args.dispatch == LS_DENSE ? 0 : static_cast<int>(blockIdx.x / grid.blocks);
        int block = static_cast<int>(blockIdx.x) - index * grid.blocks;
        const int number = (block >= grid.parts[1].first_block) + (block >= grid.parts[2].first_block);
        const gemv_grid::part &share = grid.parts[number];
        const int rows = gated ? HALF_ROWS : WARP_TILE_ROWS;
        block -= share.first_block;
        part = &args.parts[number];
        tiles = share.tiles + (block < share.longer);
        first_row = block * rows;
        row_step = share.blocks * rows;
        k_block_bytes = share.k_block_bytes;
        expert_tile = {0, index, args.dispatch == LS_DENSE ? args.tokens : 1, 0};
        matrices[0] = part->weights;
        matrices[1] = part[gated].weights;
    }

    /* Whether find_expert reads what a kernel in flight may write. */
    static METHOD bool has_late_expert(const ls_matmul_args &args) {
        return args.dispatch != LS_DENSE && !args.ids_prefetchable && (args.experts.ids || !args.gemv.converts);
    }

    /* An id is read past L1, which may still hold an earlier layer's. */
    METHOD void find_expert(const ls_matmul_args &args, const kernel_context &ctx, const gemv_grid &grid) {
        const unsigned index = expert_tile.first;
        if (args.gemv.converts && !args.experts.ids) {
            expert_tile.expert = static_cast<int>(index / grid.top_k);
        } else if (args.ids_prefetchable || args.gemv.converts) {
            expert_tile.expert = __ldcg(ls_id_at(&args.experts, index % grid.top_k, index / grid.top_k));
        } else {
            expert_tile = routed_expert_tile(args, ctx, expert_tile.first);
        }
        expert_tile = {uniform(expert_tile.expert), uniform(expert_tile.first), uniform(expert_tile.count), 0};
        const int64_t expert = ls_is_expert(&args.experts, expert_tile.expert) ? expert_tile.expert : 0;
        matrices[0] += expert * part->rows * part->row_bytes;
        matrices[1] += expert * part->rows * part->row_bytes;
        tiles = expert_tile.count ? tiles : 0;
    }

    /* The number in its matrix of one of the 16 rows of a tile. */
    METHOD int row_of(int tile, int row) const {
        return first_row + tile * row_step + (gated ? row & (HALF_ROWS - 1) : row);
    }
};

/* A step multiplies one stage: some K blocks of one tile. A pass takes the same K blocks of each tile of a run, so the
 * activations change only between passes. */
struct gemv_step {
    int tile = 0, k_block = 0;
    int run = 0; /* its first tile */

    METHOD void advance(const ls_gemv_block &block, const gemv_grid &grid, int tiles) {
        if (++tile == min(run + block.run_tiles, tiles)) {
            k_block += block.consumers;
            run = k_block < grid.k_blocks ? run : tile;
            k_block = k_block < grid.k_blocks ? k_block : 0;
            tile = run;
        }
    }
};

#endif
