#include "compat/tiles.h"

enum { SCRATCH_ALIGNMENT = 256 };

/* Few tiles would leave most processors idle, so their pieces are dealt out to several blocks. */
static int matmul_splits(const struct ls_target *target, int64_t tiles, int pieces) {
    int splits = 1;
    while (splits * 2 <= pieces && tiles * splits * 2 <= target->processors) {
        splits *= 2;
    }
    return (int)ls_ceil_div(pieces, ls_ceil_div(pieces, splits)); /* none is left without a piece */
}

int64_t ls_tile_matmul(const struct ls_target *target, struct ls_matmul_args *args) {
#define TOKENS(tokens) tokens,
    static const int tile_tokens[] = {LS_NARROW_TILES(TOKENS) LS_WIDE_TILES(TOKENS)};
    int tile = 0;
    while (tile + 1 < LS_MATMUL_TILE_COUNT && tile_tokens[tile] < args->tokens) {
        tile++;
    }
    const bool wide = !target->is_reference && ls_matmul_tile_is_wide(tile);
    /* The reference device keeps each activation as a value and an exponent. */
    const int64_t operand_bytes = target->is_reference ? 8 : 2;
    args->tile = tile;
    args->padded_tokens = wide ? (int)ls_round_up(args->tokens, tile_tokens[tile]) : args->tokens;
    args->scales_at = operand_bytes * args->padded_tokens * ls_matmul_chunks(args->k) * LS_CHUNK;
    args->pieces_at =
        args->scales_at + ls_round_up(args->padded_tokens * (int64_t)sizeof(float), SCRATCH_ALIGNMENT);
    args->splits = 1;
    if (!wide) {
        return args->pieces_at;
    }
    const int pieces = ls_matmul_pieces(args->k);
    const int64_t tiles =
        (int64_t)ls_matmul_all_row_tiles(args, LS_WIDE_ROWS) * (args->padded_tokens / tile_tokens[tile]);
    const int64_t with_pieces =
        args->pieces_at + tiles * pieces * LS_WIDE_ROWS * tile_tokens[tile] * (int64_t)sizeof(float);
    args->splits = with_pieces <= LS_SPLIT_SCRATCH ? matmul_splits(target, tiles, pieces) : 1;
    return args->splits > 1 ? with_pieces : args->pieces_at;
}

enum { UNSPLIT_KEYS = 256 }; /* merging splits costs about as much as walking this many keys */

struct attention_tile {
    int rows, values, keys;
};

#define ATTENTION_TILE(rows, values, keys) {rows, values, keys},
static const struct attention_tile attention_tiles[] = {LS_ATTENTION_TILES(ATTENTION_TILE)};

static int attention_shared_bytes(const struct ls_attention_args *args, const struct attention_tile *tile) {
    return ls_attention_layout_for(args, tile->rows, tile->values, tile->keys).bytes +
           LS_ATTENTION_OTHER_SHARED(tile->rows);
}

static int64_t resident_blocks(const struct ls_target *target, const struct ls_attention_args *args,
                               const struct attention_tile *tile) {
    return target->processors * ls_min((LS_SHARED_MEMORY + LS_SHARED_PER_BLOCK) /
                                           (attention_shared_bytes(args, tile) + LS_SHARED_PER_BLOCK),
                                       LS_ATTENTION_BLOCKS(tile->rows, tile->values));
}

/* Among the rows that fit, larger ones do more for each key that they read, and smaller ones end sooner. So a row
 * is passed over if it would be at most half full, or if the work is so small that the next one takes it in one
 * wave. The last row fits every accepted shape. */
static int attention_tile_for(const struct ls_target *target, const struct ls_attention_args *args) {
    int chosen = -1;
    for (int tile = 0; tile < LS_ATTENTION_TILE_COUNT; tile++) {
        const struct attention_tile *row = &attention_tiles[tile];
        if (row->values < args->v.ne[0] || attention_shared_bytes(args, row) > LS_SHARED_MEMORY ||
            (chosen >= 0 && row->rows >= attention_tiles[chosen].rows)) {
            continue;
        }
        const int64_t blocks = ls_attention_tiles(args, row->rows) * ls_ceil_div(args->k.ne[1], UNSPLIT_KEYS);
        if (chosen < 0 || ls_attention_rows(args) <= row->rows ||
            blocks <= resident_blocks(target, args, row)) {
            chosen = tile;
        }
    }
    return chosen;
}

int64_t ls_tile_attention(const struct ls_target *target, struct ls_attention_args *args) {
    if (target->is_reference) {
        return 0;
    }
    args->tile = attention_tile_for(target, args);
    const struct attention_tile *tile = &attention_tiles[args->tile];
    const int64_t tiles = ls_attention_tiles(args, tile->rows);
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], tile->keys);
    const int64_t resident = resident_blocks(target, args, tile);
    const int64_t tile_bytes = tile->rows * ls_split_bytes(args);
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
