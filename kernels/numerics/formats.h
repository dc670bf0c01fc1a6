/* Element types and their block decoders. The byte layouts are ggml's. */
#ifndef LS_NUMERICS_FORMATS_H
#define LS_NUMERICS_FORMATS_H

#include "kernels/numerics/scalar.h"

/* clang-format off */
/*      name  in the host  elements bytes */
#define LS_PLAIN_TYPES(X)       \
    X(F32,  "f32",    1,   4)   \
    X(F16,  "f16",    1,   2)   \
    X(BF16, "bf16",   1,   2)   \
    X(I32,  "i32",    1,   4)   \
    X(I64,  "i64",    1,   8)
#define LS_BLOCK_TYPES(X)       \
    X(Q4_0, "q4_0",  32,  18)   \
    X(Q4_1, "q4_1",  32,  20)   \
    X(Q5_0, "q5_0",  32,  22)   \
    X(Q5_1, "q5_1",  32,  24)   \
    X(Q8_0, "q8_0",  32,  34)   \
    X(Q4_K, "q4_K", 256, 144)   \
    X(Q5_K, "q5_K", 256, 176)   \
    X(Q6_K, "q6_K", 256, 210)
#define LS_TYPES(X) LS_PLAIN_TYPES(X) LS_BLOCK_TYPES(X)
/* clang-format on */

#define LS_TYPE_ENUM(name, host, elements, bytes) LS_##name,
enum ls_type { LS_TYPES(LS_TYPE_ENUM) LS_TYPE_UNKNOWN };

#define LS_TYPE_SIZES(name, host, elements, bytes)                                                           \
    LS_##name##_ELEMENTS = (elements), LS_##name##_BYTES = (bytes),
enum { LS_TYPES(LS_TYPE_SIZES) LS_GROUP = 32 };

LS_FN int ls_block_elements(int type) {
#define LS_TYPE_ELEMENTS(name, host, elements, bytes) type == LS_##name ? (elements):
    return LS_TYPES(LS_TYPE_ELEMENTS) 1; // NOLINT(bugprone-branch-clone)
}

LS_FN int ls_block_bytes(int type) {
#define LS_TYPE_BYTES(name, host, elements, bytes) type == LS_##name ? (bytes):
    return LS_TYPES(LS_TYPE_BYTES) 0; // NOLINT(bugprone-branch-clone)
}

LS_FN bool ls_is_float(int type) {
    return type == LS_F32 || type == LS_F16 || type == LS_BF16;
}

LS_FN bool ls_is_quantized(int type) {
    return type > LS_I64 && type < LS_TYPE_UNKNOWN;
}

LS_FN float ls_load_float(int type, const char *at) {
    if (type == LS_F32) {
        return *(const float *)at;
    }
    return type == LS_F16 ? ls_from_f16(*(const uint16_t *)at) : ls_from_bf16(*(const uint16_t *)at);
}

LS_FN void ls_store_float(int type, char *at, float x) {
    if (type == LS_F32) {
        *(float *)at = ls_canonical(x);
    } else {
        *(uint16_t *)at = type == LS_F16 ? ls_to_f16(x) : ls_to_bf16(x);
    }
}

LS_FN int64_t ls_load_index(int type, const char *at) {
    return type == LS_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

/* 32 elements of any block format: element i is scale[i / 16] * q[i] - offset. */
struct ls_group {
    int8_t q[LS_GROUP];
    float scale[2];
    float offset;
};

LS_FN float ls_f16_at(const uint8_t *at) {
    return ls_from_f16(*(const uint16_t *)at);
}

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
    out->offset = has_minimum ? -ls_f16_at(block + 2) : 0.0F;
}

/* Q4_K and Q5_K: two scales, 12 bytes of 6-bit factors, perhaps 32 bytes of fifth bits, then nibbles. */
LS_FN void ls_unpack_k(const uint8_t *block, int group, bool has_fifth, struct ls_group *out) {
    const uint8_t *factors = block + 4 + group % 4;
    const uint8_t *fifth = block + 16;
    const uint8_t *nibbles = block + (has_fifth ? 48 : 16) + (int64_t)(group / 2) * 32;
    const int scale = group < 4 ? factors[0] & 63 : (factors[8] & 15) | (factors[0] >> 6) << 4;
    const int minimum = group < 4 ? factors[4] & 63 : factors[8] >> 4 | (factors[4] >> 6) << 4;
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] =
            (int8_t)((nibbles[i] >> group % 2 * 4 & 15) | (has_fifth ? (fifth[i] >> group & 1) << 4 : 0));
    }
    out->scale[0] = out->scale[1] = ls_f16_at(block) * (float)scale;
    out->offset = ls_f16_at(block + 2) * (float)minimum;
}

LS_FN void ls_unpack_Q4_0(const uint8_t *block, int group, struct ls_group *out) {
    (void)group;
    ls_unpack_nibbles(block, false, false, out);
}

LS_FN void ls_unpack_Q4_1(const uint8_t *block, int group, struct ls_group *out) {
    (void)group;
    ls_unpack_nibbles(block, true, false, out);
}

LS_FN void ls_unpack_Q5_0(const uint8_t *block, int group, struct ls_group *out) {
    (void)group;
    ls_unpack_nibbles(block, false, true, out);
}

LS_FN void ls_unpack_Q5_1(const uint8_t *block, int group, struct ls_group *out) {
    (void)group;
    ls_unpack_nibbles(block, true, true, out);
}

LS_FN void ls_unpack_Q8_0(const uint8_t *block, int group, struct ls_group *out) {
    (void)group;
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)block[2 + i];
    }
    out->scale[0] = out->scale[1] = ls_f16_at(block);
    out->offset = 0.0F;
}

LS_FN void ls_unpack_Q4_K(const uint8_t *block, int group, struct ls_group *out) {
    ls_unpack_k(block, group, false, out);
}

LS_FN void ls_unpack_Q5_K(const uint8_t *block, int group, struct ls_group *out) {
    ls_unpack_k(block, group, true, out);
}

/* 128 bytes of low nibbles, 64 of high bit pairs, 16 signed factors, then the scale. */
LS_FN void ls_unpack_Q6_K(const uint8_t *block, int group, struct ls_group *out) {
    const uint8_t *low = block + (int64_t)(group / 4 * 2 + group % 2) * 32;
    const uint8_t *high = block + 128 + (int64_t)(group / 4) * 32;
    for (int i = 0; i < LS_GROUP; i++) {
        out->q[i] = (int8_t)(((low[i] >> (group & 2) * 2 & 15) | (high[i] >> group % 4 * 2 & 3) << 4) - 32);
    }
    out->scale[0] = ls_f16_at(block + 208) * (float)(int8_t)block[192 + 2 * group];
    out->scale[1] = ls_f16_at(block + 208) * (float)(int8_t)block[193 + 2 * group];
    out->offset = 0.0F;
}

/* Elements 32 * group and up of a quantized row. */
LS_FN void ls_unpack(int type, const char *row, int64_t group, struct ls_group *out) {
#define LS_TYPE_UNPACK(name, host, elements, bytes)                                                          \
    case LS_##name:                                                                                          \
        ls_unpack_##name((const uint8_t *)row + group / ((elements) / LS_GROUP) * (bytes),                   \
                         (int)(group % ((elements) / LS_GROUP)), out);                                       \
        break;
    switch (type) {
        LS_BLOCK_TYPES(LS_TYPE_UNPACK)
    default: memset(out, 0, sizeof *out);
    }
}

LS_FN float ls_group_value(const struct ls_group *group, int i) {
    return group->scale[i / 16] * (float)group->q[i] - group->offset;
}

#endif
