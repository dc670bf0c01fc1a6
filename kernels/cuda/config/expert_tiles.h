/* The warps and the shared memory of the expert block's kernel. No figure here changes a result. */
#ifndef LS_CUDA_CONFIG_EXPERT_TILES_H
#define LS_CUDA_CONFIG_EXPERT_TILES_H

#include "kernels/cuda/config/gemm_tiles.h"
#include "kernels/cuda/config/tile_tables.h"

/* The types of weights that the kernel is compiled for. */
#define LS_EXPERT_TYPES(X) X(Q4_0) X(Q5_0) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K) X(MXFP4)

enum {
    LS_EXPERT_CONSUMERS = 16,
    LS_EXPERT_MOST_STAGES = 8, /* each has a producer warp */
    LS_EXPERT_LEAST_STAGES = 2,
    LS_EXPERT_MOST_WIDTH = 4,    /* of an expert tile: the MMA's other four columns take the low limbs */
    LS_EXPERT_MOST_COLUMNS = 96, /* of a routed product */
    LS_EXPERT_FRAGMENT = 64,     /* a row is whole K fragments */
    LS_EXPERT_RECIPROCAL_BITS = 20,
    LS_EXPERT_STATIC_SHARED = 8 << 10,
    LS_EXPERT_VALUE_BYTES = (LS_WARP_TILE_ROWS + 1) * LS_EXPERT_MOST_WIDTH * 4, /* of a K block, with its scales */
    LS_EXPERT_OPERAND_ROWS = 9, /* of a K block of activations: one for each pair of MMAs, and one for the header */
};

/* Such a row has a vec16 for each lane of both limbs of each column. One more spreads the rows over the banks. */
LS_CONSTANT_FN int ls_expert_operand_pitch(int width) {
    return (2 * width * 4 + 1) * LS_VEC16;
}

#endif
