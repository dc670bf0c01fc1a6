/* The tile of prefill attention, and the layouts of its shared memory and scratch.
 *
 * The packed cache is made of slabs. A slab has 64 keys, and of each either one part of the key or one slice of its
 * values. It is what one stage of shared memory holds.
 *
 *   a slab          | strips of bytes | a word for each key |
 *   a packed tile   | part 0 | part 1 | ... | slice 0 | slice 1 | ... |
 *   a packed head   | tile 0 | tile 1 | ... | block mask: [band of rows][tile] |
 *   shared memory   | queries | stage 0 | stage 1 | ... |
 *
 * A block has registers for one slice, so the blocks of a tile's slices all do the same Q.K. With keys of more than two
 * parts that would be most of the work. There a kernel of its own does it, and leaves a slab of products for each tile of
 * rows and tile of keys. Neither kernel then has queries in shared memory.
 *
 *   scratch         | the splits' sums | packed head 0 | packed head 1 | ... | products: [tile of rows][tile] | */
#ifndef LS_CUDA_CONFIG_PREFILL_TILES_H
#define LS_CUDA_CONFIG_PREFILL_TILES_H

#include "kernels/cuda/config/tile_layouts.h"

enum {
    LS_PREFILL_ROWS = 64,
    LS_PREFILL_KEYS = 64,
    LS_PREFILL_BANDS = 512, /* the most bands of query rows that the block mask tells apart */
    LS_LEAST_PREFILL_STAGES = 2,
    LS_MOST_PREFILL_STAGES = 12,
    LS_PREFILL_STATIC_SHARED = 2560,
    LS_MOST_FUSED_PARTS = 2,
    LS_PRODUCT_SCRATCH = 68 << 20, /* the most that the products may take */
};

/* A slab has two bytes for each of `width` elements of a key. */
LS_CONSTANT_FN int ls_slab_bytes(int width) {
    return LS_PREFILL_KEYS * (2 * width + 4);
}

struct ls_prefill_layout {
    int64_t block_mask_at, head_bytes;
    int64_t product_bytes; /* for a tile of rows, or 0 if Q.K has no kernel of its own */
    int tiles, bands, band_rows;
    int width, parts, slices; /* keys and values are padded to whole slabs */
    int tile_bytes, query_bytes;
};

LS_FN struct ls_prefill_layout ls_prefill_layout_for(const struct ls_attention_args *args) {
    const int rows = ls_attention_rows(args);
    struct ls_prefill_layout layout;
    layout.width = ls_max(args->k.ne[0], args->v.ne[0]) <= LS_HEAD_PART / 2 ? LS_HEAD_PART / 2 : LS_HEAD_PART;
    layout.parts = (int)ls_ceil_div(args->k.ne[0], layout.width);
    layout.slices = (int)ls_ceil_div(args->v.ne[0], layout.width);
    layout.tile_bytes = (layout.parts + layout.slices) * ls_slab_bytes(layout.width);
    layout.tiles = (int)ls_ceil_div(args->k.ne[1], LS_PREFILL_KEYS);
    const bool is_fused = layout.parts <= LS_MOST_FUSED_PARTS;
    layout.query_bytes = is_fused ? layout.parts * LS_PREFILL_ROWS * 2 * layout.width : 0;
    layout.product_bytes = is_fused ? 0 : (int64_t)layout.tiles * ls_slab_bytes(layout.width);
    layout.block_mask_at = (int64_t)layout.tiles * layout.tile_bytes;
    layout.head_bytes = layout.block_mask_at + (int64_t)layout.tiles * LS_PREFILL_BANDS;
    layout.band_rows = (int)ls_max(ls_ceil_div(rows, (int64_t)LS_PREFILL_ROWS * LS_PREFILL_BANDS), 1) * LS_PREFILL_ROWS;
    layout.bands = (int)ls_ceil_div(rows, layout.band_rows);
    return layout;
}

/* The blocks that share the keys of each of `count` tiles of rows, in Q.K's own kernel. It has nothing to merge, so they
 * only have to make whole waves. */
LS_FN int ls_qk_splits(const struct ls_prefill_layout *layout, int count, int sm_count) {
    enum { START_TURNS = 2, MOST_WAVES = 3 };
    const int64_t needed = ls_ceil_div(layout->tiles, LS_ATTENTION_SPLIT_KEYS / LS_PREFILL_KEYS);
    int64_t best = needed;
    int64_t least = INT64_MAX;
    for (int waves = 1; waves <= MOST_WAVES; waves++) {
        const int64_t splits = ls_max(ls_min(waves * sm_count / count, layout->tiles), needed);
        const int64_t turns =
            ls_ceil_div(splits * count, sm_count) * (ls_ceil_div(layout->tiles, splits) + START_TURNS);
        best = turns < least ? splits : best;
        least = ls_min(least, turns);
    }
    return (int)best;
}

/* The bytes of a block's dynamic shared memory. */
LS_FN int ls_prefill_shared(const struct ls_prefill_layout *layout, int stages) {
    return layout->query_bytes + stages * ls_slab_bytes(layout->width);
}

/* The same for the kernel that packs. */
LS_FN int ls_packing_shared(const struct ls_attention_args *args) {
    return ls_smem_tiles_bytes(args->k.ne[0] > args->v.ne[0] ? &args->k : &args->v, LS_PREFILL_KEYS);
}

#endif
