/* The GEMV's blocks and their shared memory, and what its load loops touch. compat/tiles/guard.cu runs the same loops at
 * compile time. Tokens count from the first of an expert tile, and bytes from the start of a row in a stage. */
#ifndef LS_CUDA_CONFIG_GEMV_TILES_H
#define LS_CUDA_CONFIG_GEMV_TILES_H

#include "kernels/cuda/config/tile_tables.h"

enum {
    LS_GEMV_STATIC_SHARED = 14 << 10,
    LS_GEMV_ROOM = 150 << 10,      /* for all GEMV blocks of an SM, so that the next small kernel fits too */
    LS_LONE_GEMV_ROOM = 200 << 10, /* for a block that has its SM to itself */
};

/* Bytes from one row of a stage to the next. An odd number of vec16s spreads the rows over the banks. */
LS_CONSTANT_FN int ls_gemv_pitch(int type) {
    const int bytes = LS_GEMV_BLOCKS * ls_k_block_bytes(type);
    const int vec16s =
        (bytes + (ls_max_row_offset(type) ? ls_max_row_offset(type) + LS_OVERREAD : 0) + LS_VEC16 - 1) / LS_VEC16;
    return (vec16s | 1) * LS_VEC16;
}

/* Blocks for each SM. A GEMV block has a consumer warp for each K block of a stage, and two more warps. Short rows have
 * fewer consumers, so more blocks fit. */
LS_CONSTANT_FN int ls_gemv_blocks(int consumers) {
    return consumers <= 3 ? 4 : consumers == 4 ? 3 : 2;
}

LS_CONSTANT_FN int ls_gemv_consumers(int k) {
    return k > (LS_GEMV_BLOCKS - 1) * LS_K_BLOCK ? LS_GEMV_BLOCKS : (k + LS_K_BLOCK - 1) / LS_K_BLOCK;
}

/* The bytes of shared memory for one GEMV block. Where two blocks would have a single stage each, as with 16-bit
 * weights, one block with three stages streams faster. */
LS_CONSTANT_FN int ls_gemv_room(int consumers, int stage) {
    const int blocks = ls_gemv_blocks(consumers);
    return blocks == 2 && 2 * stage > LS_GEMV_ROOM / blocks ? LS_LONE_GEMV_ROOM : LS_GEMV_ROOM / blocks;
}

/* Has no stages if the weights do not fit. */
LS_CONSTANT_FN struct ls_tile_memory ls_gemv_memory(struct ls_tile tile, int table, struct ls_tile_weights weights) {
    const int stage = tile.rows * weights.pitch;
    const int codebook = ls_codebook_bytes(weights.codebook);
    const int fitting = (ls_gemv_room(ls_gemv_consumers(weights.k), stage) - codebook) / stage;
    const int least = stage + codebook + LS_GEMV_STATIC_SHARED <= ls_table_shared(table);
    const int stages = fitting < least ? least : fitting < tile.most_stages ? fitting : tile.most_stages;
    const int end = stages * stage;
    const struct ls_tile_memory memory = {0, stages, stage, end, 0, end, end, end + codebook};
    return memory;
}

#ifdef __cplusplus
struct gemv_loads {
    LS_CONSTANT_FN bool is_wanted(int token, int count) {
        return token < count;
    }

    /* One TMA copy brings a row's part of a stage. It starts and ends at a multiple of 16 bytes. */
    LS_CONSTANT_FN int copy_size(int offset, int bytes) {
        return (offset + bytes + LS_VEC16 - 1) & ~(LS_VEC16 - 1);
    }
};
#endif

#endif
