/* How the GEMMs lay a tile over their warps and their shared memory. */
#ifndef LS_CUDA_CONFIG_GEMM_TILES_H
#define LS_CUDA_CONFIG_GEMM_TILES_H

#include "kernels/cuda/config/tile_tables.h"

enum {
    LS_WARP_TILE_ROWS = 16,
    LS_SM90_STAGE_ROWS = 64,  /* in the sm_90 GEMM, each of the two warpgroups has stages of its own */
    LS_BUFFER_SMEM_TILES = 2, /* which it loads and releases together */
    LS_MOST_SMEM_TILES = 16,
    LS_FEWEST_SMEM_TILES = 4,        /* in the sm_90 GEMM, where low limbs of weights take a K block's twice */
    LS_MOST_SLICE_SPLIT_TOKENS = 32, /* in a tile whose split-K may cut a K slice */
    LS_MMA_HEADERS = 2,
};

/* Bytes from one row of a stage to the next. An odd number of vec16s spreads the rows over the banks. The lanes of a row
 * of F32 read two vec16s at a time, so those rows lie two apart. */
LS_CONSTANT_FN int ls_row_pitch(int type) {
    const int bytes = ls_k_block_bytes(type);
    const int vec16s =
        (bytes + (ls_max_row_offset(type) ? ls_max_row_offset(type) + LS_OVERREAD : 0) + LS_VEC16 - 1) / LS_VEC16;
    return (vec16s | (type == LS_F32 ? 2 : 1)) * LS_VEC16;
}

/* Blocks for each SM. The sm_90 GEMM's tile of 32 tokens is bound by dequantizing, so two of its blocks share an SM.
 * They have no registers left for loading misaligned rows, and no shared memory for wide floats. */
LS_CONSTANT_FN int ls_tile_blocks(int kernel, int tokens) {
    return kernel == LS_GEMM_SM90 && tokens == 32 ? 2 : 1;
}

/* The sm_90 GEMM's widest tile has no registers for the running total of its K slices. That lies in shared memory, unless
 * the stages of wide floats take the room. */
LS_CONSTANT_FN bool ls_total_is_shared(int tokens, bool wide_floats) {
    return tokens > 64 && !wide_floats;
}

/* Few experts fill a tile. So for `count` tokens, the sm_90 GEMM loads and multiplies half, three quarters or all of a tile
 * that has more than 32. */
LS_CONSTANT_FN int ls_sm90_width(int tokens, int count) {
    return tokens <= 32 || 4 * count > 3 * tokens ? tokens : 2 * count > tokens ? tokens / 4 * 3 : tokens / 2;
}

/* The headers of the sm_90 GEMM. Its smem tiles may hold one K block less than that. */
LS_CONSTANT_FN int ls_header_stages(int tokens) {
    return tokens > 64 ? 3 : 5;
}

/* The tokens of one warp of the mma.sync GEMM. Few rows of wide floats fit in a stage, so they take more warps. */
LS_CONSTANT_FN int ls_warp_tokens(int tokens, bool wide_floats) {
    return tokens > (wide_floats ? 64 : 32) ? 64 : 32;
}

/* The warp tiles of such a warp. A stage has too few rows of wide floats to keep the warps busy with two each. */
LS_CONSTANT_FN int ls_warp_tiles(int warp_tokens, bool wide_floats) {
    return warp_tokens == 64 && !wide_floats ? 2 : 1;
}

/* Turing copies through registers, and has none left for two warp tiles. */
LS_CONSTANT_FN bool ls_has_registers_for(int loader, int warp_tokens, bool wide_floats) {
    return loader != LS_PLAIN_LOADS || ls_warp_tiles(warp_tokens, wide_floats) == 1;
}

LS_CONSTANT_FN int ls_mma_warps(struct ls_tile tile, bool wide_floats) {
    const int warp_tokens = ls_warp_tokens(tile.tokens, wide_floats);
    return tile.rows / (LS_WARP_TILE_ROWS * ls_warp_tiles(warp_tokens, wide_floats)) * (tile.tokens / warp_tokens);
}

/* As many as an SM has registers for: 255 for each thread, or 128. */
LS_CONSTANT_FN int ls_most_mma_warps(int warp_tokens, bool wide_floats) {
    return warp_tokens == 64 || wide_floats ? 8 : 16;
}

/* The quarters of a K block that the mma.sync GEMM loads in one step. */
LS_CONSTANT_FN int ls_step_quarters(int warp_tokens) {
    return warp_tokens == 64 ? 1 : 2;
}

#endif
