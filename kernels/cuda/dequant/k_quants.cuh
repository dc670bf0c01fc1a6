/* Dequantizers of the K-quants, Q2_K to Q6_K. */
#ifndef LS_CUDA_DEQUANT_K_QUANTS_CUH
#define LS_CUDA_DEQUANT_K_QUANTS_CUH

#include "kernels/cuda/dequant/rules.cuh"

/* A K fragment's bit pairs are one nibble of 32 bytes: quarters 0 and 1 in its low pair, 2 and 3 in its high one. */
template <int ALIGNMENT> struct strided_pairs {
    loose_words<4, ALIGNMENT> bytes;
    words kept[2];

    METHOD void fetch(const char *pairs, int fragment, int q) {
        if (q < 2) {
            bytes.load(pairs, fragment / 2 * 32 + q * 16);
        }
    }

    METHOD mma_pairs for_mma(int fragment, int q, int s) {
        if (q < 2) {
            kept[q].at[s] = bytes.word(s, fragment % 2 * 4);
        }
        return from_fields(kept[q % 2].at[s], q / 2 * 2, 2);
    }
};

template <> struct dequantizer<LS_Q2_K> : shifted_rule<LS_Q2_K, QUARTERS> {
    fragment_source from;
    strided_pairs<4> pairs;
    uint32_t factors, head;

    METHOD dequantizer(fragment_source source) : from(source) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            factors = word_at(from.k_block + from.fragment * 4);
            head = word_at(from.k_block + 80);
        }
        pairs.fetch(from.k_block + 16, from.fragment, q);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            float scales[QUARTERS];
            float offsets[QUARTERS];
#pragma unroll
            for (int i = 0; i < QUARTERS; i++) {
                scales[i] = float_of_half(head) * float_of_half(numbers_of(factors >> i % 2 * 8, 4) >> i / 2 * 16);
                offsets[i] =
                    float_of_half(head >> 16) * float_of_half(numbers_of(factors >> (i % 2 * 8 + 4), 4) >> i / 2 * 16);
            }
            apply(scales, offsets);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = weights(q, pairs.for_mma(from.fragment, q, s), q / 2 * 2);
        }
    }
};

template <> struct dequantizer<LS_Q3_K> {
    fragment_source from;
    loose_words<4> low, high;
    loose_words<1> low_factors, high_factors;
    uint32_t scale;
    float unit;
    mma_pairs multipliers;
    words later[2]; /* quarters 2 and 3, in bits 2..4 of each byte */

    METHOD dequantizer(fragment_source source) : from(source) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            low_factors.load(from.k_block, 96 + from.fragment % 2 * 4);
            high_factors.load(from.k_block, 104);
            scale = half_at(from.k_block + 108);
        }
        if (q < 2) {
            high.load(from.k_block, q * 16);
            low.load(from.k_block, 32 + from.fragment / 2 * 32 + q * 16);
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            const uint32_t top = high_factors.word(0, from.fragment * 2) << 4 & 0x30303030U;
            multipliers =
                numbers_of_bytes(mask_and_set(low_factors.word(0, from.fragment / 2 * 4), 0x0F0F0F0F, top), 32);
            unit = factored_unit<LS_Q3_K>(scale);
        }
        const uint32_t multiplier = for_fields_at(of_quarter(multipliers, q), q / 2 * 2);
        const uint32_t addend = centring(of_quarter(multipliers, q), 4);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            uint32_t now = 0;
            if (q < 2) {
                const uint32_t pairs = low.word(s, from.fragment % 2 * 4);
                const uint32_t thirds = high.word(s, from.fragment * 2);
                now = choose_bits(0x03030303, pairs, thirds << 2);
                later[q].at[s] = choose_bits(0x0C0C0C0C, pairs, thirds << 3);
            }
            out[s] = scaled(from_fields(q < 2 ? now : later[q % 2].at[s], q / 2 * 2, 3), multiplier, addend);
        }
    }
};

/* The scales of a K fragment's two groups, and then their minimums, as four bytes. K fragments 0 and 1 have the 6 bits of
 * each in one byte of the block's head, and the others have them in two. */
DEVICE uint32_t k_quant_factors(const words &head, int fragment) {
    const uint32_t own = 0x5410 + fragment % 2 * 0x2222;
    const uint32_t whole = permute(head.at[1], head.at[2], own) >> (fragment & 2);
    const uint32_t nibbles = permute(head.at[3], head.at[3] >> 4, own);
    return choose_bits(fragment < 2 ? 0 : 0x0F0F0F0F, nibbles, whole) & 0x3F3F3F3F;
}

/* What Q4_K and Q5_K share. A K fragment is two groups, in the low and the high nibbles of 32 bytes. */
template <int TYPE> struct k_quant_block {
    const char *block;
    int fragment;
    words head;
    uint32_t multipliers, minimums; /* one group in each half */
    float unit, minimum_unit;

    METHOD k_quant_block(fragment_source from) : block(from.k_block), fragment(from.fragment) {}

    METHOD void unpack_head() {
        const uint32_t factors = k_quant_factors(head, fragment);
        multipliers = factored_multipliers<TYPE>(subtract_pairs(permute(factors, F16_1024, 0x5150), F16_1024));
        minimums = subtract_pairs(permute(factors, F16_1024, 0x5352), F16_1024);
        unit = factored_unit<TYPE>(head.at[0]);
        minimum_unit = ls_finite_or_nan(float_of_half(head.at[0] >> 16)) * (1.0F / LS_GROUP_SUM_UNIT);
    }
};

template <> struct dequantizer<LS_Q4_K> : k_quant_block<LS_Q4_K> {
    using k_quant_block::k_quant_block;
    words nibbles[2];

    METHOD void fetch(int q) {
        if (q == 0) {
            head = load_words(block);
        }
        if (q < 2) {
            nibbles[q] = load_words(block + 16 + fragment * 32 + q * 16);
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            unpack_head();
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(from_fields(nibbles[q % 2].at[s], q / 2 * 4, 4),
                            for_fields_at(both(multipliers, q / 2), q / 2 * 4));
        }
    }
};

template <> struct dequantizer<LS_Q5_K> : k_quant_block<LS_Q5_K> {
    using k_quant_block::k_quant_block;
    words nibbles, fifth;

    METHOD void fetch(int q) {
        if (q == 0) {
            head = load_words(block);
        }
        nibbles = load_words(block + 48 + fragment * 32 + q % 2 * 16);
        fifth = load_words(block + 16 + q % 2 * 16);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            unpack_head();
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            /* Rotating takes the group's bit of each byte to bit 4, from either side. */
            const uint32_t high = __funnelshift_r(fifth.at[s], fifth.at[s], 2 * fragment + q / 2 - 4) & 0x10101010U;
            out[s] = scaled(from_bytes(mask_and_set(nibbles.at[s] >> q / 2 * 4, 0x0F0F0F0F, high)),
                            both(multipliers, q / 2));
        }
    }
};

template <> struct dequantizer<LS_Q6_K> {
    const char *block;
    int fragment;
    loose_words<4> low, high;
    loose_words<1> factors;
    uint32_t scale;
    float unit;
    mma_pairs multipliers; /* of quarters (0, 2) and (1, 3) */
    words tops[2];         /* high bits: of quarters 0 and 1 in bits 0..1 of each byte, of 2 and 3 in bits 2..3 */

    METHOD dequantizer(fragment_source from) : block(from.k_block), fragment(from.fragment) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            factors.load(block, 192 + fragment * 4);
            scale = half_at(block + 208);
        }
        low.load(block, fragment / 2 * 64 + q * 16);
        if (q < 2) {
            high.load(block, 128 + fragment / 2 * 32 + q * 16);
        }
    }

    /* The shift that realigns a word also brings the K fragment's half of each byte down. */
    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            const mma_pairs numbers = numbers_of_bytes(factors.word(0) ^ 0x80808080U, 128);
            multipliers = {factored_multipliers<LS_Q6_K>(numbers.even), factored_multipliers<LS_Q6_K>(numbers.odd)};
            unit = factored_unit<LS_Q6_K>(scale);
        }
        constexpr uint32_t CENTRE = ls_divisor_of(LS_Q6_K);
        const uint32_t multiplier = of_quarter(multipliers, q);
        const uint32_t addend = centring(multiplier, CENTRE);
        /* The address is even. With constants, ptxas would shift and add on the pipe that the masks keep busy. */
        const uint32_t raising = (16 >> q / 2 * 2) + (shared_address(block) & 1);
        const uint32_t lowering = (shared_address(block) & 1) - 256;
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            if (q < 2) {
                tops[q].at[s] = high.word(s, fragment % 2 * 4);
            }
            const uint32_t top = (tops[q % 2].at[s] & 0x03030303U << q / 2 * 2) * raising + (CENTRE - 32) * 0x01010101U;
            const uint32_t codes = mask_and_set(low.word(s, fragment % 2 * 4), 0x0F0F0F0F, top);
            const uint32_t odd = from_bytes(codes).odd;
            out[s] = scaled({odd * lowering + codes, odd}, multiplier, addend);
        }
    }
};

#endif
