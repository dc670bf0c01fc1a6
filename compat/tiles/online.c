/* Chooses whether attention takes the online softmax, and then its tile and its splits. */
#include "compat/tiles/tiles.h"

enum {
    /* The exact kernels' time grows with the keys for each 8 query rows. Up to so many for each SM, they end sooner. */
    EXACT_KEYS = 128,
    BLOCK_KEYS = 128, /* what a block's start and end cost, in keys walked */
    MERGE_KEYS = 128, /* and the launch that merges splits */
    SPARE_SPLITS = 3, /* beyond those that fill the GPU once, for a fuller last wave */
    DEEP_KEYS = 1024, /* from so many for each SM, a head size's second tile repays its longer start and end */
};

static const struct table_row {
    int k_size, v_size, blocks;
    struct ls_online_tile tile;
} table[] = {
#define MMA_ROW(k_size, v_size, keys, rows, warps, blocks) {k_size, v_size, blocks, {keys, rows, warps, false, false}},
#define WGMMA_ROW(k_size, v_size, keys, rows, warps, blocks) {k_size, v_size, blocks, {keys, rows, warps, true, false}},
    LS_ONLINE_TILES(MMA_ROW) LS_WGMMA_ONLINE_TILES(WGMMA_ROW)};

static bool has_aligned_rows(const struct ls_view *view, int alignment) {
    return ((int64_t)(uintptr_t)view->data | view->nb[1] | view->nb[2] | view->nb[3]) % alignment == 0;
}

/* Cells are copied in vec16s. Those of q8_0 may start at any word of one, if all of a head's start alike. */
static bool can_copy(const struct ls_view *cache) {
    return (cache->type == LS_F16 || cache->type == LS_Q8_0) &&
           has_aligned_rows(cache, cache->type == LS_F16 ? LS_VEC16 : 4) && cache->nb[1] % LS_VEC16 == 0 &&
           cache->nb[1] <= INT32_MAX;
}

/* The mask is read in words, at offsets of 32 bits. */
static bool can_mask(const struct ls_view *mask, int64_t keys) {
    int64_t bytes = keys * 2;
    for (int i = 1; i < 4; i++) {
        bytes += (mask->ne[i] - 1) * mask->nb[i];
    }
    return !mask->data || (has_aligned_rows(mask, 4) && keys % 2 == 0 && bytes <= UINT32_MAX);
}

static bool can_take(const struct ls_attention_args *args) {
    return args->k.type == args->v.type && can_copy(&args->k) && can_copy(&args->v) &&
           has_aligned_rows(&args->q, LS_VEC16) && (uintptr_t)args->dst % LS_VEC16 == 0 &&
           can_mask(&args->mask, args->k.ne[1]);
}

static int64_t split_bytes(const struct ls_attention_args *args) {
    return ls_rows(&args->q) * ls_online_split_floats(args) * (int64_t)sizeof(float);
}

/* The splits that end soonest with so many blocks on each SM, or 0 if scratch cannot hold enough. A split's sums
 * for one row take half as long again to store and merge as a key takes to walk. */
static int splits_for(const struct ls_attention_args *args, int64_t sm_count, int blocks) {
    const int64_t resident = sm_count * blocks;
    const int64_t tiles = ls_attention_tiles(args, ls_online_rows(args));
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], args->online.keys);
    const int64_t fewest = ls_ceil_div(key_tiles, LS_MOST_ONLINE_TURNS);
    const int64_t useful = ls_min(ls_max(resident / tiles, fewest) + SPARE_SPLITS, key_tiles);
    const int64_t most = ls_max(ls_min(LS_SPLIT_SCRATCH / split_bytes(args), useful), 1);
    int64_t best = 0;
    int64_t least = INT64_MAX;
    for (int64_t splits = fewest; splits <= most; splits++) {
        const int64_t keys = ls_ceil_div(key_tiles, splits) * args->online.keys + BLOCK_KEYS;
        const int64_t merging = splits > 1 ? MERGE_KEYS + 3 * ls_rows(&args->q) * splits / (2 * sm_count) : 0;
        const int64_t cost = ls_ceil_div(tiles * splits, resident) * keys + merging;
        if (cost < least) {
            least = cost;
            best = splits;
        }
    }
    return (int)best;
}

/* Lays out as many blocks on an SM as have room for two stages, and then as many stages as fit. */
static bool lay_out(const struct ls_target *target, const struct table_row *row, struct ls_attention_args *args) {
    args->heads = (int)(args->k.ne[2] * args->k.ne[3]);
    args->online = row->tile;
    const bool fills_both_warpgroups = 2 * ls_attention_rows(args) > ls_online_rows(args);
    for (int blocks = row->blocks; blocks > 0; blocks--) {
        const int share = (ls_table_shared(target->table) + LS_SHARED_PER_BLOCK) / blocks - LS_SHARED_PER_BLOCK;
        args->splits = splits_for(args, target->sm_count, blocks);
        for (args->stages = LS_MOST_ONLINE_STAGES; args->splits && args->stages >= 2; args->stages--) {
            args->online.is_staggered =
                fills_both_warpgroups && args->stages > 2 && ls_online_can_stagger(row->v_size, row->tile.warps);
            if (ls_online_layout_for(args).bytes <= share) {
                return true;
            }
        }
    }
    return false;
}

/* Whether a tile is more than half full, and has enough keys to walk. */
static bool suits_second_tile(const struct ls_target *target, const struct ls_attention_args *args) {
    const int rows = ls_online_rows(args);
    return 2 * ls_attention_rows(args) > rows &&
           ls_attention_tiles(args, rows) * args->k.ne[1] >= (int64_t)DEEP_KEYS * target->sm_count;
}

static bool is_faster(const struct ls_target *target, const struct ls_attention_args *args) {
    const int64_t bands = ls_ceil_div(ls_attention_rows(args), 8) * args->k.ne[2] * args->k.ne[3];
    return bands * ls_online_shares((int)args->v.ne[0]) * args->k.ne[1] > (int64_t)EXACT_KEYS * target->sm_count;
}

bool ls_tile_online_attention(const struct ls_target *target, struct ls_attention_args *args, int64_t *scratch) {
    if (!target->may_vary || !can_take(args) || !is_faster(target, args)) {
        return false;
    }
    for (const struct table_row *row = table; row < table + sizeof table / sizeof *table; row++) {
        if (row->k_size != args->k.ne[0] || row->v_size != args->v.ne[0] ||
            row->tile.uses_wgmma != ls_table_has_wgmma(target->table)) {
            continue;
        }
        struct ls_attention_args tried = *args;
        if (lay_out(target, row, &tried) && (!args->online.warps || suits_second_tile(target, &tried))) {
            *args = tried;
            *scratch = args->splits > 1 && !target->is_reference ? args->splits * split_bytes(args) : 0;
        }
    }
    return args->online.warps > 0;
}
