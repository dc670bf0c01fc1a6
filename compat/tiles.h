/* Tile tables: how the work of a kernel is laid over a device. No row changes a result.
 * A planner picks a row here, once, and the launcher runs exactly that row. */
#ifndef LS_COMPAT_TILES_H
#define LS_COMPAT_TILES_H

#include "kernels/kernels.h"

/* What planning needs to know of a device. */
struct ls_target {
    bool is_reference;
    int processors;
};

enum {
    LS_SHARED_MEMORY = 227 << 10,
    /* The most scratch that splitting work across blocks may take. A GPU stream always holds this much. */
    LS_SPLIT_SCRATCH = 40 << 20,
    LS_NARROW_ROWS = 16,
    LS_WIDE_ROWS = 128,
};

/* clang-format off */
/* Matmul tiles, by their tokens: mma.sync for a few, wgmma for many. */
#define LS_NARROW_TILES(X) X(8) X(16)
#define LS_WIDE_TILES(X)   X(32) X(64) X(128)

/* Attention tiles. A thread holds rows * values / 64 sums, which is what bounds the table.
 *    rows values keys */
#define LS_ATTENTION_TILES(X) \
    X(64,  128, 128)          \
    X(32,  128, 128)          \
    X(16,  128,  64)          \
    X( 8,  128,  64)          \
    X(32,  256,  64)          \
    X(16,  256,  64)          \
    X( 8,  256,  64)          \
    X(16,  512,  32)          \
    X( 8,  512,  32)
/* clang-format on */

#define LS_MATMUL_TILE_ENUM(tokens) LS_MATMUL_TILE_##tokens,
enum { LS_NARROW_TILES(LS_MATMUL_TILE_ENUM) LS_WIDE_TILES(LS_MATMUL_TILE_ENUM) LS_MATMUL_TILE_COUNT };

#define LS_ATTENTION_TILE_ENUM(rows, values, keys) LS_ATTENTION_TILE_##rows##_##values,
enum { LS_ATTENTION_TILES(LS_ATTENTION_TILE_ENUM) LS_ATTENTION_TILE_COUNT };

LS_FN bool ls_matmul_tile_is_wide(int tile) {
    return tile >= LS_MATMUL_TILE_32;
}

/* Tiles of `rows` weight rows in one part. A gated tile is half gate rows and half up rows. */
LS_FN int ls_matmul_row_tiles(const struct ls_matmul_args *args, int part, int rows) {
    const int results = args->gate == LS_IDENTITY ? rows : rows / 2;
    return (args->parts[part].rows + results - 1) / results;
}

LS_FN int ls_matmul_all_row_tiles(const struct ls_matmul_args *args, int rows) {
    int tiles = 0;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        tiles += ls_matmul_row_tiles(args, part, rows);
    }
    return tiles;
}

/* Where an attention block keeps its operands in shared memory, as panels whose rows are 128 bytes. */
struct ls_attention_layout {
    int v_at, stage_bytes; /* two stages come first, each K and then V */
    int q_at, digits_at;
    int staging_at[2], staging_pitch[2]; /* quantized cells of K and of V, before they are decoded */
    int bytes;
    int group; /* query heads for each KV head */
};

/* A block's records, and the slack for aligning its panels. */
#define LS_ATTENTION_OTHER_SHARED(rows) (4352 + 68 * (rows))

/* How many of its blocks the registers of one processor can hold. */
#define LS_ATTENTION_BLOCKS(rows, values) ((rows) <= 16 && (values) == 128 ? 2 : 1)

/* A cell may start some bytes into its first unit of 16. An odd number of units spreads cells over the banks. */
LS_FN int ls_staging_pitch(const struct ls_view *cache) {
    const int64_t low_bits = (int64_t)(uintptr_t)cache->data | cache->nb[1] | cache->nb[2] | cache->nb[3];
    const int64_t early = low_bits % 16 == 0 ? 0 : low_bits % 8 == 0 ? 8 : 14;
    const int64_t bytes = early + cache->ne[0] / LS_GROUP * cache->nb[0];
    return ls_is_quantized((int)cache->type) ? (int)(ls_ceil_div(bytes, 16) | 1) * 16 : 0;
}

LS_FN struct ls_attention_layout ls_attention_layout_for(const struct ls_attention_args *args, int rows,
                                                         int keys) {
    const int k_bytes = (int)ls_round_up(args->k.ne[0] * 2, 128);
    const int v_bytes = (int)ls_round_up(args->v.ne[0] * 2, 128);
    struct ls_attention_layout layout;
    layout.v_at = keys * k_bytes;
    layout.stage_bytes = layout.v_at + keys * v_bytes;
    layout.q_at = 2 * layout.stage_bytes;
    layout.digits_at = layout.q_at + rows * k_bytes;
    layout.staging_pitch[0] = ls_staging_pitch(&args->k);
    layout.staging_pitch[1] = ls_staging_pitch(&args->v);
    layout.staging_at[0] = layout.digits_at + LS_DIGITS * rows * 128;
    layout.staging_at[1] = layout.staging_at[0] + keys * layout.staging_pitch[0];
    layout.bytes =
        layout.staging_at[1] + keys * layout.staging_pitch[1] + 16; /* a decoder reads a word too far */
    layout.group = ls_attention_group(args);
    return layout;
}

#ifndef __cplusplus
/* Each fills in the tile, the splits and the scratch layout, and returns the bytes of scratch. */
int64_t ls_tile_matmul(const struct ls_target *target, struct ls_matmul_args *args);
int64_t ls_tile_attention(const struct ls_target *target, struct ls_attention_args *args);
#endif

#endif
