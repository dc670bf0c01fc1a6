/* What a block dequantizer takes and gives. */
#ifndef LS_NUMERICS_GROUP_H
#define LS_NUMERICS_GROUP_H

#include "kernels/numerics/formats.h"

struct ls_block {
    const uint8_t *bytes;
    const int8_t *codebook; /* of this type */
    int group;              /* which 32 of its elements are wanted */
};

/* 32 elements of any block format: element i is scale[i / 16] * q[i] - offset[i / 16]. */
struct ls_group {
    int8_t q[LS_GROUP];
    float scale[2];
    float offset[2];
    /* Where a block of 256 has one scale: the integers and the scales whose products the above are. */
    int16_t factor[2], minimum;
    float block_scale, minimum_scale;
};

LS_FN void ls_set_factors(float block_scale, int first, int second, struct ls_group *out) {
    out->block_scale = block_scale;
    out->factor[0] = (int16_t)first;
    out->factor[1] = (int16_t)second;
    out->scale[0] = block_scale * (float)first;
    out->scale[1] = block_scale * (float)second;
}

LS_FN float ls_f16_at(const uint8_t *at) {
    return ls_from_f16(*(const uint16_t *)at);
}

LS_FN int ls_u16_at(const uint8_t *bytes, int offset) {
    return *(const uint16_t *)(bytes + offset);
}

/* Bit pairs in runs of 32 bytes, each of which holds four groups. */
LS_FN int ls_strided_pair(const uint8_t *bytes, int group, int i) {
    return bytes[group / 4 * 32 + i] >> group % 4 * 2 & 3;
}

LS_FN float ls_group_value(const struct ls_group *group, int i) {
    return group->scale[i / 16] * (float)group->q[i] - group->offset[i / 16];
}

#endif
