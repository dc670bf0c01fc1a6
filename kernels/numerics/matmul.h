/* matmul: weights times activations on tensor cores. docs/reference/numerics.md gives the arithmetic in full.
 * Takes   up to three contiguous weight matrices that share the activations, each with an optional addend; or a
 *         gate and an up matrix, combined by a gated unit. In a routed (MoE) product each is a stack of experts.
 * Fails   on an expert id out of range, and gives NaN in its column.
 * Sums    K is cut into K blocks of 256, which are dealt to 8 K slices. A slice is one chain of MMAs from zero, and the
 *         slices are then added in order in f32. This order is the same for every tile and every split-K.
 *
 *   K block   | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8 | 9 | ...
 *   K slice     0   1   2   3   4   5   6   7   0   1
 *
 * A K block is 16 MMAs. With 16-bit weights, each takes 16 neighbours. With quantized weights, the block is four
 * K fragments of 64, and MMA s takes elements 4s..4s+3 of each. So each of the four threads that share a row in an MMA
 * dequantizes 64 consecutive weights.
 *
 *               fragment 0     fragment 1     fragment 2     fragment 3
 *   element   | 0 ....... 63 | 64 ..... 127 | 128 .... 191 | 192 .... 255 |
 *   MMA 0       0  1  2  3     64 65 66 67    128 .. 131     192 .. 195
 *   MMA 1       4  5  6  7     68 69 70 71    132 .. 135     196 .. 199
 *   k index     0  8  1  9     2  10 3  11    4  12 5  13    6  14 7  15
 *
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float */
#ifndef LS_NUMERICS_MATMUL_H
#define LS_NUMERICS_MATMUL_H

#include "kernels/numerics/binary.h"
#include "kernels/numerics/experts.h"
#include "kernels/numerics/norm.h"

enum {
    LS_MMA_K = 16,
    LS_K_FRAGMENT = 64,
    LS_K_BLOCK = 256,
    LS_K_SLICES = 8,
    LS_MATMUL_PARTS = 3,
    LS_MOST_EXPERTS = 4096, /* by which columns can be sorted */
    LS_MOST_UNSORTED_RESULTS = 1 << 30,
    LS_EXPERT_ALIGNMENT = 8, /* of each expert's first slot, once columns are sorted */
};

/* Each column's converted activations have a slot in scratch. Unless the columns are sorted by expert, the slot is the
 * column's own number. Sorted, with tiles of 8 tokens, it may look like this, where . is padding:
 *
 *   slot          | 0  1  2  3  4  5  6  7 | 8  9 10 11 12 13 14 15 | 16 17 ...
 *   sorted ids    | 4  0  9  .  .  .  .  . | 1  2  3  5  6  7  8 10 | 11  .
 *   expert tile   | expert 0, 3 slots      | expert 2, 8 slots      | expert 2, 1 slot */
enum ls_dispatch { LS_DENSE, LS_UNSORTED, LS_SORTED };

/* An expert tile is a run of slots that go through one tile with one expert. In a routed product, scratch holds a list
 * of them, with the empty ones last. */
struct ls_expert_tile {
    int32_t expert, first, count, unused;
};

/* A row of a table in kernels/cuda/config/tile_tables.h. */
enum ls_tile_kernel { LS_GEMV, LS_GEMM_SM90, LS_GEMM_SM80 };
struct ls_tile {
    int kernel, rows, tokens, most_stages;
};

/* A block's shared memory: smem tiles of activations, stages of weights, then the codebook. */
struct ls_tile_memory {
    int smem_tiles, stages, stage_bytes, codebook_at, bytes;
};

struct ls_matmul_part {
    const char *weights;
    float *dst;            /* [rows, tokens], contiguous */
    const float *addend;   /* may be NULL */
    int64_t addend_stride; /* floats per token: 0 for a bias */
    int64_t row_bytes;
    int rows;
    int type;
};

struct ls_bytes {
    const char *data;
    int64_t size;
};

struct ls_matmul_args {
    struct ls_normed_rows activations;
    struct ls_matmul_part parts[LS_MATMUL_PARTS];
    struct ls_experts experts;
    const int8_t *codebooks;
    int part_count;
    int gate; /* LS_IDENTITY, or dst of part 0 is gate(part 0) * part 1 */
    int k, tokens;
    int weights_prefetchable; /* no kernel in flight writes them, so pdl_wait need not come first */
    int ids_prefetchable;     /* the same for the expert ids, in the GEMV */
    int ahead_count;
    struct ls_bytes ahead[LS_MATMUL_PARTS]; /* the next product's weights, to be prefetched to L2 */
    /* The rest come from compat/tiles/matmul.c. */
    struct ls_tile tile;
    struct ls_tile_memory memory;
    int codebook;
    int dispatch;
    int padded_tokens; /* slots in scratch */
    int expert_tiles;  /* if sorted, the most that there can be */
    int sorted_ids;    /* if sorted, how many there are; each is a slot's column, or -1 */
    int split_k;       /* above 1, that many blocks share a tile's K slices */
    /* Offsets into scratch. The converted activations are at 0. */
    int64_t scales_at, expert_tiles_at, sorted_ids_at, k_slices_at;
};

LS_FN int ls_matmul_k_blocks(int k) {
    return (k + LS_K_BLOCK - 1) / LS_K_BLOCK;
}

LS_FN int ls_matmul_k_slices(int k) {
    return (int)ls_min(ls_matmul_k_blocks(k), LS_K_SLICES);
}

/* Parts that have a result of their own. */
LS_FN int ls_matmul_outputs(const struct ls_matmul_args *args) {
    return args->gate == LS_IDENTITY ? args->part_count : 1;
}

/* Whether weights of two types can be parts of one launch. */
LS_FN bool ls_types_share_launch(int a, int b) {
    return ls_type_group_of(a) == ls_type_group_of(b) && (a == LS_BF16) == (b == LS_BF16) &&
           (ls_codebook_of(a) == ls_codebook_of(b) || ls_codebook_of(a) == LS_CODEBOOK_NONE ||
            ls_codebook_of(b) == LS_CODEBOOK_NONE);
}

LS_FN bool ls_matmul_has_fragments(const struct ls_matmul_args *args) {
    return ls_is_quantized(args->parts[0].type);
}

LS_FN bool ls_matmul_is_bf16(const struct ls_matmul_args *args) {
    return args->parts[0].type == LS_BF16;
}

/* The powers of two that carry a row of activations into f16's range and its results back. */
struct ls_row_scale {
    float in, out;
};

/* Puts the largest magnitude in [2^14, 2^15). A row that is not finite becomes zeros, and its results NaN. */
LS_FN struct ls_row_scale ls_row_scale_for(uint32_t largest, bool bf16) {
    const int exponent = bf16 ? 14 : (int)ls_max((int)(largest >> 23) - 127, -112);
    const bool finite = largest < LS_INFINITY_BITS;
    const struct ls_row_scale scale = {finite ? ls_pow2(14 - exponent) : 0.0F,
                                       finite ? ls_pow2(exponent - 14) : ls_nan()};
    return scale;
}

/* The same for a column of a routed product. A factor of 0 on the results marks one that is skipped. */
LS_FN struct ls_row_scale ls_column_scale_for(enum ls_id_kind kind, uint32_t largest, bool bf16) {
    struct ls_row_scale scale = ls_row_scale_for(kind == LS_ID_EXPERT ? largest : LS_INFINITY_BITS, bf16);
    scale.out = kind == LS_ID_SKIPPED ? 0.0F : scale.out;
    return scale;
}

LS_FN uint16_t ls_operand(float x, struct ls_row_scale scale, bool bf16) {
    const float scaled = scale.in == 0.0F ? 0.0F : x * scale.in;
    return bf16 ? ls_to_bf16(scaled) : ls_to_f16(scaled);
}

/* A skipped column is +0 even if the matrix that stood in for its expert is not finite. */
LS_FN float ls_scaled_sum(float sum, float scale) {
    return scale == 0.0F ? 0.0F : sum * scale;
}

/* The two epilogues. Each rounds where the separate nodes would. A missing addend is given as -0. */
LS_FN float ls_matmul_plain(float sum, float scale, float addend) {
    return ls_scaled_sum(sum, scale) + addend;
}

LS_FN float ls_matmul_gated(int gate, float gate_sum, float up_sum, float scale) {
    return ls_gate(gate, ls_scaled_sum(gate_sum, scale)) * ls_scaled_sum(up_sum, scale);
}

#endif
