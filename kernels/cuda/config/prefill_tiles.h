/* The tile of prefill attention, and the layouts of its shared memory and scratch. */
#ifndef LS_CUDA_CONFIG_PREFILL_TILES_H
#define LS_CUDA_CONFIG_PREFILL_TILES_H

#include "kernels/cuda/config/tile_layouts.h"

/* Prefill attention has this one tile. */
enum {
    LS_PREFILL_ROWS = 64,
    LS_PREFILL_VALUES = 128,
    LS_PREFILL_KEYS = 64,
    LS_PREFILL_MAX_K_SIZE = 192,
    LS_MOST_PREFILL_KEY_STAGES = 5,
    LS_PREFILL_STAGES = 3,                   /* of values, and of limbs */
    LS_PREFILL_NOTES = LS_PREFILL_KEYS * 12, /* bytes for a tile */
    LS_PREFILL_BANDS = 512,                  /* the most bands of query rows that the block mask tells apart */
    LS_PREFILL_OTHER_SHARED = 8 << 10,
};

/* The layouts of prefill attention.
 *
 *   a packed tile   | keys, as smem tiles | notes | values, as strips |
 *   a packed head   | tile 0 | tile 1 | ... | block mask: [band of rows][tile] |
 *   shared memory   | queries | stages of limbs | stages of values | stages of keys, each with its notes | */
struct ls_prefill_layout {
    int64_t block_mask_at, head_bytes;
    int tiles, bands, band_rows;
    int key_bytes, value_bytes, tile_bytes;
    int limbs_at, values_at, keys_at, key_stages, bytes;
};

LS_FN struct ls_prefill_layout ls_prefill_layout_for(const struct ls_attention_args *args) {
    struct ls_prefill_layout layout;
    layout.key_bytes = ls_smem_tiles_bytes(&args->k, LS_PREFILL_KEYS);
    layout.value_bytes = ls_smem_tiles_bytes(&args->v, LS_PREFILL_KEYS);
    layout.tile_bytes = layout.key_bytes + LS_PREFILL_NOTES + layout.value_bytes;
    layout.tiles = (int)ls_ceil_div(args->k.ne[1], LS_PREFILL_KEYS);
    layout.block_mask_at = (int64_t)layout.tiles * layout.tile_bytes;
    layout.head_bytes = layout.block_mask_at + (int64_t)layout.tiles * LS_PREFILL_BANDS;
    layout.band_rows =
        (int)ls_max(ls_ceil_div(ls_attention_rows(args), (int64_t)LS_PREFILL_ROWS * LS_PREFILL_BANDS), 1) *
        LS_PREFILL_ROWS;
    layout.bands = (int)ls_ceil_div(ls_attention_rows(args), layout.band_rows);
    layout.limbs_at = ls_query_bytes(args, LS_PREFILL_ROWS);
    layout.values_at = layout.limbs_at + LS_PREFILL_STAGES * LS_LIMBS * LS_PREFILL_ROWS * LS_PREFILL_KEYS;
    layout.keys_at = layout.values_at + LS_PREFILL_STAGES * layout.value_bytes;
    const int stage_bytes = layout.key_bytes + LS_SMEM_TILE_ALIGNMENT;
    const int fitting = (LS_SHARED_MEMORY - LS_PREFILL_OTHER_SHARED - layout.keys_at) / stage_bytes;
    layout.key_stages = (int)ls_min(ls_max(fitting, 3), LS_MOST_PREFILL_KEY_STAGES);
    layout.bytes = layout.keys_at + layout.key_stages * stage_bytes;
    return layout;
}

#endif
