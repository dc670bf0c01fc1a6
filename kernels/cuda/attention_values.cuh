/* Values as wgmma takes them: transposed, and split into high and low bytes. A warp handles 16 values of 32 keys. */
#ifndef LS_CUDA_ATTENTION_VALUES_CUH
#define LS_CUDA_ATTENTION_VALUES_CUH

#include "kernels/cuda/attention_shared.cuh"

struct value_bytes {
    uint32_t high[4], low[4];
};

/* `panel` is the address of the first of the 32 keys. The warp's values are units `unit` and `unit + 1`. */
DEVICE value_bytes split_values(const char *panel, int unit, const float *factors, int lane) {
    uint32_t pairs[2][4];
    float2 scales[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (i < 2) {
            load_matrices_transposed(pairs[i], shared_address(panel) + panel_offset(0, lane % 16, unit + lane / 16) +
                                                   i * 16 * PANEL_ROW);
        }
        scales[i] = *reinterpret_cast<const float2 *>(factors + i * 8 + lane % 4 * 2);
    }
    value_bytes bytes;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t word[4];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const float2 scale = scales[i / 2 * 2 + n / 2];
            const uint32_t pair = pairs[i / 2][i % 2 * 2 + n / 2];
            word[n] = ls_value_bytes(ls_from_f16(static_cast<uint16_t>(pair >> n % 2 * 16)), n % 2 ? scale.y : scale.x);
        }
        transpose_bytes(word);
        bytes.low[i] = word[0] ^ 0x80808080U;
        bytes.high[i] = word[1];
    }
    return bytes;
}

#endif
