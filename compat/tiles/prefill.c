/* Plans prefill attention: whether it can take the cache, how many heads a pass packs, and the splits. */
#include "compat/tiles/tiles.h"

enum {
    /* A pass needs only enough heads to fill the card, and a card with few SMs has little memory to spare. */
    PACKED_FOR_SM = 1200 << 10,
    PRODUCTS_FOR_SM = 528 << 10,
    BLOCK_TURNS = 4,        /* starting and ending a block takes as long as so many turns */
    SPLIT_BLOCK_TURNS = 12, /* the same, if its sums must be merged */
    MOST_WAVES = 4,         /* that splits are added to fill */
    LAUNCH_SIZES = 8,       /* that are tried, where the products of all rows do not fit the scratch */
};

static int fitting_stages(const struct ls_target *target, const struct ls_prefill_layout *layout) {
    const int room = ls_table_shared(target->table) - LS_PREFILL_STATIC_SHARED - layout->query_bytes;
    return (int)ls_min(room / ls_slab_bytes(layout->width), LS_MOST_PREFILL_STAGES);
}

/* Packing holds a tile of keys or of values in shared memory, as f16. */
static bool fits_shared_memory(const struct ls_target *target, const struct ls_attention_args *args) {
    const struct ls_prefill_layout layout = ls_prefill_layout_for(args);
    return args->v.ne[0] > 0 && fitting_stages(target, &layout) >= LS_LEAST_PREFILL_STAGES &&
           ls_packing_shared(args) + LS_PREFILL_STATIC_SHARED <= ls_table_shared(target->table);
}

/* The kernel reads the mask in words, as llama.cpp's caches always allow. */
bool ls_suits_prefill(const struct ls_target *target, const struct ls_attention_args *args) {
    const struct ls_view *mask = &args->mask;
    const int64_t low_bits = (int64_t)(uintptr_t)mask->data | mask->nb[1] | mask->nb[2] | mask->nb[3];
    return fits_shared_memory(target, args) && args->k.ne[1] > 0 && args->k.ne[1] % 2 == 0 && low_bits % 4 == 0 &&
           ls_prefill_layout_for(args).head_bytes <= LS_PACKED_SCRATCH;
}

/* The most scratch that the packed caches of a pass may take. It is enough for one head. */
static int64_t packed_room(const struct ls_target *target, int64_t head_bytes) {
    return ls_min(ls_max((int64_t)target->sm_count * PACKED_FOR_SM, head_bytes), LS_PACKED_SCRATCH);
}

/* The same for Q.K's products. It is enough for one tile of rows, whose products take at most a quarter of the packed
 * head. */
static int64_t product_room(const struct ls_target *target, const struct ls_prefill_layout *layout) {
    const int64_t room = ls_max((int64_t)target->sm_count * PRODUCTS_FOR_SM, layout->product_bytes);
    return layout->product_bytes ? ls_min(room, LS_PRODUCT_SCRATCH) : 0;
}

/* How long a pass takes, in turns of the main loop. */
static int64_t turns_of_pass(const struct ls_target *target, const struct ls_attention_args *args,
                             const struct ls_prefill_layout *layout) {
    const int64_t tiles = ls_attention_tiles(args, LS_PREFILL_ROWS);
    const int64_t blocks = (int64_t)args->splits * layout->slices; /* for each tile */
    const int64_t waves =
        tiles / args->tiles_per_launch * ls_ceil_div(args->tiles_per_launch * blocks, target->sm_count) +
        ls_ceil_div(tiles % args->tiles_per_launch * blocks, target->sm_count);
    return waves * (ls_ceil_div(layout->tiles, args->splits) + (args->splits > 1 ? SPLIT_BLOCK_TURNS : BLOCK_TURNS));
}

/* A block has an SM to itself, so the last wave may leave many idle. More splits can make whole waves. */
int64_t ls_tile_prefill(const struct ls_target *target, struct ls_attention_args *args) {
    const struct ls_prefill_layout layout = ls_prefill_layout_for(args);
    const int64_t passes = ls_ceil_div(args->heads, packed_room(target, layout.head_bytes) / layout.head_bytes);
    args->table = target->table;
    args->stages = fitting_stages(target, &layout);
    args->heads = (int)ls_ceil_div(args->heads, passes);
    const int64_t all = ls_attention_tiles(args, LS_PREFILL_ROWS);
    const int64_t most = layout.product_bytes ? ls_min(product_room(target, &layout) / layout.product_bytes, all) : all;
    const int64_t fewest = most < all ? ls_max(most - LAUNCH_SIZES + 1, 1) : all;
    struct ls_attention_args trial = *args;
    int64_t least = INT64_MAX;
    for (int64_t tiles = most; tiles >= fewest; tiles--) {
        for (int waves = 1; waves <= MOST_WAVES; waves++) {
            const int64_t resident = ls_max((int64_t)waves * target->sm_count / layout.slices, 1);
            const int64_t sums = ls_choose_splits(&trial, LS_PREFILL_ROWS, LS_PREFILL_KEYS, resident, tiles);
            const int64_t turns = turns_of_pass(target, &trial, &layout);
            if (turns < least) {
                least = turns;
                *args = trial;
                args->packed_at = ls_round_up(sums, LS_SMEM_TILE_ROW);
            }
        }
    }
    return args->packed_at + args->heads * layout.head_bytes + args->tiles_per_launch * layout.product_bytes;
}

int64_t ls_attention_reserve(const struct ls_target *target, const struct ls_attention_args *args) {
    if (target->is_reference || !fits_shared_memory(target, args)) {
        return 0;
    }
    const int64_t heads = ls_min(args->k.ne[2] * args->k.ne[3], LS_PACKED_SCRATCH);
    const struct ls_prefill_layout layout = ls_prefill_layout_for(args);
    return LS_SPLIT_SCRATCH + ls_min(heads * layout.head_bytes, packed_room(target, layout.head_bytes)) +
           product_room(target, &layout);
}
