/* matmul: weights times activations, as sums of integers. docs/reference/numerics.md explains the arithmetic.
 * Takes   up to three contiguous weight matrices that share the activations, each with an optional addend; or a
 *         gate and an up matrix, combined by a gated unit. In a routed (MoE) product each is a stack of experts.
 * Fails   on an expert id out of range, and gives NaN in its column.
 * Sums    K is cut into K blocks of 256, and activations.h and weights.h turn each into integers. The weights lie in an
 *         interval of width 2^10 around zero, and the activations of each sign sum to under 2^14. So every partial sum
 *         of a block, in any order, is an integer within 2^24, which no tensor core, f32 or int32 rounds.
 *         An uneven block of float weights is summed in f32 instead, in the lanes of dot.h.
 *         A K slice is a run of 8 K blocks, which are scaled and added in order with fused multiply-adds, from zero.
 *         The slices are then added in order, from zero. This is the same for every tile and every split-K. */
#ifndef LS_NUMERICS_MATMUL_H
#define LS_NUMERICS_MATMUL_H

#include "kernels/numerics/binary.h"
#include "kernels/numerics/dot.h"
#include "kernels/numerics/experts.h"
#include "kernels/numerics/norm.h"
#include "kernels/numerics/unary.h"
#include "kernels/numerics/weights.h"

enum {
    LS_SLICE_BLOCKS = 8,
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
enum ls_tile_kernel { LS_GEMV, LS_GEMM_SM90, LS_GEMM_MMA, LS_GEMM_INT8 };
struct ls_tile {
    int kernel, rows, tokens, most_stages;
};

/* A block's shared memory: smem tiles of activations, stages of weights, headers of activations, the total of
 * the earlier K slices, then the codebook. */
struct ls_tile_memory {
    int smem_tiles, stages, stage_bytes, headers_at, header_bytes, total_at, codebook_at, bytes;
};

/* A block of the GEMV. Its shared memory has the stages, the codebook, some bytes of each consumer's own, and the totals
 * of a run's tiles. */
struct ls_gemv_block {
    int consumers; /* warps, and K blocks in a stage */
    int producers, adders, warps;
    int instance; /* of the kernel: the most tokens that it takes */
    int shares;   /* such blocks that fit on an SM */
    int stages, stage_bytes, pitch, values_at, pair_bytes;
    int codebook_at, own_at, own_bytes;
    int copied_operands; /* the bytes of a K block's operands, if a consumer copies its next one from scratch */
    int totals_at, tile_bytes, run_tiles, bytes;
};

struct ls_gemv_plan {
    struct ls_gemv_block block;
    int part_blocks[LS_MATMUL_PARTS]; /* for each expert tile */
    int loader, stages_in_flight;
    int row_cycles;             /* the pace of a producer's loads until the activations have come, or 0 */
    int ahead_runs, run_cycles; /* of a block's prefetch of the next weights, and its pace */
    int is_lone;                /* each expert tile has one token */
    int folds;                  /* low limbs may take the MMA's spare columns */
    int converts;               /* no conversion kernel runs, and scratch is not used */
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

enum ls_gelu { LS_NO_GELU, LS_TANH_GELU, LS_ERF_GELU, LS_QUICK_GELU };

/* Rows whose floats lie in aligned segments, with a gap after each. The strides count floats. */
struct ls_segments {
    const float *data;
    int64_t row_stride, gap;
    int length_bits; /* the logarithm of a segment's length, which is at least a run */
};

/* What a dense product may do before it multiplies. The first two members need a norm, and the last excludes one. */
struct ls_prologue {
    struct ls_residual residual; /* if it has an x, its result is the norm's operand */
    float *normed;               /* NULL, or where the norm's result goes, contiguous */
    struct ls_segments copied;   /* if there, the source of the activations, which nothing else reads */
};

struct ls_matmul_args {
    struct ls_normed_rows activations; /* if normalised, aligned rows nb[1] apart, of at most one run for each lane */
    struct ls_prologue prologue;
    struct ls_matmul_part parts[LS_MATMUL_PARTS];
    struct ls_experts experts;
    const int8_t *codebooks;
    int part_count;
    int gate; /* LS_IDENTITY, or dst of part 0 is gate(part 0) * part 1 */
    int gelu; /* applied to the activations, which are then aligned and not normalised; never in the GEMV */
    int k, tokens;
    float refining_peak;      /* that of the weights, or 0 if the host asks for f32 activations */
    int weights_prefetchable; /* no kernel in flight writes them, so pdl_wait need not come first */
    int ids_prefetchable;     /* the same for the expert ids, in the GEMV */
    int ahead_count;
    struct ls_bytes ahead[LS_MATMUL_PARTS]; /* the next product's weights, to be prefetched to L2 */
    /* The rest come from compat/tiles/matmul.c. */
    int table; /* enum ls_tile_table */
    struct ls_tile tile;
    struct ls_tile_memory memory;
    struct ls_gemv_plan gemv;
    int codebook;
    int dispatch;
    int padded_tokens; /* slots in scratch */
    int expert_tiles;  /* if sorted, the most that there can be */
    int sorted_ids;    /* if sorted, how many there are; each is a slot's column, or -1 */
    int split_k;       /* above 1, that many blocks share a tile's K blocks */
    int split_blocks;  /* how many each takes: whole K slices, or a power of two that is less than one */
    /* Offsets into scratch. The converted activations are at 0. */
    int64_t low_limbs_at, unrounded_at, factors_at, expert_tiles_at, sorted_ids_at, split_k_at;
};

LS_FN bool ls_has_prologue(const struct ls_matmul_args *args) {
    return args->prologue.residual.x || args->prologue.normed || args->prologue.copied.data;
}

/* The floats of the gaps before an element of a row. */
LS_FN int64_t ls_gaps_before(const struct ls_segments *segments, int element) {
    return (element >> segments->length_bits) * segments->gap;
}

/* Zeros stay zeros. */
LS_FN void ls_apply_gelu(int gelu, float *x, int count) {
    if (gelu == LS_TANH_GELU) {
        for (int i = 0; i < count; i++) {
            x[i] = ls_activate(LS_GELU, x[i]);
        }
    } else if (gelu == LS_ERF_GELU) {
        for (int i = 0; i < count; i++) {
            x[i] = ls_evaluate(LS_GELU_ERF, NULL, x[i]);
        }
    } else if (gelu == LS_QUICK_GELU) {
        for (int i = 0; i < count; i++) {
            x[i] = ls_evaluate(LS_GELU_QUICK, NULL, x[i]);
        }
    }
}

LS_FN int ls_matmul_k_blocks(int k) {
    return (k + LS_K_BLOCK - 1) / LS_K_BLOCK;
}

LS_FN int ls_matmul_k_slices(int k) {
    return (ls_matmul_k_blocks(k) + LS_SLICE_BLOCKS - 1) / LS_SLICE_BLOCKS;
}

/* With split-K, a block leaves the sum of each of its K slices in scratch. If it has less than a K slice, it cannot
 * start that sum, and leaves the value of each K block. */
LS_FN bool ls_splits_k_slices(const struct ls_matmul_args *args) {
    return args->split_blocks < LS_SLICE_BLOCKS;
}

LS_FN int ls_split_k_terms(const struct ls_matmul_args *args) {
    return ls_splits_k_slices(args) ? ls_matmul_k_blocks(args->k) : ls_matmul_k_slices(args->k);
}

/* The slots from one K block to the next in scratch. It keeps the scales of each at a multiple of 16 bytes. */
LS_FN int ls_slot_pitch(const struct ls_matmul_args *args) {
    return (args->padded_tokens + 3) & -4;
}

/* Parts that have a result of their own. */
LS_FN int ls_matmul_outputs(const struct ls_matmul_args *args) {
    return args->gate == LS_IDENTITY ? args->part_count : 1;
}

/* Only then does scratch hold the unrounded activations, in the order [K block][slot][element]. */
LS_FN bool ls_has_float_weights(const struct ls_matmul_args *args) {
    bool any = false;
    for (int part = 0; part < args->part_count; part++) {
        any |= ls_rule_of(args->parts[part].type) == LS_FLOAT_RULE;
    }
    return any;
}

/* Whether weights of two types can be parts of one launch. */
LS_FN bool ls_types_share_launch(int a, int b) {
    return ls_type_group_of(a) == ls_type_group_of(b) &&
           (ls_codebook_of(a) == ls_codebook_of(b) || ls_codebook_of(a) == LS_CODEBOOK_NONE ||
            ls_codebook_of(b) == LS_CODEBOOK_NONE);
}

/* Rounds a sum of low limbs to the unit of the high ones, with ties to even. */
LS_FN int32_t ls_round_low_sum(int32_t sum) {
    return (sum + LS_LOW_LIMB / 2 - 1 + (sum >> 6 & 1)) >> 6;
}

/* A K block's product, but for the activations' scale. It takes the sum over the weights, and that over their minimums
 * times the activations' group sums. */
LS_FN float ls_block_value(float sum, float unit, float minimums_sum, float minimum_unit) {
    return fmaf(sum, unit, -(minimums_sum * minimum_unit));
}

LS_FN float ls_block_product(const struct ls_weight_block *w, const struct ls_activation_block *a) {
    int32_t high = 0;
    int32_t low = 0;
    int32_t minimums = 0;
    for (int i = 0; i < LS_K_BLOCK; i++) {
        high += w->high[i] * a->high[i];
    }
    for (int i = 0; a->refined && i < LS_K_BLOCK; i++) {
        low += w->high[i] * a->low[i] + w->low[i] * a->high[i];
    }
    for (int group = 0; group < LS_K_BLOCK / LS_GROUP; group++) {
        minimums += w->minimums[group] * a->group_sums[group];
    }
    return ls_block_value((float)(high + ls_round_low_sum(low)), w->unit, (float)minimums, w->minimum_unit);
}

/* The same for an uneven block. */
LS_FN float ls_uneven_product(const float weights[LS_K_BLOCK], const float unrounded[LS_K_BLOCK]) {
    return ls_sum_in_lanes(weights, unrounded, LS_K_BLOCK);
}

/* The factor on a column's sums. A factor of 0 marks a column that is skipped. */
LS_FN float ls_column_factor(enum ls_id_kind kind) {
    return kind == LS_ID_EXPERT ? 1.0F : kind == LS_ID_SKIPPED ? 0.0F : ls_nan();
}

/* A sum of zero is +0. So is a skipped column, even if the matrix that stood in for its expert is not finite. */
LS_FN float ls_scaled_sum(float sum, float factor) {
    return factor == 0.0F ? 0.0F : fmaf(sum, factor, 0.0F);
}

/* The two epilogues. Each rounds where the separate nodes would. A missing addend is given as -0. */
LS_FN float ls_matmul_plain(float sum, float factor, float addend) {
    return ls_scaled_sum(sum, factor) + addend;
}

LS_FN float ls_matmul_gated(int gate, float gate_sum, float up_sum, float factor) {
    return ls_gate(gate, ls_scaled_sum(gate_sum, factor)) * ls_scaled_sum(up_sum, factor);
}

#endif
