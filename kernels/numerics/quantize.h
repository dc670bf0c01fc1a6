/* Encoders for the 32-element formats that a KV cache can hold. For finite input they write the bytes of
 * ggml's reference encoders. A block that holds a NaN gets a NaN scale. */
#ifndef LS_NUMERICS_QUANTIZE_H
#define LS_NUMERICS_QUANTIZE_H

#include "kernels/numerics/formats.h"

LS_FN bool ls_can_quantize(int type) {
    return type == LS_Q4_0 || type == LS_Q4_1 || type == LS_Q5_0 || type == LS_Q5_1 || type == LS_Q8_0;
}

/* Truncates into low..high. Processors differ in how they convert what lies outside, and NaN. */
LS_FN int ls_clamped_int(float x, int low, int high) {
    return x >= (float)high ? high : x > (float)low ? (int)x : low;
}

LS_FN void ls_quantize(int type, const float x[LS_GROUP], char *block) {
    float lowest = x[0];
    float highest = x[0];
    float extreme = 0.0F;
    bool has_nan = false;
    for (int i = 0; i < LS_GROUP; i++) {
        lowest = x[i] < lowest ? x[i] : lowest;
        highest = x[i] > highest ? x[i] : highest;
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
        has_nan |= ls_magnitude_bits(x[i]) > LS_INFINITY_BITS;
    }
    const bool has_minimum = type == LS_Q4_1 || type == LS_Q5_1;
    const bool has_fifth = type == LS_Q5_0 || type == LS_Q5_1;
    const int top = has_fifth ? 31 : 15;
    const float centre = has_fifth ? 16.0F : 8.0F;
    const float scale = type == LS_Q8_0 ? fabsf(extreme) / 127.0F
                        : has_minimum   ? (highest - lowest) / (float)top
                                        : extreme / -centre;
    const float inverse = scale != 0.0F ? 1.0F / scale : 0.0F;

    uint16_t *out = (uint16_t *)block;
    *out++ = ls_to_f16(has_nan ? ls_nan() : scale);
    if (type == LS_Q8_0) {
        for (int i = 0; i < LS_GROUP; i += 2) {
            const int first = ls_clamped_int(roundf(x[i] * inverse), -127, 127);
            const int second = ls_clamped_int(roundf(x[i + 1] * inverse), -127, 127);
            *out++ = (uint16_t)((first & 255) | (second & 255) << 8);
        }
        return;
    }
    int q[LS_GROUP];
    uint32_t fifth = 0;
    for (int i = 0; i < LS_GROUP; i++) {
        const float level = has_minimum ? (x[i] - lowest) * inverse + 0.5F : x[i] * inverse + (centre + 0.5F);
        q[i] = ls_clamped_int(level, 0, top);
        fifth |= (uint32_t)(q[i] >> 4) << i;
    }
    if (has_minimum) {
        *out++ = ls_to_f16(lowest);
    }
    if (has_fifth) {
        *out++ = (uint16_t)fifth;
        *out++ = (uint16_t)(fifth >> 16);
    }
    for (int i = 0; i < 16; i += 2) {
        *out++ =
            (uint16_t)((q[i] & 15) | (q[i + 16] & 15) << 4 | (q[i + 1] & 15) << 8 | (q[i + 17] & 15) << 12);
    }
}

#endif
