/* Dequantizers of the block formats whose codes index a codebook: the IQ types and the 4-bit floats. */
#ifndef LS_NUMERICS_UNPACK_CODED_H
#define LS_NUMERICS_UNPACK_CODED_H

#include "kernels/numerics/group.h"

/* `count` low nibbles, then as many high ones. */
LS_FN void ls_look_up_nibbles(struct ls_block at, int offset, int count, int8_t *q) {
    LS_UNROLL(1)
    for (int i = 0; i < count; i++) {
        q[i] = at.codebook[at.bytes[offset + i] & 15];
        q[count + i] = at.codebook[at.bytes[offset + i] >> 4];
    }
}

LS_FN void ls_unpack_IQ4_NL(struct ls_block at, struct ls_group *out) {
    ls_look_up_nibbles(at, 2, 16, out->q);
    out->scale[0] = out->scale[1] = ls_f16_at(at.bytes);
}

/* The scale, the high 2 and the low 4 bits of eight factors, then nibbles. */
LS_FN void ls_unpack_IQ4_XS(struct ls_block at, struct ls_group *out) {
    const int factor =
        (at.bytes[4 + at.group / 2] >> at.group % 2 * 4 & 15) | (ls_u16_at(at.bytes, 2) >> 2 * at.group & 3) << 4;
    ls_look_up_nibbles(at, 8 + at.group * 16, 16, out->q);
    ls_set_factors(ls_f16_at(at.bytes), factor - 32, factor - 32, out);
}

/* The codebook of the 4-bit floats holds twice their values, so their scales are halved. Here that is a bare
 * exponent. */
LS_FN void ls_unpack_MXFP4(struct ls_block at, struct ls_group *out) {
    const int exponent = at.bytes[0] - 128;
    ls_look_up_nibbles(at, 1, 16, out->q);
    out->scale[0] = out->scale[1] = ls_pow2(exponent >> 1) * ls_pow2(exponent - (exponent >> 1));
}

/* Each 16 have a scale of 4 exponent and 3 fraction bits. The host reads its NaN as 0. */
LS_FN void ls_unpack_NVFP4(struct ls_block at, struct ls_group *out) {
    for (int half = 0; half < 2; half++) {
        const int n = 2 * at.group + half;
        ls_look_up_nibbles(at, 4 + n * 8, 8, half ? out->q + 16 : out->q);
        out->scale[half] = at.bytes[n] == 0x7F ? 0.0F : ls_from_f16((uint16_t)((at.bytes[n] & 0x7F) << 7)) * 128.0F;
    }
}

/* Elements `first` and up of a group: an entry of `count` magnitudes, with the group's 32 sign bits. */
LS_FN void ls_take_entry(struct ls_block at, int entry, int count, uint32_t signs, int first, struct ls_group *out) {
    LS_UNROLL(1)
    for (int i = 0; i < count; i++) {
        const int8_t magnitude = at.codebook[entry * count + i];
        out->q[first + i] = (int8_t)(signs >> (first + i) & 1 ? -magnitude : magnitude);
    }
}

/* Seven sign bits are stored, and the eighth makes their number even. */
LS_FN uint32_t ls_eight_signs(uint32_t seven) {
    uint32_t parity = seven ^ seven >> 4;
    parity ^= parity >> 2;
    return seven | ((parity ^ parity >> 1) & 1) << 7;
}

LS_FN uint32_t ls_u32_at(const uint8_t *bytes, int offset) {
    return (uint32_t)ls_u16_at(bytes, offset) | (uint32_t)ls_u16_at(bytes, offset + 2) << 16;
}

LS_FN uint32_t ls_packed_signs(uint32_t word) {
    uint32_t signs = 0;
    for (int n = 0; n < 4; n++) {
        signs |= ls_eight_signs(word >> 7 * n & 127) << 8 * n;
    }
    return signs;
}

/* The factor on a block's scale is an odd number of units. */
LS_FN void ls_set_odd_scales(float unit, int first, int second, struct ls_group *out) {
    ls_set_factors(unit, 2 * first + 1, 2 * second + 1, out);
}

/* For each group four entries, then a word of signs with the factor on top. */
LS_FN void ls_unpack_IQ2_XXS(struct ls_block at, struct ls_group *out) {
    const uint32_t word = ls_u32_at(at.bytes, 6 + at.group * 8);
    for (int n = 0; n < 4; n++) {
        ls_take_entry(at, at.bytes[2 + at.group * 8 + n], 8, ls_packed_signs(word), 8 * n, out);
    }
    ls_set_odd_scales(ls_f16_at(at.bytes) / 8, (int)(word >> 28), (int)(word >> 28), out);
}

/* 32 codes of a 9-bit entry and 7 signs, then a nibble of factor for each 16 elements. */
LS_FN void ls_unpack_IQ2_XS(struct ls_block at, struct ls_group *out) {
    for (int n = 0; n < 4; n++) {
        const int code = ls_u16_at(at.bytes, 2 + at.group * 8 + n * 2);
        ls_take_entry(at, code & 511, 8, ls_eight_signs((uint32_t)code >> 9) << 8 * n, 8 * n, out);
    }
    ls_set_odd_scales(ls_f16_at(at.bytes) / 8, at.bytes[66 + at.group] & 15, at.bytes[66 + at.group] >> 4, out);
}

/* The low bytes of 32 entries, 32 bytes of signs, the entries' high 2 bits, then the factors. */
LS_FN void ls_unpack_IQ2_S(struct ls_block at, struct ls_group *out) {
    for (int n = 0; n < 4; n++) {
        const int entry = at.bytes[2 + at.group * 4 + n] | (at.bytes[66 + at.group] >> 2 * n & 3) << 8;
        ls_take_entry(at, entry, 8, ls_u32_at(at.bytes, 34 + at.group * 4), 8 * n, out);
    }
    ls_set_odd_scales(ls_f16_at(at.bytes) / 8, at.bytes[74 + at.group] & 15, at.bytes[74 + at.group] >> 4, out);
}

/* 64 entries of four, then for each group a word as in IQ2_XXS. */
LS_FN void ls_unpack_IQ3_XXS(struct ls_block at, struct ls_group *out) {
    const uint32_t word = ls_u32_at(at.bytes, 66 + at.group * 4);
    for (int n = 0; n < 8; n++) {
        ls_take_entry(at, at.bytes[2 + at.group * 8 + n], 4, ls_packed_signs(word), 4 * n, out);
    }
    ls_set_odd_scales(ls_f16_at(at.bytes) / 4, (int)(word >> 28), (int)(word >> 28), out);
}

/* The low bytes of 64 entries, their ninth bits, 32 bytes of signs, then a nibble of factor for each group. */
LS_FN void ls_unpack_IQ3_S(struct ls_block at, struct ls_group *out) {
    const int factor = at.bytes[106 + at.group / 2] >> at.group % 2 * 4 & 15;
    for (int n = 0; n < 8; n++) {
        const int entry = at.bytes[2 + at.group * 8 + n] | (at.bytes[66 + at.group] >> n & 1) << 8;
        ls_take_entry(at, entry, 4, ls_u32_at(at.bytes, 74 + at.group * 4), 4 * n, out);
    }
    ls_set_odd_scales(ls_f16_at(at.bytes), factor, factor, out);
}

/* An element is -1, 0 or 1, moved an eighth up or down. The codebook has them as 0, 8 and 16, and q counts eighths. */
LS_FN void ls_take_shifted_entry(struct ls_block at, int entry, bool down, int first, struct ls_group *out) {
    LS_UNROLL(1)
    for (int i = 0; i < 8; i++) {
        out->q[first + i] = (int8_t)(at.codebook[entry * 8 + i] - (down ? 9 : 7));
    }
}

/* The low bytes of 32 entries, then for each group their high 3 bits, a factor of 3 bits and the direction. */
LS_FN void ls_unpack_IQ1_S(struct ls_block at, struct ls_group *out) {
    const int rest = ls_u16_at(at.bytes, 34 + at.group * 2);
    for (int n = 0; n < 4; n++) {
        ls_take_shifted_entry(at, at.bytes[2 + at.group * 4 + n] | (rest >> 3 * n & 7) << 8, rest >> 15, 8 * n, out);
    }
    ls_set_odd_scales(ls_f16_at(at.bytes) / 8, rest >> 12 & 7, rest >> 12 & 7, out);
}

/* The low bytes of 32 entries, a nibble for each of its high bits and its direction, then four 16-bit words. Each
 * has four factors of 3 bits, under a quarter of the scale's bits. */
LS_FN void ls_unpack_IQ1_M(struct ls_block at, struct ls_group *out) {
    const int factors = ls_u16_at(at.bytes, 48 + at.group / 2 * 2) >> at.group % 2 * 6;
    int scale = 0;
    for (int n = 0; n < 4; n++) {
        const int rest = ls_u16_at(at.bytes, 32 + at.group * 2) >> 4 * n;
        ls_take_shifted_entry(at, at.bytes[at.group * 4 + n] | (rest & 7) << 8, rest & 8, 8 * n, out);
        scale |= ls_u16_at(at.bytes, 48 + n * 2) >> 12 << 4 * n;
    }
    ls_set_odd_scales(ls_from_f16((uint16_t)scale) / 8, factors & 7, factors >> 3 & 7, out);
}

#endif
