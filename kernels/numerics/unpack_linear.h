/* Dequantizers of the block formats whose codes are the integers themselves: the legacy types and the K-quants. */
#ifndef LS_NUMERICS_UNPACK_LINEAR_H
#define LS_NUMERICS_UNPACK_LINEAR_H

#include "kernels/numerics/group.h"

/* The small formats: a scale, perhaps a minimum, perhaps 32 fifth bits, then 16 bytes of nibbles. */
LS_FN void ls_unpack_nibbles(const uint8_t *block, bool has_minimum, bool has_fifth, struct ls_group *out) {
    const uint16_t *fifth = (const uint16_t *)block + (has_minimum ? 2 : 1);
    const uint8_t *nibbles = (const uint8_t *)(fifth + (has_fifth ? 2 : 0));
    const uint32_t low = has_fifth ? fifth[0] : 0;
    const uint32_t high = has_fifth ? fifth[1] : 0;
    const int centre = has_minimum ? 0 : has_fifth ? 16 : 8;
    for (int i = 0; i < 16; i++) {
        out->q[i] = (int8_t)((int)((nibbles[i] & 15U) | (low >> i & 1) << 4) - centre);
        out->q[i + 16] = (int8_t)((int)(nibbles[i] >> 4 | (high >> i & 1) << 4) - centre);
    }
    out->scale[0] = out->scale[1] = ls_f16_at(block);
    out->offset[0] = out->offset[1] = has_minimum ? -ls_f16_at(block + 2) : 0.0F;
}

/* Q4_K and Q5_K: two scales, 12 bytes of 6-bit factors, perhaps 32 bytes of fifth bits, then nibbles. */
LS_FN void ls_unpack_k(const uint8_t *block, int group, bool has_fifth, struct ls_group *out) {
    const uint8_t *factors = block + 4 + group % 4;
    const uint8_t *fifth = block + 16;
    const uint8_t *nibbles = block + (has_fifth ? 48 : 16) + (int64_t)(group / 2) * 32;
    const int scale = group < 4 ? factors[0] & 63 : (factors[8] & 15) | (factors[0] >> 6) << 4;
    const int minimum = group < 4 ? factors[4] & 63 : factors[8] >> 4 | (factors[4] >> 6) << 4;
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)((nibbles[i] >> group % 2 * 4 & 15) | (has_fifth ? (fifth[i] >> group & 1) << 4 : 0));
    }
    ls_set_factors(ls_f16_at(block), scale, scale, out);
    out->minimum = (int16_t)minimum;
    out->minimum_scale = ls_f16_at(block + 2);
    out->offset[0] = out->offset[1] = out->minimum_scale * (float)minimum;
}

LS_FN void ls_unpack_Q4_0(struct ls_block at, struct ls_group *out) {
    ls_unpack_nibbles(at.bytes, false, false, out);
}

LS_FN void ls_unpack_Q4_1(struct ls_block at, struct ls_group *out) {
    ls_unpack_nibbles(at.bytes, true, false, out);
}

LS_FN void ls_unpack_Q5_0(struct ls_block at, struct ls_group *out) {
    ls_unpack_nibbles(at.bytes, false, true, out);
}

LS_FN void ls_unpack_Q5_1(struct ls_block at, struct ls_group *out) {
    ls_unpack_nibbles(at.bytes, true, true, out);
}

LS_FN void ls_unpack_Q8_0(struct ls_block at, struct ls_group *out) {
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)at.bytes[2 + i];
    }
    out->scale[0] = out->scale[1] = ls_f16_at(at.bytes);
}

LS_FN void ls_unpack_Q4_K(struct ls_block at, struct ls_group *out) {
    ls_unpack_k(at.bytes, at.group, false, out);
}

LS_FN void ls_unpack_Q5_K(struct ls_block at, struct ls_group *out) {
    ls_unpack_k(at.bytes, at.group, true, out);
}

/* 128 bytes of low nibbles, 64 of high bit pairs, 16 signed factors, then the scale. */
LS_FN void ls_unpack_Q6_K(struct ls_block at, struct ls_group *out) {
    const uint8_t *block = at.bytes;
    const int group = at.group;
    const uint8_t *low = block + (int64_t)(group / 4 * 2 + group % 2) * 32;
    const uint8_t *high = block + 128 + (int64_t)(group / 4) * 32;
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)(((low[i] >> (group & 2) * 2 & 15) | (high[i] >> group % 4 * 2 & 3) << 4) - 32);
    }
    ls_set_factors(ls_f16_at(block + 208), (int8_t)block[192 + 2 * group], (int8_t)block[193 + 2 * group], out);
}

/* 16 bytes of a factor and a minimum, 64 of bit pairs, then their two scales. */
LS_FN void ls_unpack_Q2_K(struct ls_block at, struct ls_group *out) {
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)ls_strided_pair(at.bytes + 16, at.group, i);
    }
    for (int half = 0; half < 2; half++) {
        const int factors = at.bytes[2 * at.group + half];
        out->scale[half] = ls_f16_at(at.bytes + 80) * (float)(factors & 15);
        out->offset[half] = ls_f16_at(at.bytes + 82) * (float)(factors >> 4);
    }
}

/* 32 bytes of third bits, 64 of bit pairs, 12 of 6-bit factors, then the scale. */
LS_FN void ls_unpack_Q3_K(struct ls_block at, struct ls_group *out) {
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)((ls_strided_pair(at.bytes + 32, at.group, i) | (at.bytes[i] >> at.group & 1) << 2) - 4);
    }
    int factors[2];
    for (int half = 0; half < 2; half++) {
        const int n = 2 * at.group + half;
        factors[half] = (at.bytes[96 + n % 8] >> n / 8 * 4 & 15) | (at.bytes[104 + n % 4] >> n / 4 * 2 & 3) << 4;
    }
    ls_set_factors(ls_f16_at(at.bytes + 108), factors[0] - 32, factors[1] - 32, out);
}

#endif
