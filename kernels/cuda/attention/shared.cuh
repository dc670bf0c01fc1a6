/* What decode and prefill attention both need for masks, and for the limbs of weights and of sums. */
#ifndef LS_CUDA_ATTENTION_SHARED_CUH
#define LS_CUDA_ATTENTION_SHARED_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/attention/cache.cuh"
#include "kernels/cuda/common/lanes.cuh"

constexpr uint32_t HIDDEN_PAIR = LS_F16_MINUS_INFINITY * BOTH; /* of entries in a mask */

/* Looks at 8 entries of a mask. It makes `seen` nonzero if one is not hidden, and `set` if one is not zero. */
DEVICE void scan_mask_vec16(uint4 m, uint32_t &seen, uint32_t &set) {
    seen |= (m.x ^ HIDDEN_PAIR) | (m.y ^ HIDDEN_PAIR) | (m.z ^ HIDDEN_PAIR) | (m.w ^ HIDDEN_PAIR);
    set |= m.x | m.y | m.z | m.w;
}

/* Byte p of word i becomes byte i of word p. */
DEVICE void transpose_bytes(uint32_t (&word)[4]) {
    const uint32_t low[2] = {__byte_perm(word[0], word[1], 0x5140), __byte_perm(word[2], word[3], 0x5140)};
    const uint32_t high[2] = {__byte_perm(word[0], word[1], 0x7362), __byte_perm(word[2], word[3], 0x7362)};
    word[0] = __byte_perm(low[0], low[1], 0x5410);
    word[1] = __byte_perm(low[0], low[1], 0x7632);
    word[2] = __byte_perm(high[0], high[1], 0x5410);
    word[3] = __byte_perm(high[0], high[1], 0x7632);
}

/* Moves the limbs down by one for each 8 that their top has risen. The lowest are dropped. */
DEVICE void lower_limbs(int32_t &d0, int32_t &d1, int32_t &d2, int32_t &d3, uint32_t rise) {
    const bool two = rise & 16, one = rise & 8, all = rise >= 32;
    d0 = two ? d2 : d0, d1 = two ? d3 : d1, d2 = two ? 0 : d2, d3 = two ? 0 : d3;
    d0 = one ? d1 : d0, d1 = one ? d2 : d1, d2 = one ? d3 : d2, d3 = one ? 0 : d3;
    d0 = all ? 0 : d0, d1 = all ? 0 : d1, d2 = all ? 0 : d2, d3 = all ? 0 : d3;
}

/* The byte offset in a stage of limbs, which is the B operand of P.V. It has one strip for each 16 keys:
 *
 *   keys 0..15                                               keys 16..31
 *   | limb 0 of rows 0, 1, ... | limb 1 | limb 2 | limb 3 |  | limb 0 | ...      16 bytes for each row and limb
 *
 * Within those 16 bytes the keys are in the order 2t, 2t + 1, 2t + 8, 2t + 9 for t = 0..3, because that is how both the
 * scores and the transposed values reach thread t. */
template <int ROWS> DEVICE int limb_offset(int row, int limb, int key) {
    return ((key / VEC16 * LS_LIMBS + limb) * ROWS + row) * VEC16;
}

/* The descriptor for 32 keys from `key`, with limb `position` and those above it. */
template <int ROWS> DEVICE uint64_t limbs_from(uint32_t limbs, int position, int key) {
    return strip_descriptor(limbs, limb_offset<ROWS>(0, 0, VEC16)) + limb_offset<ROWS>(0, position, key) / VEC16;
}

#endif
