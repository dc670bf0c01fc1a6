/* The tiles of decode attention, and the layout of its shared memory. Both the kernel and its planner in compat/tiles/
 * take them from here. No row changes a result. */
#ifndef LS_CUDA_CONFIG_DECODE_TILES_H
#define LS_CUDA_CONFIG_DECODE_TILES_H

#include "kernels/cuda/config/tile_layouts.h"

/* clang-format off */
/* A thread holds rows * values / (8 * warps) accumulators, which is what bounds a tile. The last holds the largest heads
 * in the least shared memory.
 *    rows values keys warps */
#define LS_DECODE_TILES(X) \
    X(64,  128,  64,  8)   \
    X(32,  128,  64,  8)   \
    X(24,  128,  64,  4)   \
    X(16,  128,  64,  8)   \
    X( 8,  128,  64,  8)   \
    X(32,  256,  32,  8)   \
    X(16,  256,  64,  8)   \
    X( 8,  256,  64,  8)   \
    X(16,  512,  32,  8)   \
    X( 8,  512,  32,  8)   \
    X( 8,  512,  16,  8)

/* Those with wgmma, which only Hopper has. They have a further warpgroup for each 32 rows, which scores them. */
#define LS_WGMMA_DECODE_TILES(X) \
    X(64,  128,  64,  8)         \
    X(48,  128,  64,  8)         \
    X(32,  128,  64,  8)         \
    X(32,  256,  32,  8)
/* clang-format on */

#define LS_WGMMA_DECODE_TILE_ENUM(rows, values, keys, warps) LS_WGMMA_DECODE_##rows##_##values##_##keys##_##warps,
#define LS_DECODE_TILE_ENUM(rows, values, keys, warps) LS_DECODE_##rows##_##values##_##keys##_##warps,
enum {
    LS_PREFILL_ATTENTION,
    LS_WGMMA_DECODE_TILES(LS_WGMMA_DECODE_TILE_ENUM) LS_DECODE_TILES(LS_DECODE_TILE_ENUM) LS_ATTENTION_TILES
};

struct ls_attention_tile {
    int rows, values, keys, warps;
    bool uses_wgmma;
};

enum {
    LS_MOST_DECODE_STAGES = 3,
    LS_MOST_DECODE_TURNS = 512, /* tiles of keys for one block */
    LS_MOST_CLUSTER_SPLITS = 8, /* the largest cluster that every card with clusters can run */
};

/* The bytes of a block's static shared memory. */
#define LS_DECODE_STATIC(rows) (2500 + 70 * (rows))

/* The caches that have a kernel of their own. The first three have heads of the tile's size. The others are of f16, with
 * heads of 64, or with keys of 576 and values of 512. */
enum ls_decode_caches {
    LS_CACHES_F16,
    LS_CACHES_Q8_0,
    LS_CACHES_Q4_0,
    LS_CACHES_SHORT,
    LS_CACHES_LATENT,
    LS_CACHES_ANY
};

/* Four warps would be too slow at converting a cache that is not usual, and beside eight that score, the eight that
 * convert have too few registers for it. */
LS_CONSTANT_FN bool ls_has_decode_kernel(struct ls_attention_tile tile, int caches) {
    if (caches == LS_CACHES_ANY) {
        return tile.warps == 8 && !(tile.uses_wgmma && tile.rows > 32);
    }
    return tile.keys >= 32 && (caches != LS_CACHES_SHORT || tile.values == 128) &&
           (caches != LS_CACHES_LATENT || tile.values == 512) && (caches != LS_CACHES_Q4_0 || tile.values < 512);
}

/* Their keys and values must be aligned alike. */
LS_FN int ls_usual_caches(const struct ls_attention_args *args, int values) {
    const struct ls_view *k = &args->k;
    const struct ls_view *v = &args->v;
    const int64_t unlike =
        (int64_t)((uintptr_t)k->data ^ (uintptr_t)v->data) | (k->nb[2] ^ v->nb[2]) | (k->nb[3] ^ v->nb[3]);
    const int64_t skew = k->type == LS_F16 ? (int64_t)(uintptr_t)k->data | k->nb[2] | k->nb[3] : 0;
    if (k->type != v->type || (k->nb[1] | v->nb[1]) > INT32_MAX || (unlike | skew | k->nb[1] | v->nb[1]) % LS_VEC16) {
        return LS_CACHES_ANY;
    }
    if (k->ne[0] == values && v->ne[0] == values) {
        return k->type == LS_F16    ? LS_CACHES_F16
               : k->type == LS_Q8_0 ? LS_CACHES_Q8_0
               : k->type == LS_Q4_0 ? LS_CACHES_Q4_0
                                    : LS_CACHES_ANY;
    }
    if (k->type == LS_F16 && k->ne[0] == 64 && v->ne[0] == 64) {
        return LS_CACHES_SHORT;
    }
    return k->type == LS_F16 && k->ne[0] == 576 && v->ne[0] == 512 ? LS_CACHES_LATENT : LS_CACHES_ANY;
}

LS_FN int ls_decode_caches_of(const struct ls_attention_args *args, struct ls_attention_tile tile) {
    const int usual = ls_usual_caches(args, tile.values);
    return ls_has_decode_kernel(tile, usual) ? usual : LS_CACHES_ANY;
}

/* How many blocks an SM has registers for. */
LS_CONSTANT_FN int ls_decode_resident(struct ls_attention_tile tile) {
    return tile.warps == 4 || (tile.rows <= 16 && tile.values == LS_HEAD_PART) ? 2 : 1;
}

/* Whether a block with one stage would wait for memory. In other tiles P.V or a second block covers that. */
LS_CONSTANT_FN bool ls_exposes_lone_stage(int rows, int values) {
    return rows <= 16 && values > LS_HEAD_PART;
}

/* Whether the queries stay in the registers of the warps that convert them, which then score them for all keys. */
LS_CONSTANT_FN bool ls_holds_queries(struct ls_attention_tile tile, int caches) {
    return caches != LS_CACHES_ANY && tile.warps == 4;
}

/* The dynamic shared memory. With wgmma two turns overlap, which takes at least two stages, and limbs and units for
 * both. In the end a block of a cluster leaves its sums there, from the start.
 *
 *   | queries | limbs | stage 0: keys, values | stage 1 | ... | the keys' units | */
struct ls_decode_memory {
    int limbs_at, stages_at, stage_bytes, units_at, bytes;
};

LS_CONSTANT_FN int ls_smem_tiles_of(int size) {
    return (size * 2 + LS_SMEM_TILE_ROW - 1) / LS_SMEM_TILE_ROW;
}

LS_FN struct ls_decode_memory ls_decode_memory_for(struct ls_attention_tile tile, int caches, int k_size, int v_size,
                                                   int stages) {
    const int buffers = tile.uses_wgmma ? 2 : 1;
    const int query_rows = ls_holds_queries(tile, caches) ? 0 : 2 * tile.rows; /* a query has two limbs */
    struct ls_decode_memory memory;
    memory.limbs_at = query_rows * ls_smem_tiles_of(k_size) * LS_SMEM_TILE_ROW;
    memory.stages_at = memory.limbs_at + buffers * LS_LIMBS * tile.rows * tile.keys;
    memory.stage_bytes = tile.keys * (ls_smem_tiles_of(k_size) + ls_smem_tiles_of(v_size)) * LS_SMEM_TILE_ROW;
    memory.units_at = memory.stages_at + stages * memory.stage_bytes;
    const int units = (k_size + LS_HEAD_PART - 1) / LS_HEAD_PART * tile.keys * buffers;
    memory.bytes = memory.units_at + units * (int)sizeof(float) + (tile.uses_wgmma ? LS_SMEM_TILE_ALIGNMENT : 0);
    return memory;
}

LS_FN int ls_decode_bytes(const struct ls_attention_args *args, struct ls_attention_tile tile, int stages) {
    const int caches = ls_decode_caches_of(args, tile);
    return ls_decode_memory_for(tile, caches, (int)args->k.ne[0], (int)args->v.ne[0], stages).bytes;
}

/* What a block of a cluster needs for its sums. */
LS_FN int ls_decode_cluster_bytes(const struct ls_attention_args *args, struct ls_attention_tile tile) {
    return (int)(ls_min(ls_attention_rows(args), tile.rows) * ls_split_bytes(args)) +
           (tile.uses_wgmma ? LS_SMEM_TILE_ALIGNMENT : 0);
}

#endif
