/* Encoders for the formats that a KV cache can hold. For finite input they write the bytes of
 * ggml's reference encoders. A block that holds a NaN gets a NaN scale. */
#ifndef LS_NUMERICS_QUANTIZE_H
#define LS_NUMERICS_QUANTIZE_H

#include "kernels/numerics/formats.h"

/* The types of ls_quantize. */
LS_FN bool ls_can_quantize(int type) {
    return type == LS_Q4_0 || type == LS_Q4_1 || type == LS_Q5_0 || type == LS_Q5_1 || type == LS_Q8_0;
}

/* What one block's elements are coded against. */
struct ls_coding {
    float scale, inverse, lowest;
    bool is_bytes, has_minimum, has_fifth;
};

/* `extreme` is the element of the largest magnitude. Only `largest`, the largest magnitude's bits, counts a NaN. */
LS_FN struct ls_coding ls_coding_from(int type, float extreme, float lowest, float highest, uint32_t largest) {
    struct ls_coding coding;
    coding.lowest = lowest;
    coding.is_bytes = type == LS_Q8_0;
    coding.has_minimum = type == LS_Q4_1 || type == LS_Q5_1;
    coding.has_fifth = type == LS_Q5_0 || type == LS_Q5_1;
    const float levels = coding.has_fifth ? 32.0F : 16.0F;
    const float range = coding.is_bytes ? fabsf(extreme) : coding.has_minimum ? highest - lowest : extreme;
    const float scale = range / (coding.is_bytes ? 127.0F : coding.has_minimum ? levels - 1 : -levels / 2);
    coding.inverse = scale != 0.0F ? 1.0F / scale : 0.0F;
    coding.scale = largest > LS_INFINITY_BITS ? ls_nan() : scale;
    return coding;
}

LS_FN struct ls_coding ls_coding_for(int type, const float x[LS_GROUP]) {
    float lowest = x[0];
    float highest = x[0];
    float extreme = 0.0F;
    uint32_t largest = 0;
    LS_UNROLL(8)
    for (int i = 0; i < LS_GROUP; i++) {
        lowest = x[i] < lowest ? x[i] : lowest;
        highest = x[i] > highest ? x[i] : highest;
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
        largest = ls_larger_magnitude(largest, x[i]);
    }
    return ls_coding_from(type, extreme, lowest, highest, largest);
}

/* Truncates into low..high. CPUs and GPUs differ in how they convert what lies outside, and NaN. */
LS_FN int ls_clamped_int(float x, int low, int high) {
    return x >= (float)high ? high : x > (float)low ? (int)x : low;
}

/* An element's 4 or 5 bits. */
LS_FN int ls_code(const struct ls_coding *coding, float x) {
    const float level = coding->has_minimum ? (x - coding->lowest) * coding->inverse + 0.5F
                                            : x * coding->inverse + (coding->has_fifth ? 16.5F : 8.5F);
    return ls_clamped_int(level, 0, coding->has_fifth ? 31 : 15);
}

/* The codes of two elements of Q8_0. */
LS_FN uint16_t ls_coded_bytes(const struct ls_coding *coding, const float x[2]) {
    int bits = 0;
    for (int i = 0; i < 2; i++) {
        bits |= (ls_clamped_int(roundf(x[i] * coding->inverse), -127, 127) & 255) << 8 * i;
    }
    return (uint16_t)bits;
}

/* Bytes 2 * word and 2 * word + 1 of the block. Threads can share a block's words. */
LS_FN uint16_t ls_coded_word(const struct ls_coding *coding, const float x[LS_GROUP], int word) {
    const int scales = coding->has_minimum ? 2 : 1;
    const int at = word - scales - (coding->has_fifth ? 2 : 0);
    int bits = 0;
    if (word < scales) {
        bits = ls_to_f16(word ? coding->lowest : coding->scale);
    } else if (coding->is_bytes) {
        bits = ls_coded_bytes(coding, x + (int64_t)2 * at);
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

/* The nearest of 16 rising levels; of two that are as near, the higher. */
LS_FN int ls_nearest_level(const int8_t *levels, float x) {
    int code = 0;
    for (int step = 8; step; step /= 2) {
        code += x - (float)levels[code + step - 1] < (float)levels[code + step] - x ? 0 : step;
    }
    return code;
}

/* The element of the largest magnitude takes the lowest level. The scale is then fitted to the codes by least
 * squares, in which each element's square is its weight. */
LS_FN void ls_quantize_iq4_nl(const int8_t *levels, const float x[LS_GROUP], char *block) {
    float extreme = 0.0F;
    for (int i = 0; i < LS_GROUP; i++) {
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
    }
    const bool faint = fabsf(extreme) < 1e-15F;
    const float inverse = faint ? 0.0F : 1.0F / (extreme / (float)levels[0]);
    uint8_t *codes = (uint8_t *)block + 2;
    float products = 0.0F;
    float squares = 0.0F;
    LS_UNROLL(1)
    for (int i = 0; i < LS_GROUP; i++) {
        const int code = ls_nearest_level(levels, inverse * x[i]);
        const float weighted = x[i] * x[i] * (float)levels[code];
        products += weighted * x[i];
        squares += weighted * (float)levels[code];
        codes[i % 16] = (uint8_t)(i < 16 ? code : codes[i % 16] | code << 4);
    }
    *(uint16_t *)block = ls_to_f16(faint && squares < INFINITY ? 0.0F : products / squares);
}

/* FP8 with four bits of exponent. It has no infinity, so it saturates at 448. Rounds to nearest, ties to even. */
LS_FN uint8_t ls_to_f8(float x) {
    const uint32_t magnitude = ls_magnitude_bits(x);
    const uint32_t sign = ls_bits(x) >> 24 & 0x80;
    if (magnitude >= ls_bits(448.0F)) {
        return (uint8_t)(magnitude > LS_INFINITY_BITS ? 0x7F : sign | 0x7E);
    }
    if (magnitude < ls_bits(0x1p-6F)) { /* beside 2^14, a float's last bit is FP8's smallest step */
        return (uint8_t)(sign | (ls_bits(fabsf(x) + 0x1p14F) - ls_bits(0x1p14F)));
    }
    return (uint8_t)(sign | (magnitude - ls_bits(0x1p-7F) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20);
}

/* Its bits are those of an f16 that is 256 times smaller. */
LS_FN float ls_from_f8(uint8_t byte) {
    return (byte & 0x7F) == 0x7F ? ls_nan() : ls_from_f16((uint16_t)((byte & 0x80) << 8 | (byte & 0x7F) << 7)) * 256.0F;
}

#endif
