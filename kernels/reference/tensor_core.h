/* A model of one step of a Hopper tensor core: 16 products of f16 or bf16 operands, plus an f32 accumulator.
 * Each term is cut toward zero to a multiple of 2^(E - 25), where E is the largest exponent among the terms
 * that are not zero. A product's exponent is the sum of its factors'. The exact sum is cut toward zero to
 * f32. */
#ifndef LS_REFERENCE_TENSOR_CORE_H
#define LS_REFERENCE_TENSOR_CORE_H

#include "kernels/reference/runtime.h"

enum {
    LS_LANES = 16,
    LS_KEPT_BITS = 25,
    LS_ZERO_EXPONENT = -1000,
    LS_LOWEST_ALIGNMENT = -133,
    /* Between 2^-40 and 2^40, which includes all of f16, nothing in a step leaves f32's normal range. */
    LS_TAME_EXPONENT = 40,
};

struct ls_operand {
    float value;
    int32_t exponent;
};

/* One element of LS_LANES rows. */
struct ls_lanes {
    _Alignas(64) float value[LS_LANES];
    int32_t exponent[LS_LANES];
};

/* A subnormal has the exponent of its type's smallest normal. */
LS_FN int32_t ls_operand_exponent(float value, bool bf16) {
    const int32_t exponent = (int32_t)(ls_magnitude_bits(value) >> 23) - 127;
    const int32_t lowest = bf16 ? -126 : -14;
    const int32_t zero = -(int32_t)(ls_magnitude_bits(value) == 0); /* a branch would stop vectorization */
    return (zero & LS_ZERO_EXPONENT) | (~zero & (exponent < lowest ? lowest : exponent));
}

LS_FN struct ls_operand ls_operand_of(uint16_t bits, bool bf16) {
    const float value = bf16 ? ls_from_bf16(bits) : ls_from_f16(bits);
    return (struct ls_operand){value, ls_operand_exponent(value, bf16)};
}

LS_FN bool ls_is_wild(int32_t exponent) {
    return (exponent > LS_TAME_EXPONENT) | ((exponent < -LS_TAME_EXPONENT) & (exponent != LS_ZERO_EXPONENT));
}

/* Fills in the exponents. Returns whether any operand is wild. */
LS_FN bool ls_set_exponents(struct ls_lanes *elements, int count, bool bf16) {
    int32_t wild[LS_LANES] = {0};
    for (int k = 0; k < count; k++) {
        struct ls_lanes *restrict element = elements + k;
#pragma omp simd
        for (int lane = 0; lane < LS_LANES; lane++) {
            const int32_t exponent = ls_operand_exponent(element->value[lane], bf16);
            element->exponent[lane] = exponent;
            wild[lane] |= ls_is_wild(exponent);
        }
    }
    for (int lane = 1; lane < LS_LANES; lane++) {
        wild[0] |= wild[lane];
    }
    return wild[0];
}

/* The step for any operands. */
static inline float ls_wild_step(const struct ls_lanes *a, int lane, const struct ls_operand *b, float sum) {
    double plain = sum;
    int top = (int)ls_max(ls_operand_exponent(sum, true), LS_LOWEST_ALIGNMENT);
    for (int i = 0; i < LS_STEP; i++) {
        plain += (double)a[i].value[lane] * b[i].value;
        top = (int)ls_max(top, a[i].exponent[lane] + b[i].exponent);
    }
    if (!isfinite(plain)) {
        return (float)plain;
    }
    const double per_unit = ldexp(1.0, LS_KEPT_BITS - top);
    double units = trunc(sum * per_unit);
    for (int i = 0; i < LS_STEP; i++) {
        units += trunc((double)a[i].value[lane] * b[i].value * per_unit);
    }
    const double exact = units / per_unit;
    if (fabs(exact) >= 0x1p128) {
        return exact < 0 ? -INFINITY : INFINITY;
    }
    const float nearest = (float)exact;
    return fabsf(nearest) > fabs(exact) ? ls_from_bits(ls_bits(nearest) - 1) : nearest;
}

LS_FN float ls_cut_to_f32(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= ~(uint64_t)0 << 29;
    memcpy(&x, &bits, sizeof x);
    return (float)x;
}

/* The step for a chain whose operands have all been tame. */
LS_FN void ls_tame_step(const struct ls_lanes *restrict a, const struct ls_operand *restrict b, float *restrict sums) {
#pragma omp simd
    for (int lane = 0; lane < LS_LANES; lane++) {
        /* A sum is a multiple of the grid of the lowest product, so this floor cuts nothing. */
        int32_t top = (int32_t)(ls_magnitude_bits(sums[lane]) >> 23) - 127;
        top = top > -2 * LS_TAME_EXPONENT ? top : -2 * LS_TAME_EXPONENT;
#pragma GCC unroll 16
        for (int i = 0; i < LS_STEP; i++) {
            const int32_t exponent = a[i].exponent[lane] + b[i].exponent;
            top = exponent > top ? exponent : top;
        }
        const float per_unit = ls_pow2(LS_KEPT_BITS - top);
        int32_t units = 0; /* 16 terms, each under 2^27 */
#pragma GCC unroll 16
        for (int i = 0; i < LS_STEP; i++) {
            units += (int32_t)(a[i].value[lane] * b[i].value * per_unit);
        }
        sums[lane] =
            ls_cut_to_f32((double)units + (double)(int32_t)(sums[lane] * per_unit)) * ls_pow2(top - LS_KEPT_BITS);
    }
}

/* Carries the sums of LS_LANES rows through `count` elements. */
LS_FN void ls_chain(const struct ls_lanes *a, const struct ls_operand *b, int count, bool wild, float sums[LS_LANES]) {
    for (int k = 0; k < count && !wild; k += LS_STEP) {
        ls_tame_step(a + k, b + k, sums);
    }
    for (int k = 0; k < count && wild; k += LS_STEP) {
        for (int lane = 0; lane < LS_LANES; lane++) {
            sums[lane] = ls_wild_step(a + k, lane, b + k, sums[lane]);
        }
    }
}

#endif
