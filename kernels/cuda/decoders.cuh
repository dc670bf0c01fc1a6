/* Weights from their bytes in shared memory to tensor-core operands in registers.
 *
 * A decoder serves one thread for one span: 64 consecutive weights of one row. It is made from the first byte of
 * the row's chunk and the span's number. For q = 0..3 in turn, fetch(q) starts the loads for weights 16q..16q+15
 * and quarter(q, out) gives them as four steps, so that other work can come between. A step is two registers,
 * holding its elements (0, 2) and (1, 3): the order in which masking a word of bytes yields them.
 * Each weight is scale * q - offset in one f16 operation, as on the reference device. */
#ifndef LS_CUDA_DECODERS_CUH
#define LS_CUDA_DECODERS_CUH

#include "kernels/cuda/ptx.cuh"
#include "kernels/numerics/matmul.h"

constexpr int QUARTERS = 4;
constexpr int QUARTER_STEPS = 4;

struct step_pairs {
    uint32_t even, odd;
};

struct words {
    uint32_t at[4];
};

DEVICE words load_words(const char *aligned) {
    const uint4 all = *reinterpret_cast<const uint4 *>(aligned);
    return {{all.x, all.y, all.z, all.w}};
}

/* COUNT words from an address that is only even. It may touch the 4 bytes after them. */
template <int COUNT> struct even_words {
    uint32_t aligned[COUNT + 1];
    uint32_t shift;

    /* `offset` is a multiple of 4. */
    METHOD void load(const char *at, int offset = 0) {
        shift = shared_address(at) * 8;
#pragma unroll
        for (int i = 0; i <= COUNT; i++) {
            aligned[i] = reinterpret_cast<const uint32_t *>(at - (shared_address(at) & 2) + offset)[i];
        }
    }

    /* A word, moved down by up to 4 more bits. */
    METHOD uint32_t word(int i, int more = 0) const {
        return __funnelshift_r(aligned[i], aligned[i + 1], shift + more);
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

/* In f16, 1024 + n is 0x6400 | n, and 64 + n is 0x5400 | n << 4. Subtracting is exact. */
constexpr uint32_t BOTH = 0x00010001;
constexpr uint32_t F16_1024 = 0x6400 * BOTH;
constexpr uint32_t F16_64 = 0x5400 * BOTH;

DEVICE step_pairs from_nibbles(uint32_t word, bool high, uint32_t centre) {
    const uint32_t mask = (high ? 0xF0 : 0x0F) * BOTH;
    const uint32_t base = high ? F16_64 : F16_1024;
    const uint32_t zero = base + (high ? centre << 4 : centre) * BOTH;
    return {subtract_pairs(mask_and_set(word, mask, base), zero),
            subtract_pairs(mask_and_set(word >> 8, mask, base), zero)};
}

DEVICE step_pairs from_bytes(uint32_t word, uint32_t centre) {
    const uint32_t zero = F16_1024 + centre * BOTH;
    return {subtract_pairs(__byte_perm(word, F16_1024, 0x5250), zero),
            subtract_pairs(__byte_perm(word, F16_1024, 0x5351), zero)};
}

DEVICE step_pairs scaled(step_pairs q, uint32_t scale) {
    return {multiply_pairs(q.even, scale), multiply_pairs(q.odd, scale)};
}

DEVICE step_pairs scaled(step_pairs q, uint32_t scale, uint32_t addend) {
    return {multiply_add_pairs(q.even, scale, addend), multiply_add_pairs(q.odd, scale, addend)};
}

template <int TYPE> struct decoder;

template <int TYPE> struct chunk_format {
#define LS_ELEMENTS_OF(name) TYPE == LS_##name ? LS_##name##_ELEMENTS:
#define LS_BYTES_OF(name) TYPE == LS_##name ? LS_##name##_BYTES:
    static constexpr int ELEMENTS = LS_MATMUL_TYPES(LS_ELEMENTS_OF) 0; /* of a block */
    static constexpr int BLOCK_BYTES = LS_MATMUL_TYPES(LS_BYTES_OF) 0;
#undef LS_ELEMENTS_OF
#undef LS_BYTES_OF
    static constexpr int BYTES = LS_CHUNK / ELEMENTS * BLOCK_BYTES;
    static constexpr bool IS_ALIGNED = ELEMENTS == 1 || BLOCK_BYTES % 16 == 0;
    /* Otherwise a chunk starts up to 14 bytes into its first unit of 16. */
    static constexpr int UNITS = IS_ALIGNED ? BYTES / 16 : (14 + BYTES + 15) / 16;
};

/* Bytes of shared memory for so many chunks of a row: room for even_words to read on, and an odd number of units,
 * which spreads the rows over the banks. */
template <int TYPE> constexpr __host__ __device__ int row_pitch(int chunks) {
    const int bytes = chunks * chunk_format<TYPE>::BYTES + (chunk_format<TYPE>::IS_ALIGNED ? 0 : 14 + 4);
    return ((bytes + 15) / 16 | 1) * 16;
}

template <> struct decoder<LS_F16> {
    const char *bytes;
    words pairs[2];

    METHOD decoder(const char *chunk, int span) : bytes(chunk + span * LS_SPAN * 2) {}

    METHOD void fetch(int q) {
        pairs[0] = load_words(bytes + q * 32);
        pairs[1] = load_words(bytes + q * 32 + 16);
    }

    METHOD void quarter(int, step_pairs (&out)[QUARTER_STEPS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const uint32_t *step = pairs[s / 2].at + s % 2 * 2;
            out[s] = {__byte_perm(step[0], step[1], 0x5410), __byte_perm(step[0], step[1], 0x7632)};
        }
    }
};

template <> struct decoder<LS_BF16> : decoder<LS_F16> { using decoder<LS_F16>::decoder; };

/* A span is two blocks, each a scale and then WORDS words. They serve two quarters, or one each if IN_HALVES. */
template <int BYTES, int WORDS, bool IN_HALVES> struct block_pair {
    const char *blocks;
    even_words<WORDS> bytes;
    uint32_t scale;

    METHOD block_pair(const char *chunk, int span) : blocks(chunk + span * 2 * BYTES) {}

    METHOD void fetch(int q) {
        if (q % 2 == 0) {
            scale = half_at(blocks + q / 2 * BYTES);
        }
        if (q % 2 == 0 || IN_HALVES) {
            bytes.load(blocks + q / 2 * BYTES + 2, q % 2 * WORDS * 4);
        }
    }
};

template <> struct decoder<LS_Q4_0> : block_pair<LS_Q4_0_BYTES, 4, false> {
    using block_pair::block_pair;

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            out[s] = scaled(from_nibbles(bytes.word(s), q % 2, 8), both(scale, 0));
        }
    }
};

/* Moves 4 bits to bit 4 of each of 4 bytes. */
DEVICE uint32_t spread_fifth_bits(uint32_t bits) {
    return (bits & 15) * 0x02040810U & 0x10101010U;
}

template <> struct decoder<LS_Q5_0> : block_pair<LS_Q5_0_BYTES, 5, false> {
    using block_pair::block_pair;

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const uint32_t high = spread_fifth_bits(bytes.word(0) >> (q % 2 * 16 + s * 4));
            out[s] = scaled(from_bytes(mask_and_set(bytes.word(1 + s, q % 2 * 4), 0x0F0F0F0F, high), 16),
                            both(scale, 0));
        }
    }
};

template <> struct decoder<LS_Q8_0> : block_pair<LS_Q8_0_BYTES, 4, true> {
    using block_pair::block_pair;

    METHOD void quarter(int, step_pairs (&out)[QUARTER_STEPS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            out[s] = scaled(from_bytes(bytes.word(s) ^ 0x80808080U, 128), both(scale, 0));
        }
    }
};

/* What Q4_K and Q5_K share. A span is two groups, in the low and the high nibbles of 32 bytes. */
struct k_block {
    const char *block;
    int span;
    words head;
    uint32_t scales, addends; /* one group in each half */

    METHOD k_block(const char *chunk, int number) : block(chunk), span(number) {}

    METHOD void unpack_head() {
        const uint32_t spread =
            span % 2 ? 0x4342 : 0x4140; /* the span's two bytes of a word, one to each half */
        const uint32_t first = __byte_perm(head.at[1], 0, spread);
        const uint32_t second = __byte_perm(head.at[2], 0, spread);
        const uint32_t third = __byte_perm(head.at[3], 0, spread);
        /* Spans 0 and 1 have their 6 bits in one place, the others in two. */
        const uint32_t from_third = span < 2 ? 0 : 0x0F * BOTH;
        const int shift = span & 2;
        const uint32_t scale = choose_bits(from_third, third, first >> shift);
        const uint32_t minimum = choose_bits(from_third, third >> 4, second >> shift);
        scales = multiply_pairs(subtract_pairs(mask_and_set(scale, 63 * BOTH, F16_1024), F16_1024),
                                both(head.at[0], 0));
        addends = multiply_pairs(subtract_pairs(F16_1024, mask_and_set(minimum, 63 * BOTH, F16_1024)),
                                 both(head.at[0], 1));
    }
};

template <> struct decoder<LS_Q4_K> : k_block {
    using k_block::k_block;
    words nibbles[2];

    METHOD void fetch(int q) {
        if (q == 0) {
            head = load_words(block);
        }
        if (q < 2) {
            nibbles[q] = load_words(block + 16 + span * 32 + q * 16);
        }
    }

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q == 0) {
            unpack_head();
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            out[s] = scaled(from_nibbles(nibbles[q % 2].at[s], q / 2, 0), both(scales, q / 2),
                            both(addends, q / 2));
        }
    }
};

template <> struct decoder<LS_Q5_K> : k_block {
    using k_block::k_block;
    words nibbles, fifth;

    METHOD void fetch(int q) {
        if (q == 0) {
            head = load_words(block);
        }
        nibbles = load_words(block + 48 + span * 32 + q % 2 * 16);
        fifth = load_words(block + 16 + q % 2 * 16);
    }

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q == 0) {
            unpack_head();
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            /* Rotating takes the group's bit of each byte to bit 4, from either side. */
            const uint32_t high =
                __funnelshift_r(fifth.at[s], fifth.at[s], 2 * span + q / 2 - 4) & 0x10101010U;
            out[s] = scaled(from_bytes(mask_and_set(nibbles.at[s] >> q / 2 * 4, 0x0F0F0F0F, high), 0),
                            both(scales, q / 2), both(addends, q / 2));
        }
    }
};

template <> struct decoder<LS_Q6_K> {
    const char *block;
    int span;
    even_words<4> low, high;
    even_words<1> factors;
    uint32_t scale;
    step_pairs scales; /* of quarters (0, 2) and (1, 3) */
    words tops[2];     /* high bits: of quarters 0 and 1 in bits 0..1 of each byte, of 2 and 3 in bits 2..3 */

    METHOD decoder(const char *chunk, int number) : block(chunk), span(number) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            factors.load(block, 192 + span * 4);
            scale = half_at(block + 208);
        }
        low.load(block, span / 2 * 64 + q * 16);
        if (q < 2) {
            high.load(block, 128 + span / 2 * 32 + q * 16);
        }
    }

    /* The shift that realigns a word also brings the span's half of each byte down. */
    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q == 0) {
            scales = scaled(from_bytes(factors.word(0) ^ 0x80808080U, 128), both(scale, 0));
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            if (q < 2) {
                tops[q].at[s] = high.word(s, span % 2 * 4);
            }
            const uint32_t top = tops[q % 2].at[s] << (q < 2 ? 4 : 2) & 0x30303030U;
            out[s] = scaled(from_bytes(mask_and_set(low.word(s, span % 2 * 4), 0x0F0F0F0F, top), 32),
                            both(q % 2 ? scales.odd : scales.even, q / 2));
        }
    }
};

#endif
