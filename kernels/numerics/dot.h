/* Matrix products that do not use tensor cores: dst[m, n] = sum over k of a[k, m] * b[k, n].
 *
 * dot_f32    for f32 weights. Element k goes to lane k / 4 % 32, which takes its terms by rising k with fused
 *            multiply-adds; neighbouring lanes then add in pairs.
 * dot_exact  for a first operand that is a cache view or a computed node, where k runs over other sequences
 *            and padding too. Each product is rounded to f32, cut to a grid 2^-38 below the largest, and added
 *            as an integer. A term whose b is zero is absent. A term that is not finite gives NaN.
 * Both fail on an expert id out of range, and give NaN in its column. */
#ifndef LS_NUMERICS_DOT_H
#define LS_NUMERICS_DOT_H

#include "kernels/numerics/experts.h"
#include "kernels/numerics/total.h"
#include "kernels/numerics/unpack.h"

enum { LS_DOT_LANES = 32, LS_DOT_RUN = 4, LS_DOT_GRID_BITS = 38, LS_DOT_MAX_LENGTH = 1 << 23 };

struct ls_dot_args {
    struct ls_view dst, a, b;
    struct ls_experts experts;
    const int8_t *codebooks;
};

struct ls_dot_operands {
    float *dst;
    const char *a, *b;
    enum ls_id_kind id_kind;
};

/* What one walk over the terms finds. */
struct ls_dot_tally {
    uint32_t largest; /* magnitude bits */
    int64_t units;    /* the sum, on the grid that was passed in */
};

/* dot_f32's sum, but for the sign of zero. */
LS_FN float ls_sum_in_lanes(const float *a, const float *b, int64_t length) {
    float lanes[LS_DOT_LANES] = {0};
    for (int64_t k = 0; k < length; k++) {
        float *lane = &lanes[k / LS_DOT_RUN % LS_DOT_LANES];
        *lane = fmaf(a[k], b[k], *lane);
    }
    return ls_sum_in_pairs(lanes, LS_DOT_LANES);
}

LS_FN struct ls_dot_operands ls_dot_operands_at(const struct ls_dot_args *args, int64_t output) {
    const int64_t row = ls_peel(&output, args->dst.ne[0]);
    const struct ls_column column = ls_column_at(&args->experts, &args->b, output);
    struct ls_dot_operands operands;
    operands.dst = (float *)(ls_row(&args->dst, output) + row * args->dst.nb[0]);
    operands.a = ls_row_at(&args->a, row, column.matrix[0], column.matrix[1]);
    operands.b = column.activations;
    operands.id_kind = column.id_kind;
    return operands;
}

/* Returns false if the column's id is out of range. */
LS_FN bool ls_dot_store(struct ls_dot_operands operands, float result) {
    const enum ls_id_kind kind = operands.id_kind;
    *operands.dst = kind == LS_ID_EXPERT ? ls_canonical(result) : kind == LS_ID_SKIPPED ? 0.0F : ls_nan();
    return kind != LS_ID_OUT_OF_RANGE;
}

/* How many neighbouring columns share a matrix. The columns come in whole runs of that many. */
LS_FN int64_t ls_dot_sharing(const struct ls_dot_args *args) {
    const struct ls_experts *experts = &args->experts;
    if (experts->ids) {
        return 1;
    }
    return ls_expert_count(experts) == 1 ? ls_rows(&args->dst) : experts->ne[0] * experts->ne[1] / experts->stacks[0];
}

/* The grid is 2 to this power, given the magnitude bits of the largest term. */
LS_FN int ls_dot_grid(uint32_t largest) {
    return (int)(largest >> 23) - 127 - LS_DOT_GRID_BITS;
}

LS_FN float ls_dot_result(int64_t units, uint32_t largest) {
    return (float)((double)units * ls_wide_pow2(ls_dot_grid(largest)));
}

LS_FN void ls_dot_add_term(struct ls_dot_tally *tally, float a, float b, double per_unit) {
    const float term = b == 0.0F ? 0.0F : a * b;
    tally->largest = ls_larger_magnitude(tally->largest, term);
    if (per_unit != 0) {
        tally->units += (int64_t)(term * per_unit);
    }
}

/* With per_unit = 0 it only looks for the largest term. */
LS_FN struct ls_dot_tally ls_dot_walk(const struct ls_dot_args *args, const char *a, const char *b, double per_unit) {
    const int a_type = (int)args->a.type;
    const int b_type = (int)args->b.type;
    struct ls_dot_tally tally = {0, 0};
    if (!ls_is_quantized(a_type)) {
        for (int64_t k = 0; k < args->a.ne[0]; k++) {
            ls_dot_add_term(&tally, ls_load_float(a_type, a + k * args->a.nb[0]),
                            ls_load_float(b_type, b + k * args->b.nb[0]), per_unit);
        }
        return tally;
    }
    for (int64_t g = 0; g < args->a.ne[0] / LS_GROUP; g++) {
        struct ls_group group;
        ls_unpack(a_type, args->codebooks, a, g, &group);
        for (int i = 0; i < LS_GROUP; i++) {
            ls_dot_add_term(&tally, ls_group_value(&group, i),
                            ls_load_float(b_type, b + (g * LS_GROUP + i) * args->b.nb[0]), per_unit);
        }
    }
    return tally;
}

/* The definition of one result. The kernels call it where their faster ways do not reach. */
LS_FN float ls_dot_exact(const struct ls_dot_args *args, const char *a, const char *b) {
    const uint32_t largest = ls_dot_walk(args, a, b, 0).largest;
    if (largest >= LS_INFINITY_BITS) {
        return ls_nan();
    }
    return ls_dot_result(ls_dot_walk(args, a, b, ls_wide_pow2(-ls_dot_grid(largest))).units, largest);
}

#endif
