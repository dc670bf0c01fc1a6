/* The scales of each block format, for one K block of a row in each lane. kernels/numerics/unpack_*.h describe the
 * layouts. No load goes past the K block. */
#ifndef LS_CPU_MATMUL_SCALES_H
#define LS_CPU_MATMUL_SCALES_H

#include "kernels/cpu/matmul/codes.h"

#include <stddef.h>

/* The members of struct ls_group that the type's rule needs, for each 16 elements. */
struct ls_scales {
    f32v block_scale, minimum_scale;
    f32v scale[2 * LS_BLOCK_GROUPS], offset[2 * LS_BLOCK_GROUPS];
    i32v factor[2 * LS_BLOCK_GROUPS], minimum[LS_BLOCK_GROUPS];
};

/* Whether the halves of a group can differ. If not, only the first of each two is set. */
LS_FN bool ls_has_halves(int type) {
    return type == LS_Q2_K || type == LS_Q3_K || type == LS_Q6_K || !ls_has_vector_codes(type);
}

LS_FN i32v ls_bits_at(i32v word, int first, int count) {
    return (i32v)((u32v)word >> first) & ((1 << count) - 1);
}

LS_FN i32v ls_signed_bits_at(i32v word, int first, int count) {
    return (i32v)((u32v)word << (32 - first - count)) >> (32 - count);
}

LS_FN void ls_gather_words(const uint8_t *at, int64_t pitch, int count, i32v *words) {
    LS_UNROLLED
    for (int64_t i = 0; i < count; i++) {
        words[i] = v_gather(at + 4 * i, pitch);
    }
}

LS_FN void ls_k_scales(const uint8_t *at, int64_t pitch, struct ls_scales *out) {
    i32v words[4];
    ls_gather_words(at, pitch, 4, words);
    const i32v factors[2] = {words[1], (words[3] & 0x0F0F0F0F) | (words[1] >> 2 & 0x30303030)};
    const i32v minimums[2] = {words[2], (words[3] >> 4 & 0x0F0F0F0F) | (words[2] >> 2 & 0x30303030)};
    out->block_scale = v_from_f16(words[0]);
    out->minimum_scale = v_from_f16(words[0] >> 16);
    LS_UNROLLED
    for (int64_t group = 0; group < LS_BLOCK_GROUPS; group++) {
        out->factor[2 * group] = ls_bits_at(factors[group / 4], (int)group % 4 * 8, 6);
        out->minimum[group] = ls_bits_at(minimums[group / 4], (int)group % 4 * 8, 6);
    }
}

/* The words that hold a block's factors, and the f16 that is its scale. */
LS_FN void ls_block_words(int type, const uint8_t *at, int64_t pitch, i32v words[5], struct ls_scales *out) {
    if (type == LS_IQ4_XS) {
        ls_gather_words(at, pitch, 2, words);
        out->block_scale = v_from_f16(words[0]);
    } else if (type == LS_Q2_K) {
        ls_gather_words(at, pitch, 4, words);
        words[4] = v_gather(at + 80, pitch);
        out->block_scale = v_from_f16(words[4]);
        out->minimum_scale = v_from_f16(words[4] >> 16);
    } else {
        const int count = type == LS_Q6_K ? 4 : type == LS_Q3_K ? 3 : 0;
        const uint8_t *end = at + ls_block_bytes(type);
        ls_gather_words(end - 2 - 4 * (int64_t)count, pitch, count, words);
        out->block_scale = v_from_f16(v_gather(end - 4, pitch) >> 16);
    }
}

LS_FN void ls_piece_factors(int type, const i32v words[5], int n, struct ls_scales *out) {
    const int byte = n % 4 * 8;
    if (type == LS_Q6_K) {
        out->factor[n] = ls_signed_bits_at(words[n / 4], byte, 8);
    } else if (type == LS_Q3_K) {
        const i32v low = ls_bits_at(words[n / 4 % 2], byte + n / 8 * 4, 4);
        out->factor[n] = (low | ls_bits_at(words[2], byte + n / 4 * 2, 2) << 4) - 32;
    } else if (type == LS_IQ4_XS) {
        out->factor[n] = (ls_bits_at(words[1], 2 * n, 4) | ls_bits_at(words[0], 16 + n, 2) << 4) - 32;
    } else if (type == LS_Q2_K) {
        out->scale[n] = out->block_scale * v_to_float(ls_bits_at(words[n / 4], byte, 4));
        out->offset[n] = out->minimum_scale * v_to_float(ls_bits_at(words[n / 4], byte + 4, 4));
    } else {
        out->factor[n] = v_splat_int(1);
    }
}

/* Of a format with small blocks, each of which starts with its scale. */
LS_FN void ls_piece_scales(int type, const uint8_t *at, int64_t pitch, int n, struct ls_scales *out) {
    const i32v word = v_gather(at + (int64_t)(n * 16 / ls_block_elements(type)) * ls_block_bytes(type), pitch);
    if (type == LS_MXFP4) {
        const i32v exponent = word & 0xFF;
        out->scale[n] = (f32v)v_select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23);
    } else {
        out->scale[n] = v_from_f16(word);
        out->offset[n] = -v_from_f16(word >> 16);
    }
}

LS_FN void ls_unpacked_scales(const uint8_t *groups, int64_t pitch, int n, struct ls_scales *out) {
    const uint8_t *group = groups + (size_t)(n / 2) * sizeof(struct ls_group);
    out->block_scale = (f32v)v_gather(groups + offsetof(struct ls_group, block_scale), pitch);
    out->scale[n] = (f32v)v_gather(group + offsetof(struct ls_group, scale) + (size_t)(n % 2) * sizeof(float), pitch);
    out->factor[n] = ls_signed_bits_at(v_gather(group + offsetof(struct ls_group, factor), pitch), n % 2 * 16, 16);
}

LS_FN void ls_read_scales(int type, const uint8_t *at, int64_t pitch, struct ls_scales *out) {
    i32v words[5] = {{0}};
    if (ls_has_minimums(type)) {
        ls_k_scales(at, pitch, out);
        return;
    }
    if (ls_has_vector_codes(type) && ls_block_elements(type) == LS_K_BLOCK) {
        ls_block_words(type, at, pitch, words, out);
    }
    const int stride = ls_has_halves(type) ? 1 : 2;
    LS_UNROLLED
    for (int n = 0; n < 2 * LS_BLOCK_GROUPS; n += stride) {
        if (!ls_has_vector_codes(type)) {
            ls_unpacked_scales(at, pitch, n, out);
        } else if (ls_block_elements(type) == LS_K_BLOCK) {
            ls_piece_factors(type, words, n, out);
        } else {
            ls_piece_scales(type, at, pitch, n, out);
        }
    }
}

#endif
