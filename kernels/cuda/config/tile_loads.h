/* The places that the load loops of the matmul kernels touch. The kernels take them from here, and tile_guard.cu
 * runs the same loops when it is compiled. Tokens count from a cohort's first, bytes from a row's place in a stage. */
#ifndef LS_CUDA_CONFIG_TILE_LOADS_H
#define LS_CUDA_CONFIG_TILE_LOADS_H

#include "kernels/cuda/config/tile_tables.h"

constexpr int GROUP_TOKENS = 8; /* of one mma */
constexpr int ROW_LANES = 4;    /* lanes that share a weight row, or a token */

/* The token whose activations a lane gives to mma. */
LS_CONSTANT_FN int token_of_lane(int group, int lane) {
    return group * GROUP_TOKENS + lane / ROW_LANES;
}

struct gemv_loads {
    LS_CONSTANT_FN bool is_wanted(int token, int count) {
        return token < count;
    }

    /* One copy brings a round of a row. It starts and ends at a unit's edge. */
    LS_CONSTANT_FN int copy_size(int offset, int bytes) {
        return (offset + bytes + LS_VEC16 - 1) & ~(LS_VEC16 - 1);
    }
};

struct gemm_sm90_loads {
    /* One copy brings a panel, with a whole tile of tokens. */
    LS_CONSTANT_FN int smem_tile_bytes(int tokens) {
        return tokens * LS_SMEM_TILE_ROW;
    }

    LS_CONSTANT_FN int vec16s(int type) {
        return (ls_max_row_offset(type) + ls_k_block_bytes(type) + LS_VEC16 - 1) / LS_VEC16;
    }

    /* A row's lanes take its units four at a time, from a sector's edge, so a lane's first may be unit -1. */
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

struct gemm_sm80_loads {
    /* A row's lanes take its units in turn, up to here. */
    LS_CONSTANT_FN int end(int offset, int k_block_bytes) {
        return offset + k_block_bytes;
    }
};

#endif
