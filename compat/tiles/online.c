/* Chooses whether attention takes the online softmax, and then its tile and its splits. */
#include "compat/tiles/tiles.h"

#include <stdlib.h>

/* What a block's start and end, and the merge of splits, cost in keys walked. */
enum { BLOCK_KEYS = 128, MERGE_KEYS = 128, WARPGROUP_WARPS = 4 };

static const struct table_row {
    int k_size, v_size;
    struct ls_online_tile tile;
} table[] = {
#define MMA_ROW(k_size, v_size, keys, rows, warps) {k_size, v_size, {keys, rows, warps, false, false}},
#define WGMMA_ROW(k_size, v_size, keys, rows, warps) {k_size, v_size, {keys, rows, warps, true, false}},
    LS_ONLINE_TILES(MMA_ROW) LS_WGMMA_ONLINE_TILES(WGMMA_ROW)};

static int lsx(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

/* Cells are copied in vec16s. Quantized ones may start anywhere in one, if all of a head's start alike. */
static bool can_copy(const struct ls_view *cache) {
    const int64_t skew = cache->type == LS_F16 ? (int64_t)(uintptr_t)cache->data | cache->nb[2] | cache->nb[3] : 0;
    return (cache->type == LS_F16 || cache->type == LS_Q8_0) && (skew | cache->nb[1]) % LS_VEC16 == 0 &&
           cache->nb[1] <= INT32_MAX;
}

/* The kernel reads the mask in words, and takes a row's maximum before it scales the scores. */
static bool can_take(const struct ls_attention_args *args) {
    const struct ls_view *q = &args->q;
    const struct ls_view *mask = &args->mask;
    const int64_t low_bits = (int64_t)(uintptr_t)mask->data | mask->nb[1] | mask->nb[2] | mask->nb[3];
    return args->k.type == args->v.type && can_copy(&args->k) && can_copy(&args->v) && args->k.ne[1] > 0 &&
           (!mask->data || (low_bits | args->k.ne[1] * 2) % 4 == 0) && args->score_scale > 0 &&
           ((int64_t)((uintptr_t)q->data | (uintptr_t)args->dst) | q->nb[1] | q->nb[2] | q->nb[3]) % LS_VEC16 == 0;
}

/* The splits that end soonest if the GPU holds `resident` blocks at once, or 0 if scratch cannot hold enough. */
static int splits_for(const struct ls_attention_args *args, int64_t resident) {
    const int64_t tiles = ls_attention_tiles(args, ls_online_rows(args));
    const int64_t key_tiles = ls_ceil_div(args->k.ne[1], args->online.keys);
    const int64_t split_bytes = ls_rows(&args->q) * ls_online_split_floats(args) * (int64_t)sizeof(float);
    const int64_t most = ls_max(ls_min(LS_SPLIT_SCRATCH / split_bytes, ls_ceil_div(4 * resident, tiles)), 1);
    if (lsx("LSX_SPLITS", 0)) {
        return lsx("LSX_SPLITS", 0);
    }
    int64_t best = 0;
    int64_t least = INT64_MAX;
    for (int64_t splits = ls_ceil_div(key_tiles, LS_MOST_ONLINE_TURNS); splits <= most; splits++) {
        const int64_t keys = ls_ceil_div(key_tiles, splits) * args->online.keys + BLOCK_KEYS;
        const int64_t cost = ls_ceil_div(tiles * splits, resident) * keys + (splits > 1 ? MERGE_KEYS : 0);
        if (cost < least) {
            least = cost;
            best = splits;
        }
    }
    return (int)best;
}

/* Lays out `blocks` blocks for each SM, with as many stages as fit. Fails if two do not. */
static bool lay_out(const struct ls_target *target, struct ls_attention_args *args, int blocks) {
    const int share = (ls_table_shared(target->table) + LS_SHARED_PER_BLOCK) / blocks - LS_SHARED_PER_BLOCK;
    args->splits = splits_for(args, (int64_t)target->sm_count * blocks);
    for (args->stages = lsx("LSX_STAGES", LS_MOST_ONLINE_STAGES); args->splits && args->stages >= 2; args->stages--) {
        if (ls_online_layout_for(args).bytes <= share) {
            args->online.is_staggered = lsx("LSX_LAG", 0) && args->stages > 2;
            return true;
        }
    }
    return false;
}

static bool take_tile(const struct ls_target *target, struct ls_attention_args *args, struct ls_online_tile tile) {
    const int shares = ls_online_shares((int)args->v.ne[0]);
    const int fewest = WARPGROUP_WARPS * shares;
    const int64_t wanted = ls_round_up(ls_ceil_div(ls_attention_rows(args), tile.warp_rows) * shares, fewest);
    args->online = tile;
    args->online.warps = (int)ls_min(ls_min(wanted, tile.warps), ls_max(lsx("LSX_WARPS", 99), fewest));
    for (int blocks = (int)ls_min(tile.warps / args->online.warps, lsx("LSX_BLOCKS", 2)); blocks > 0; blocks--) {
        if (lay_out(target, args, blocks)) {
            return true;
        }
    }
    return false;
}

bool ls_tile_online_attention(const struct ls_target *target, struct ls_attention_args *args, int64_t *scratch) {
    if (!target->may_vary || !can_take(args) || lsx("LSX_EXACT", 0)) {
        return false;
    }
    struct ls_attention_args chosen = {0};
    for (const struct table_row *row = table; row < table + sizeof table / sizeof *table; row++) {
        struct ls_attention_args tried = *args;
        tried.heads = (int)(args->k.ne[2] * args->k.ne[3]);
        if (row->k_size == args->k.ne[0] && row->v_size == args->v.ne[0] &&
            row->tile.uses_wgmma == (ls_table_has_wgmma(target->table) && !lsx("LSX_MMA", 0)) &&
            (!chosen.online.warps || ls_attention_rows(args) > lsx("LSX_WIDE", 64)) &&
            lsx("LSX_KEYS", row->tile.keys) == row->tile.keys &&
            lsx("LSX_ROWS", row->tile.warp_rows) == row->tile.warp_rows && take_tile(target, &tried, row->tile)) {
            chosen = tried;
        }
    }
    if (!chosen.online.warps) {
        return false;
    }
    *args = chosen;
    const int64_t splits = args->splits > 1 && !target->is_reference ? args->splits : 0;
    *scratch = splits * ls_rows(&args->q) * ls_online_split_floats(args) * (int64_t)sizeof(float);
    return true;
}
