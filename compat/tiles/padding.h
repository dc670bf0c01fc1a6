/* The padding rules: what a matmul tile needs in shared memory, and how far past its last token it may read.
 * compat/tiles/guard.cu checks them against the kernels' loads, at compile time, for every row of every table. */
#ifndef LS_COMPAT_TILES_PADDING_H
#define LS_COMPAT_TILES_PADDING_H

#include "kernels/cuda/config/tile_tables.h"

/* The bytes of shared memory for one GEMV block. Where two blocks would have a single stage each, as with 16-bit
 * weights, one block with three stages streams faster. */
LS_CONSTANT_FN int ls_gemv_room(int k_slices, int stage) {
    const int blocks = ls_gemv_blocks(k_slices);
    return blocks == 2 && 2 * stage > LS_GEMV_ROOM / blocks ? LS_LONE_GEMV_ROOM : LS_GEMV_ROOM / blocks;
}

struct ls_tile_needs {
    struct ls_tile_memory memory;
    int activation_padding; /* slots after a tile's last token whose activations it may load */
    int expert_id_padding;  /* slots after it whose sorted ids are read, to fill those activations */
};

/* The needs of a tile for weights whose largest ls_row_pitch is `pitch`, on a GPU where a block may have `shared`
 * bytes. */
LS_CONSTANT_FN struct ls_tile_needs ls_needs_of(struct ls_tile tile, int shared, int pitch, int codebook,
                                                int k_slices) {
    const int smem_tile = tile.kernel == LS_GEMM_SM90 ? tile.tokens * LS_SMEM_TILE_ROW : 0;
    const int slack = tile.kernel == LS_GEMM_SM90 ? LS_SMEM_TILE_ALIGNMENT : 0;
    const int share = (shared + LS_SHARED_PER_BLOCK) / ls_tile_blocks(tile.kernel, tile.tokens) - LS_SHARED_PER_BLOCK;
    const int stage = tile.rows * pitch;
    const int room = (tile.kernel == LS_GEMV ? ls_gemv_room(k_slices, stage) : share - LS_STATIC_SHARED) - slack -
                     ls_codebook_bytes(codebook);
    const int fitting = (room - LS_MOST_SMEM_TILES / 2 * smem_tile) / stage; // NOLINT(clang-analyzer-core.DivideZero)
    const int fewest = tile.kernel == LS_GEMM_SM90 ? 2 : 1;
    const int stages = fitting < fewest ? fewest : fitting < tile.most_stages ? fitting : tile.most_stages;
    const int spare = smem_tile ? (room - stages * stage) / smem_tile : 0;
    const int smem_tiles = spare < LS_MOST_SMEM_TILES ? spare : LS_MOST_SMEM_TILES;
    const int codebook_at = smem_tiles * smem_tile + stages * stage;
    const int activation_padding = tile.kernel == LS_GEMV ? 0 : tile.tokens - 1;
    const int expert_id_padding = tile.kernel == LS_GEMV ? 0 : tile.tokens - 1;
    const int bytes = slack + codebook_at + ls_codebook_bytes(codebook);
    const struct ls_tile_needs needs = {
        {smem_tiles, stages, stage, codebook_at, bytes}, activation_padding, expert_id_padding};
    return needs;
}

#endif
