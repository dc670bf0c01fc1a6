/* The activations of the int8 GEMM. Each is 128 * high + low, with a signed high byte and an unsigned low one. The low
 * byte of a negative activation is at least 128, and that of any other is less, so high + low is an unsigned byte too.
 * A vec16 has the high bytes of eight neighbours, and then their low bytes. A row of an smem tile has two groups of 32. */
#ifndef LS_CUDA_GEMM_BYTE_LIMBS_CUH
#define LS_CUDA_GEMM_BYTE_LIMBS_CUH

#include "kernels/cuda/arch/ptx.cuh"

constexpr int LIMB_BITS = 7;
constexpr uint32_t BYTE_SIGNS = 0x80808080U;

/* Which vec16 of a row has elements 8 * eight and on. The two groups alternate, so that two tokens' vec16s of one group
 * fall in different banks. */
DEVICE int byte_limbs_vec16(int eight) {
    return eight % 4 * 2 + eight / 4;
}

/* Takes four integers as the pairs of f16 (0, 2) and (1, 3). Returns their high bytes, and their low ones. */
DEVICE uint2 byte_limbs_of(uint32_t even, uint32_t odd) {
    const auto shorts = [](uint32_t pair) {
        const auto rounded = [](uint32_t half) {
            return ls_bits(ls_from_f16(static_cast<uint16_t>(half)) + LS_ROUNDER);
        };
        return __byte_perm(rounded(pair), rounded(pair >> 16), 0x5410);
    };
    const uint32_t floors = __byte_perm(shorts(even) << (8 - LIMB_BITS), shorts(odd) << (8 - LIMB_BITS), 0x7351);
    const uint32_t signs = floors & BYTE_SIGNS;
    return {floors - (signs >> 7), (__byte_perm(shorts(even), shorts(odd), 0x6240) & ~BYTE_SIGNS) | signs};
}

/* Takes eight integers as pairs of f16, in the order (0, 2), (1, 3), (4, 6), (5, 7). */
DEVICE uint4 byte_limbs_of(uint4 pairs) {
    const uint2 first = byte_limbs_of(pairs.x, pairs.y);
    const uint2 second = byte_limbs_of(pairs.z, pairs.w);
    return {first.x, second.x, first.y, second.y};
}

/* high + low, for four activations. The top bits of the two are equal, and worth -128 and 128. */
DEVICE uint32_t sums_of_limbs(uint32_t high, uint32_t low) {
    return (high & ~BYTE_SIGNS) + (low & ~BYTE_SIGNS);
}

#endif
