/* Chains of MMAs for LS_LANES rows at once, with the bits of ls_emulate_mma. */
#ifndef LS_CPU_TENSOR_CORE_H
#define LS_CPU_TENSOR_CORE_H

#include "kernels/cpu/runtime.h"
#include "kernels/numerics/mma.h"

enum {
    LS_LANES = 16,
    /* Between 2^-40 and 2^40, which includes all of f16, nothing in an MMA leaves f32's normal range. Such operands are
     * called tame, and take a fast path. The others are wild. */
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

/* Which MMA a chain is made of. */
struct ls_mma_kind {
    int arithmetic;
    bool bf16;
};

LS_FN uint16_t ls_operand_bits(float value, bool bf16) {
    return bf16 ? ls_to_bf16(value) : ls_to_f16(value);
}

/* The MMA for any operands, a lane at a time. */
static inline void ls_mma_by_lanes(struct ls_mma_kind kind, const struct ls_lanes *a, const struct ls_operand *b,
                                   float sums[LS_LANES]) {
    uint16_t row[LS_MMA_K];
    uint16_t column[LS_MMA_K];
    for (int i = 0; i < LS_MMA_K; i++) {
        column[i] = ls_operand_bits(b[i].value, kind.bf16);
    }
    for (int lane = 0; lane < LS_LANES; lane++) {
        for (int i = 0; i < LS_MMA_K; i++) {
            row[i] = ls_operand_bits(a[i].value[lane], kind.bf16);
        }
        sums[lane] = ls_emulate_mma(kind.arithmetic, kind.bf16, row, column, sums[lane]);
    }
}

LS_FN float ls_cut_to_f32(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= ~(uint64_t)0 << 29;
    memcpy(&x, &bits, sizeof x);
    return (float)x;
}

/* ls_fused_sum for a chain whose operands have all been tame. */
LS_FN void ls_tame_sum(const struct ls_lanes *restrict a, const struct ls_operand *restrict b, int count, int kept,
                       float *restrict sums) {
#pragma omp simd
    for (int lane = 0; lane < LS_LANES; lane++) {
        /* A sum is a multiple of the grid of the lowest product, so this floor cuts nothing. */
        int32_t top = (int32_t)(ls_magnitude_bits(sums[lane]) >> 23) - 127;
        top = top > -2 * LS_TAME_EXPONENT ? top : -2 * LS_TAME_EXPONENT;
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) {
            const int32_t exponent = a[i].exponent[lane] + b[i].exponent;
            top = exponent > top ? exponent : top;
        }
        const float per_unit = ls_pow2(kept - top);
        int32_t units = 0; /* 16 terms, each under 2^27 */
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) {
            units += (int32_t)(a[i].value[lane] * b[i].value * per_unit);
        }
        sums[lane] = ls_cut_to_f32((double)units + (double)(int32_t)(sums[lane] * per_unit)) * ls_pow2(top - kept);
    }
}

/* Carries the sums of LS_LANES rows through `count` elements. */
LS_FN void ls_chain(struct ls_mma_kind kind, const struct ls_lanes *a, const struct ls_operand *b, int count, bool wild,
                    float sums[LS_LANES]) {
    if (wild) {
        for (int k = 0; k < count; k += LS_MMA_K) {
            ls_mma_by_lanes(kind, a + k, b + k, sums);
        }
    } else if (ls_mma_has_halves(kind.arithmetic, kind.bf16)) {
        for (int k = 0; k < count; k += LS_MMA_K / 2) {
            ls_tame_sum(a + k, b + k, LS_MMA_K / 2, LS_HALF_KEPT_BITS, sums);
        }
    } else {
        for (int k = 0; k < count; k += LS_MMA_K) {
            ls_tame_sum(a + k, b + k, LS_MMA_K, LS_WHOLE_KEPT_BITS, sums);
        }
    }
}

#endif
