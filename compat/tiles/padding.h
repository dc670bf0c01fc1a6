/* The padding rules: what a GEMM's tile needs in shared memory, and how far past its last token it may read.
 * compat/tiles/guard.cu checks them against the kernels' loads, at compile time, for every row of every table. */
#ifndef LS_COMPAT_TILES_PADDING_H
#define LS_COMPAT_TILES_PADDING_H

#include "kernels/cuda/config/gemm_tiles.h"

struct ls_tile_needs {
    struct ls_tile_memory memory;
    int activation_padding; /* slots after a tile's last token whose activations it may load */
    int expert_id_padding;  /* slots after it whose sorted ids are read, to fill those activations */
};

LS_CONSTANT_FN int ls_header_bytes(struct ls_tile tile, struct ls_tile_weights weights) {
    return tile.tokens * (weights.has_minimums * LS_GROUP_SUM_BYTES + (int)sizeof(float));
}

LS_CONSTANT_FN struct ls_tile_memory ls_sm90_memory(struct ls_tile tile, int shared, struct ls_tile_weights weights) {
    const int smem_tile = tile.tokens * LS_SMEM_TILE_ROW;
    const int header = ls_header_bytes(tile, weights);
    const int headers = ls_header_stages(tile.tokens) * header;
    const int share = (shared + LS_SHARED_PER_BLOCK) / ls_tile_blocks(tile.kernel, tile.tokens) - LS_SHARED_PER_BLOCK;
    const int stage = LS_SM90_STAGE_ROWS * weights.pitch;
    const int codebook = ls_codebook_bytes(weights.codebook);
    const bool has_total = ls_total_is_shared(tile.tokens, weights.is_wide) && weights.k > LS_SLICE_BLOCKS * LS_K_BLOCK;
    const int total = has_total ? tile.rows * tile.tokens * (int)sizeof(float) : 0;
    const int room = share - LS_STATIC_SHARED - LS_SMEM_TILE_ALIGNMENT - headers - codebook - total;
    /* Activations come from L2, and weights from further away. So they get four buffers, or three if the weights would
     * otherwise have fewer than three stages, and the weights get what is left. */
    const int buffer = LS_BUFFER_SMEM_TILES * smem_tile;
    const int wanted = 4 * buffer + 3 * stage <= room ? 4 : 3;
    const int fitting = (room - wanted * buffer) / stage; // NOLINT(clang-analyzer-core.DivideZero)
    /* Only warpgroups that take turns can share a stage, as they do if the count is odd. */
    const int multiple = ls_tile_blocks(tile.kernel, tile.tokens);
    const int stages = (fitting < 2 ? 2 : fitting < tile.most_stages ? fitting : tile.most_stages) & -multiple;
    const int spare = (room - stages * stage) / buffer * LS_BUFFER_SMEM_TILES;
    const int most = (ls_header_stages(tile.tokens) - 1) * LS_FEWEST_SMEM_TILES;
    const int smem_tiles = spare < most ? spare : most;
    const int headers_at = smem_tiles * smem_tile + stages * stage;
    const int total_at = headers_at + headers;
    const int bytes = LS_SMEM_TILE_ALIGNMENT + total_at + total + codebook;
    const struct ls_tile_memory memory = {smem_tiles, stages,           stage, headers_at, header,
                                          total_at,   total_at + total, bytes};
    return memory;
}

/* The mma.sync GEMM has two steps of activations, and a second stage if the row allows it and it fits. */
LS_CONSTANT_FN struct ls_tile_memory ls_mma_memory(struct ls_tile tile, int shared, struct ls_tile_weights weights) {
    const int smem_tiles = 2 * ls_step_quarters(ls_warp_tokens(tile.tokens, weights.is_wide));
    const int stages_at = smem_tiles * tile.tokens * LS_SMEM_TILE_ROW;
    const int header = ls_header_bytes(tile, weights);
    const int stage = tile.rows * weights.pitch;
    const int codebook = ls_codebook_bytes(weights.codebook);
    const int room = shared - LS_STATIC_SHARED - stages_at - LS_MMA_HEADERS * header - codebook;
    const int stages = tile.most_stages > 1 && 2 * stage <= room ? 2 : 1;
    const int headers_at = stages_at + stages * stage;
    const int end = headers_at + LS_MMA_HEADERS * header;
    const struct ls_tile_memory memory = {smem_tiles, stages, stage, headers_at, header, end, end, end + codebook};
    return memory;
}

/* The mma.sync GEMM halves its rows until their warps and one stage of them fit. */
LS_CONSTANT_FN struct ls_tile ls_fitted_tile(struct ls_tile tile, int table, struct ls_tile_weights weights) {
    const int shared = ls_table_shared(table);
    const int warp_tokens = ls_warp_tokens(tile.tokens, weights.is_wide);
    while (tile.kernel != LS_GEMM_SM90 && tile.rows > LS_WARP_TILE_ROWS * ls_warp_tiles(warp_tokens, weights.is_wide) &&
           (ls_mma_warps(tile, weights.is_wide) > ls_most_mma_warps(warp_tokens, weights.is_wide) ||
            ls_mma_memory(tile, shared, weights).bytes + LS_STATIC_SHARED > shared)) {
        tile.rows /= 2;
    }
    return tile;
}

/* The needs of a fitted tile. */
LS_CONSTANT_FN struct ls_tile_needs ls_needs_of(struct ls_tile tile, int table, struct ls_tile_weights weights) {
    const int shared = ls_table_shared(table);
    const int activation_padding = tile.tokens - 1;
    const int expert_id_padding = tile.tokens - 1;
    const struct ls_tile_needs needs = {tile.kernel == LS_GEMM_SM90 ? ls_sm90_memory(tile, shared, weights)
                                                                    : ls_mma_memory(tile, shared, weights),
                                        activation_padding, expert_id_padding};
    return needs;
}

#endif
