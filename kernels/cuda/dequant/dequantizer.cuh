/* What the dequantizers share. They turn weights from their bytes in shared memory into MMA operands in registers: the
 * integers of kernels/numerics/weights.h, times 2^-24. Those are f16's subnormals, so a masked field is a number
 * already, and an f16 multiply rounds its product to an integer.
 *
 * A dequantizer serves one thread for one K fragment, which is 64 consecutive weights of one row. The four threads that
 * share a row in an MMA take the four fragments of a K block, and MMA s takes elements 4s..4s+3 of each:
 *
 *               fragment 0     fragment 1     fragment 2     fragment 3
 *   element   | 0 ....... 63 | 64 ..... 127 | 128 .... 191 | 192 .... 255 |
 *   MMA 0       0  1  2  3     64 65 66 67    128 .. 131     192 .. 195
 *   MMA 1       4  5  6  7     68 69 70 71    132 .. 135     196 .. 199
 *   k index     0  8  1  9     2  10 3  11    4  12 5  13    6  14 7  15
 *
 * It works in four quarters, so that other work can come between them. For q = 0..3 in turn, fetch(q) starts the loads
 * for weights 16q..16q+15, and quarter(q, out) gives those as the thread's share of four MMAs. A share is two registers,
 * which hold its weights (0, 2) and (1, 3), the order in which masking a word yields bytes. After quarter 0, `unit` is
 * what an operand of 1 is worth. A whole warp must call each of these.
 *
 * The formats' byte layouts are described in kernels/numerics/unpack_*.h. */
#ifndef LS_CUDA_DEQUANT_DEQUANTIZER_CUH
#define LS_CUDA_DEQUANT_DEQUANTIZER_CUH

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/numerics/matmul.h"

constexpr int QUARTERS = 4;
constexpr int QUARTER_MMAS = 4;

struct mma_pairs {
    uint32_t even, odd;
};

struct words {
    uint32_t at[4];
};

DEVICE words load_words(const char *aligned) {
    const uint4 all = *reinterpret_cast<const uint4 *>(aligned);
    return {{all.x, all.y, all.z, all.w}};
}

/* Loads COUNT words from an address that is a multiple of ALIGNMENT. If that is below 4, it may read the word after
 * them too. */
template <int COUNT, int ALIGNMENT = 2> struct loose_words {
    uint32_t aligned[COUNT + 1];
    uint32_t shift;

    /* `offset` must be a multiple of 4. */
    METHOD void load(const char *at, int offset = 0) {
        const uint32_t late = shared_address(at) & (4 - ALIGNMENT);
        shift = ALIGNMENT < 4 ? shared_address(at) * 8 : 0;
#pragma unroll
        for (int i = 0; i < COUNT + (ALIGNMENT < 4); i++) {
            aligned[i] = reinterpret_cast<const uint32_t *>(at - late + offset)[i];
        }
    }

    /* Returns word i, shifted right by up to 7 more bits. The bits that enter at the top mean nothing. */
    METHOD uint32_t word(int i, int more = 0) const {
        return ALIGNMENT < 4 ? __funnelshift_r(aligned[i], aligned[i + 1], shift + more) : aligned[i] >> more;
    }

    /* Returns bytes `first` and `first` + 2 of word i, each with its sign in the byte above it. */
    METHOD uint32_t signed_pair(int i, int first) const {
        return permute(aligned[i], aligned[i + 1], 0xA280 + (first + (shift / 8 & 3)) * 0x1111);
    }

    /* Returns, in the low half, the two bytes of word i that the nibbles of `which` name. */
    METHOD uint32_t two_of(int i, uint32_t which) const {
        return permute(aligned[i], ALIGNMENT < 4 ? aligned[i + 1] : 0, which + (shift / 8 & 3) * 0x11);
    }
};

DEVICE uint32_t choose_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
    return (ones & mask) | (zeros & ~mask);
}

DEVICE uint32_t both(uint32_t pair, int half) {
    return __byte_perm(pair, 0, half ? 0x3232 : 0x1010);
}

DEVICE uint32_t half_at(const char *at) {
    return *reinterpret_cast<const uint16_t *>(at);
}

DEVICE uint32_t byte_at(const char *at) {
    return *reinterpret_cast<const uint8_t *>(at);
}

DEVICE uint32_t word_at(const char *at) {
    return *reinterpret_cast<const uint32_t *>(at);
}

constexpr uint32_t BOTH = 0x00010001;
constexpr uint32_t SIGNS = 0x8000 * BOTH;
constexpr uint32_t F16_1024 = 0x6400 * BOTH;

constexpr float OPERAND_STEPS = 0x1p24F; /* in 1 */

/* A pair of the f16 number `numerator` / `divisor`, which must be normal and exact. */
constexpr __host__ __device__ uint32_t f16_pair(int numerator, int divisor = 1) {
    int exponent = 25;
    for (; divisor > 1; divisor /= 2) {
        exponent--;
    }
    for (; numerator < 1024; numerator *= 2) {
        exponent--;
    }
    return ((exponent << 10) + numerator - 1024) * BOTH;
}

DEVICE float float_of_half(uint32_t bits) {
    return ls_from_f16(static_cast<uint16_t>(bits));
}

/* The low `width` bits of each half of the word, less `centre`, as ordinary f16 numbers. */
DEVICE uint32_t numbers_of(uint32_t word, int width, uint32_t centre = 0) {
    return subtract_pairs(mask_and_set(word, ((1U << width) - 1) * BOTH, F16_1024), F16_1024 + centre * BOTH);
}

DEVICE mma_pairs numbers_of_bytes(uint32_t word, uint32_t centre) {
    const uint32_t zero = F16_1024 + centre * BOTH;
    return {subtract_pairs(__byte_perm(word, F16_1024, 0x5250), zero),
            subtract_pairs(__byte_perm(word, F16_1024, 0x5351), zero)};
}

/* The same field of each of the four bytes, as subnormals. It stays at bit `at`, so it is 2^at times too large. */
DEVICE mma_pairs from_fields(uint32_t word, int at, int width) {
    const uint32_t mask = ((1U << width) - 1 << at) * BOTH;
    return {word & mask, word >> 8 & mask};
}

DEVICE mma_pairs from_bytes(uint32_t word) {
    return {word & 0xFF * BOTH, __byte_perm(word, 0, 0x4341)};
}

/* The multiplier for fields that stay at bit `at`. */
DEVICE uint32_t for_fields_at(uint32_t multiplier, int at) {
    return at ? multiply_pairs(multiplier, f16_pair(1, 1 << at)) : multiplier;
}

DEVICE mma_pairs less(mma_pairs codes, uint32_t centre) {
    return {subtract_pairs(codes.even, centre * BOTH), subtract_pairs(codes.odd, centre * BOTH)};
}

DEVICE mma_pairs scaled(mma_pairs q, uint32_t multiplier) {
    return {multiply_pairs(q.even, multiplier), multiply_pairs(q.odd, multiplier)};
}

DEVICE mma_pairs scaled(mma_pairs q, uint32_t multiplier, uint32_t addend) {
    return {multiply_add_pairs(q.even, multiplier, addend), multiply_add_pairs(q.odd, multiplier, addend)};
}

/* The addend that takes `centre` from each code. It saves a subtraction, and is exact if their product is an integer. So
 * codes whose multiplier has a divisor are first moved to where that is their centre. */
DEVICE uint32_t centring(uint32_t multiplier, uint32_t centre) {
    return multiply_pairs(multiplier, centre * BOTH | SIGNS);
}

/* Takes four values in the order of mma_pairs, and returns value q in both halves. */
DEVICE uint32_t of_quarter(mma_pairs four, int q) {
    return both(q % 2 ? four.odd : four.even, q / 2);
}

/* Arranges 16 sign bits, one for each weight of a quarter, as with_signs takes them. */
DEVICE uint32_t sign_lanes(uint32_t word, int half) {
    return __byte_perm(word, word >> 2, half ? 0x7632 : 0x5410);
}

/* `value` for each weight of MMA s, negated where its bit is set. */
DEVICE mma_pairs with_signs(uint32_t value, uint32_t lanes, int s) {
    return {value ^ (lanes << (15 - 4 * s) & SIGNS), value ^ (lanes << (14 - 4 * s) & SIGNS)};
}

/* What a dequantizer is made from. */
struct fragment_source {
    const char *k_block; /* the first byte of the row's K block */
    int fragment;
    const char *codebook;
};

template <int TYPE> struct dequantizer;

#endif
