/* Weights from their bytes in shared memory to tensor-core operands in registers.
 *
 * A decoder serves one thread for one span: 64 consecutive weights of one row. It is made from the first byte
 * of the row's chunk and the span's number, and quarter(q, out) gives weights 16q..16q+15 as four steps. A
 * step is two registers, holding its elements (0, 2) and (1, 3): the order in which masking a word of bytes
 * yields them. Each weight is scale * q - offset in one f16 operation, as on the reference device. */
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

/* Reads words from an address that is only even. It may touch the 4 bytes after them. */
struct even_bytes {
    const uint32_t *aligned;
    uint32_t shift;

    METHOD explicit even_bytes(const char *at)
        : aligned(reinterpret_cast<const uint32_t *>(at - (shared_address(at) & 2))),
          shift(shared_address(at) * 8) {}

    METHOD uint32_t word(int i) const {
        return __funnelshift_r(aligned[i], aligned[i + 1], shift);
    }

    METHOD words four(int first) const {
        return {{word(first), word(first + 1), word(first + 2), word(first + 3)}};
    }
};

DEVICE uint32_t both(uint32_t pair, int half) {
    return __byte_perm(pair, 0, half ? 0x3232 : 0x1010);
}

DEVICE uint32_t scale_at(const char *at) {
    return both(*reinterpret_cast<const uint16_t *>(at), 0);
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

/* Bytes of shared memory for so many chunks of a row: room for even_bytes to read on, and an odd number of
 * units, which spreads the rows over the banks. */
template <int TYPE> constexpr __host__ __device__ int row_pitch(int chunks) {
    const int bytes = chunks * chunk_format<TYPE>::BYTES + (chunk_format<TYPE>::IS_ALIGNED ? 0 : 14 + 4);
    return ((bytes + 15) / 16 | 1) * 16;
}

template <> struct decoder<LS_F16> {
    const char *bytes;

    METHOD decoder(const char *chunk, int span) : bytes(chunk + span * LS_SPAN * 2) {}

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        const words pairs[2] = {load_words(bytes + q * 32), load_words(bytes + q * 32 + 16)};
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const uint32_t *step = pairs[s / 2].at + s % 2 * 2;
            out[s] = {__byte_perm(step[0], step[1], 0x5410), __byte_perm(step[0], step[1], 0x7632)};
        }
    }
};

template <> struct decoder<LS_BF16> : decoder<LS_F16> { using decoder<LS_F16>::decoder; };

template <> struct decoder<LS_Q4_0> {
    const char *blocks;
    words nibbles;
    uint32_t scale;

    METHOD decoder(const char *chunk, int span) : blocks(chunk + span * 2 * LS_Q4_0_BYTES) {}

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q % 2 == 0) {
            scale = scale_at(blocks + q / 2 * LS_Q4_0_BYTES);
            nibbles = even_bytes(blocks + q / 2 * LS_Q4_0_BYTES + 2).four(0);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            out[s] = scaled(from_nibbles(nibbles.at[s], q % 2, 8), scale);
        }
    }
};

/* Moves 4 bits to bit 4 of each of 4 bytes. */
DEVICE uint32_t spread_fifth_bits(uint32_t bits) {
    return (bits & 15) * 0x02040810U & 0x10101010U;
}

template <> struct decoder<LS_Q5_0> {
    const char *blocks;
    words nibbles;
    uint32_t scale, fifth;

    METHOD decoder(const char *chunk, int span) : blocks(chunk + span * 2 * LS_Q5_0_BYTES) {}

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q % 2 == 0) {
            const even_bytes bytes(blocks + q / 2 * LS_Q5_0_BYTES + 2);
            scale = scale_at(blocks + q / 2 * LS_Q5_0_BYTES);
            fifth = bytes.word(0);
            nibbles = bytes.four(1);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const uint32_t high = spread_fifth_bits(fifth >> (q % 2 * 16 + s * 4));
            out[s] =
                scaled(from_bytes(mask_and_set(nibbles.at[s] >> q % 2 * 4, 0x0F0F0F0F, high), 16), scale);
        }
    }
};

template <> struct decoder<LS_Q8_0> {
    const char *blocks;
    uint32_t scale;

    METHOD decoder(const char *chunk, int span) : blocks(chunk + span * 2 * LS_Q8_0_BYTES) {}

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q % 2 == 0) {
            scale = scale_at(blocks + q / 2 * LS_Q8_0_BYTES);
        }
        const words bytes = even_bytes(blocks + q / 2 * LS_Q8_0_BYTES + 2).four(q % 2 * 4);
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            out[s] = scaled(from_bytes(bytes.at[s] ^ 0x80808080U, 128), scale);
        }
    }
};

/* The scales and the negated offsets of a span's two groups in Q4_K and Q5_K, one group in each half. */
struct k_factors {
    uint32_t scales, addends;

    METHOD k_factors(const char *block, int span) {
        const words head = load_words(block);
        const uint32_t spread =
            span % 2 ? 0x4342 : 0x4140; /* the span's two bytes of a word, one to each half */
        const uint32_t first = __byte_perm(head.at[1], 0, spread);
        const uint32_t second = __byte_perm(head.at[2], 0, spread);
        const uint32_t third = __byte_perm(head.at[3], 0, spread);
        const uint32_t scale = span < 2 ? first : mask_and_set(third, 0x0F * BOTH, first >> 2 & 0x30 * BOTH);
        const uint32_t minimum =
            span < 2 ? second : mask_and_set(third >> 4, 0x0F * BOTH, second >> 2 & 0x30 * BOTH);
        scales = multiply_pairs(subtract_pairs(mask_and_set(scale, 63 * BOTH, F16_1024), F16_1024),
                                both(head.at[0], 0));
        addends = multiply_pairs(subtract_pairs(F16_1024, mask_and_set(minimum, 63 * BOTH, F16_1024)),
                                 both(head.at[0], 1));
    }
};

template <> struct decoder<LS_Q4_K> {
    k_factors factors;
    words nibbles[2];

    METHOD decoder(const char *block, int span)
        : factors(block, span), nibbles{load_words(block + 16 + span * 32),
                                        load_words(block + 32 + span * 32)} {}

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            out[s] = scaled(from_nibbles(nibbles[q % 2].at[s], q / 2, 0), both(factors.scales, q / 2),
                            both(factors.addends, q / 2));
        }
    }
};

/* Rotating moves any bit of each byte to a given place in it; what spills over is masked off. */
DEVICE uint32_t rotate_right(uint32_t word, int bits) {
    return __funnelshift_r(word, word, bits);
}

template <> struct decoder<LS_Q5_K> {
    k_factors factors;
    const char *block;
    int span;

    METHOD decoder(const char *chunk, int number) : factors(chunk, number), block(chunk), span(number) {}

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        const words fifth = load_words(block + 16 + q % 2 * 16);
        const words nibbles = load_words(block + 48 + span * 32 + q % 2 * 16);
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const uint32_t high = rotate_right(fifth.at[s], 2 * span + q / 2 - 4) & 0x10101010U;
            out[s] = scaled(from_bytes(mask_and_set(nibbles.at[s] >> q / 2 * 4, 0x0F0F0F0F, high), 0),
                            both(factors.scales, q / 2), both(factors.addends, q / 2));
        }
    }
};

template <> struct decoder<LS_Q6_K> {
    even_bytes low, high;
    step_pairs scales; /* of quarters (0, 2) and (1, 3) */
    words pairs[2];    /* high bits: of quarters 0 and 1 in bits 0..1 of each byte, of 2 and 3 in bits 2..3 */

    /* The shift that realigns a word also brings the span's half of each byte down. */
    METHOD decoder(const char *block, int span)
        : low(block + span / 2 * 64), high(block + 128 + span / 2 * 32) {
        const uint32_t factors = even_bytes(block + 192 + span * 4).word(0);
        scales = scaled(from_bytes(factors ^ 0x80808080U, 128), scale_at(block + 208));
        low.shift += span % 2 * 4;
        high.shift += span % 2 * 4;
    }

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        const words nibbles = low.four(q * 4);
        if (q < 2) {
            pairs[q] = high.four(q * 4);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const uint32_t top = pairs[q % 2].at[s] << (q < 2 ? 4 : 2) & 0x30303030U;
            out[s] = scaled(from_bytes(mask_and_set(nibbles.at[s], 0x0F0F0F0F, top), 32),
                            both(q % 2 ? scales.odd : scales.even, q / 2));
        }
    }
};

#endif
