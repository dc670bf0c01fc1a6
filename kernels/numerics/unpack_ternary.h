/* Dequantizers of the block formats with one scale and one or two bits for each weight. */
#ifndef LS_NUMERICS_UNPACK_TERNARY_H
#define LS_NUMERICS_UNPACK_TERNARY_H

#include "kernels/numerics/group.h"

/* The scale, then a bit for each weight: set for +1, clear for -1. */
LS_FN void ls_unpack_Q1_0(struct ls_block at, struct ls_group *out) {
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)((at.bytes[2 + at.group * 4 + i / 8] >> i % 8 & 1) * 2 - 1);
    }
    out->scale[0] = out->scale[1] = ls_f16_at(at.bytes);
}

/* The scale, then a bit pair for each weight in order, for -1 to 2. */
LS_FN void ls_unpack_Q2_0(struct ls_block at, struct ls_group *out) {
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)((at.bytes[2 + at.group * 8 + i / 4] >> i % 4 * 2 & 3) - 1);
    }
    out->scale[0] = out->scale[1] = ls_f16_at(at.bytes);
}

LS_FN void ls_unpack_PQ2_0(struct ls_block at, struct ls_group *out) {
    ls_unpack_Q2_0(at, out);
}

LS_FN void ls_unpack_TQ2_0(struct ls_block at, struct ls_group *out) {
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)(ls_strided_pair(at.bytes, at.group, i) - 1);
    }
    ls_set_factors(ls_f16_at(at.bytes + 64), 1, 1, out);
}

/* A byte is a fraction in base 3, whose digits less one are weights. A run of bytes gives its first digits, then its
 * second, and so on. Runs of `run` and `run / 2` bytes have five digits, one of `run / 8` has four, and the scale
 * follows. */
LS_FN void ls_unpack_base_3(struct ls_block at, int run, struct ls_group *out) {
    LS_UNROLL(1)
    for (int i = 0; i < LS_GROUP; i++) {
        const int element = at.group * LS_GROUP + i;
        const int start = element < 5 * run ? 0 : element < 15 * run / 2 ? run : 3 * run / 2;
        const int length = start == 0 ? run : start == run ? run / 2 : run / 8;
        const int place = element - 5 * start;
        const int power = (int)(0x511B090301 >> 8 * (place / length) & 255); /* 1, 3, 9, 27, 81 */
        out->q[i] = (int8_t)(((at.bytes[start + (place & (length - 1))] * power & 255) * 3 >> 8) - 1);
    }
    ls_set_factors(ls_f16_at(at.bytes + 13 * run / 8), 1, 1, out);
}

LS_FN void ls_unpack_TQ1_0(struct ls_block at, struct ls_group *out) {
    ls_unpack_base_3(at, 32, out);
}

LS_FN void ls_unpack_PTQ1_0(struct ls_block at, struct ls_group *out) {
    ls_unpack_base_3(at, 16, out);
}

#endif
