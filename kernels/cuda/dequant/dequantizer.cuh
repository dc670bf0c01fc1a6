/* What the dequantizers share. They turn weights from their bytes in shared memory into MMA operands in registers.
 *
 * A dequantizer serves one thread for one K fragment: 64 consecutive weights of one row (kernels/numerics/matmul.h
 * draws it). It works in four quarters, so that other work can come between them. For q = 0..3 in turn, fetch(q)
 * starts the loads for weights 16q..16q+15, and quarter(q, out) gives those as the thread's share of four MMAs.
 * A share is two registers, which hold its weights (0, 2) and (1, 3), the order in which masking a word yields bytes.
 *
 * Each weight is scale * q - offset in one f16 operation, as on the reference device. The formats' byte layouts are
 * described in kernels/numerics/unpack_*.h. */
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

/* Takes a field of `width` bits from each half of the word, at these bit positions, and returns both as f16 less
 * `centre`. In the f16 number 2^(10 - b), bit b is worth 1. So setting that exponent turns a field into a number, and
 * the subtraction is exact. */
DEVICE uint32_t pair_of_fields(uint32_t word, int low_at, int high_at, int width, uint32_t centre) {
    const uint32_t ones = 1U << low_at | 0x10000U << high_at;
    const uint32_t base = F16_1024 - (low_at << 10 | high_at << 26);
    return subtract_pairs(mask_and_set(word, ones * ((1U << width) - 1), base), base + centre * ones);
}

/* Converts the same field of each of the four bytes. */
DEVICE mma_pairs from_fields(uint32_t word, int at, int width, uint32_t centre) {
    return {pair_of_fields(word, at, at, width, centre), pair_of_fields(word >> 8, at, at, width, centre)};
}

DEVICE mma_pairs from_nibbles(uint32_t word, bool high, uint32_t centre) {
    return from_fields(word, high ? 4 : 0, 4, centre);
}

DEVICE mma_pairs from_bytes(uint32_t word, uint32_t centre) {
    const uint32_t zero = F16_1024 + centre * BOTH;
    return {subtract_pairs(__byte_perm(word, F16_1024, 0x5250), zero),
            subtract_pairs(__byte_perm(word, F16_1024, 0x5351), zero)};
}

DEVICE mma_pairs scaled(mma_pairs q, uint32_t scale) {
    return {multiply_pairs(q.even, scale), multiply_pairs(q.odd, scale)};
}

DEVICE mma_pairs scaled(mma_pairs q, uint32_t scale, uint32_t addend) {
    return {multiply_add_pairs(q.even, scale, addend), multiply_add_pairs(q.odd, scale, addend)};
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
