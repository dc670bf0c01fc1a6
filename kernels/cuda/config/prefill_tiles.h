/* The tile of prefill attention, and the layouts of its shared memory and scratch.
 *
 * The packed cache is made of slabs. A slab has 64 keys, and of each either one part of the key or one slice of its
 * values. It is what one stage of shared memory holds.
 *
 *   a slab          | strips of bytes | a word for each key |
 *   a packed tile   | part 0 | part 1 | ... | slice 0 | slice 1 | ... |
 *   a packed head   | tile 0 | tile 1 | ... | block mask: [band of rows][tile] |
 *   shared memory   | queries | stage 0 | stage 1 | ... | */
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
};

/* A slab has two bytes for each of `width` elements of a key. */
LS_CONSTANT_FN int ls_slab_bytes(int width) {
    return LS_PREFILL_KEYS * (2 * width + 4);
}

struct ls_prefill_layout {
    int64_t block_mask_at, head_bytes;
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
    layout.query_bytes = layout.parts * LS_PREFILL_ROWS * 2 * layout.width;
    layout.tiles = (int)ls_ceil_div(args->k.ne[1], LS_PREFILL_KEYS);
    layout.block_mask_at = (int64_t)layout.tiles * layout.tile_bytes;
    layout.head_bytes = layout.block_mask_at + (int64_t)layout.tiles * LS_PREFILL_BANDS;
    layout.band_rows = (int)ls_max(ls_ceil_div(rows, (int64_t)LS_PREFILL_ROWS * LS_PREFILL_BANDS), 1) * LS_PREFILL_ROWS;
    layout.bands = (int)ls_ceil_div(rows, layout.band_rows);
    return layout;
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
