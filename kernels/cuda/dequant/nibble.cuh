/* Dequantizers of the formats whose 16 values are not evenly spaced: indices into a codebook, or 4-bit floats. */
#ifndef LS_CUDA_DEQUANT_NIBBLE_CUH
#define LS_CUDA_DEQUANT_NIBBLE_CUH

#include "kernels/cuda/dequant/rules.cuh"

/* A K fragment is two groups of 16 bytes, each with one scale. The codebook's first half is negative and its second is
 * not. Each half is kept in registers as bytes under 128, so that a permute gives zero for a nibble of the other. */
template <int ALIGNMENT> struct nibble_groups {
    fragment_source from;
    words codebook; /* -1 - entry for the first half, and entry + 1 for the second */
    loose_words<4, ALIGNMENT> bytes;
    mma_pairs found[QUARTER_MMAS]; /* `even` has the entries of bytes 0 and 2, as low, high, low, high */

    METHOD nibble_groups(fragment_source source) : from(source) {}

    METHOD void fetch_group(int q, const char *nibbles) {
        if (q == 0) {
            const words entries = load_words(from.codebook);
            codebook = {{~entries.at[0], ~entries.at[1], entries.at[2] + 0x01010101, entries.at[3] + 0x01010101}};
        }
        if (q % 2 == 0) {
            bytes.load(nibbles);
        }
    }

    /* The entries, plus 128, of the four nibbles in two bytes of word s. */
    METHOD uint32_t look_up(int s, uint32_t which) const {
        const uint32_t codes = bytes.two_of(s, which);
        return 0x7F7F7F7F - permute(codebook.at[0], codebook.at[1], codes) +
               permute(codebook.at[2], codebook.at[3], codes ^ 0x8888);
    }

    METHOD void dequantize(int q, uint32_t multiplier, mma_pairs (&out)[QUARTER_MMAS]) {
        const auto pair = [&](uint32_t entries) { return q % 2 ? from_bytes(entries).odd : from_bytes(entries).even; };
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            if (q % 2 == 0) {
                found[s] = {look_up(s, 0x20), look_up(s, 0x31)};
            }
            out[s] = scaled(less({pair(found[s].even), pair(found[s].odd)}, 128), multiplier);
        }
    }
};

/* The 4-bit float in one nibble of each byte. Put its sign where an f16 has the sign, and its other three bits in bits
 * 9 to 11: that f16 is 2^-14 times its value, subnormals included. The code q is twice the value, so the result is
 * 2^9 times too large for an operand. */
constexpr int SMALL_FLOAT_SHIFT = 9;

DEVICE mma_pairs from_small_floats(uint32_t word, bool high) {
    /* Times 18, a nibble lies at bit 1 and again at bit 4. Taking 16 from that leaves its sign in bit 7, and what a byte
     * carries into the next is masked. */
    const uint32_t high_bytes = ((high ? word >> 4 : word) & 0x0F0F0F0FU) * 18 + 0xF0F0F0F0U;
    return {high_bytes << 8 & 0x8E00 * BOTH, high_bytes & 0x8E00 * BOTH};
}

template <> struct dequantizer<LS_IQ4_NL> : nibble_groups<2>, scaled_rule<LS_IQ4_NL, 2> {
    using nibble_groups::nibble_groups;
    uint32_t scales[2];

    METHOD void fetch(int q) {
        const char *block = from.k_block + (from.fragment * 2 + q / 2) * LS_IQ4_NL_BYTES;
        if (q == 0) {
            scales[0] = half_at(block);
            scales[1] = half_at(block + LS_IQ4_NL_BYTES);
        }
        fetch_group(q, block + 2);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            apply({float_of_half(scales[0]), float_of_half(scales[1])});
        }
        dequantize(q, multiplier(q / 2), out);
    }
};

template <> struct dequantizer<LS_MXFP4> : scaled_rule<LS_MXFP4, 2, SMALL_FLOAT_SHIFT> {
    const char *blocks;
    loose_words<4, 1> bytes;
    uint32_t exponents[2];

    METHOD dequantizer(fragment_source from) : blocks(from.k_block + from.fragment * 2 * LS_MXFP4_BYTES) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            exponents[0] = byte_at(blocks);
            exponents[1] = byte_at(blocks + LS_MXFP4_BYTES);
        }
        if (q % 2 == 0) {
            bytes.load(blocks + q / 2 * LS_MXFP4_BYTES + 1);
        }
    }

    /* The two smallest scales are subnormal. They are taken as zero, which is as far below the least top. */
    static METHOD float scale_of(uint32_t exponent) {
        return ls_from_bits((max(exponent, 1U) - 1) << 23);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            apply({scale_of(exponents[0]), scale_of(exponents[1])});
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(from_small_floats(bytes.word(s), q % 2), multiplier(q / 2));
        }
    }
};

template <> struct dequantizer<LS_IQ4_XS> : nibble_groups<4> {
    using nibble_groups::nibble_groups;
    uint32_t head, factors, multipliers;
    float unit;

    METHOD void fetch(int q) {
        if (q == 0) {
            head = word_at(from.k_block);
            factors = byte_at(from.k_block + 4 + from.fragment);
        }
        fetch_group(q, from.k_block + 8 + from.fragment * 32 + q / 2 * 16);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) { /* multiplying puts the second group's bits in the upper half */
            const uint32_t high = (head >> (16 + from.fragment * 4) & 15) * 0x40010;
            const uint32_t six_bits = choose_bits(15 * BOTH, factors * 0x1001, high);
            multipliers = factored_multipliers<LS_IQ4_XS>(numbers_of(six_bits, 6, 32));
            unit = factored_unit<LS_IQ4_XS>(head);
        }
        dequantize(q, both(multipliers, q / 2), out);
    }
};

/* A K fragment is one block, and a quarter 8 bytes of it. */
template <> struct dequantizer<LS_NVFP4> : scaled_rule<LS_NVFP4, QUARTERS, SMALL_FLOAT_SHIFT> {
    const char *block;
    loose_words<2, 4> bytes;
    uint32_t head;

    METHOD dequantizer(fragment_source from) : block(from.k_block + from.fragment * LS_NVFP4_BYTES) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            head = word_at(block);
        }
        bytes.load(block, 4 + q * 8);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            const uint32_t kept = head & ~__vcmpeq4(head, 0x7F7F7F7F);
            const mma_pairs scales = scaled({kept << 7 & 0x3F80 * BOTH, kept >> 1 & 0x3F80 * BOTH}, f16_pair(128));
            apply({float_of_half(scales.even), float_of_half(scales.odd), float_of_half(scales.even >> 16),
                   float_of_half(scales.odd >> 16)});
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(from_small_floats(bytes.word(s % 2), s / 2), multiplier(q));
        }
    }
};

#endif
