/* The activations of the int8 GEMM. Each is 256 * high + low, with a signed high byte and an unsigned low one. A vec16
 * has the high bytes of eight neighbours, and then their low bytes. A row of an smem tile has two groups of 32. */
#ifndef LS_CUDA_GEMM_BYTE_LIMBS_CUH
#define LS_CUDA_GEMM_BYTE_LIMBS_CUH

#include "kernels/cuda/arch/ptx.cuh"

/* Which vec16 of a row has elements 8 * eight and on. The two groups alternate, so that two tokens' vec16s of one group
 * fall in different banks. */
DEVICE int byte_limbs_vec16(int eight) {
    return eight % 4 * 2 + eight / 4;
}

/* Takes eight integers as pairs of f16, in the order (0, 2), (1, 3), (4, 6), (5, 7). */
DEVICE uint4 byte_limbs_of(uint4 pairs) {
    const auto shorts = [](uint32_t pair) {
        const auto rounded = [](uint32_t half) {
            return ls_bits(ls_from_f16(static_cast<uint16_t>(half)) + LS_ROUNDER);
        };
        return __byte_perm(rounded(pair), rounded(pair >> 16), 0x5410);
    };
    const uint4 all = {shorts(pairs.x), shorts(pairs.y), shorts(pairs.z), shorts(pairs.w)};
    return {__byte_perm(all.x, all.y, 0x7351), __byte_perm(all.z, all.w, 0x7351), __byte_perm(all.x, all.y, 0x6240),
            __byte_perm(all.z, all.w, 0x6240)};
}

#endif
