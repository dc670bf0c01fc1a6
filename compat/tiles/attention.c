/* Chooses attention's kernel and tile, and how many blocks share a tile's keys (split-KV). */
#include "compat/tiles/tiles.h"

enum { UNSPLIT_KEYS = 256 }; /* merging splits costs about as much as walking this many keys */

struct attention_tile {
    int rows, values, keys;
};

#define ATTENTION_TILE(rows, values, keys) {rows, values, keys},
static const struct attention_tile attention_tiles[] = {{LS_PREFILL_ROWS, LS_PREFILL_VALUES, LS_PREFILL_KEYS},
                                                        LS_DECODE_TILES(ATTENTION_TILE)};

static int attention_shared_bytes(const struct ls_attention_args *args, const struct attention_tile *tile) {
    return ls_decode_layout_for(args, tile->rows, tile->values, tile->keys).bytes + LS_DECODE_OTHER_SHARED(tile->rows);
}

static int64_t resident_blocks(const struct ls_target *target, const struct ls_attention_args *args,
                               const struct attention_tile *tile) {
    return target->sm_count *
           ls_min((LS_SHARED_MEMORY + LS_SHARED_PER_BLOCK) / (attention_shared_bytes(args, tile) + LS_SHARED_PER_BLOCK),
                  LS_DECODE_BLOCKS(tile->rows, tile->values));
}

static bool has_prefill_heads(const struct ls_attention_args *args) {
    return args->k.ne[0] <= LS_PREFILL_MAX_K_SIZE && args->v.ne[0] > 0 && args->v.ne[0] <= LS_PREFILL_VALUES;
}

/* Packing reads and writes the cache once more, which one tile of rows cannot repay. The prefill kernel reads the mask
 * in words, as llama.cpp's caches always allow. */
static bool suits_prefill_tile(const struct ls_attention_args *args) {
    const struct ls_view *mask = &args->mask;
    const int64_t low_bits = (int64_t)(uintptr_t)mask->data | mask->nb[1] | mask->nb[2] | mask->nb[3];
    return has_prefill_heads(args) && ls_attention_rows(args) > LS_PREFILL_ROWS && args->k.ne[1] > 0 &&
           args->k.ne[1] % 2 == 0 && low_bits % 4 == 0 && ls_prefill_layout_for(args).head_bytes <= LS_PACKED_SCRATCH;
}

/* Among the table's rows that fit, larger tiles do more for each key that they read, and smaller ones end sooner. So a
 * tile is passed over if it would be at most half full, or if the work is so small that the next one takes it in one
 * wave. The last row fits every accepted shape. */
static int attention_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    int chosen = suits_prefill_tile(args) ? LS_PREFILL_ATTENTION : -1;
    for (int tile = LS_PREFILL_ATTENTION + 1; tile < LS_HOPPER_ATTENTION_TILES; tile++) {
        const struct attention_tile *row = &attention_tiles[tile];
        if (row->values < args->v.ne[0] || attention_shared_bytes(args, row) > LS_SHARED_MEMORY ||
            (chosen >= 0 && row->rows >= attention_tiles[chosen].rows)) {
            continue;
        }
        const int64_t blocks = ls_attention_tiles(args, row->rows) * ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS);
        if (chosen < 0 || ls_attention_rows(args) <= row->rows || blocks <= resident_blocks(target, args, row)) {
            chosen = tile;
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
    const int64_t wanted = ls_min(ls_min(resident / tiles, args->k.ne[1] > UNSPLIT_KEYS ? key_tiles : 1),
                                  LS_SPLIT_SCRATCH / (tiles * tile_bytes));
    const int64_t needed = ls_ceil_div(args->k.ne[1], LS_ATTENTION_SPLIT_KEYS);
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

#define SM80_TILE(rows, values, size) {rows, values, size},
static const struct sm80_tile { int rows, values, size; } sm80_tiles[] = {LS_SM80_ATTENTION_TILES(SM80_TILE)};

/* Takes the first tile that holds the heads, unless a later and smaller one also holds all the query rows. The last
 * tile holds every accepted head. */
static int64_t choose_sm80_tile(const struct ls_target *target, struct ls_attention_args *args) {
    const struct sm80_tile *chosen = NULL;
    for (const struct sm80_tile *row = sm80_tiles; row < sm80_tiles + sizeof sm80_tiles / sizeof sm80_tiles[0]; row++) {
        const bool holds_heads = row->values >= args->v.ne[0] && row->size >= args->k.ne[0];
        if (holds_heads && (!chosen || (row->values == chosen->values && ls_attention_rows(args) <= row->rows))) {
            chosen = row;
        }
    }
    args->tile = LS_HOPPER_ATTENTION_TILES + (int)(chosen - sm80_tiles);
    if (target->is_reference) {
        return 0;
    }
    return choose_splits(args, chosen->rows, LS_SM80_KEYS,
                         (int64_t)target->sm_count * LS_SM80_ATTENTION_BLOCKS(chosen->rows, chosen->values));
}

int64_t ls_tile_attention(const struct ls_target *target, struct ls_attention_args *args) {
    args->heads = (int)(args->k.ne[2] * args->k.ne[3]);
    if (target->table != LS_TABLE_sm_90) {
        return choose_sm80_tile(target, args);
    }
    if (target->is_reference) {
        return 0;
    }
    args->tile = attention_tile_for(target, args);
    const struct attention_tile *tile = &attention_tiles[args->tile];
    if (args->tile != LS_PREFILL_ATTENTION) {
        return choose_splits(args, tile->rows, tile->keys, resident_blocks(target, args, tile));
    }
    const int64_t head_bytes = ls_prefill_layout_for(args).head_bytes;
    args->heads = (int)ls_ceil_div(args->heads, ls_ceil_div(args->heads, LS_PACKED_SCRATCH / head_bytes));
    args->packed_at = ls_round_up(choose_splits(args, tile->rows, tile->keys, target->sm_count), LS_SMEM_TILE_ROW);
    return args->packed_at + args->heads * head_bytes;
}

int64_t ls_attention_reserve(const struct ls_target *target, const struct ls_attention_args *args) {
    if (target->table != LS_TABLE_sm_90 || target->is_reference || !has_prefill_heads(args)) {
        return 0;
    }
    const int64_t heads = ls_min(args->k.ne[2] * args->k.ne[3], LS_PACKED_SCRATCH);
    return LS_SPLIT_SCRATCH + ls_min(heads * ls_prefill_layout_for(args).head_bytes, LS_PACKED_SCRATCH);
}
