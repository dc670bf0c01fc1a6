/* Chooses attention's kernel and tile, and how many blocks share a tile's keys (split-KV). */
#include "compat/tiles/tiles.h"

#include <stdlib.h>

enum {
    UNSPLIT_KEYS = 256, /* merging splits in a second kernel costs about as much as walking this many keys */
    CLUSTER_TURNS = 2,  /* with more for each block of a cluster, more splits repay that kernel */
};

static int lsx(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

#define WGMMA_TILE(rows, values, keys, warps) {rows, values, keys, warps, true},
#define MMA_TILE(rows, values, keys, warps) {rows, values, keys, warps, false},
const struct ls_attention_tile ls_attention_table[LS_ATTENTION_TILES] = {
    {LS_PREFILL_ROWS, LS_ATTENTION_MAX_V_SIZE, LS_PREFILL_KEYS, 0, false},
    LS_WGMMA_DECODE_TILES(WGMMA_TILE) LS_DECODE_TILES(MMA_TILE)};

/* The bytes of dynamic shared memory that each of `blocks` blocks on an SM can have. */
static int share_of(const struct ls_target *target, struct ls_attention_tile tile, int blocks) {
    return (ls_table_shared(target->table) + LS_SHARED_PER_BLOCK) / blocks - LS_SHARED_PER_BLOCK -
           LS_DECODE_STATIC(tile.rows);
}

/* It is 0 if the tile does not fit. */
static int fitting_stages(const struct ls_attention_args *args, struct ls_attention_tile tile, int share) {
    int stages = lsx("LSX_STAGES", LS_MOST_DECODE_STAGES);
    while (stages > 0 && ls_decode_bytes(args, tile, stages) > share) {
        stages--;
    }
    return stages > tile.uses_wgmma ? stages : 0;
}

/* Two blocks on an SM hide each other's waits, which is worth more than a second stage. */
static int blocks_on_sm(const struct ls_target *target, const struct ls_attention_args *args,
                        struct ls_attention_tile tile) {
    int blocks = target->attention_blocks == 1 ? 1 : ls_decode_resident(tile);
    blocks = (int)ls_min(blocks, lsx("LSX_BLOCKS", 2));
    while (blocks > 1 && !fitting_stages(args, tile, share_of(target, tile, blocks))) {
        blocks--;
    }
    return blocks;
}

static bool can_take(const struct ls_target *target, const struct ls_attention_args *args,
                     struct ls_attention_tile tile) {
    const bool is_limited = target->attention_rows == 16 || target->attention_rows == 32;
    if ((tile.uses_wgmma && !lsx("LSX_WGMMA", 1)) || tile.rows > lsx("LSX_ROWS", 64) ||
        (tile.rows == 24 && ls_table_has_wgmma(target->table)) ||
        (tile.uses_wgmma && tile.rows == 32 && tile.values == 128 && tile.warps != lsx("LSX_W", 8))) {
        return false;
    }
    return ls_has_decode_kernel(tile, ls_decode_caches_of(args, tile)) &&
           (!tile.uses_wgmma || ls_table_has_wgmma(target->table)) && tile.values >= args->v.ne[0] &&
           (!is_limited || tile.rows <= target->attention_rows) &&
           fitting_stages(args, tile, share_of(target, tile, 1));
}

/* Enough splits for a block to end soon. Those of a cluster cost little, so the smallest tile should have many. */
static int64_t wanted_splits(const struct ls_target *target, const struct ls_attention_args *args,
                             struct ls_attention_tile tile) {
    const int64_t unclustered = ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS);
    const int64_t clustered = ls_min(ls_ceil_div(args->k.ne[1], tile.keys), LS_MOST_CLUSTER_SPLITS);
    return ls_table_has_pdl(target->table) && tile.rows == 8 && tile.values < 512 && lsx("LSX_UP", 1)
               ? ls_max(unclustered, clustered)
               : unclustered;
}

/* Among the tiles that it can take, larger ones do more for each key that they read, and smaller ones end sooner. So a
 * tile is passed over if a smaller one holds all rows, or if the work is so small that the smaller one takes it in one
 * wave. The last tile fits every accepted shape. */
static int attention_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    int chosen = lsx("LSX_PACK", 1) && ls_suits_prefill(target, args) ? LS_PREFILL_ATTENTION : -1;
    for (int number = LS_PREFILL_ATTENTION + 1; number < LS_ATTENTION_TILES; number++) {
        const struct ls_attention_tile tile = ls_attention_table[number];
        if ((chosen >= 0 && tile.rows >= ls_attention_table[chosen].rows) || !can_take(target, args, tile)) {
            continue;
        }
        const int64_t blocks = ls_attention_tiles(args, tile.rows) * wanted_splits(target, args, tile);
        if (chosen < 0 || ls_attention_rows(args) <= tile.rows || blocks <= target->sm_count) {
            chosen = number;
        }
    }
    return chosen;
}

int64_t ls_choose_splits(struct ls_attention_args *args, int rows, int keys, int64_t resident) {
    const int64_t tiles = ls_attention_tiles(args, rows);
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], keys);
    const int64_t tile_bytes = rows * ls_split_bytes(args);
    const int64_t wanted = ls_min(ls_min(resident / tiles, args->k.ne[1] > UNSPLIT_KEYS ? key_tiles : 1),
                                  LS_SPLIT_SCRATCH / (tiles * tile_bytes));
    const int64_t needed = ls_ceil_div(key_tiles, ls_min(LS_ATTENTION_SPLIT_KEYS / keys, LS_MOST_DECODE_TURNS));
    args->splits = (int)ls_max(ls_max(wanted, needed), 1);
    args->tiles_per_launch = (int)tiles;
    if (args->splits == 1) {
        return 0;
    }
    const int64_t fitting = LS_SPLIT_SCRATCH / (args->splits * tile_bytes);
    if (fitting < tiles) { /* whole waves of blocks, where there is room for one */
        const int64_t waves = fitting * args->splits / resident;
        args->tiles_per_launch = (int)(waves ? ls_max(waves * resident / args->splits, 1) : fitting);
    }
    return args->tiles_per_launch * tile_bytes * args->splits;
}

/* Makes a tile's splits a cluster, if its keys are few. Each of its blocks should have an SM to itself. */
static bool choose_cluster(const struct ls_target *target, struct ls_attention_args *args,
                           struct ls_attention_tile tile, int blocks) {
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], tile.keys);
    const int64_t tiles = ls_attention_tiles(args, tile.rows);
    const int64_t room = (int64_t)target->sm_count * lsx("LSX_ROOM", 1) / tiles;
    const int64_t splits = ls_min(ls_min(key_tiles, LS_MOST_CLUSTER_SPLITS), room);
    if (!ls_table_has_pdl(target->table) || splits < 2 ||
        key_tiles > lsx("LSX_CLUSTER", tile.values == 512 ? 1 : CLUSTER_TURNS) * splits ||
        ls_decode_cluster_bytes(args, tile) > share_of(target, tile, blocks)) {
        return false;
    }
    args->splits = (int)splits;
    args->splits_in_cluster = 1;
    args->tiles_per_launch = (int)tiles;
    return true;
}

int64_t ls_tile_attention(const struct ls_target *target, struct ls_attention_args *args) {
    args->heads = (int)(args->k.ne[2] * args->k.ne[3]);
    args->tile = attention_tile_for(target, args);
    if (target->is_reference) {
        return 0;
    }
    if (args->tile == LS_PREFILL_ATTENTION) {
        return ls_tile_prefill(target, args);
    }
    const struct ls_attention_tile tile = ls_attention_table[args->tile];
    const int blocks = blocks_on_sm(target, args, tile);
    const int64_t scratch = choose_cluster(target, args, tile, blocks)
                                ? 0
                                : ls_choose_splits(args, tile.rows, tile.keys, (int64_t)target->sm_count * blocks);
    /* A block without spare stages can start beside the kernel before it. */
    const int64_t turns = ls_max(ls_ceil_div(ls_ceil_div(args->k.ne[1], tile.keys), args->splits), 1);
    args->stages = (int)ls_min(fitting_stages(args, tile, share_of(target, tile, blocks)), turns + tile.uses_wgmma);
    return scratch;
}
