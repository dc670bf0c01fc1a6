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

struct narrow_loads {
    LS_CONSTANT_FN bool is_wanted(int token, int count) {
        return token < count;
    }

    /* One copy brings a round of a row. It starts and ends at a unit's edge. */
    LS_CONSTANT_FN int copy_size(int early, int bytes) {
        return (early + bytes + LS_UNIT - 1) & ~(LS_UNIT - 1);
    }
};

struct wide_loads {
    /* One copy brings a panel, with a whole tile of tokens. */
    LS_CONSTANT_FN int panel_bytes(int tokens) {
        return tokens * LS_PANEL_ROW;
    }

    LS_CONSTANT_FN int units(int type) {
        return (ls_most_early(type) + ls_chunk_bytes(type) + LS_UNIT - 1) / LS_UNIT;
    }

    /* A row's lanes take its units four at a time, from a sector's edge, so a lane's first may be unit -1. */
    LS_CONSTANT_FN int turns_end(int type) {
        return units(type) + 1;
    }

    LS_CONSTANT_FN bool is_wanted(int type, int first_unit, int turn) {
        return (turn > 0 || first_unit >= 0) && (turn + ROW_LANES <= units(type) || first_unit + turn < units(type));
    }

    LS_CONSTANT_FN int place(int first_unit, int turn) {
        return (first_unit + turn) * LS_UNIT;
    }
};

struct portable_loads {
    /* A row's lanes take its units in turn, up to here. */
    LS_CONSTANT_FN int end(int early, int chunk_bytes) {
        return early + chunk_bytes;
    }
};

#endif
