/* The padding rules: what a matmul tile needs in shared memory, and how far past its last token it may read.
 * compat/tiles/guard.cu checks them against the kernels' loads, at compile time, for every row of every table. */
#ifndef LS_COMPAT_TILES_PADDING_H
#define LS_COMPAT_TILES_PADDING_H

#include "kernels/cuda/config/gemv_tiles.h"

struct ls_tile_needs {
    struct ls_tile_memory memory;
    int activation_padding; /* slots after a tile's last token whose activations it may load */
    int expert_id_padding;  /* slots after it whose sorted ids are read, to fill those activations */
};

/* The sm_80 GEMM takes fewer rows where a stage of them would not fit. */
LS_CONSTANT_FN int ls_fitting_rows(struct ls_tile tile, int shared, int pitch) {
    const bool fits = tile.kernel != LS_GEMM_SM80 || tile.rows * pitch <= shared - LS_STATIC_SHARED;
    return fits ? tile.rows : tile.rows / 2;
}

/* The needs of a tile, under a table. */
LS_CONSTANT_FN struct ls_tile_needs ls_needs_of(struct ls_tile tile, int table, struct ls_tile_weights weights) {
    if (tile.kernel == LS_GEMV) {
        const struct ls_tile_needs needs = {ls_gemv_memory(tile, table, weights), 0, 0};
        return needs;
    }
    const int shared = ls_table_shared(table);
    const bool is_wgmma = tile.kernel == LS_GEMM_SM90;
    const int smem_tile = is_wgmma ? tile.tokens * LS_SMEM_TILE_ROW : 0;
    const int header = is_wgmma ? tile.tokens * (weights.has_minimums * LS_GROUP_SUM_BYTES + (int)sizeof(float)) : 0;
    const int headers = ls_header_stages(tile.tokens) * header;
    const int slack = is_wgmma ? LS_SMEM_TILE_ALIGNMENT : 0;
    const int share = (shared + LS_SHARED_PER_BLOCK) / ls_tile_blocks(tile.kernel, tile.tokens) - LS_SHARED_PER_BLOCK;
    const int stage = tile.rows * weights.pitch;
    const int whole = share - LS_STATIC_SHARED - slack - headers - ls_codebook_bytes(weights.codebook);
    const bool has_total =
        is_wgmma && ls_total_is_shared(tile.tokens, weights.is_wide) && weights.k > LS_SLICE_BLOCKS * LS_K_BLOCK;
    const int total = has_total ? tile.rows * tile.tokens * (int)sizeof(float) : 0;
    const int room = whole - total;
    const int fitting = (room - LS_MOST_SMEM_TILES / 2 * smem_tile) / stage; // NOLINT(clang-analyzer-core.DivideZero)
    const int fewest = is_wgmma && 2 * stage + LS_FEWEST_SMEM_TILES * smem_tile <= room ? 2 : 1;
    const int stages = fitting < fewest ? fewest : fitting < tile.most_stages ? fitting : tile.most_stages;
    const int spare = smem_tile ? (room - stages * stage) / smem_tile : 0;
    const int smem_tiles = spare < LS_MOST_SMEM_TILES ? spare : LS_MOST_SMEM_TILES;
    const int headers_at = smem_tiles * smem_tile + stages * stage;
    const int total_at = headers_at + headers;
    const int codebook_at = total_at + total;
    const int activation_padding = tile.tokens - 1;
    const int expert_id_padding = tile.tokens - 1;
    const int bytes = slack + codebook_at + ls_codebook_bytes(weights.codebook);
    const struct ls_tile_needs needs = {{smem_tiles, stages, stage, headers_at, header, total_at, codebook_at, bytes},
                                        activation_padding,
                                        expert_id_padding};
    return needs;
}

#endif
