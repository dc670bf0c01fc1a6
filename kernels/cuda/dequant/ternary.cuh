/* Dequantizers of the formats with one scale and one or two bits for each weight. */
#ifndef LS_CUDA_DEQUANT_TERNARY_CUH
#define LS_CUDA_DEQUANT_TERNARY_CUH

#include "kernels/cuda/dequant/k_quants.cuh"

/* A block holds FRAGMENTS K fragments: the scale, then WORDS words for each. */
template <int FRAGMENTS, int WORDS> struct packed_fragment {
    const char *block;
    int offset;
    loose_words<WORDS> bits;
    uint32_t scale;

    METHOD packed_fragment(fragment_source from)
        : block(from.k_block + from.fragment / FRAGMENTS * (2 + FRAGMENTS * WORDS * 4)),
          offset(from.fragment % FRAGMENTS * WORDS * 4) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(block);
            bits.load(block + 2, offset);
        }
    }
};

template <> struct dequantizer<LS_Q1_0> : packed_fragment<2, 2> {
    using packed_fragment::packed_fragment;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = with_signs(both(scale, 0) ^ SIGNS, sign_lanes(bits.word(q / 2), q % 2), s);
        }
    }
};

/* One byte holds a thread's four weights for one MMA. */
template <int FRAGMENTS> struct neighbouring_pairs : packed_fragment<FRAGMENTS, 4> {
    using packed_fragment<FRAGMENTS, 4>::packed_fragment;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t twice = __byte_perm(this->bits.word(q), 0, 0x1111 * s);
            out[s] =
                scaled({pair_of_fields(twice, 0, 4, 2, 1), pair_of_fields(twice, 2, 6, 2, 1)}, both(this->scale, 0));
        }
    }
};

template <> struct dequantizer<LS_Q2_0> : neighbouring_pairs<1> { using neighbouring_pairs::neighbouring_pairs; };

template <> struct dequantizer<LS_PQ2_0> : neighbouring_pairs<2> { using neighbouring_pairs::neighbouring_pairs; };

template <> struct dequantizer<LS_TQ2_0> {
    fragment_source from;
    strided_pairs<2> pairs;
    uint32_t scale;

    METHOD dequantizer(fragment_source source) : from(source) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block + 64);
        }
        pairs.fetch(from.k_block, from.fragment, q);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(pairs.for_mma(from.fragment, q, s, 1), both(scale, 0));
        }
    }
};

/* Spreads four bytes, so that each is alone in 16 bits. */
DEVICE mma_pairs in_lanes(uint32_t word) {
    return {word & 0xFF * BOTH, __byte_perm(word, 0, 0x4341)};
}

/* The base-3 digit that `power` brings to the front of each byte, less one. With f the product's low byte,
 * (1024 + f) * 3 / 256 + 1023.5 rounds to 1036 + floor(3 * f / 256). */
DEVICE mma_pairs from_base_3(mma_pairs lanes, uint32_t power) {
    const auto digits = [&](uint32_t pair) {
        const uint32_t fraction = mask_and_set(pair * power, 0xFF * BOTH, F16_1024);
        return subtract_pairs(multiply_add_pairs(fraction, 0x2200 * BOTH, 0x63FF * BOTH), F16_1024 + 13 * BOTH);
    };
    return {digits(lanes.even), digits(lanes.odd)};
}

/* The K fragments differ in which bytes and digits they take. Those are looked up as data, so that the lanes do not
 * diverge. */
template <> struct dequantizer<LS_TQ1_0> {
    fragment_source from;
    loose_words<4> bytes;
    uint32_t scale;

    METHOD dequantizer(fragment_source source) : from(source) {}

    METHOD uint32_t by_fragment(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) const {
        return permute(first | second << 8 | third << 16 | fourth << 24, 0, 0x4440 + from.fragment);
    }

    METHOD void fetch(int q) {
        if (q == 0) {
            scale = half_at(from.k_block + 52);
        }
        bytes.load(from.k_block, q == 0   ? by_fragment(0, 0, 0, 32)
                                 : q == 1 ? by_fragment(16, 16, 16, 32)
                                 : q == 2 ? by_fragment(0, 0, 32, 32)
                                          : by_fragment(16, 16, 32, 36));
    }

    /* The block's last quarter is four digits of one word. */
    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t power = q == 0   ? by_fragment(1, 9, 81, 9)
                                   : q == 1 ? by_fragment(1, 9, 81, 27)
                                   : q == 2 ? by_fragment(3, 27, 1, 81)
                                            : by_fragment(3, 27, 3, 0x1B090301 >> 8 * s & 255);
            const uint32_t word = q == 3 && from.fragment == 3 ? bytes.word(3) : bytes.word(s);
            out[s] = scaled(from_base_3(in_lanes(word), power), both(scale, 0));
        }
    }
};

/* A block's first K fragment is the first four digits of 16 bytes. Its second is the fifth digit of those bytes, then
 * five digits of 8 bytes, and four digits of 2 bytes. */
template <> struct dequantizer<LS_PTQ1_0> {
    const char *block;
    bool second;
    loose_words<4, 4> first_run;
    loose_words<2, 4> second_run;
    uint32_t tail;
    mma_pairs lanes[QUARTER_MMAS];

    METHOD dequantizer(fragment_source from)
        : block(from.k_block + from.fragment / 2 * LS_PTQ1_0_BYTES), second(from.fragment % 2) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            first_run.load(block);
            second_run.load(block, 16);
            tail = word_at(block + 24);
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t in_first = 0x1B090301 >> 8 * q & 255;
            const uint32_t in_second = (s < 2 ? 0x51090151 : 0x011B0351) >> 8 * q & 255;
            if (q < 2) {
                lanes[s] = in_lanes(q == 1 && second ? second_run.word(s % 2) : first_run.word(s));
            } else if (q == 3 && s >= 2 && second) { /* a byte for two digits in a row */
                lanes[s] = {(tail & 255) * 0x30001, (tail >> 8 & 255) * 0x30001};
            }
            out[s] = scaled(from_base_3(lanes[s], !second            ? in_first
                                                  : q == 3 && s == 3 ? 9
                                                                     : in_second),
                            both(tail, 1));
        }
    }
};

#endif
