/* How attention turns cells of the cache and queries into integers. docs/reference/numerics-attention.md explains it.
 *
 * A head is cut into parts of 128 elements. In a part, the key's integers have a Euclidean norm of at most 2^15 + 6,
 * and the query's of at most 32,006. By the Cauchy-Schwarz inequality every partial sum of their product fits an int32.
 * Tensor cores take the query as 64 * high + low. Each limb has a norm of at most 506, so every partial sum of a limb
 * is an integer within 2^24, which they do not round. */
#ifndef LS_NUMERICS_ATTENTION_OPERANDS_H
#define LS_NUMERICS_ATTENTION_OPERANDS_H

#include "kernels/numerics/formats.h"

enum {
    LS_HEAD_PART = 128,
    LS_KEY_LANES = 32,
    LS_QUERY_RADIX = 64,
    LS_LARGE_SCALE_SHIFT = 8,
    LS_VALUES_NOT_FINITE = 1 << 10,
};

#define LS_QUERY_NORM 32000.0F

/* The exponent of a magnitude. Its lower limit keeps every power of two that follows from it a normal f32. */
LS_FN int ls_limited_exponent(uint32_t magnitude_bits) {
    return (int)ls_max((int)(magnitude_bits >> 23) - 127, -86);
}

/* A part of a key, or all the values of a key, is read as f16 numbers times 2^shift: each element is dequantized in
 * f32, divided by 2^shift and rounded to f16. `largest` has the bits of the largest magnitude, in f32, among the
 * elements, or for a block format among the blocks' scales and minimums. */
LS_FN int ls_cell_shift(int type, uint32_t largest) {
    if (ls_is_quantized(type)) {
        return largest >= ls_bits(256.0F) ? LS_LARGE_SCALE_SHIFT : 0;
    }
    return type == LS_F16 ? 0 : ls_limited_exponent(largest) - 14;
}

/* The squares of a part's f16 numbers are summed in f32. Each lane takes its elements in order, from zero, and then
 * neighbouring lanes add in pairs, five times. A square is exact, so it makes no difference whether it is fused. */
LS_FN int ls_key_lane(int element) {
    return element / 32 * 8 + element % 8;
}

/* A part's integers are its f16 numbers, divided by 2 to this power and rounded to nearest, ties to even. Both int16
 * and f16 hold them. */
LS_FN int ls_key_exponent(float squares) {
    return (int)ls_max((((int)(ls_bits(squares) >> 23) - 125) >> 1) - 15, -24);
}

/* What one of those integers is worth. It is NaN if the part is not finite, or if its norm reaches 2^111. */
LS_FN float ls_key_unit(float squares, int shift) {
    const int exponent = ls_key_exponent(squares) + shift;
    return ls_bits(squares) < LS_INFINITY_BITS && exponent <= 96 ? ls_pow2(exponent) : ls_nan();
}

/* Puts a query's largest magnitude in [2^9, 2^10). For a query that is not finite it is 0. */
LS_FN float ls_query_prescale(uint32_t largest) {
    return largest < LS_INFINITY_BITS ? ls_pow2(9 - ls_limited_exponent(largest)) : 0.0F;
}

/* The sum of these over the whole head bounds the square of the query's norm, and has no order. */
LS_FN uint32_t ls_query_square(float x, float prescale) {
    const uint32_t above = prescale == 0.0F ? 0 : (uint32_t)ceilf(fabsf(x * prescale));
    return above * above;
}

/* A query's integers are its elements times `in`, rounded once to nearest. `factor` goes on their product with a key.
 * For a query that is not finite it is NaN, and the integers do not matter. */
struct ls_query_scale {
    float in, factor;
};

LS_FN struct ls_query_scale ls_query_scale_for(float prescale, uint32_t squares, float score_scale) {
    struct ls_query_scale scale;
    scale.in = LS_QUERY_NORM / sqrtf((float)(squares ? squares : 1)) * prescale;
    scale.factor = prescale == 0.0F ? ls_nan() : score_scale / scale.in;
    return scale;
}

LS_FN float ls_query_integer(float x, float in) {
    return fmaf(x, in, LS_ROUNDER) - LS_ROUNDER;
}

/* The high limb of such an integer, for tensor cores. The low one is the rest, from -32 to 32. */
LS_FN float ls_query_high_limb(float integer) {
    return ls_query_integer(integer, 1.0F / LS_QUERY_RADIX);
}

/* Adds a part to q . k, which starts from zero and takes the parts in order. `sum` is the part's sum of products of
 * integers, rounded to nearest. */
LS_FN float ls_add_part(float product, float sum, float key_unit) {
    return fmaf(sum, key_unit, product);
}

/* The exponent of a key's values as f16 numbers, from the f16 bits of their largest magnitude. The last 8 codes of a
 * binade count toward the next one, so that the high byte of a value stays below 128. */
LS_FN int ls_values_exponent(uint32_t largest) {
    return largest >= 0x7C00 ? LS_VALUES_NOT_FINITE : (int)ls_max((largest + 8) >> 10, 1) - 15;
}

LS_FN float ls_values_factor(int exponent) {
    return exponent == LS_VALUES_NOT_FINITE ? 0.0F : ls_pow2(14 - exponent);
}

/* Rounds a value to 256 * high + low, both signed bytes. Byte 1 of the result is high; byte 0 is low + 128. */
LS_FN uint32_t ls_value_bytes(float value, float factor) {
    return ls_bits(fmaf(value, factor, LS_ROUNDER + 128.0F));
}

#endif
