/* Stored elements and activations as the f16 or bf16 values that a tensor core was given, held in f32. */
#ifndef LS_NUMERICS1_OPERANDS_H
#define LS_NUMERICS1_OPERANDS_H

#include "kernels/numerics/unpack.h"
#include "kernels/numerics1/mma.h"

/* The power of two whose last f16 digit is also x's. */
LS_FN uint32_t f16_binade(float x) {
    const uint32_t binade = ls_bits(x) & LS_INFINITY_BITS;
    return binade < 0x38800000U ? 0x38800000U : binade > 0x47800000U ? 0x47800000U : binade;
}

/* What ls_from_f16(ls_to_f16(x)) gives, without branches. Adding 1.5 * 2^13 times x's binade leaves 11 bits. */
LS_FN float round_to_f16(float x) {
    const float rounder = ls_from_bits(f16_binade(x) + 0x06C00000U);
    return (x + rounder - rounder) * 0x1p112F * 0x1p-112F; /* 65,536 and up overflow on the way */
}

/* An element is scale * q - offset with one rounding to f16, after the scale and the offset are rounded to f16. */
LS_FN float shifted_to_f16(float scale, int32_t q, float offset) {
    const double x = (double)scale * q - offset;
    const double rounder = ls_from_bits(f16_binade((float)x) + (42U << 23 | 1U << 22));
    return (float)(x + rounder - rounder) * 0x1p112F * 0x1p-112F;
}

/* The powers of two that carry a row of activations into f16's range and its results back. */
struct row_scale {
    float in, out;
};

/* Puts the largest magnitude in [2^14, 2^15). A row that is not finite becomes zeros, and its results NaN. */
LS_FN struct row_scale scale_of_row(const float *x, int count, bool bf16) {
    uint32_t largest = 0;
    for (int i = 0; i < count; i++) {
        largest = ls_larger_magnitude(largest, x[i]);
    }
    const int exponent = bf16 ? 14 : (int)ls_max((int)(largest >> 23) - 127, -112);
    return largest < LS_INFINITY_BITS ? (struct row_scale){ls_pow2(14 - exponent), ls_pow2(exponent - 14)}
                                      : (struct row_scale){0.0F, ls_nan()};
}

LS_FN struct operand operand_of(float x, struct row_scale scale, bool bf16) {
    const float scaled = scale.in == 0.0F ? 0.0F : x * scale.in;
    const float value = bf16 ? ls_from_bf16(ls_to_bf16(scaled)) : round_to_f16(scaled);
    return (struct operand){value, exponent_of(value, bf16)};
}

#endif
