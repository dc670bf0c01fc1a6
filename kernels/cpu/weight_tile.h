/* Dequantizes one K block of LS_LANES weight rows into operands, in the order of the MMAs. The rows' words are
 * transposed first, so that all the arithmetic runs across the lanes. */
#ifndef LS_CPU_WEIGHT_TILE_H
#define LS_CPU_WEIGHT_TILE_H

#include "kernels/cpu/operands.h"
#include "kernels/cpu/tensor_core.h"

enum { LS_QUAD = LS_MMA_K / (LS_K_BLOCK / LS_K_FRAGMENT) };

/* Where element k of a quantized K block goes: 16 times the number of its MMA, plus its k index within that.
 * kernels/numerics/matmul.h draws this. */
LS_FN int ls_mma_order(int k) {
    return k % LS_K_FRAGMENT / LS_QUAD * LS_MMA_K + k % 2 * (LS_MMA_K / 2) + k / LS_K_FRAGMENT * 2 + k % LS_QUAD / 2;
}

LS_FN void ls_dequantize_halves(bool bf16, const char *const rows[LS_LANES], int first, int count,
                                struct ls_lanes *restrict operands) {
    for (int k = 0; k < count; k += 2) {
        uint32_t pairs[LS_LANES];
        for (int lane = 0; lane < LS_LANES; lane++) {
            memcpy(&pairs[lane], (const uint16_t *)rows[lane] + first + k, sizeof pairs[lane]);
        }
        for (int i = 0; i < 2; i++) {
#pragma omp simd
            for (int lane = 0; lane < LS_LANES; lane++) {
                const uint32_t bits = pairs[lane] >> 16 * i & 0xFFFF;
                operands[k + i].value[lane] = bf16 ? ls_from_bits(bits << 16) : ls_from_f16((uint16_t)bits);
            }
        }
    }
}

/* Dequantizes half a group of each row. Its first element is element k of the K block. */
LS_FN void ls_dequantize_sixteen(const struct ls_group groups[LS_LANES], int half, int k,
                                 struct ls_lanes *restrict operands) {
    float scales[LS_LANES];
    float offsets[LS_LANES];
    uint32_t any_offset = 0;
    for (int lane = 0; lane < LS_LANES; lane++) {
        scales[lane] = groups[lane].scale[half];
        offsets[lane] = groups[lane].offset[half];
    }
#pragma omp simd reduction(| : any_offset)
    for (int lane = 0; lane < LS_LANES; lane++) {
        scales[lane] = ls_round_to_f16(scales[lane]);
        offsets[lane] = ls_round_to_f16(offsets[lane]);
        any_offset |= ls_magnitude_bits(offsets[lane]);
    }
    for (int quad = 0; quad < LS_GROUP / 2; quad += LS_QUAD) {
        struct ls_lanes *to = operands + ls_mma_order(k + quad);
        uint32_t words[LS_LANES];
        for (int lane = 0; lane < LS_LANES; lane++) {
            memcpy(&words[lane], &groups[lane].q[half * 16 + quad], sizeof words[lane]);
        }
        for (int i = 0; i < LS_QUAD && !any_offset; i++) {
#pragma omp simd
            for (int lane = 0; lane < LS_LANES; lane++) {
                to[ls_mma_order(i)].value[lane] =
                    ls_scaled_to_f16(scales[lane], (int32_t)(words[lane] << (24 - 8 * i)) >> 24);
            }
        }
        for (int i = 0; i < LS_QUAD && any_offset; i++) {
#pragma omp simd
            for (int lane = 0; lane < LS_LANES; lane++) {
                to[ls_mma_order(i)].value[lane] =
                    ls_shifted_to_f16(scales[lane], (int32_t)(words[lane] << (24 - 8 * i)) >> 24, offsets[lane]);
            }
        }
    }
}

LS_FN void ls_dequantize_blocks(int type, const int8_t *codebooks, const char *const rows[LS_LANES], int first,
                                int count, struct ls_lanes *restrict operands) {
    for (int k = 0; k < count; k += LS_GROUP) {
        struct ls_group groups[LS_LANES];
        for (int lane = 0; lane < LS_LANES; lane++) {
            ls_unpack(type, codebooks, rows[lane], (first + k) / LS_GROUP, &groups[lane]);
        }
        for (int half = 0; half < 2; half++) {
            ls_dequantize_sixteen(groups, half, k + half * 16, operands);
        }
    }
}

#endif
