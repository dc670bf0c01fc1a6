/* The tiles of online-softmax attention, and the layout of its shared memory and scratch. Only BATCH_INVARIANT=0
 * selects them: their results depend on the tile, on the splits and on where the keys lie. */
#ifndef LS_CUDA_CONFIG_ONLINE_TILES_H
#define LS_CUDA_CONFIG_ONLINE_TILES_H

#include "kernels/cuda/config/tile_layouts.h"

/* clang-format off */
/* Each warp takes `rows` query rows, and an SM has registers for `blocks` blocks. Where a head size has two tiles, the
 * one with more rows comes second.
 *    k size, v size, keys, rows, warps, blocks */
#define LS_ONLINE_TILES(X)     \
    X( 64,  64, 64, 16, 4, 2)  \
    X( 64,  64, 64, 32, 4, 2)  \
    X(128, 128, 32, 16, 4, 2)  \
    X(128, 128, 32, 32, 8, 1)  \
    X(256, 256, 32, 16, 8, 1)  \
    X(512, 512, 16, 16, 8, 1)  \
    X(576, 512, 16, 16, 8, 1)

/* The same kernel with wgmma. */
#define LS_WGMMA_ONLINE_TILES(X) \
    X( 64,  64,  64, 16, 8, 2)   \
    X(128, 128, 128, 16, 8, 1)   \
    X(256, 256,  32, 16, 8, 1)   \
    X(512, 512,  32, 16, 8, 1)   \
    X(576, 512,  32, 16, 8, 1)
/* clang-format on */

enum {
    LS_MOST_ONLINE_STAGES = 4,
    LS_MOST_ONLINE_TURNS = 2048, /* tiles of keys for one block */
    LS_ONLINE_WARP_VALUES = 256, /* the most that a warp has accumulators for */
};

/* The warps that share a query row. Each takes its share of the elements of the keys, and of the values. */
LS_CONSTANT_FN int ls_online_shares(int v_size) {
    return (v_size + LS_ONLINE_WARP_VALUES - 1) / LS_ONLINE_WARP_VALUES;
}

/* The elements of each query that a warp has no registers for. */
LS_CONSTANT_FN int ls_online_stashed(int k_size, int warp_rows) {
    return k_size >= 128 && warp_rows > 16 ? k_size * 5 / 8 : 0;
}

/* Whether a tile has two warpgroups, and registers for one of them to keep its weights until the next turn. */
LS_CONSTANT_FN bool ls_online_can_stagger(int v_size, int warps) {
    return v_size <= 128 && warps == 8;
}

/* The query rows of a block. */
LS_FN int ls_online_rows(const struct ls_attention_args *args) {
    return args->online.warps / ls_online_shares((int)args->v.ne[0]) * args->online.warp_rows;
}

/* What a block keeps of each query row. */
struct ls_online_row {
    uint32_t mask_at; /* in bytes */
    float mask_factor;
    int number; /* among the rows of the result, or -1 past the last */
};

/* The dynamic shared memory of a block. online_block.cuh describes the parts after the stash.
 *
 *   | stage 0: keys, values | stage 1 | ... | stash: queries or shared scores | rows | spoiled keys | list | */
struct ls_online_layout {
    int stash_at, rows_at, spoiled_at, turns_at, listed_at, bytes;
    int ahead;       /* the turns by which copies precede their use */
    int plain_tiles; /* those of keys whose cells all exist and follow one another */
    int mask_stride; /* the rows that share a row of the mask */
};

LS_FN struct ls_online_layout ls_online_layout_for(const struct ls_attention_args *args) {
    const struct ls_online_tile *tile = &args->online;
    const int k_size = (int)args->k.ne[0];
    const int v_size = (int)args->v.ne[0];
    const int64_t turns = ls_ceil_div(ls_ceil_div(args->k.ne[1], tile->keys), args->splits);
    const int stash_pitch =
        ls_online_shares(v_size) > 1 ? tile->keys * (int)sizeof(float) : ls_online_stashed(k_size, tile->warp_rows) * 2;
    struct ls_online_layout layout;
    layout.ahead = args->stages - 1 - tile->is_staggered;
    layout.plain_tiles = args->lists.cells ? 0 : (int)args->k.ne[1] / tile->keys;
    layout.mask_stride = args->mask.ne[2] > 1 ? 1 : ls_attention_group(args);
    layout.stash_at = args->stages * tile->keys * (k_size + v_size) * 2;
    layout.rows_at = layout.stash_at + tile->warps * tile->warp_rows * stash_pitch;
    layout.spoiled_at = layout.rows_at + ls_online_rows(args) * (int)sizeof(struct ls_online_row);
    layout.turns_at = layout.spoiled_at + 2 * (int)ls_round_up(tile->keys, 32) / 8;
    layout.listed_at = layout.turns_at + (int)sizeof(int);
    layout.bytes = layout.listed_at + (int)turns * (int)sizeof(uint16_t);
    return layout;
}

/* A split leaves this many floats in scratch for each row: its numerators, the score that they are relative to, and its
 * denominator. Scratch holds [row of the result][split]. */
LS_FN int ls_online_split_floats(const struct ls_attention_args *args) {
    return (int)args->v.ne[0] + LS_VEC16 / (int)sizeof(float);
}

#endif
