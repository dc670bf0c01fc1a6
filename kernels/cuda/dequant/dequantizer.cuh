/* Weights from their bytes in shared memory to tensor-core operands in registers: what the decoders share.
 *
 * A decoder serves one thread for one span: 64 consecutive weights of one row. For q = 0..3 in turn, fetch(q) starts
 * the loads for weights 16q..16q+15 and quarter(q, out) gives them as four steps, so that other work can come
 * between. A step is two registers, holding its elements (0, 2) and (1, 3): the order in which masking a word of
 * bytes yields them. Each weight is scale * q - offset in one f16 operation, as on the reference device.
 * The layouts are described in kernels/numerics/unpack_*.h. */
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

/* COUNT words from an address that is a multiple of ALIGNMENT. Below 4 it may touch the word after them. */
template <int COUNT, int ALIGNMENT = 2> struct loose_words {
    uint32_t aligned[COUNT + 1];
    uint32_t shift;

    /* `offset` is a multiple of 4. */
    METHOD void load(const char *at, int offset = 0) {
        const uint32_t late = shared_address(at) & (4 - ALIGNMENT);
        shift = ALIGNMENT < 4 ? shared_address(at) * 8 : 0;
#pragma unroll
        for (int i = 0; i < COUNT + (ALIGNMENT < 4); i++) {
            aligned[i] = reinterpret_cast<const uint32_t *>(at - late + offset)[i];
        }
    }

    /* A word, moved down by up to 7 more bits. What enters at the top means nothing. */
    METHOD uint32_t word(int i, int more = 0) const {
        return ALIGNMENT < 4 ? __funnelshift_r(aligned[i], aligned[i + 1], shift + more) : aligned[i] >> more;
    }

    /* In the low half, the bytes of a word that the two nibbles of `which` name. */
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

/* The fields of `width` bits at these places in the two halves, less `centre`. In f16 bit b of 2^(10 - b) is worth 1,
 * so masking makes a number, and subtracting is exact. */
DEVICE uint32_t pair_of_fields(uint32_t word, int low_at, int high_at, int width, uint32_t centre) {
    const uint32_t ones = 1U << low_at | 0x10000U << high_at;
    const uint32_t base = F16_1024 - (low_at << 10 | high_at << 26);
    return subtract_pairs(mask_and_set(word, ones * ((1U << width) - 1), base), base + centre * ones);
}

/* The same field of each byte. */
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

/* Of four values in the order of a step, value q in both halves. */
DEVICE uint32_t of_quarter(mma_pairs four, int q) {
    return both(q % 2 ? four.odd : four.even, q / 2);
}

/* 16 bits, one for each weight of a quarter, as with_signs wants them. */
DEVICE uint32_t sign_lanes(uint32_t word, int half) {
    return __byte_perm(word, word >> 2, half ? 0x7632 : 0x5410);
}

/* `value` for each weight of step s, negated where its bit is set. */
DEVICE mma_pairs with_signs(uint32_t value, uint32_t lanes, int s) {
    return {value ^ (lanes << (15 - 4 * s) & SIGNS), value ^ (lanes << (14 - 4 * s) & SIGNS)};
}

/* What a decoder is made from. */
struct fragment_source {
    const char *k_block; /* the first byte of the row's chunk */
    int fragment;
    const char *codebook;
};

template <int TYPE> struct dequantizer;

#endif
