/* Dequantizers of the formats with one scale for 32 integers. */
#ifndef LS_CUDA_DEQUANT_LEGACY_CUH
#define LS_CUDA_DEQUANT_LEGACY_CUH

#include "kernels/cuda/dequant/rules.cuh"

/* A K fragment is two blocks, each with a scale first. A load of WORDS words serves two quarters, or one if
 * IN_HALVES. */
template <int TYPE, int WORDS, bool IN_HALVES> struct block_pair : scaled_rule<TYPE, 2> {
    static constexpr int BYTES = ls_block_bytes(TYPE);
    const char *blocks;
    loose_words<WORDS> bytes;
    uint32_t scales[2];

    METHOD block_pair(fragment_source from) : blocks(from.k_block + from.fragment * 2 * BYTES) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            scales[0] = half_at(blocks);
            scales[1] = half_at(blocks + BYTES);
        }
        if (q % 2 == 0 || IN_HALVES) {
            bytes.load(blocks + q / 2 * BYTES + 2, q % 2 * WORDS * 4);
        }
    }

    METHOD uint32_t begin_quarter(int q) {
        if (q == 0) {
            this->apply({float_of_half(scales[0]), float_of_half(scales[1])});
        }
        return this->multiplier(q / 2);
    }
};

template <> struct dequantizer<LS_Q4_0> : block_pair<LS_Q4_0, 4, false> {
    using block_pair::block_pair;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const int at = q % 2 * 4;
        const uint32_t multiplier = for_fields_at(begin_quarter(q), at);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(less(from_fields(bytes.word(s), at, 4), 8 << at), multiplier);
        }
    }
};

/* Moves 4 bits to bit 4 of each of 4 bytes. */
DEVICE uint32_t spread_fifth_bits(uint32_t bits) {
    return (bits & 15) * 0x02040810U & 0x10101010U;
}

template <> struct dequantizer<LS_Q5_0> : block_pair<LS_Q5_0, 5, false> {
    using block_pair::block_pair;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t multiplier = begin_quarter(q);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t high = spread_fifth_bits(bytes.word(0) >> (q % 2 * 16 + s * 4));
            out[s] =
                scaled(less(from_bytes(mask_and_set(bytes.word(1 + s, q % 2 * 4), 0x0F0F0F0F, high)), 16), multiplier);
        }
    }
};

template <> struct dequantizer<LS_Q8_0> : block_pair<LS_Q8_0, 4, true> {
    using block_pair::block_pair;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t multiplier = begin_quarter(q);
        const uint32_t addend = centring(multiplier, CENTRE);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled({centred(bytes.signed_pair(s, 0)), centred(bytes.signed_pair(s, 1))}, multiplier, addend);
        }
    }

    static constexpr uint32_t CENTRE = ls_divisor_of(LS_Q8_0);

    /* Adds CENTRE to the signed number in each half. */
    static METHOD uint32_t centred(uint32_t pair) {
        return mask_and_flip(pair, (2 * CENTRE - 1) * BOTH, CENTRE * BOTH);
    }
};

/* Q4_1 and Q5_1, whose blocks are whole words: a scale and a minimum, perhaps fifth bits, then nibbles. */
template <int TYPE> struct blocks_with_minimum : shifted_rule<TYPE, 2> {
    static constexpr int WORDS = ls_block_bytes(TYPE) / 4;
    const char *blocks;
    loose_words<WORDS - 1, 4> codes;
    uint32_t heads[2];

    METHOD blocks_with_minimum(fragment_source from) : blocks(from.k_block + from.fragment * 2 * WORDS * 4) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            heads[0] = word_at(blocks);
            heads[1] = word_at(blocks + WORDS * 4);
        }
        if (q % 2 == 0) {
            codes.load(blocks, q / 2 * WORDS * 4 + 4);
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            this->apply({float_of_half(heads[0]), float_of_half(heads[1])},
                        {-float_of_half(heads[0] >> 16), -float_of_half(heads[1] >> 16)});
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t nibbles = codes.word(WORDS - 5 + s);
            const uint32_t high = spread_fifth_bits(codes.word(0) >> (q % 2 * 16 + s * 4));
            out[s] = TYPE == LS_Q4_1
                         ? this->weights(q / 2, from_fields(nibbles, q % 2 * 4, 4), q % 2 * 4)
                         : this->weights(q / 2, from_bytes(mask_and_set(nibbles >> q % 2 * 4, 0x0F0F0F0F, high)), 0);
        }
    }
};

template <> struct dequantizer<LS_Q4_1> : blocks_with_minimum<LS_Q4_1> {
    using blocks_with_minimum::blocks_with_minimum;
};

template <> struct dequantizer<LS_Q5_1> : blocks_with_minimum<LS_Q5_1> {
    using blocks_with_minimum::blocks_with_minimum;
};

#endif
