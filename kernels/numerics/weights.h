/* How one K block of a row of weights becomes integers.
 *
 * A weight is about unit * w. The w's of a block lie in an interval of width 1,024 that contains zero, which is the
 * weights' half of the bound in matmul.h. In a block format, w is round(q * multiplier) for the weight's code q, with a
 * multiplier for each 16 weights that an f16 holds. It is n / divisor, by one of these rules:
 *
 *   FACTORED   The block has one scale, and integer factors f on it. n is `numerator` * f. With a divisor of 1 nothing
 *              is rounded.
 *   SCALED     Each group has a float scale. n is `numerator` for the largest of them, and in proportion for the rest.
 *   SHIFTED    Each group has a scale and an offset, and q runs from 0 to `numerator`. Both are brought to the grid on
 *              which the block's possible weights and zero span 1,020. Rounding moves each end by under 2.
 *
 * Under the first two rules n is made odd wherever the divisor is not 1. Since |q| is under half the divisor, no product
 * is then a tie, so a CPU's rounding multiply gives the same w as an f16 multiply does.
 *
 * Float weights are rounded to the grid on which the block's largest is 512, and have a low limb too. Where that would
 * leave a part of the block with few levels, the block is uneven, and its weights stay floats. */
#ifndef LS_NUMERICS_WEIGHTS_H
#define LS_NUMERICS_WEIGHTS_H

#include "kernels/numerics/activations.h"
#include "kernels/numerics/quantize.h"
#include "kernels/numerics/unpack.h"

/* clang-format off */
/*    type     rule  numerator divisor      the range of w */
#define LS_WEIGHT_RULES(X)                                      \
    X(Q4_K,    FACTORED,    1,   1)  /*    0 to 945 */          \
    X(Q5_K,    FACTORED,   32,  64)  /*    0 to 977 */          \
    X(Q6_K,    FACTORED,   16, 128)  /* the rest: within 512 */ \
    X(Q3_K,    FACTORED,    1,   1)                             \
    X(IQ4_XS,  FACTORED,   64, 512)                             \
    X(IQ3_S,   FACTORED,    1,   1)                             \
    X(IQ3_XXS, FACTORED,   33, 128)                             \
    X(IQ2_S,   FACTORED,   49, 128)                             \
    X(IQ2_XS,  FACTORED,   49, 128)                             \
    X(IQ2_XXS, FACTORED,   49, 128)                             \
    X(IQ1_M,   FACTORED,    1,   1)                             \
    X(IQ1_S,   FACTORED,    1,   1)                             \
    X(TQ2_0,   FACTORED,  256,   1)                             \
    X(TQ1_0,   FACTORED,  256,   1)                             \
    X(Q8_0,    SCALED,   2047, 512)                             \
    X(Q5_0,    SCALED,   2047,  64)                             \
    X(Q4_0,    SCALED,   2047,  32)                             \
    X(IQ4_NL,  SCALED,   2047, 512)                             \
    X(NVFP4,   SCALED,   1365,  32)                             \
    X(MXFP4,   SCALED,   1024,  32)                             \
    X(Q2_0,    SCALED,    256,   1)                             \
    X(PQ2_0,   SCALED,    256,   1)                             \
    X(PTQ1_0,  SCALED,    256,   1)                             \
    X(Q1_0,    SCALED,    256,   1)                             \
    X(Q5_1,    SHIFTED,    31,   1)                             \
    X(Q4_1,    SHIFTED,    15,   1)                             \
    X(Q2_K,    SHIFTED,     3,   1)
/* clang-format on */

enum ls_weight_rule { LS_FLOAT_RULE, LS_FACTORED, LS_SCALED, LS_SHIFTED };
enum { LS_FLOAT_TOP = 512, LS_SHIFTED_SPAN = 1020, LS_FLOAT_SETS = 16, LS_UNEVEN_RATIO = 16 };

/* NOLINTBEGIN(bugprone-branch-clone, bugprone-macro-parentheses) */
LS_CONSTANT_FN int ls_rule_of(int type) {
#define LS_RULE_OF(name, rule, ...) type == LS_##name ? LS_##rule:
    return LS_WEIGHT_RULES(LS_RULE_OF) LS_FLOAT_RULE;
}

LS_CONSTANT_FN int ls_numerator_of(int type) {
#define LS_NUMERATOR_OF(name, rule, numerator, divisor) type == LS_##name ? (numerator):
    return LS_WEIGHT_RULES(LS_NUMERATOR_OF) 1;
}

LS_CONSTANT_FN int ls_divisor_of(int type) {
#define LS_DIVISOR_OF(name, rule, numerator, divisor) type == LS_##name ? (divisor):
    return LS_WEIGHT_RULES(LS_DIVISOR_OF) 1;
}
/* NOLINTEND(bugprone-branch-clone, bugprone-macro-parentheses) */

/* These two keep their offsets apart from w: an integer minimum for each group, times a second unit. */
LS_CONSTANT_FN bool ls_has_minimums(int type) {
    return type == LS_Q4_K || type == LS_Q5_K;
}

/* See ls_reaches_peak. It pays only where the weights have low limbs, and there from half of the activations' sum.
 * Short rows are cheap to multiply, so all their blocks are refined. */
LS_FN float ls_refining_peak(int type, int k) {
    return ls_rule_of(type) != LS_FLOAT_RULE ? INFINITY : k > 2 * LS_K_BLOCK ? 8192.0F : 0.0F;
}

/* A block's largest magnitude, from its bits. Smaller blocks than 2^-100 lose precision, unless they are uneven. From 2^108 up a block's sum
 * could overflow before the activations' scale is applied, so it counts as not finite and gives NaN. */
LS_FN float ls_weights_top(uint32_t largest) {
    return largest >= 0x75800000U ? ls_nan() : ls_from_bits(largest < 0x0D800000U ? 0x0D800000U : largest);
}

/* An infinite scale becomes NaN, as it does under the other rules. */
LS_FN float ls_finite_or_nan(float scale) {
    return fmaf(scale, 0.0F, scale);
}

/* The unit, from the block's own scale under FACTORED, and from the top of its scales under SCALED. */
LS_FN float ls_unit_of(int type, float scale) {
    return scale * ((float)ls_divisor_of(type) / (float)ls_numerator_of(type));
}

LS_FN int ls_factored_n(int type, int factor) {
    return ls_numerator_of(type) * factor | (ls_divisor_of(type) > 1);
}

/* What turns a scale into n, under SCALED. */
LS_FN float ls_scaled_ratio(int type, float top) {
    return ls_reciprocal(top) * (float)ls_numerator_of(type);
}

/* The nearest odd number, or with a divisor of 1 the nearest integer. */
LS_FN int ls_scaled_n(int type, float scale, float ratio) {
    return ls_divisor_of(type) > 1 ? (int)floorf(scale * ratio) | 1 : ls_product_to_int(scale, ratio);
}

/* How far a block's possible weights reach above and below zero, as the bits of magnitudes. */
struct ls_reach {
    uint32_t above, below;
};

LS_FN struct ls_reach ls_reaching(struct ls_reach reach, float weight) {
    const bool is_negative = ls_bits(weight) >> 31;
    const struct ls_reach wider = {is_negative ? reach.above : ls_larger_magnitude(reach.above, weight),
                                   is_negative ? ls_larger_magnitude(reach.below, weight) : reach.below};
    return wider;
}

/* Takes in both ends of a group's range, under SHIFTED. */
LS_FN struct ls_reach ls_shifted_reach(int type, struct ls_reach reach, float scale, float offset) {
    return ls_reaching(ls_reaching(reach, -offset), fmaf(scale, (float)ls_numerator_of(type), -offset));
}

LS_FN float ls_shifted_span(struct ls_reach reach) {
    return ls_weights_top(ls_magnitude_bits(ls_from_bits(reach.above) + ls_from_bits(reach.below)));
}

LS_FN float ls_shifted_ratio(float span) {
    return ls_reciprocal(span) * LS_SHIFTED_SPAN;
}

/* The multiplier before it is rounded to f16. It makes up for the rounding of the offset at the middle code, near which
 * most weights lie. As a multiple of 2^-10, it lets f32 hold q * multiplier - offset. */
LS_FN float ls_shifted_multiplier(int type, float scale, float offset, float ratio) {
    const float excess = fmaf(-offset, ratio, ls_round_product(offset, ratio));
    return fmaf(excess, 2.0F / (float)ls_numerator_of(type), fmaf(scale, ratio, 0x1.8p13F)) - 0x1.8p13F;
}

/* What turns a float weight into units. It is cut to 11 bits, so that an f16 multiply can apply it. */
LS_FN float ls_float_ratio(float top) {
    return ls_from_bits(ls_bits(ls_reciprocal(top) * LS_FLOAT_TOP) & 0xFFFFE000U);
}

/* A K block is dealt into sets of 16 weights: those that one thread gives to the MMAs of one quarter of it. */
LS_FN int ls_set_of(int element) {
    return element / 64 * 4 + element / 2 % 4;
}

/* A block is uneven if this holds for the largest magnitude of some set that is not all zeros. */
LS_FN bool ls_is_far_below(float magnitude, float top) {
    return magnitude * LS_UNEVEN_RATIO < top;
}

LS_FN bool ls_is_uneven(const float x[LS_K_BLOCK], float top) {
    uint32_t largest[LS_FLOAT_SETS] = {0};
    for (int i = 0; i < LS_K_BLOCK; i++) {
        largest[ls_set_of(i)] = ls_larger_magnitude(largest[ls_set_of(i)], x[i]);
    }
    bool is_uneven = false;
    for (int set = 0; set < LS_FLOAT_SETS; set++) {
        is_uneven |= largest[set] && ls_is_far_below(ls_from_bits(largest[set]), top);
    }
    return is_uneven;
}

LS_FN float ls_float_weight(int type, const char *first, int64_t i) {
    return type == LS_F8 ? ls_from_f8((uint8_t)first[i]) : ls_load_float(type, first + i * ls_block_bytes(type));
}

struct ls_weight_block {
    int16_t high[LS_K_BLOCK], low[LS_K_BLOCK]; /* only float weights have low limbs */
    int16_t minimums[LS_K_BLOCK / LS_GROUP];
    float unit, minimum_unit; /* if either is NaN, the integers mean nothing */
    bool is_uneven;           /* then `floats` count in place of the integers */
    float floats[LS_K_BLOCK];
};

LS_FN void ls_convert_float_weights(int type, const char *first, int count, struct ls_weight_block *out) {
    float *x = out->floats;
    uint32_t largest = 0;
    for (int i = 0; i < count; i++) {
        x[i] = ls_float_weight(type, first, i);
        largest = ls_larger_magnitude(largest, x[i]);
    }
    const float ratio = ls_float_ratio(ls_weights_top(largest));
    out->unit = ls_reciprocal(ratio);
    out->is_uneven = ls_is_uneven(x, ls_weights_top(largest));
    for (int i = 0; i < count && !isnan(ratio); i++) {
        out->high[i] = (int16_t)ls_round_product(x[i], ratio);
        out->low[i] = (int16_t)ls_low_limb(x[i], ratio, out->high[i]);
    }
}

/* What the rules need to know of all the groups of a K block. Each member is the largest over them. */
struct ls_extent {
    uint32_t largest; /* of the scales */
    struct ls_reach reach;
};

LS_FN struct ls_extent ls_extend(int type, struct ls_extent extent, const struct ls_group *group) {
    for (int half = 0; half < 2; half++) {
        extent.largest = ls_larger_magnitude(extent.largest, group->scale[half]);
        extent.reach = ls_shifted_reach(type, extent.reach, group->scale[half], group->offset[half]);
    }
    return extent;
}

LS_FN float ls_top_of_groups(int type, struct ls_extent extent, const struct ls_group *any) {
    const int rule = ls_rule_of(type);
    return rule == LS_FACTORED ? ls_finite_or_nan(any->block_scale)
           : rule == LS_SCALED ? ls_weights_top(extent.largest)
                               : ls_shifted_span(extent.reach);
}

LS_FN float ls_unit_of_groups(int type, float top) {
    return ls_rule_of(type) == LS_SHIFTED ? top * (1.0F / LS_SHIFTED_SPAN) : ls_unit_of(type, top);
}

LS_FN float ls_minimum_unit_of(const struct ls_group *any) {
    return ls_finite_or_nan(any->minimum_scale) * (1.0F / LS_GROUP_SUM_UNIT);
}

LS_FN void ls_round_group(int type, const struct ls_group *group, float top, int16_t rounded[LS_GROUP]) {
    const int rule = ls_rule_of(type);
    LS_UNROLL(2)
    for (int half = 0; half < 2; half++) {
        const float scale = group->scale[half];
        float multiplier = 0.0F;
        float offset = 0.0F;
        if (rule == LS_SHIFTED) {
            const float ratio = ls_shifted_ratio(top);
            multiplier = ls_from_f16(ls_to_f16(ls_shifted_multiplier(type, scale, group->offset[half], ratio)));
            offset = ls_round_product(group->offset[half], ratio);
        } else {
            const int n = rule == LS_FACTORED ? ls_factored_n(type, group->factor[half])
                                              : ls_scaled_n(type, scale, ls_scaled_ratio(type, top));
            multiplier = (float)n / (float)ls_divisor_of(type);
        }
        for (int i = half * LS_GROUP / 2; i < (half + 1) * LS_GROUP / 2; i++) {
            rounded[i] = (int16_t)ls_product_to_int((float)group->q[i] * multiplier - offset, 1.0F);
        }
    }
}

LS_FN void ls_convert_groups(int type, const struct ls_group *groups, int count, struct ls_weight_block *out) {
    struct ls_extent extent = {0, {0, 0}};
    for (int group = 0; group < count; group++) {
        extent = ls_extend(type, extent, &groups[group]);
    }
    const float top = ls_top_of_groups(type, extent, groups);
    out->unit = ls_unit_of_groups(type, top);
    for (int64_t group = 0; group < count && !isnan(top); group++) {
        ls_round_group(type, &groups[group], top, out->high + group * LS_GROUP);
    }
    for (int group = 0; group < count && ls_has_minimums(type); group++) {
        out->minimums[group] = groups[group].minimum;
        out->minimum_unit = ls_minimum_unit_of(groups);
    }
}

/* Converts K block `number` of a row of `k` weights. A short last block is padded with zeros. */
LS_FN void ls_convert_weights(int type, const int8_t *codebooks, const char *row, int k, int number,
                              struct ls_weight_block *out) {
    const int64_t first = (int64_t)number * LS_K_BLOCK;
    const int count = (int)ls_min(k - first, LS_K_BLOCK);
    memset(out, 0, sizeof *out);
    if (ls_rule_of(type) == LS_FLOAT_RULE) {
        ls_convert_float_weights(type, row + first * ls_block_bytes(type), count, out);
        return;
    }
    struct ls_group groups[LS_K_BLOCK / LS_GROUP];
    int group = 0;
    do {
        ls_unpack(type, codebooks, row, first / LS_GROUP + group, &groups[group]);
    } while (++group < count / LS_GROUP);
    ls_convert_groups(type, groups, group, out);
}

#endif
