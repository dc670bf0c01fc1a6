/* The matmul tiles of each GPU architecture. No row changes a result.
 * compat/tiles/guard.cu checks every matmul row against the kernels' loads at compile time. */
#ifndef LS_CUDA_CONFIG_TILE_TABLES_H
#define LS_CUDA_CONFIG_TILE_TABLES_H

#include "kernels/cuda/config/loaders.h"
#include "kernels/numerics/matmul.h"

/* clang-format off */
/* In the order of the choices of LOCKSTEP_TILES. The figure is the most KiB of shared memory that a block can have. */
#define LS_TILE_TABLES(X) \
    X(sm_75, 64) X(sm_80, 163) X(sm_86, 99) X(sm_89, 99) X(sm_90, 227) X(sm_100, 227) X(sm_120, 99) X(sm_121, 99)

/* The columns are the kernel, the weight rows, the tokens and the most stages. Two narrow blocks fit in 99 KiB if each
 * has one stage. */
#define LS_GEMV_ROWS(X, table) X(table, LS_GEMV, 16, 8, 6) X(table, LS_GEMV, 16, 16, 6)
#define LS_GEMM_ROWS(X, table, kernel, narrow_stages) \
    X(table, kernel, 128,  32, narrow_stages)         \
    X(table, kernel, 128,  64, narrow_stages)         \
    X(table, kernel, 128, 128, 2)

/* A product takes the first row that can serve it and holds its tokens, or else the first of the widest. Only Hopper's
 * rows have been timed on their own card. int8 comes first where it has four times the rate of f16. */
#define LS_TILES_sm_75(X, table) LS_GEMV_ROWS(X, table) LS_GEMM_ROWS(X, table, LS_GEMM_MMA, 2)
#define LS_TILES_sm_86(X, table) \
    LS_GEMV_ROWS(X, table) LS_GEMM_ROWS(X, table, LS_GEMM_INT8, 1) LS_GEMM_ROWS(X, table, LS_GEMM_MMA, 1)
#define LS_TILES_sm_90(X, table)         \
    LS_GEMV_ROWS(X, table)               \
    X(table, LS_GEMM_SM90, 128,  32, 16) \
    X(table, LS_GEMM_SM90, 128,  64, 8)  \
    X(table, LS_GEMM_SM90, 128, 128, 16)
#define LS_TILES_sm_121(X, table) LS_GEMV_ROWS(X, table) LS_GEMM_ROWS(X, table, LS_GEMM_MMA, 1)
#define LS_TILES_sm_80  LS_TILES_sm_75
#define LS_TILES_sm_89  LS_TILES_sm_86
#define LS_TILES_sm_100 LS_TILES_sm_75
#define LS_TILES_sm_120 LS_TILES_sm_86

/* The further rows that `lockstep tune` may choose. */
#define LS_SHORT_ROWS(X, table) X(table, LS_GEMM_MMA, 64, 32, 2) X(table, LS_GEMM_MMA, 64, 64, 1)
#define LS_SPARE_TILES_sm_75(X, table) \
    LS_SHORT_ROWS(X, table) X(table, LS_GEMM_MMA, 128, 32, 1) X(table, LS_GEMM_INT8, 128, 32, 2)
#define LS_SPARE_TILES_sm_80(X, table) \
    LS_SHORT_ROWS(X, table) X(table, LS_GEMM_MMA, 128, 32, 1) LS_GEMM_ROWS(X, table, LS_GEMM_INT8, 2)
#define LS_SPARE_TILES_sm_86(X, table) LS_SHORT_ROWS(X, table) X(table, LS_GEMM_MMA, 128, 32, 2)
#define LS_SPARE_TILES_sm_90(X, table)
#define LS_SPARE_TILES_sm_121(X, table) LS_SPARE_TILES_sm_86(X, table) LS_GEMM_ROWS(X, table, LS_GEMM_INT8, 1)
#define LS_SPARE_TILES_sm_89  LS_SPARE_TILES_sm_86
#define LS_SPARE_TILES_sm_100 LS_SPARE_TILES_sm_80
#define LS_SPARE_TILES_sm_120 LS_SPARE_TILES_sm_86
/* clang-format on */

#define LS_TABLE_ENUM(table, shared) LS_TABLE_##table,
enum ls_tile_table { LS_TILE_TABLES(LS_TABLE_ENUM) LS_TABLE_COUNT };

LS_CONSTANT_FN int ls_table_shared(int table) {
#define LS_TABLE_SHARED(name, kib) (table == LS_TABLE_##name) * (kib) + // NOLINT(bugprone-macro-parentheses)
    return (LS_TILE_TABLES(LS_TABLE_SHARED) 0) << 10;
}

/* What a table's kernels may use. A card that runs an earlier card's table does without the rest. */
LS_CONSTANT_FN int ls_table_loader(int table) {
    return table >= LS_TABLE_sm_90 ? LS_TMA : table >= LS_TABLE_sm_80 ? LS_CP_ASYNC : LS_PLAIN_LOADS;
}

LS_CONSTANT_FN bool ls_table_has_pdl(int table) {
    return table >= LS_TABLE_sm_90;
}

/* With it come clusters and setmaxnreg. */
LS_CONSTANT_FN bool ls_table_has_wgmma(int table) {
    return table == LS_TABLE_sm_90;
}

enum {
    LS_LEAST_SHARED = 64 << 10, /* what a block may have under every table */
    LS_VEC16 = 16,              /* a vec16 is 16 aligned bytes, the most that one load moves */
    LS_OVERREAD = 4,            /* a dequantizer may read a word past its K block */
    LS_SMEM_TILE_ROW = 128,     /* bytes: a quarter of a K block of one token */
    LS_SMEM_TILE_ALIGNMENT = 1024,
    /* For each K block of each slot, scratch has the operands, the group sums and the scale. */
    LS_OPERAND_BYTES = 2 * LS_K_BLOCK,
    LS_GROUP_SUM_BYTES = 2 * LS_VEC16,
    LS_STATIC_SHARED = 1 << 10,    /* for barriers */
    LS_SHARED_PER_BLOCK = 1 << 10, /* what each further block on an SM costs */
};

/* What the widest of a launch's weights asks of a tile. */
struct ls_tile_weights {
    int pitch; /* ls_row_pitch */
    int k, codebook;
    bool has_minimums, is_wide;
};

LS_CONSTANT_FN int ls_k_block_bytes(int type) {
    return LS_K_BLOCK / ls_block_elements(type) * ls_block_bytes(type);
}

/* The most bytes by which a row of this type can start past a multiple of 16. */
LS_CONSTANT_FN int ls_max_row_offset(int type) {
    const int bytes = ls_block_bytes(type);
    return ls_block_elements(type) == 1 || bytes % LS_VEC16 == 0 ? 0 : LS_VEC16 - (bytes & -bytes);
}

/* Floats of 16 and 32 bits go to the MMAs in their own order, and all other weights in K fragments. */
LS_CONSTANT_FN bool ls_is_wide_group(int type_group) {
    return type_group == LS_TYPE_GROUP_HALVES || type_group == LS_TYPE_GROUP_SINGLES;
}

LS_CONSTANT_FN bool ls_is_wide_float(int type) {
    return ls_is_wide_group(ls_type_group_of(type));
}

#endif
