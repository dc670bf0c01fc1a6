/* The attention tiles, and the layouts of their shared memory and scratch. Both the kernels and the planners in
 * compat/tiles/ take them from here. No row changes a result. */
#ifndef LS_CUDA_CONFIG_TILE_LAYOUTS_H
#define LS_CUDA_CONFIG_TILE_LAYOUTS_H

#include "kernels/cuda/config/tile_tables.h"
#include "kernels/kernels.h"

enum {
    LS_SHARED_MEMORY = 227 << 10, /* for one block, on Hopper */
    /* The most scratch that splitting work across blocks may take. A GPU stream always holds this much. */
    LS_SPLIT_SCRATCH = 40 << 20,
    LS_PACKED_SCRATCH = 160 << 20, /* the most that attention's packed caches may take besides */
};

/* clang-format off */
/* The tiles of decode attention, which every table but Hopper's uses where they fit. A thread holds
 * rows * values / 64 accumulators, which is what bounds them. The last holds the largest heads in the least shared
 * memory.
 *    rows values keys */
#define LS_DECODE_TILES(X) \
    X(64,  128,  64)       \
    X(32,  128,  64)       \
    X(16,  128,  64)       \
    X( 8,  128,  64)       \
    X(32,  256,  32)       \
    X( 8,  256,  64)       \
    X( 8,  512,  32)       \
    X( 8,  512,  16)

/* The same kernel with wgmma. */
#define LS_WGMMA_DECODE_TILES(X) \
    X(64,  128,  64)

/* The tiles of Hopper's own decode attention, whose warpgroups are specialised. */
#define LS_SM90_DECODE_TILES(X) \
    X(32,  128,  64)            \
    X(16,  128,  64)            \
    X( 8,  128,  64)            \
    X(32,  256,  64)            \
    X(16,  256,  64)            \
    X( 8,  256,  64)            \
    X(16,  512,  32)            \
    X( 8,  512,  32)
/* clang-format on */

#define LS_WGMMA_DECODE_TILE_ENUM(rows, values, keys) LS_WGMMA_DECODE_TILE_##rows##_##values##_##keys,
#define LS_SM90_DECODE_TILE_ENUM(rows, values, keys) LS_SM90_DECODE_TILE_##rows##_##values##_##keys,
#define LS_DECODE_TILE_ENUM(rows, values, keys) LS_DECODE_TILE_##rows##_##values##_##keys,
enum {
    LS_PREFILL_ATTENTION,
    LS_WGMMA_DECODE_TILES(LS_WGMMA_DECODE_TILE_ENUM) LS_SM90_DECODE_TILES(LS_SM90_DECODE_TILE_ENUM)
        LS_DECODE_TILES(LS_DECODE_TILE_ENUM) LS_ATTENTION_TILES
};

struct ls_attention_tile {
    int rows, values, keys;
    bool uses_wgmma;
    bool is_specialised; /* its warpgroups have jobs of their own, as in Hopper's decode and prefill attention */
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

enum {
    LS_MOST_DECODE_STAGES = 3,
    LS_MOST_DECODE_TURNS = 512, /* tiles of keys for one block */
};

/* The bytes of a block's static shared memory. */
#define LS_DECODE_STATIC_SHARED(rows) (1700 + 65 * (rows))

/* How many decode blocks the registers of one SM can hold. */
#define LS_DECODE_BLOCKS(rows, values) ((rows) * (values) <= 2048 ? 2 : 1)

LS_FN int ls_smem_tiles_bytes(const struct ls_view *cache, int keys) {
    return keys * (int)ls_round_up(cache->ne[0] * 2, LS_SMEM_TILE_ROW);
}

/* A query takes a row of the smem tiles for each of its two limbs. */
LS_FN int ls_query_bytes(const struct ls_attention_args *args, int rows) {
    return ls_smem_tiles_bytes(&args->k, 2 * rows);
}

/* The caches that have a main loop of their own. The first two have heads of the tile's size. The others are of f16,
 * with heads of 64, or with keys of 576 and values of 512. */
enum { LS_USUAL_F16, LS_USUAL_Q8_0, LS_USUAL_SHORT, LS_USUAL_LATENT, LS_UNUSUAL };

/* They must be whole tiles of cells that follow one another, with keys and values aligned alike. */
LS_FN int ls_usual_caches(const struct ls_attention_args *args, struct ls_attention_tile tile) {
    const struct ls_view *k = &args->k;
    const struct ls_view *v = &args->v;
    const int64_t unlike =
        (int64_t)((uintptr_t)k->data ^ (uintptr_t)v->data) | (k->nb[2] ^ v->nb[2]) | (k->nb[3] ^ v->nb[3]);
    const int64_t skew = k->type == LS_F16 ? (int64_t)(uintptr_t)k->data | k->nb[2] | k->nb[3] : 0;
    if (k->type != v->type || k->ne[1] % tile.keys || args->lists.cells || (k->nb[1] | v->nb[1]) > INT32_MAX ||
        (unlike | skew | k->nb[1] | v->nb[1]) % LS_VEC16) {
        return LS_UNUSUAL;
    }
    if (k->ne[0] == tile.values && v->ne[0] == tile.values) {
        return k->type == LS_F16 ? LS_USUAL_F16 : k->type == LS_Q8_0 ? LS_USUAL_Q8_0 : LS_UNUSUAL;
    }
    if (k->type == LS_F16 && k->ne[0] == 64 && v->ne[0] == 64) {
        return LS_USUAL_SHORT;
    }
    return k->type == LS_F16 && k->ne[0] == 576 && v->ne[0] == 512 ? LS_USUAL_LATENT : LS_UNUSUAL;
}

/* The dynamic shared memory of decode attention.
 *
 *   | stage 0: keys, values | stage 1 | ... | queries | limbs | the keys' units | */
struct ls_decode_layout {
    int key_smem_tiles, key_bytes, stage_bytes;
    int q_at, limbs_at, units_at, bytes;
    int group;      /* query heads for each KV head */
    int usual;      /* from ls_usual_caches */
    int prefetches; /* whether tiles go to L2 before they are copied */
};

LS_FN struct ls_decode_layout ls_decode_layout_for(const struct ls_attention_args *args, struct ls_attention_tile tile,
                                                   int stages) {
    struct ls_decode_layout layout;
    layout.key_bytes = ls_smem_tiles_bytes(&args->k, tile.keys);
    layout.key_smem_tiles = ls_smem_tiles_bytes(&args->k, 1) / LS_SMEM_TILE_ROW;
    layout.stage_bytes = layout.key_bytes + ls_smem_tiles_bytes(&args->v, tile.keys);
    layout.q_at = stages * layout.stage_bytes;
    layout.limbs_at = layout.q_at + ls_query_bytes(args, tile.rows);
    layout.units_at = layout.limbs_at + LS_LIMBS * tile.rows * tile.keys;
    layout.bytes = layout.units_at + (int)ls_ceil_div(args->k.ne[0], LS_HEAD_PART) * tile.keys * (int)sizeof(float) +
                   (tile.uses_wgmma ? LS_SMEM_TILE_ALIGNMENT : 0);
    layout.group = ls_attention_group(args);
    layout.prefetches = stages == 1 && tile.rows == 8; /* with more rows, P.V covers the wait */
    layout.usual = ls_usual_caches(args, tile);
    return layout;
}

/* The stages of keys, or of values, in the shared memory of Hopper's decode attention. */
struct ls_sm90_pipeline {
    int at, stage_bytes, stages;
    int staging_at, staging_pitch; /* quantized cells before they are dequantized */
};

/* Where a block of Hopper's decode attention keeps its operands in shared memory. */
struct ls_sm90_layout {
    struct ls_sm90_pipeline pipelines[2]; /* K and V */
    int q_at, limbs_at, bytes;
    int units_at, units_bytes; /* the units of each stage of keys */
    int group;                 /* query heads for each KV head */
};

/* Keys have two stages. Values stay until both consumers are done with them, so up to three tiles are in use at
 * once. */
enum { LS_MOST_VALUE_STAGES = 5, LS_LIMB_STAGES = 3 };

/* The bytes of a block's static shared memory, with the slack for aligning its smem tiles. */
#define LS_SM90_DECODE_OTHER_SHARED(rows) (4016 + 68 * (rows))

/* How many decode blocks the registers of one SM can hold. */
#define LS_SM90_DECODE_BLOCKS(rows, values) ((rows) == 8 && (values) == 128 ? 2 : 1)

/* The bytes from one quantized cell to the next in the staging area. A cell may start some bytes into its first vec16.
 * An odd number of vec16s spreads the cells over the banks. */
LS_FN int ls_staging_pitch(const struct ls_view *cache) {
    const int64_t low_bits = (int64_t)(uintptr_t)cache->data | cache->nb[1] | cache->nb[2] | cache->nb[3];
    const int64_t offset = low_bits % 16 == 0 ? 0 : low_bits % 8 == 0 ? 8 : 14;
    const int64_t bytes = offset + cache->ne[0] / LS_GROUP * cache->nb[0];
    return ls_is_quantized((int)cache->type) ? (int)(ls_ceil_div(bytes, 16) | 1) * 16 : 0;
}

LS_FN struct ls_sm90_layout ls_sm90_layout_for(const struct ls_attention_args *args, int rows, int values, int keys) {
    struct ls_sm90_layout layout;
    int staging_bytes = 2 * LS_VEC16; /* a dequantizer reads a word too far, in K and in V */
    for (int i = 0; i < 2; i++) {
        layout.pipelines[i].stage_bytes = ls_smem_tiles_bytes(i ? &args->v : &args->k, keys);
        layout.pipelines[i].staging_pitch = ls_staging_pitch(i ? &args->v : &args->k);
        staging_bytes += keys * layout.pipelines[i].staging_pitch;
    }
    struct ls_sm90_pipeline *k = &layout.pipelines[0];
    struct ls_sm90_pipeline *v = &layout.pipelines[1];
    layout.q_at = 0;
    layout.limbs_at = ls_query_bytes(args, rows);
    layout.units_bytes = (int)ls_ceil_div(args->k.ne[0], LS_HEAD_PART) * keys * (int)sizeof(float);
    k->at = layout.limbs_at + LS_LIMB_STAGES * LS_LIMBS * rows * keys;
    k->stages = 2;
    v->at = k->at + k->stages * k->stage_bytes;
    const int share =
        (LS_SHARED_MEMORY + LS_SHARED_PER_BLOCK) / LS_SM90_DECODE_BLOCKS(rows, values) - LS_SHARED_PER_BLOCK;
    const int room = share - LS_SM90_DECODE_OTHER_SHARED(rows) - v->at - k->stages * layout.units_bytes - staging_bytes;
    v->stages = (int)ls_min(ls_max(room / ls_max(v->stage_bytes, 1), 2), LS_MOST_VALUE_STAGES);
    layout.units_at = v->at + v->stages * v->stage_bytes;
    k->staging_at = layout.units_at + k->stages * layout.units_bytes;
    v->staging_at = k->staging_at + keys * k->staging_pitch + LS_VEC16;
    layout.bytes = k->staging_at + staging_bytes;
    layout.group = ls_attention_group(args);
    return layout;
}

#endif
