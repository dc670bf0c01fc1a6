/* The limits of scratch, and the sizes of tiles that several kernels and their planners in compat/tiles/ share. */
#ifndef LS_CUDA_CONFIG_TILE_LAYOUTS_H
#define LS_CUDA_CONFIG_TILE_LAYOUTS_H

#include "kernels/cuda/config/tile_tables.h"
#include "kernels/kernels.h"

enum {
    /* The most scratch that splitting work across blocks may take. A GPU stream always holds this much. */
    LS_SPLIT_SCRATCH = 40 << 20,
    LS_PACKED_SCRATCH = 160 << 20, /* the most that attention's packed caches may take besides */
};

/* The number of row tiles in one part. A gated tile is half gate rows and half up rows. */
LS_FN int ls_matmul_row_tiles(const struct ls_matmul_args *args, int part) {
    const int results = args->gate == LS_IDENTITY ? args->tile.rows : args->tile.rows / 2;
    return (args->parts[part].rows + results - 1) / results;
}

LS_FN int ls_matmul_all_row_tiles(const struct ls_matmul_args *args) {
    int tiles = 0;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        tiles += ls_matmul_row_tiles(args, part);
    }
    return tiles;
}

LS_FN int ls_smem_tiles_bytes(const struct ls_view *cache, int keys) {
    return keys * (int)ls_round_up(cache->ne[0] * 2, LS_SMEM_TILE_ROW);
}

#endif
