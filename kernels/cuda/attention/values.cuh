/* Prepares values for the integer P.V: they are scaled key by key, transposed, and split into high and low bytes. */
#ifndef LS_CUDA_ATTENTION_VALUES_CUH
#define LS_CUDA_ATTENTION_VALUES_CUH

#include "kernels/cuda/attention/shared.cuh"

struct value_bytes {
    uint32_t high[4], low[4];
};

/* A thread's share of 16 keys by 16 values. `smem_tile` points at the first key, and the values start at `vec16`. */
struct value_square {
    uint32_t pairs[4];

    METHOD void load(const char *smem_tile, int vec16, int lane) {
        ldmatrix_trans(pairs, shared_address(smem_tile) + smem_tile_offset(0, lane % 16, vec16 + lane / 16));
    }

    /* Gives two words of high bytes and two of low: one for the first 8 values, and one for the others. */
    METHOD void split(const float2 (&scales)[2], uint32_t *high, uint32_t *low) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t word[4];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const float value = f16_of_pair(pairs[i * 2 + n / 2], n % 2);
                word[n] = ls_value_bytes(value, n % 2 ? scales[n / 2].y : scales[n / 2].x);
            }
            transpose_bytes(word);
            low[i] = word[0] ^ 0x80808080U;
            high[i] = word[1];
        }
    }
};

DEVICE void load_scales(const float *factors, int lane, float2 (&scales)[2]) {
    scales[0] = *reinterpret_cast<const float2 *>(factors + lane % 4 * 2);
    scales[1] = *reinterpret_cast<const float2 *>(factors + lane % 4 * 2 + 8);
}

/* Makes a warp's A operands, for 16 values of 32 keys. With one strip of 16 keys, the rest are zeros. */
template <int STRIPS>
DEVICE value_bytes split_values(const char *smem_tile, int vec16, const float *factors, int lane) {
    value_square squares[STRIPS];
    float2 scales[STRIPS][2];
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
        squares[i].load(smem_tile + i * 16 * SMEM_TILE_ROW, vec16, lane);
        load_scales(factors + i * 16, lane, scales[i]);
    }
    value_bytes bytes = {};
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
        squares[i].split(scales[i], bytes.high + 2 * i, bytes.low + 2 * i);
    }
    return bytes;
}

#endif
