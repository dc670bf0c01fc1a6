/* What the load loops of the matmul kernels touch. The kernels take their bounds from here, and compat/tiles/guard.cu
 * runs the same loops at compile time. Tokens count from the first of an expert tile, and bytes from the start of a row
 * in a stage. */
#ifndef LS_CUDA_CONFIG_TILE_LOADS_H
#define LS_CUDA_CONFIG_TILE_LOADS_H

#include "kernels/cuda/config/gemm_tiles.h"
#include "kernels/cuda/config/tile_tables.h"

constexpr int GROUP_TOKENS = 8; /* the columns of one MMA */
constexpr int ROW_LANES = 4;    /* lanes that share a weight row, or a token */

/* The token whose activations a lane gives to mma. */
LS_CONSTANT_FN int token_of_lane(int group, int lane) {
    return group * GROUP_TOKENS + lane / ROW_LANES;
}

struct gemm_loads {
    /* One TMA copy brings an smem tile, which holds a whole tile of tokens. */
    LS_CONSTANT_FN int smem_tile_bytes(int tokens) {
        return tokens * LS_SMEM_TILE_ROW;
    }

    /* A header has the tokens' scales, and then perhaps two strips with the limbs of their group sums. */
    LS_CONSTANT_FN int header_bytes(int tokens, bool has_sums) {
        return tokens * (static_cast<int>(sizeof(float)) + has_sums * 2 * LS_VEC16);
    }
};

struct gemm_sm90_loads {
    LS_CONSTANT_FN int vec16s(int type) {
        return (ls_max_row_offset(type) + ls_k_block_bytes(type) + LS_VEC16 - 1) / LS_VEC16;
    }

    /* A row's lanes take its vec16s four at a time. They start at the edge of a 32-byte sector, so a lane's first may
     * be number -1. */
    LS_CONSTANT_FN int turns_end(int type) {
        return vec16s(type) + 1;
    }

    LS_CONSTANT_FN bool is_wanted(int type, int first_vec16, int turn) {
        return (turn > 0 || first_vec16 >= 0) &&
               (turn + ROW_LANES <= vec16s(type) || first_vec16 + turn < vec16s(type));
    }

    LS_CONSTANT_FN int vec16_at(int first_vec16, int turn) {
        return (first_vec16 + turn) * LS_VEC16;
    }
};

struct gemm_mma_loads {
    /* A row's lanes take its vec16s in turn, up to here. */
    LS_CONSTANT_FN int end(int offset, int k_block_bytes) {
        return offset + k_block_bytes;
    }

    /* No vec16 ends further than this past the K block, whatever the row's own offset is. */
    LS_CONSTANT_FN int overrun(int most_offset) {
        return most_offset ? 2 * LS_VEC16 : 0;
    }

    /* The vec16s of activations that a thread loads in one turn. */
    LS_CONSTANT_FN int run(int warp_tokens) {
        return warp_tokens == 64 ? 4 : 1;
    }

    /* The block takes at least one turn over an smem tile. */
    LS_CONSTANT_FN int turn_bytes(int threads, int warp_tokens) {
        return threads * run(warp_tokens) * LS_VEC16;
    }
};

#endif
