/* One MMA as each family's tensor cores compute it, in integers: 16 products of f16 or bf16 operands, plus an f32
 * accumulator. docs/reference/numerics.md gives the arithmetic and its sources. An operand's index is its k in
 * mma.m16n8k16. */
#ifndef LS_NUMERICS_MMA_H
#define LS_NUMERICS_MMA_H

#include "kernels/kernels.h"

enum {
    /* The bits kept below the largest exponent, when an MMA is one fused sum and when it is two. */
    LS_WHOLE_KEPT_BITS = 25,
    LS_HALF_KEPT_BITS = 24,
    LS_ZERO_EXPONENT = -1000,
};

/* Turing has no bf16 product, so software does those MMAs, in Hopper's way. */
LS_FN bool ls_mma_has_halves(int arithmetic, bool bf16) {
    return arithmetic == LS_AMPERE || (arithmetic == LS_TURING && !bf16);
}

/* One that is not finite is NaN if its significand is zero. In a sum, the significand has 24 fraction bits. */
struct ls_term {
    uint32_t significand;
    int exponent;
    bool negative, finite;
};

/* Its significand has the format's own fraction bits. A subnormal has the exponent of the smallest normal. */
LS_FN struct ls_term ls_split_float(uint32_t bits, int exponent_bits, int fraction_bits) {
    const uint32_t one = 1U << fraction_bits;
    const uint32_t fraction = bits & (one - 1);
    const int ones = (1 << exponent_bits) - 1;
    const int field = (int)(bits >> fraction_bits) & ones;
    struct ls_term term;
    term.negative = bits >> (exponent_bits + fraction_bits) & 1;
    term.finite = field != ones;
    term.significand = field == 0 ? fraction : term.finite || !fraction ? one + fraction : 0;
    term.exponent = term.significand ? (field ? field : 1) - ones / 2 : LS_ZERO_EXPONENT;
    return term;
}

LS_FN struct ls_term ls_product_term(uint16_t a, uint16_t b, bool bf16) {
    const int fraction_bits = bf16 ? 7 : 10;
    const struct ls_term factor = ls_split_float(b, 15 - fraction_bits, fraction_bits);
    struct ls_term term = ls_split_float(a, 15 - fraction_bits, fraction_bits);
    term.significand = term.significand * factor.significand << (24 - 2 * fraction_bits);
    term.exponent += factor.exponent;
    term.negative = term.negative != factor.negative;
    term.finite = term.finite && factor.finite;
    return term;
}

/* units * 2^exponent, cut toward zero to f32. There are fewer than 2^32 units, and a zero is +0. */
LS_FN float ls_cut_units(int64_t units, int exponent) {
    const uint32_t magnitude = (uint32_t)(units < 0 ? -units : units);
#ifdef __CUDA_ARCH__
    const int leading = exponent + 31 - __clz((int)(magnitude | 1));
#else
    const int leading = exponent + 31 - __builtin_clz(magnitude | 1);
#endif
    const int stored = leading < -126 ? -126 : leading;
    const int excess = stored - 23 - exponent;
    const uint32_t significand = excess > 0 ? magnitude >> excess : magnitude << -excess;
    const uint32_t bits = stored > 127 ? LS_INFINITY_BITS : ((uint32_t)(stored + 126) << 23) + significand;
    return ls_from_bits(significand ? bits | (uint32_t)(units < 0) << 31 : 0);
}

/* Adds `count` products to the sum at once. The grid lies `kept` bits below the largest exponent, or below `top`. */
LS_FN float ls_fused_sum(const uint16_t *a, const uint16_t *b, int count, bool bf16, int kept, int top, float sum) {
    struct ls_term addend = ls_split_float(ls_bits(sum), 8, 23);
    addend.significand *= 2;
    unsigned infinities = 0; /* a bit for each sign; NaN counts as both */
    for (int i = 0; i <= count; i++) {
        const struct ls_term term = i < count ? ls_product_term(a[i], b[i], bf16) : addend;
        top = term.exponent > top ? term.exponent : top;
        infinities |= term.finite ? 0 : term.significand ? 1U << term.negative : 3;
    }
    if (infinities) {
        return infinities == 3 ? ls_nan() : ls_from_bits(LS_INFINITY_BITS | infinities >> 1 << 31);
    }
    int64_t units = 0;
    for (int i = 0; i <= count; i++) {
        const struct ls_term term = i < count ? ls_product_term(a[i], b[i], bf16) : addend;
        const int below = top - term.exponent;
        const int32_t magnitude = (int32_t)(term.significand << (kept - 24) >> (below < 31 ? below : 31));
        units += term.negative ? -magnitude : magnitude;
    }
    return ls_cut_units(units, top - kept);
}

/* A NaN result is ls_nan(). A zero result is +0; no result of an op depends on that sign. */
LS_FN float ls_emulate_mma(int arithmetic, bool bf16, const uint16_t a[LS_MMA_K], const uint16_t b[LS_MMA_K],
                           float sum) {
    if (!ls_mma_has_halves(arithmetic, bf16)) {
        return ls_fused_sum(a, b, LS_MMA_K, bf16, LS_WHOLE_KEPT_BITS, -133, sum);
    }
    for (int first = 0; first < LS_MMA_K; first += LS_MMA_K / 2) {
        sum = ls_fused_sum(a + first, b + first, LS_MMA_K / 2, bf16, LS_HALF_KEPT_BITS, -132, sum);
    }
    return sum;
}

#endif
