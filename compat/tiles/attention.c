/* Chooses attention's kernel and tile, and how many blocks share a tile's keys (split-KV). */
#include "compat/tiles/tiles.h"

#include <stdlib.h>

enum { UNSPLIT_KEYS = 256 }; /* merging splits costs about as much as walking this many keys */

#define WGMMA_TILE(rows, values, keys) {rows, values, keys, true},
#define MMA_TILE(rows, values, keys) {rows, values, keys, false},
const struct ls_attention_tile ls_attention_table[LS_ATTENTION_TILES] = {
    {LS_PREFILL_ROWS, LS_PREFILL_VALUES, LS_PREFILL_KEYS, true},
    LS_WGMMA_DECODE_TILES(WGMMA_TILE) LS_DECODE_TILES(MMA_TILE)};

static int lsx(const char *name, int fallback) {
    return getenv(name) ? atoi(getenv(name)) : fallback;
}

/* How many stages each of `blocks` decode blocks on an SM has room for. */
static int fitting_stages(const struct ls_target *target, const struct ls_attention_args *args,
                          struct ls_attention_tile tile, int blocks) {
    const struct ls_decode_layout bare = ls_decode_layout_for(args, tile, 0);
    const int share = (ls_table_shared(target->table) + LS_SHARED_PER_BLOCK) / blocks - LS_SHARED_PER_BLOCK;
    return (int)ls_min((share - LS_DECODE_STATIC_SHARED(tile.rows) - bare.bytes) / bare.stage_bytes,
                       lsx("LSX_STAGES", LS_MOST_DECODE_STAGES));
}

/* Two blocks on an SM hide each other's barriers, which is worth more than a third stage. */
static int blocks_on_sm(const struct ls_target *target, const struct ls_attention_args *args,
                        struct ls_attention_tile tile) {
    const int most = LS_DECODE_BLOCKS(tile.rows, tile.values);
    const int fewest_stages = target->attention_blocks == 2 ? 1 : lsx("LSX_PAIR_FROM", 1);
    return target->attention_blocks != 1 && fitting_stages(target, args, tile, most) >= fewest_stages ? most : 1;
}

static bool has_prefill_heads(const struct ls_attention_args *args) {
    return args->k.ne[0] <= LS_PREFILL_MAX_K_SIZE && args->v.ne[0] > 0 && args->v.ne[0] <= LS_PREFILL_VALUES;
}

/* Packing reads and writes the cache once more, which one tile of rows cannot repay. The prefill kernel reads the mask
 * in words, as llama.cpp's caches always allow. */
static bool suits_prefill_tile(const struct ls_attention_args *args) {
    if (ls_attention_rows(args) <= lsx("LSX_PACK_OVER", 0)) {
        return false;
    }
    const struct ls_view *mask = &args->mask;
    const int64_t low_bits = (int64_t)(uintptr_t)mask->data | mask->nb[1] | mask->nb[2] | mask->nb[3];
    return has_prefill_heads(args) && ls_attention_rows(args) > LS_PREFILL_ROWS && args->k.ne[1] > 0 &&
           args->k.ne[1] % 2 == 0 && low_bits % 4 == 0 && ls_prefill_layout_for(args).head_bytes <= LS_PACKED_SCRATCH;
}

/* Among the table's rows that fit, larger tiles do more for each key that they read, and smaller ones end sooner. So a
 * tile is passed over if it would be at most half full, or if the work is so small that the next one takes it in one
 * wave. The last row fits every accepted shape. */
static int attention_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    const bool has_wgmma = ls_table_has_wgmma(target->table) && !lsx("LSX_MMA", 0);
    const bool is_limited = target->attention_rows == 16 || target->attention_rows == 32;
    const int most_rows = is_limited ? target->attention_rows : lsx("LSX_ROWS", LS_PREFILL_ROWS);
    int chosen = has_wgmma && suits_prefill_tile(args) ? LS_PREFILL_ATTENTION : -1;
    for (int number = LS_PREFILL_ATTENTION + 1; number < LS_ATTENTION_TILES; number++) {
        const struct ls_attention_tile tile = ls_attention_table[number];
        if (tile.keys > lsx("LSX_KEYS", 64) || tile.rows > most_rows || tile.values < args->v.ne[0] ||
            tile.uses_wgmma > has_wgmma || (chosen >= 0 && tile.rows >= ls_attention_table[chosen].rows) ||
            fitting_stages(target, args, tile, 1) < 1) {
            continue;
        }
        const int64_t blocks = ls_attention_tiles(args, tile.rows) * ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS);
        if (chosen < 0 || ls_attention_rows(args) <= tile.rows ||
            blocks <= (int64_t)target->sm_count * blocks_on_sm(target, args, tile) * !lsx("LSX_KEEP", 0)) {
            chosen = number;
        }
    }
    return chosen;
}

/* Chooses the splits for tiles of `rows` by `keys`, of which the GPU holds `resident` at once. Returns the bytes of
 * scratch that the splits need. */
static int64_t choose_splits(struct ls_attention_args *args, int rows, int keys, int64_t resident) {
    const int64_t tiles = ls_attention_tiles(args, rows);
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], keys);
    const int64_t tile_bytes = rows * ls_split_bytes(args);
    const int64_t wanted =
        ls_min(ls_min(resident / tiles,
                      args->k.ne[1] > lsx("LSX_UNSPLIT", UNSPLIT_KEYS) ? key_tiles / lsx("LSX_TURNS", 1) : 1),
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

int64_t ls_tile_attention(const struct ls_target *target, struct ls_attention_args *args) {
    args->heads = (int)(args->k.ne[2] * args->k.ne[3]);
    args->tile = attention_tile_for(target, args);
    if (target->is_reference) {
        return 0;
    }
    const struct ls_attention_tile tile = ls_attention_table[args->tile];
    if (args->tile != LS_PREFILL_ATTENTION) {
        const int blocks = blocks_on_sm(target, args, tile);
        args->stages = fitting_stages(target, args, tile, blocks);
        return choose_splits(args, tile.rows, tile.keys, (int64_t)target->sm_count * blocks);
    }
    const int64_t head_bytes = ls_prefill_layout_for(args).head_bytes;
    args->heads = (int)ls_ceil_div(args->heads, ls_ceil_div(args->heads, LS_PACKED_SCRATCH / head_bytes));
    args->packed_at = ls_round_up(choose_splits(args, tile.rows, tile.keys, target->sm_count), LS_SMEM_TILE_ROW);
    return args->packed_at + args->heads * head_bytes;
}

int64_t ls_attention_reserve(const struct ls_target *target, const struct ls_attention_args *args) {
    if (!ls_table_has_wgmma(target->table) || target->is_reference || !has_prefill_heads(args)) {
        return 0;
    }
    const int64_t heads = ls_min(args->k.ne[2] * args->k.ne[3], LS_PACKED_SCRATCH);
    return LS_SPLIT_SCRATCH + ls_min(heads * ls_prefill_layout_for(args).head_bytes, LS_PACKED_SCRATCH);
}
