/* How one K block of activations becomes integers, for a product with weights of any type.
 *
 * An element is about scale * (a + low / 64). The positive a's of a block sum to less than 2^14, and so do the negative
 * ones. That is the activations' half of the bound in matmul.h. Every sum here is of integers, so it has no order.
 *
 * An outlier takes most of that sum and leaves few levels for the other elements. Such a block is refined: it gets the
 * low limbs too. In any other block they count as zero. */
#ifndef LS_NUMERICS_ACTIVATIONS_H
#define LS_NUMERICS_ACTIVATIONS_H

#include "kernels/numerics/formats.h"

enum {
    LS_K_BLOCK = 256,
    LS_LOW_LIMB = 64, /* a low limb counts in this fraction of its element's unit */
    /* What the larger of the two sums is before rounding. Rounding to integers and then to f16 adds at most 137, and
     * the low limbs of activations and weights are worth at most another 155. */
    LS_ACTIVATION_SUM = 16080,
    LS_GROUP_SUM_UNIT = 16, /* a group's sum counts in this fraction of the unit */
};

/* 1 / x, correctly rounded, for a magnitude from 2^-125 to 2^125. In that range a GPU's division is these three
 * instructions, behind a branch that would keep the compiler from overlapping it with other work. */
LS_FN float ls_reciprocal(float x) {
#ifdef __CUDA_ARCH__
    float near;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(near) : "f"(x));
    return fmaf(near, fmaf(-x, near, 1.0F), near);
#else
    return 1.0F / x;
#endif
}

/* The power of two that brings the block's largest magnitude, given as its bits, to at least 2^21 and under 2^22. */
LS_FN int ls_activation_shift(uint32_t largest) {
    const int exponent = (int)(largest >> 23) - 127;
    return 21 - (exponent < -104 ? -104 : exponent);
}

/* Rounds the exact product to an integer, which must be under 2^22. */
LS_FN float ls_round_product(float a, float b) {
    return fmaf(a, b, LS_ROUNDER) - LS_ROUNDER;
}

LS_FN int32_t ls_product_to_int(float a, float b) {
    return (int32_t)(ls_bits(fmaf(a, b, LS_ROUNDER)) - LS_ROUNDER_BITS);
}

/* `in` turns a shifted element into units, and `out` is the block's scale. */
struct ls_activation_scale {
    float in, out;
};

/* Takes two sums over the shifted elements, each rounded to an integer: of their values, and of their magnitudes. */
LS_FN struct ls_activation_scale ls_activation_scale_for(int shift, int32_t sum, int32_t magnitudes) {
    const uint32_t larger = ((uint32_t)magnitudes + (uint32_t)(sum < 0 ? -sum : sum)) / 2;
    const float total = (float)(larger < 1 << 21 ? 1 << 21 : (int32_t)larger);
    const struct ls_activation_scale scale = {ls_reciprocal(total) * LS_ACTIVATION_SUM,
                                              total * (1.0F / LS_ACTIVATION_SUM) * ls_pow2(-shift)};
    return scale;
}

/* Above 2,048 an f16 skips integers, and a tensor core must be able to take each of these. */
LS_FN float ls_activation(float shifted, float in) {
    return ls_from_f16(ls_to_f16(ls_round_product(shifted, in)));
}

/* What rounding x * factor to `high` left over. Float weights have such a limb too. */
LS_FN float ls_low_limb(float x, float factor, float high) {
    return ls_round_product(fmaf(x, factor, -high), LS_LOW_LIMB);
}

/* A block is refined if these sum to less than zero: its elements that are not zero then have under 32 levels on
 * average, where none counts for more than 128. Evenly sized ones have about 100. */
LS_FN float ls_spare_levels(float shifted, float a) {
    return shifted == 0.0F ? 0.0F : fminf(fabsf(a), 128.0F) - 32.0F;
}

/* A block is also refined if its largest magnitude, given as its bits, comes to `peak` units. Such an element magnifies
 * the rounding of the weights that it meets. */
LS_FN bool ls_reaches_peak(uint32_t largest, int shift, float in, float peak) {
    return ls_from_bits(largest) * ls_pow2(shift) * in >= peak;
}

/* The sum of a group of 32, which weights with offsets need, from the sums of its two limbs. */
LS_FN int32_t ls_group_sum(int32_t high, int32_t low) {
    return high * LS_GROUP_SUM_UNIT + ((low + 2) >> 2);
}

struct ls_activation_block {
    int16_t high[LS_K_BLOCK], low[LS_K_BLOCK];
    int32_t group_sums[LS_K_BLOCK / LS_GROUP];
    float scale; /* NaN, with elements of zero, if an element was not finite */
    bool refined;
};

/* A short last block is padded with zeros first. With a `refining_peak` of 0, every finite block is refined.
 * `unrounded` gets the elements in units, as floats, which uneven weights take. */
LS_FN void ls_convert_activations(const float x[LS_K_BLOCK], float refining_peak, struct ls_activation_block *out,
                                  float unrounded[LS_K_BLOCK]) {
    memset(out, 0, sizeof *out);
    memset(unrounded, 0, LS_K_BLOCK * sizeof *unrounded);
    uint32_t largest = 0;
    for (int i = 0; i < LS_K_BLOCK; i++) {
        largest = ls_larger_magnitude(largest, x[i]);
    }
    if (largest >= LS_INFINITY_BITS) {
        out->scale = ls_nan();
        return;
    }
    const int shift = ls_activation_shift(largest);
    float shifted[LS_K_BLOCK];
    int32_t sum = 0;
    int32_t magnitudes = 0;
    for (int i = 0; i < LS_K_BLOCK; i++) {
        shifted[i] = x[i] * ls_pow2(shift);
        const int32_t whole = ls_product_to_int(shifted[i], 1.0F);
        sum += whole;
        magnitudes += whole < 0 ? -whole : whole;
    }
    const struct ls_activation_scale scale = ls_activation_scale_for(shift, sum, magnitudes);
    float spare = 0.0F;
    for (int i = 0; i < LS_K_BLOCK; i++) {
        out->high[i] = (int16_t)ls_activation(shifted[i], scale.in);
        spare += ls_spare_levels(shifted[i], out->high[i]);
        unrounded[i] = shifted[i] * scale.in;
    }
    out->scale = scale.out;
    out->refined = spare < 0.0F || ls_reaches_peak(largest, shift, scale.in, refining_peak);
    for (int group = 0; group < LS_K_BLOCK / LS_GROUP; group++) {
        int32_t sums[2] = {0, 0};
        for (int i = group * LS_GROUP; i < (group + 1) * LS_GROUP; i++) {
            out->low[i] = (int16_t)(out->refined ? ls_low_limb(shifted[i], scale.in, out->high[i]) : 0.0F);
            sums[0] += out->high[i];
            sums[1] += out->low[i];
        }
        out->group_sums[group] = ls_group_sum(sums[0], sums[1]);
    }
}

#endif
