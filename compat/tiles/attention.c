/* Chooses attention's kernel and tile, and how many blocks share a tile's keys (split-KV). */
#include "compat/tiles/tiles.h"
#include "kernels/cuda/config/decode_tiles.h"

#include <stdlib.h>

enum {
    UNSPLIT_KEYS = 256, /* merging splits costs about as much as walking this many keys */
    DEEP_TURNS = 14,    /* from so many for each SM, Hopper's tile of 64 rows repays merging twice the sums */
};

#define WGMMA_TILE(rows, values, keys) {rows, values, keys, true, false},
#define SM90_TILE(rows, values, keys) {rows, values, keys, true, true},
#define MMA_TILE(rows, values, keys) {rows, values, keys, false, false},
const struct ls_attention_tile ls_attention_table[LS_ATTENTION_TILES] = {
    {LS_PREFILL_ROWS, LS_ATTENTION_MAX_V_SIZE, LS_PREFILL_KEYS, false, false},
    LS_WGMMA_DECODE_TILES(WGMMA_TILE) LS_SM90_DECODE_TILES(SM90_TILE) LS_DECODE_TILES(MMA_TILE)};

/* The bytes of shared memory that each of `blocks` blocks on an SM can have. */
static int share_of(const struct ls_target *target, int blocks) {
    return (ls_table_shared(target->table) + LS_SHARED_PER_BLOCK) / blocks - LS_SHARED_PER_BLOCK;
}

static int fitting_stages(const struct ls_attention_args *args, struct ls_attention_tile tile, int share) {
    const struct ls_decode_layout bare = ls_decode_layout_for(args, tile, 0);
    return (int)ls_min((share - LS_DECODE_STATIC_SHARED(tile.rows) - bare.bytes) / bare.stage_bytes,
                       LS_MOST_DECODE_STAGES);
}

static bool fits(const struct ls_attention_args *args, struct ls_attention_tile tile, int share) {
    if (!tile.is_specialised) {
        return fitting_stages(args, tile, share) >= 1;
    }
    return ls_sm90_layout_for(args, tile.rows, tile.values, tile.keys).bytes + LS_SM90_DECODE_OTHER_SHARED(tile.rows) <=
           share;
}

/* Two blocks on an SM hide each other's waits, which is worth more than a second stage. */
static int blocks_on_sm(const struct ls_target *target, const struct ls_attention_args *args,
                        struct ls_attention_tile tile) {
    const int most =
        tile.is_specialised ? LS_SM90_DECODE_BLOCKS(tile.rows, tile.values) : LS_DECODE_BLOCKS(tile.rows, tile.values);
    return target->attention_blocks != 1 && fits(args, tile, share_of(target, most)) ? most : 1;
}

static bool can_take(const struct ls_target *target, const struct ls_attention_args *args,
                     struct ls_attention_tile tile) {
    const bool is_limited = target->attention_rows == 16 || target->attention_rows == 32;
    const int64_t turns = ls_attention_tiles(args, tile.rows) * ls_ceil_div(args->k.ne[1], tile.keys);
    const bool is_too_shallow =
        tile.uses_wgmma && !tile.is_specialised && turns < (int64_t)DEEP_TURNS * target->sm_count;
    return tile.uses_wgmma == ls_table_has_wgmma(target->table) && tile.values >= args->v.ne[0] && !is_too_shallow &&
           (!is_limited || tile.rows <= target->attention_rows) && fits(args, tile, share_of(target, 1));
}

/* Among the tiles that it can take, larger ones do more for each key that they read, and smaller ones end sooner. So a
 * tile is passed over if it would be at most half full, or if the work is so small that the next one takes it in one
 * wave. The last tile of each kind of card fits every accepted shape. */
static int attention_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    int chosen = ls_suits_prefill(target, args) ? LS_PREFILL_ATTENTION : -1;
    for (int number = LS_PREFILL_ATTENTION + 1; number < LS_ATTENTION_TILES; number++) {
        const struct ls_attention_tile tile = ls_attention_table[number];
        if ((chosen >= 0 && tile.rows >= ls_attention_table[chosen].rows) || !can_take(target, args, tile)) {
            continue;
        }
        const int64_t blocks = ls_attention_tiles(args, tile.rows) * ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS);
        const int64_t wave = (int64_t)target->sm_count * (tile.is_specialised ? blocks_on_sm(target, args, tile) : 1);
        if (chosen < 0 || ls_attention_rows(args) <= tile.rows || blocks <= wave) {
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

static int lsx(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

#define NEW_WGMMA(rows, values, keys, warps) {rows, values, keys, warps, true},
#define NEW_MMA(rows, values, keys, warps) {rows, values, keys, warps, false},
static const struct ls_decode_tile new_tiles[] = {LS_NEW_WGMMA_DECODE_TILES(NEW_WGMMA) LS_NEW_DECODE_TILES(NEW_MMA)};

static int new_stages(const struct ls_attention_args *args, struct ls_decode_tile tile, int share) {
    int stages = LS_MOST_DECODE_STAGES;
    while (stages > 0 && ls_decode_bytes(args, tile, stages) + LS_DECODE_STATIC(tile.rows) > share) {
        stages--;
    }
    return stages > ls_decode_defers(args, tile) ? stages : 0;
}

static int64_t plan_new(const struct ls_target *target, struct ls_attention_args *args) {
    int chosen = -1;
    for (int number = 0; number < (int)(sizeof new_tiles / sizeof *new_tiles); number++) {
        const struct ls_decode_tile tile = new_tiles[number];
        if ((chosen >= 0 && tile.rows >= new_tiles[chosen].rows) || tile.values < args->v.ne[0] ||
            (tile.uses_wgmma && !(ls_table_has_wgmma(target->table) && lsx("LSX_WGMMA", 1))) ||
            !new_stages(args, tile, share_of(target, 1)) || tile.rows > lsx("LSX_ROWS", 64) ||
            (tile.rows == 24 && !lsx("LSX_24", 1)) || (tile.rows == 8 && tile.warps == 4 && lsx("LSX_W8", 0))) {
            continue;
        }
        const int64_t blocks = ls_attention_tiles(args, tile.rows) * ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS);
        if (chosen < 0 || ls_attention_rows(args) <= tile.rows || blocks <= target->sm_count) {
            chosen = number;
        }
    }
    const struct ls_decode_tile tile = new_tiles[chosen];
    args->tile = LS_BEFORE_NEW_TILES + 1 + chosen;
    int blocks = (int)ls_min(LS_DECODE_RESIDENT(tile.rows, tile.values, tile.warps), lsx("LSX_BLOCKS", 2));
    while (!new_stages(args, tile, share_of(target, blocks))) {
        blocks--;
    }
    const int64_t resident = (int64_t)target->sm_count * blocks;
    int64_t scratch = ls_choose_splits(args, tile.rows, tile.keys, resident);
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], tile.keys);
    const int64_t tiles = ls_attention_tiles(args, tile.rows);
    const int64_t cluster = ls_min(ls_min(key_tiles, LS_MOST_CLUSTER_SPLITS), resident * 3 / 4 / tiles);
    if (ls_table_has_pdl(target->table) && cluster > 1 && key_tiles <= (int64_t)lsx("LSX_CLUSTER", 2) * cluster &&
        ls_decode_cluster_bytes(args, tile) + LS_DECODE_STATIC(tile.rows) <= share_of(target, blocks)) {
        args->splits = (int)cluster;
        args->splits_in_cluster = 1;
        args->tiles_per_launch = (int)tiles;
        scratch = 0;
    }
    const int64_t turns = ls_max(ls_ceil_div(key_tiles, args->splits), 1);
    args->stages = (int)ls_min(ls_min(new_stages(args, tile, share_of(target, blocks)), lsx("LSX_STAGES", 3)),
                               turns + ls_decode_defers(args, tile));
    return scratch;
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
    if (lsx("LSX_DECODE", 0)) {
        return plan_new(target, args);
    }
    const struct ls_attention_tile tile = ls_attention_table[args->tile];
    const int blocks = blocks_on_sm(target, args, tile);
    args->stages = tile.is_specialised ? 0 : fitting_stages(args, tile, share_of(target, blocks));
    return ls_choose_splits(args, tile.rows, tile.keys, (int64_t)target->sm_count * blocks);
}
