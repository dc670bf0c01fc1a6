/* Chooses attention's kernel and tile, and how many blocks share a tile's keys (split-KV). */
#include "compat/tiles/tiles.h"

enum { UNSPLIT_KEYS = 256 }; /* a further kernel, to merge or to pack, costs about as much as walking this many keys */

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
    int stages = LS_MOST_DECODE_STAGES;
    while (stages > 0 && ls_decode_bytes(args, tile, stages) > share) {
        stages--;
    }
    return stages > tile.uses_wgmma ? stages : 0;
}

/* Two blocks on an SM hide each other's waits, which is worth more than a second stage. */
static int blocks_on_sm(const struct ls_target *target, const struct ls_attention_args *args,
                        struct ls_attention_tile tile) {
    const int most = target->attention_blocks == 1 ? 1 : ls_decode_resident(tile);
    return fitting_stages(args, tile, share_of(target, tile, most)) ? most : 1;
}

static bool can_take(const struct ls_target *target, const struct ls_attention_args *args,
                     struct ls_attention_tile tile) {
    const bool is_limited = target->attention_rows == 16 || target->attention_rows == 32;
    /* A wgmma would multiply the empty half too. */
    if (tile.uses_wgmma && tile.values > LS_HEAD_PART && args->v.ne[0] <= tile.values / 2) {
        return false;
    }
    return ls_has_decode_kernel(tile, ls_decode_caches_of(args, tile)) &&
           (!tile.uses_wgmma || ls_table_has_wgmma(target->table)) && tile.values >= args->v.ne[0] &&
           (!is_limited || tile.rows <= target->attention_rows) &&
           fitting_stages(args, tile, share_of(target, tile, 1));
}

/* A tile with wgmma is no slower than one without that has three quarters of its rows. */
static bool is_smaller(struct ls_attention_tile tile, struct ls_attention_tile than) {
    return than.uses_wgmma && !tile.uses_wgmma ? 2 * tile.rows <= than.rows : tile.rows < than.rows;
}

/* Among the tiles that it can take, larger ones do more for each key that they read, and smaller ones end sooner. So a
 * tile is passed over if as many of a smaller one hold all rows, or if the work is so small that the smaller one takes it
 * in one wave. The last tile fits every accepted shape. */
static int decode_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    int chosen = -1;
    for (int number = LS_PREFILL_ATTENTION + 1; number < LS_ATTENTION_TILES; number++) {
        const struct ls_attention_tile tile = ls_attention_table[number];
        if ((chosen >= 0 && !is_smaller(tile, ls_attention_table[chosen])) || !can_take(target, args, tile)) {
            continue;
        }
        const int64_t tiles = ls_attention_tiles(args, tile.rows);
        if (chosen < 0 || tiles == ls_attention_tiles(args, ls_attention_table[chosen].rows) ||
            tiles * ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS) <= target->sm_count) {
            chosen = number;
        }
    }
    return chosen;
}

/* Decode attention converts the cache again for each tile of rows. Over a deep cache, so many of its tiles take no longer
 * than packing the cache and prefill attention. */
static int most_unpacked_tiles(const struct ls_attention_args *args, struct ls_attention_tile tile) {
    if (tile.values > LS_HEAD_PART) {
        return tile.values == 2 * LS_HEAD_PART ? 5 : 2;
    }
    const int caches = ls_decode_caches_of(args, tile);
    return tile.uses_wgmma && (caches == LS_CACHES_F16 || caches == LS_CACHES_SHORT) ? 2 : 1;
}

/* Packing takes a kernel of its own, and reads and writes the cache once more. Rows that fill the card always repay that,
 * and others must save enough keys for each SM. */
static bool repays_packing(const struct ls_target *target, const struct ls_attention_args *args,
                           struct ls_attention_tile tile) {
    if (ls_attention_tiles(args, LS_PREFILL_ROWS) >= target->sm_count) {
        return ls_attention_rows(args) > LS_PREFILL_ROWS;
    }
    const int64_t further = ls_ceil_div(ls_attention_rows(args), tile.rows) - most_unpacked_tiles(args, tile);
    return further * args->heads * args->k.ne[1] > (int64_t)UNSPLIT_KEYS * target->sm_count;
}

static int attention_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    const int number = decode_tile_for(target, args);
    const bool packs = repays_packing(target, args, ls_attention_table[number]) && ls_suits_prefill(target, args);
    return packs ? LS_PREFILL_ATTENTION : number;
}

int64_t ls_choose_splits(struct ls_attention_args *args, int rows, int keys, int64_t resident, int64_t tiles) {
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

/* Makes a tile's splits a cluster, if each can have one tile of keys and an SM to itself. */
static bool choose_cluster(const struct ls_target *target, struct ls_attention_args *args,
                           struct ls_attention_tile tile, int blocks) {
    const int64_t splits = ls_ceil_div(args->k.ne[1], tile.keys);
    const int64_t tiles = ls_attention_tiles(args, tile.rows);
    if (!ls_table_has_pdl(target->table) || splits < 2 || splits > LS_MOST_CLUSTER_SPLITS ||
        tiles * splits > target->sm_count || ls_decode_cluster_bytes(args, tile) > share_of(target, tile, blocks)) {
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
    const int64_t resident = (int64_t)target->sm_count * blocks;
    const int64_t scratch =
        choose_cluster(target, args, tile, blocks)
            ? 0
            : ls_choose_splits(args, tile.rows, tile.keys, resident, ls_attention_tiles(args, tile.rows));
    /* A block without spare stages can start beside the kernel before it. */
    const int64_t turns = ls_max(ls_ceil_div(ls_ceil_div(args->k.ne[1], tile.keys), args->splits), 1);
    args->stages = (int)ls_min(fitting_stages(args, tile, share_of(target, tile, blocks)), turns + tile.uses_wgmma);
    return scratch;
}
