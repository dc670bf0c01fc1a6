/* The members of struct ls_group but the codes, for one K block of a row in each lane. kernels/numerics/unpack_*.h
 * describe the layouts. `n` is the number of a piece. The compiler drops the gathers that go unused, and none goes
 * past the K block. */
#ifndef LS_CPU_MATMUL_SCALES_H
#define LS_CPU_MATMUL_SCALES_H

#include "kernels/cpu/matmul/parts.h"

struct ls_rows {
    const uint8_t *bytes;
    int64_t pitch;
    i32v head[4]; /* the first words, which many formats read often */
};

LS_FN struct ls_rows ls_rows_at(const uint8_t *bytes, int64_t pitch) {
    return (struct ls_rows){
        bytes,
        pitch,
        {v_gather(bytes, pitch), v_gather(bytes + 4, pitch), v_gather(bytes + 8, pitch), v_gather(bytes + 12, pitch)}};
}

LS_FN u32v ls_word_at(struct ls_rows rows, int at) {
    return (u32v)(at < 16 && at % 4 == 0 ? rows.head[at / 4] : v_gather(rows.bytes + at, rows.pitch));
}

/* Whether the two pieces of a group can differ in their scales. */
LS_FN bool ls_has_halves(int type) {
    return type == LS_Q2_K || type == LS_Q3_K || type == LS_Q6_K || type == LS_NVFP4 || type == LS_IQ2_XS ||
           type == LS_IQ2_S || type == LS_IQ1_M;
}

/* Bits `first` and up of the words that start at byte `at`. They lie within one word. */
LS_FN i32v ls_bits_at(struct ls_rows rows, int at, int first, int count) {
    return (i32v)(ls_word_at(rows, at + first / 32 * 4) >> first % 32) & ((1 << count) - 1);
}

LS_FN f32v ls_f16_in(struct ls_rows rows, int at, int half) {
    return v_from_f16(ls_bits_at(rows, at, 16 * half, 16));
}

/* Of the six bits for each group in Q4_K and Q5_K, the factors' or else the minimums'. */
LS_FN i32v ls_k_bits(struct ls_rows rows, int group, bool minimums) {
    const u32v own = ls_word_at(rows, minimums ? 8 : 4);
    const u32v shared = ls_word_at(rows, 12) >> (minimums ? 4 : 0);
    const u32v bytes = group < 4 ? own : (shared & 0x0F0F0F0F) | (own >> 2 & 0x30303030);
    return (i32v)(bytes >> group % 4 * 8) & 63;
}

LS_FN f32v ls_block_scale(int type, struct ls_rows rows) {
    switch (type) {
    case LS_Q3_K:
    case LS_Q6_K:
    case LS_TQ1_0:
    case LS_TQ2_0: return ls_f16_in(rows, ls_block_bytes(type) - 4, 1);
    case LS_IQ1_S:
    case LS_IQ2_XXS:
    case LS_IQ2_XS:
    case LS_IQ2_S: return ls_f16_in(rows, 0, 0) / 8;
    case LS_IQ3_XXS: return ls_f16_in(rows, 0, 0) / 4;
    case LS_IQ1_M:
        return v_from_f16(ls_bits_at(rows, 48, 12, 4) | ls_bits_at(rows, 48, 28, 4) << 4 |
                          ls_bits_at(rows, 48, 44, 4) << 8 | ls_bits_at(rows, 48, 60, 4) << 12) /
               8;
    default: return ls_f16_in(rows, 0, 0);
    }
}

LS_FN i32v ls_factor(int type, struct ls_rows rows, int n) {
    const int group = n / 2;
    switch (type) {
    case LS_Q4_K:
    case LS_Q5_K: return ls_k_bits(rows, group, false);
    case LS_Q6_K: return (i32v)(ls_word_at(rows, 192 + n / 4 * 4) << (24 - n % 4 * 8)) >> 24;
    case LS_Q3_K:
        return (ls_bits_at(rows, 96, n % 8 * 8 + n / 8 * 4, 4) | ls_bits_at(rows, 104, n % 4 * 8 + n / 4 * 2, 2) << 4) -
               32;
    case LS_IQ4_XS: return (ls_bits_at(rows, 4, 4 * group, 4) | ls_bits_at(rows, 0, 16 + 2 * group, 2) << 4) - 32;
    case LS_IQ2_XXS: return 2 * ls_bits_at(rows, 6 + 8 * group, 28, 4) + 1;
    case LS_IQ2_XS: return 2 * ls_bits_at(rows, 66, 4 * n, 4) + 1;
    case LS_IQ2_S: return 2 * ls_bits_at(rows, 74, 4 * n, 4) + 1;
    case LS_IQ3_XXS: return 2 * ls_bits_at(rows, 66 + 4 * group, 28, 4) + 1;
    case LS_IQ3_S: return 2 * ls_bits_at(rows, 106, 4 * group, 4) + 1;
    case LS_IQ1_S: return 2 * ls_bits_at(rows, 34, 16 * group + 12, 3) + 1;
    case LS_IQ1_M: return 2 * ls_bits_at(rows, 48, n / 4 * 16 + n % 4 * 3, 3) + 1;
    default: return v_splat_int(1);
    }
}

/* Where the small block that holds a piece starts. */
LS_FN int ls_block_at(int type, int n) {
    return n * 16 / ls_block_elements(type) * ls_block_bytes(type);
}

/* Under SCALED and SHIFTED. */
LS_FN f32v ls_scale(int type, struct ls_rows rows, int n) {
    const int block = ls_block_at(type, n);
    const i32v byte = ls_bits_at(rows, block, type == LS_NVFP4 ? n % 4 * 8 : 0, 8);
    switch (type) {
    case LS_MXFP4: return (f32v)v_select(byte < 2, (byte + 1) << 21, (byte - 1) << 23);
    case LS_NVFP4: return v_from_f16((byte != 0x7F) & (byte & 0x7F) << 7) * 128.0F;
    case LS_PTQ1_0: return ls_f16_in(rows, block + LS_PTQ1_0_BYTES - 4, 1);
    case LS_Q2_K: return ls_f16_in(rows, 80, 0) * v_to_float(ls_bits_at(rows, 0, 8 * n, 4));
    default: return ls_f16_in(rows, block, 0);
    }
}

LS_FN f32v ls_offset(int type, struct ls_rows rows, int n) {
    return type == LS_Q2_K ? ls_f16_in(rows, 80, 1) * v_to_float(ls_bits_at(rows, 0, 8 * n + 4, 4))
                           : -ls_f16_in(rows, ls_block_at(type, n), 1);
}

#endif
