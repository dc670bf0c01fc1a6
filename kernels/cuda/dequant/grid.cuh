/* Dequantizers of IQ1, IQ2 and IQ3. Their codes index a codebook in shared memory, whose entries are 4 or 8 weights.
 * fetch(0) loads all the codes of a K fragment, and each fetch looks up the entries of its quarter. */
#ifndef LS_CUDA_DEQUANT_GRID_CUH
#define LS_CUDA_DEQUANT_GRID_CUH

#include "kernels/cuda/dequant/rules.cuh"

/* The block's scale is its f16 over 2^SHIFT. */
template <int TYPE, int SHIFT> struct grid_block {
    fragment_source from;
    uint32_t scale;
    float unit;
    words entries; /* of a quarter */

    METHOD grid_block(fragment_source source) : from(source) {}

    METHOD void look_up_eight(int half, uint32_t code) {
        const uint2 entry = reinterpret_cast<const uint2 *>(from.codebook)[code];
        entries.at[half * 2] = entry.x;
        entries.at[half * 2 + 1] = entry.y;
    }

    METHOD void look_up_four(int s, uint32_t code) {
        entries.at[s] = word_at(from.codebook + code * 4);
    }

    /* The multiplier for the factor 2 * f + 1, where f is the `width` bits at the bottom of `bits`. */
    METHOD uint32_t odd_multiplier(uint32_t bits, int width) {
        const uint32_t biased = mask_and_set(bits, (1U << width) - 1, F16_1024);
        unit = factored_unit<TYPE>(scale, 1.0F / (1 << SHIFT));
        return both(factored_multipliers<TYPE>(multiply_add_pairs(biased, f16_pair(2), f16_pair(2047) | SIGNS)), 0);
    }

    METHOD void dequantize(uint32_t multiplier, uint32_t lanes, mma_pairs (&out)[QUARTER_MMAS]) const {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const mma_pairs magnitudes = from_bytes(entries.at[s]);
            const mma_pairs scales = with_signs(multiplier, lanes, s);
            out[s] = {multiply_pairs(magnitudes.even, scales.even), multiply_pairs(magnitudes.odd, scales.odd)};
        }
    }

    METHOD void dequantize_shifted(uint32_t multiplier, bool first_down, bool second_down,
                                   mma_pairs (&out)[QUARTER_MMAS]) const {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(less(from_bytes(entries.at[s]), 7 + 2 * (s < 2 ? first_down : second_down)), multiplier);
        }
    }
};

DEVICE uint32_t byte_of(uint32_t word, int i) {
    return __byte_perm(word, 0, 0x4440 + i);
}

/* Makes sign_lanes from two fields of 7 signs. The eighth sign of each makes the number of set bits even. */
DEVICE uint32_t completed_signs(uint32_t first, uint32_t second) {
    first &= 127;
    second &= 127;
    return sign_lanes(__byte_perm(first + __popc(first) * 128, second + __popc(second) * 128, 0x4040), 0);
}

template <> struct dequantizer<LS_IQ2_XXS> : grid_block<LS_IQ2_XXS, 3> {
    using grid_block::grid_block;
    loose_words<4> codes;

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block);
            codes.load(from.k_block + 2, from.fragment * 16);
        }
        look_up_eight(0, byte_of(codes.word(q & 2), q % 2 * 2));
        look_up_eight(1, byte_of(codes.word(q & 2), q % 2 * 2 + 1));
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t rest = codes.word(q | 1);
        dequantize(odd_multiplier(rest >> 28, 4), completed_signs(rest >> q % 2 * 14, rest >> (q % 2 * 14 + 7)), out);
    }
};

template <> struct dequantizer<LS_IQ2_XS> : grid_block<LS_IQ2_XS, 3> {
    using grid_block::grid_block;
    loose_words<4> codes;
    uint32_t factors;

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block);
            codes.load(from.k_block + 2, from.fragment * 16);
            factors = half_at(from.k_block + 66 + from.fragment * 2);
        }
        look_up_eight(0, codes.word(q) & 511);
        look_up_eight(1, codes.word(q) >> 16 & 511);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        dequantize(odd_multiplier(factors >> q * 4, 4), completed_signs(codes.word(q) >> 9, codes.word(q) >> 25), out);
    }
};

template <> struct dequantizer<LS_IQ2_S> : grid_block<LS_IQ2_S, 3> {
    using grid_block::grid_block;
    loose_words<2> codes, signs;
    uint32_t high, factors;

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block);
            codes.load(from.k_block + 2, from.fragment * 8);
            signs.load(from.k_block + 2, 32 + from.fragment * 8);
            high = half_at(from.k_block + 66 + from.fragment * 2);
            factors = half_at(from.k_block + 74 + from.fragment * 2);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int n = q * 2 + half;
            look_up_eight(half, mask_and_set(high << 8 >> 2 * n, 0x300, byte_of(codes.word(n / 4), n % 4)));
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        dequantize(odd_multiplier(factors >> q * 4, 4), sign_lanes(signs.word(q / 2), q % 2), out);
    }
};

template <> struct dequantizer<LS_IQ3_XXS> : grid_block<LS_IQ3_XXS, 2> {
    using grid_block::grid_block;
    loose_words<4> codes;
    loose_words<2> signs;

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block);
            codes.load(from.k_block + 2, from.fragment * 16);
            signs.load(from.k_block + 2, 64 + from.fragment * 8);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            look_up_four(s, byte_of(codes.word(q), s));
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t rest = signs.word(q / 2);
        dequantize(odd_multiplier(rest >> 28, 4), completed_signs(rest >> q % 2 * 14, rest >> (q % 2 * 14 + 7)), out);
    }
};

template <> struct dequantizer<LS_IQ3_S> : grid_block<LS_IQ3_S, 0> {
    using grid_block::grid_block;
    loose_words<4> codes;
    loose_words<2> signs;
    uint32_t high, factors;

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block);
            codes.load(from.k_block + 2, from.fragment * 16);
            signs.load(from.k_block + 2, 72 + from.fragment * 8);
            high = half_at(from.k_block + 66 + from.fragment * 2);
            factors = byte_at(from.k_block + 106 + from.fragment);
        }
        const uint32_t ninth = (high >> q * 4 & 15) * 0x00204081U & 0x01010101U; /* one to each byte */
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) { /* the upper half takes the sign of that byte: zeros */
            look_up_four(s, permute(codes.word(q), ninth, 0xCC40 + 0x11 * s));
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        dequantize(odd_multiplier(factors >> q / 2 * 4, 4), sign_lanes(signs.word(q / 2), q % 2), out);
    }
};

template <> struct dequantizer<LS_IQ1_S> : grid_block<LS_IQ1_S, 3> {
    using grid_block::grid_block;
    loose_words<2> codes;
    loose_words<1> rests;

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block);
            codes.load(from.k_block + 2, from.fragment * 8);
            rests.load(from.k_block + 2, 32 + from.fragment * 4);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int n = q % 2 * 2 + half;
            const uint32_t high = __funnelshift_r(rests.word(0), rests.word(0), q / 2 * 16 + 3 * n - 8);
            look_up_eight(half, mask_and_set(high, 0x700, byte_of(codes.word(q / 2), n)));
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t top = rests.word(0) >> (q / 2 * 16 + 12);
        dequantize_shifted(odd_multiplier(top, 3), top & 8, top & 8, out);
    }
};

template <> struct dequantizer<LS_IQ1_M> : grid_block<LS_IQ1_M, 3> {
    using grid_block::grid_block;
    uint2 codes, tail;
    uint32_t rests, factors;

    METHOD void fetch(int q) {
        if (q == 0) {
            codes = reinterpret_cast<const uint2 *>(from.k_block)[from.fragment];
            rests = word_at(from.k_block + 32 + from.fragment * 4);
            tail = *reinterpret_cast<const uint2 *>(from.k_block + 48);
            factors = half_at(from.k_block + 48 + from.fragment * 2);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int n = q * 2 + half;
            look_up_eight(half, mask_and_set(__funnelshift_r(rests, rests, 4 * n - 8), 0x700,
                                             byte_of(n < 4 ? codes.x : codes.y, n % 4)));
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            scale = choose_bits(0x0F0F, __byte_perm(tail.x, tail.y, 0x51) >> 4, __byte_perm(tail.x, tail.y, 0x73));
        }
        dequantize_shifted(odd_multiplier(factors >> 3 * q, 3), rests >> q * 8 & 8, rests >> q * 8 & 0x80, out);
    }
};

#endif
