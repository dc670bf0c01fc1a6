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

/* Rows are in the order of rising tokens, and the first has 8. Only Hopper's rows have been timed.
 * The columns are the kernel, the weight rows, the tokens and the most stages. */
#define LS_TILES_sm_75(X, table)        \
    X(table, LS_GEMM_SM80,  64,   8, 2) \
    X(table, LS_GEMM_SM80,  64,  32, 2) \
    X(table, LS_GEMM_SM80,  64,  64, 2)
#define LS_TILES_sm_80(X, table)        \
    X(table, LS_GEMM_SM80,  64,   8, 4) \
    X(table, LS_GEMM_SM80,  64,  32, 4) \
    X(table, LS_GEMM_SM80, 128,  64, 3)
#define LS_TILES_sm_86(X, table)        \
    X(table, LS_GEMM_SM80,  64,   8, 3) \
    X(table, LS_GEMM_SM80,  64,  32, 3) \
    X(table, LS_GEMM_SM80, 128,  64, 2)
#define LS_TILES_sm_90(X, table)        \
    X(table, LS_GEMV,       16,   8, 6) \
    X(table, LS_GEMV,       16,  16, 6) \
    X(table, LS_GEMM_SM90, 128,  32, 8) \
    X(table, LS_GEMM_SM90, 128,  64, 8) \
    X(table, LS_GEMM_SM90, 128, 128, 8)
#define LS_TILES_sm_89  LS_TILES_sm_86
#define LS_TILES_sm_100 LS_TILES_sm_80
#define LS_TILES_sm_120 LS_TILES_sm_86
#define LS_TILES_sm_121 LS_TILES_sm_86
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
    LS_LEAST_SHARED = 64 << 10,       /* what a block may have under every table */
    LS_GEMV_BLOCKS = LS_SLICE_BLOCKS, /* K blocks in a stage of the GEMV */
    LS_VEC16 = 16,                    /* a vec16 is 16 aligned bytes, the most that one load moves */
    LS_OVERREAD = 4,                  /* a dequantizer may read a word past its K block */
    LS_SMEM_TILE_ROW = 128,           /* bytes: a quarter of a K block of one token */
    LS_SMEM_TILE_ALIGNMENT = 1024,
    LS_MOST_SMEM_TILES = 16,
    LS_MOST_SLICE_SPLIT_TOKENS = 32, /* in a tile of the sm_90 GEMM whose split-K may cut a K slice */
    LS_FEWEST_SMEM_TILES = 4,        /* the low limbs of float weights take a K block of activations twice */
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

/* Bytes from one row of a stage to the next. An odd number of vec16s spreads the rows over the banks. */
LS_CONSTANT_FN int ls_row_pitch(int kernel, int type) {
    const int bytes = (kernel == LS_GEMV ? LS_GEMV_BLOCKS : 1) * ls_k_block_bytes(type);
    const int vec16s =
        (bytes + (ls_max_row_offset(type) ? ls_max_row_offset(type) + LS_OVERREAD : 0) + LS_VEC16 - 1) / LS_VEC16;
    return (vec16s | 1) * LS_VEC16;
}

/* Blocks for each SM. The sm_90 GEMM's tile of 32 tokens is bound by dequantizing, so two of its blocks share an SM.
 * They have no registers left for loading misaligned rows, and no shared memory for wide floats. */
LS_CONSTANT_FN int ls_tile_blocks(int kernel, int tokens) {
    return kernel == LS_GEMM_SM90 && tokens == 32 ? 2 : 1;
}

/* The sm_90 GEMM's widest tile has no registers for the running total of its K slices. That lies in shared memory, unless
 * the stages of wide floats take the room. */
LS_CONSTANT_FN bool ls_total_is_shared(int tokens, bool wide_floats) {
    return tokens > 64 && !wide_floats;
}

/* The stages of the sm_90 GEMM's pipeline of headers. */
LS_CONSTANT_FN int ls_header_stages(int tokens) {
    return tokens > 64 ? 3 : 4;
}

#endif
