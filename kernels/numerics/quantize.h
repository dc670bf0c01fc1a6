/* Encoders for the 32-element formats that a KV cache can hold. For finite input they write the bytes of
 * ggml's reference encoders. A block that holds a NaN gets a NaN scale. */
#ifndef LS_NUMERICS_QUANTIZE_H
#define LS_NUMERICS_QUANTIZE_H

#include "kernels/numerics/formats.h"

LS_FN bool ls_can_quantize(int type) {
    return type == LS_Q4_0 || type == LS_Q4_1 || type == LS_Q5_0 || type == LS_Q5_1 || type == LS_Q8_0;
}

/* What one block's elements are coded against. */
struct ls_coding {
    float scale, inverse, lowest;
    bool is_bytes, has_minimum, has_fifth;
};

LS_FN struct ls_coding ls_coding_for(int type, const float x[LS_GROUP]) {
    struct ls_coding coding;
    float highest = x[0];
    float extreme = 0.0F;
    uint32_t largest = 0;
    coding.lowest = x[0];
    LS_UNROLL(8)
    for (int i = 0; i < LS_GROUP; i++) {
        coding.lowest = x[i] < coding.lowest ? x[i] : coding.lowest;
        highest = x[i] > highest ? x[i] : highest;
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
        largest = ls_larger_magnitude(largest, x[i]);
    }
    coding.is_bytes = type == LS_Q8_0;
    coding.has_minimum = type == LS_Q4_1 || type == LS_Q5_1;
    coding.has_fifth = type == LS_Q5_0 || type == LS_Q5_1;
    const float levels = coding.has_fifth ? 32.0F : 16.0F;
    const float range = coding.is_bytes ? fabsf(extreme) : coding.has_minimum ? highest - coding.lowest : extreme;
    const float scale = range / (coding.is_bytes ? 127.0F : coding.has_minimum ? levels - 1 : -levels / 2);
    coding.inverse = scale != 0.0F ? 1.0F / scale : 0.0F;
    coding.scale = largest > LS_INFINITY_BITS ? ls_nan() : scale;
    return coding;
}

/* Truncates into low..high. Processors differ in how they convert what lies outside, and NaN. */
LS_FN int ls_clamped_int(float x, int low, int high) {
    return x >= (float)high ? high : x > (float)low ? (int)x : low;
}

/* An element's 4 or 5 bits. */
LS_FN int ls_code(const struct ls_coding *coding, float x) {
    const float level = coding->has_minimum ? (x - coding->lowest) * coding->inverse + 0.5F
                                            : x * coding->inverse + (coding->has_fifth ? 16.5F : 8.5F);
    return ls_clamped_int(level, 0, coding->has_fifth ? 31 : 15);
}

/* Bytes 2 * word and 2 * word + 1 of the block. Threads can share a block's words. */
LS_FN uint16_t ls_coded_word(const struct ls_coding *coding, const float x[LS_GROUP], int word) {
    const int scales = coding->has_minimum ? 2 : 1;
    const int at = word - scales - (coding->has_fifth ? 2 : 0);
    int bits = 0;
    if (word < scales) {
        bits = ls_to_f16(word ? coding->lowest : coding->scale);
    } else if (coding->is_bytes) {
        for (int i = 0; i < 2; i++) {
            bits |= (ls_clamped_int(roundf(x[2 * at + i] * coding->inverse), -127, 127) & 255) << 8 * i;
        }
    } else if (at < 0) {
        LS_UNROLL(1)
        for (int i = 0; i < 16; i++) {
            bits |= ls_code(coding, x[(at + 2) * 16 + i]) >> 4 << i;
        }
    } else {
        for (int i = 0; i < 4; i++) {
            bits |= (ls_code(coding, x[2 * at + i / 2 + i % 2 * 16]) & 15) << 4 * i;
        }
    }
    return (uint16_t)bits;
}

/* Writes share `first` of `shares` of a block of `bytes` bytes. */
LS_FN void ls_quantize(int type, const float x[LS_GROUP], char *block, int bytes, int first, int shares) {
    const struct ls_coding coding = ls_coding_for(type, x);
    LS_UNROLL(1)
    for (int word = first; word < bytes / 2; word += shares) {
        ((uint16_t *)block)[word] = ls_coded_word(&coding, x, word);
    }
}

#endif
