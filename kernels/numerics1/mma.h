/* Chains of MMAs as each family's tensor cores compute them, for LANES rows at once.
 *
 * An MMA adds 16 products of f16 or bf16 operands to an f32 sum, in one fused sum or in two of 8. A fused sum finds the
 * largest exponent of its terms, where a product's is the sum of its operands'. It cuts each term toward zero, to a grid
 * that lies 25 bits below that exponent (24 in a sum of 8), adds them exactly, and cuts the total toward zero to f32. */
#ifndef LS_NUMERICS1_MMA_H
#define LS_NUMERICS1_MMA_H

#include "kernels/numerics1/numerics1.h"

enum {
    LANES = 16,
    MMA_K = 16,
    ZERO_EXPONENT = -1000,
    /* Between 2^-40 and 2^40, which includes all of f16, nothing in an MMA leaves f32's normal range. Such operands are
     * called tame, and take a fast path. The others are wild. */
    TAME_EXPONENT = 40,
};

struct operand {
    float value;
    int32_t exponent;
};

/* One element of LANES rows. */
struct lanes {
    _Alignas(64) float value[LANES];
    int32_t exponent[LANES];
};

/* Turing has no bf16 product, so software did those MMAs, in Hopper's way. */
LS_FN bool has_halves(enum ls_family family, bool bf16) {
    return family == LS_FAMILY_AMPERE || (family == LS_FAMILY_TURING && !bf16);
}

/* A subnormal has the exponent of the smallest normal, of f32 and bf16 if `wide` and else of f16. */
LS_FN int32_t exponent_of(float value, bool wide) {
    const int32_t exponent = (int32_t)(ls_magnitude_bits(value) >> 23) - 127;
    const int32_t lowest = wide ? -126 : -14;
    const int32_t zero = -(int32_t)(ls_magnitude_bits(value) == 0); /* a branch would stop vectorization */
    return (zero & ZERO_EXPONENT) | (~zero & (exponent < lowest ? lowest : exponent));
}

LS_FN bool is_wild(int32_t exponent) {
    return (exponent > TAME_EXPONENT) | ((exponent < -TAME_EXPONENT) & (exponent != ZERO_EXPONENT));
}

/* Fills in the exponents. Returns whether any operand is wild. */
LS_FN bool set_exponents(struct lanes *elements, int count, bool bf16) {
    int32_t wild[LANES] = {0};
    for (int k = 0; k < count; k++) {
        struct lanes *restrict element = elements + k;
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            const int32_t exponent = exponent_of(element->value[lane], bf16);
            element->exponent[lane] = exponent;
            wild[lane] |= is_wild(exponent);
        }
    }
    for (int lane = 1; lane < LANES; lane++) {
        wild[0] |= wild[lane];
    }
    return wild[0];
}

LS_FN int kept_bits(int count) {
    return count == MMA_K ? 25 : 24;
}

/* A fused sum of any operands. Doubles hold every term exactly. A zero result is +0. */
static inline float wild_sum(const struct lanes *a, const struct operand *b, int count, int lane, float sum) {
    int top = (int)ls_max(exponent_of(sum, true), count == MMA_K ? -133 : -132);
    double plain = sum;
    for (int i = 0; i < count; i++) {
        top = (int)ls_max(top, a[i].exponent[lane] + b[i].exponent);
        plain += (double)a[i].value[lane] * b[i].value;
    }
    if (!isfinite(plain)) {
        return (float)plain;
    }
    const double per_unit = ldexp(1, kept_bits(count) - top);
    int64_t units = (int64_t)(sum * per_unit);
    for (int i = 0; i < count; i++) {
        units += (int64_t)((double)a[i].value[lane] * b[i].value * per_unit);
    }
    const double total = (double)units / per_unit;
    const float nearest = (float)total;
    return (fabsf(nearest) > fabs(total) && fabs(total) < 0x1p128 ? nextafterf(nearest, 0) : nearest) + 0.0F;
}

LS_FN float cut_to_f32(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= ~(uint64_t)0 << 29;
    memcpy(&x, &bits, sizeof x);
    return (float)x;
}

/* The same for a chain whose operands have all been tame. */
LS_FN void tame_sums(const struct lanes *restrict a, const struct operand *restrict b, int count,
                     float *restrict sums) {
#pragma omp simd
    for (int lane = 0; lane < LANES; lane++) {
        /* A sum is a multiple of the grid of the lowest product, so this floor cuts nothing. */
        int32_t top = (int32_t)(ls_magnitude_bits(sums[lane]) >> 23) - 127;
        top = top > -2 * TAME_EXPONENT ? top : -2 * TAME_EXPONENT;
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) {
            const int32_t exponent = a[i].exponent[lane] + b[i].exponent;
            top = exponent > top ? exponent : top;
        }
        const float per_unit = ls_pow2(kept_bits(count) - top);
        int32_t units = 0; /* 16 terms, each under 2^27 */
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) {
            units += (int32_t)(a[i].value[lane] * b[i].value * per_unit);
        }
        sums[lane] =
            cut_to_f32((double)units + (double)(int32_t)(sums[lane] * per_unit)) * ls_pow2(top - kept_bits(count));
    }
}

/* Carries the sums of LANES rows through `count` elements. */
LS_FN void chain(const struct lanes *a, const struct operand *b, int count, bool halves, bool wild, float sums[LANES]) {
    if (wild) {
        const int step = halves ? MMA_K / 2 : MMA_K;
        for (int k = 0; k < count; k += step) {
            for (int lane = 0; lane < LANES; lane++) {
                sums[lane] = wild_sum(a + k, b + k, step, lane, sums[lane]);
            }
        }
    } else if (halves) {
        for (int k = 0; k < count; k += MMA_K / 2) {
            tame_sums(a + k, b + k, MMA_K / 2, sums);
        }
    } else {
        for (int k = 0; k < count; k += MMA_K) {
            tame_sums(a + k, b + k, MMA_K, sums);
        }
    }
}

#endif
