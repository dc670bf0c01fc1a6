/* Stored elements as the f16 values that a tensor core is given, held in f32. */
#ifndef LS_CPU_OPERANDS_H
#define LS_CPU_OPERANDS_H

#include "kernels/numerics/unpack.h"

/* What ls_from_f16(ls_to_f16(x)) gives, without branches. Adding 1.5 * 2^13 times x's binade leaves 11 bits. */
LS_FN float ls_round_to_f16(float x) {
    const uint32_t binade = ls_bits(x) & LS_INFINITY_BITS;
    const uint32_t clamped = binade < 0x38800000U ? 0x38800000U : binade > 0x47800000U ? 0x47800000U : binade;
    const float rounder = ls_from_bits(clamped + 0x06C00000U);
    return (x + rounder - rounder) * 0x1p112F * 0x1p-112F; /* 65,536 and up overflow on the way */
}

/* One rounding of a value that f32 might not hold exactly. */
LS_FN float ls_round_double_to_f16(double x) {
    const uint32_t binade = ls_bits((float)x) & LS_INFINITY_BITS;
    const uint32_t clamped = binade < 0x38800000U ? 0x38800000U : binade > 0x47800000U ? 0x47800000U : binade;
    const double rounder = ls_from_bits(clamped + (42U << 23 | 1U << 22));
    return (float)(x + rounder - rounder) * 0x1p112F * 0x1p-112F;
}

/* An element is scale * q - offset in one f16 operation, after the scale and the offset are rounded to f16. */
LS_FN float ls_shifted_to_f16(float scale, int32_t q, float offset) {
    return ls_round_double_to_f16((double)scale * q - offset);
}

/* The same with no offset, where f32 is exact. */
LS_FN float ls_scaled_to_f16(float scale, int32_t q) {
    return ls_round_to_f16(scale * (float)q);
}

LS_FN void ls_group_to_f16(const struct ls_group *group, float *restrict out) {
    for (int64_t half = 0; half < 2; half++) {
        const int8_t *q = group->q + half * 16;
        const float scale = ls_round_to_f16(group->scale[half]);
        const float offset = ls_round_to_f16(group->offset[half]);
        if (offset == 0) {
#pragma omp simd
            for (int i = 0; i < LS_GROUP / 2; i++) {
                out[half * 16 + i] = ls_scaled_to_f16(scale, q[i]);
            }
        } else {
#pragma omp simd
            for (int i = 0; i < LS_GROUP / 2; i++) {
                out[half * 16 + i] = ls_shifted_to_f16(scale, q[i], offset);
            }
        }
    }
}

#endif
