/* Converts the elements of a KV cache's cell to f16, eight to a vec16. Each is rounded once, as a weight is. */
#ifndef LS_CUDA_ATTENTION_CELL_CUH
#define LS_CUDA_ATTENTION_CELL_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/dequant/legacy.cuh"

constexpr int VEC16_ELEMENTS = VEC16 / 2;
constexpr int SMEM_TILE_VEC16S = SMEM_TILE_ROW / VEC16;

/* The vec16s of a cell. An MMA reads 16 elements, so a cell is padded with zeros to a multiple of that. */
DEVICE int vec16s_of(int size) {
    return (size + LS_MMA_K - 1) / LS_MMA_K * 2;
}

DEVICE uint4 pack_vec16(const float (&x)[VEC16_ELEMENTS]) {
    return {pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7])};
}

/* Converts one vec16 of a cell that holds `size` floats. */
template <int TYPE> DEVICE uint4 convert_vec16(const char *cell, int vec16, int size) {
    float x[VEC16_ELEMENTS];
#pragma unroll
    for (int i = 0; i < VEC16_ELEMENTS; i++) {
        const int at = vec16 * VEC16_ELEMENTS + i;
        x[i] = at < size ? ls_load_float(TYPE, cell + at * ls_block_bytes(TYPE)) : 0.0F;
    }
    return pack_vec16(x);
}

/* A quantized block: a scale, perhaps a minimum, perhaps 32 fifth bits, then 16 bytes of nibbles or 32 bytes. */
template <int TYPE> struct cell_format {
    static constexpr bool HAS_MINIMUM = TYPE == LS_Q4_1 || TYPE == LS_Q5_1;
    static constexpr bool HAS_FIFTH = TYPE == LS_Q5_0 || TYPE == LS_Q5_1;
    static constexpr int HEADER = HAS_MINIMUM ? 4 : 2;
    static constexpr uint32_t ZERO = F16_1024 + (TYPE == LS_Q8_0 ? 128 : HAS_MINIMUM ? 0 : HAS_FIFTH ? 16 : 8) * BOTH;

    uint32_t scale, minimum;

    METHOD cell_format(const char *block)
        : scale(both(half_at(block), 0)), minimum(HAS_MINIMUM ? both(half_at(block + 2), 0) : 0) {}

    /* Dequantizes two of the four elements whose codes are the bytes of `codes`, or the low nibbles of those. */
    METHOD uint32_t pair(uint32_t codes, uint32_t fifth_bits, int half) const {
        const uint32_t fifth = HAS_FIFTH ? spread_fifth_bits(fifth_bits) : 0;
        const uint32_t four = TYPE == LS_Q8_0 ? codes ^ 0x80808080U : (codes & 0x0F0F0F0F) | fifth;
        const uint32_t q = subtract_pairs(__byte_perm(four, F16_1024, half ? 0x5352 : 0x5150), ZERO);
        return HAS_MINIMUM ? multiply_add_pairs(q, scale, minimum) : multiply_pairs(q, scale);
    }
};

#endif
