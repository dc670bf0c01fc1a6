/* Dequantizers of the formats with one scale and one or two bits for each weight. */
#ifndef LS_CUDA_DEQUANT_TERNARY_CUH
#define LS_CUDA_DEQUANT_TERNARY_CUH

#include "kernels/cuda/dequant/k_quants.cuh"

constexpr uint32_t SMALLEST_STEP = BOTH; /* as a factor, it turns an ordinary number into an operand */

/* A block holds one or two K fragments: the scale, then WORDS words for each. */
template <int TYPE, int WORDS> struct packed_fragment : scaled_rule<TYPE, 1> {
    static constexpr int FRAGMENTS = ls_block_elements(TYPE) / 64;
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

    METHOD uint32_t begin_quarter(int q) {
        if (q == 0) {
            this->apply({float_of_half(scale)});
        }
        return this->multipliers[0];
    }
};

template <> struct dequantizer<LS_Q1_0> : packed_fragment<LS_Q1_0, 2> {
    using packed_fragment::packed_fragment;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t negative = centring(begin_quarter(q), 1);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = with_signs(negative, sign_lanes(bits.word(q / 2), q % 2), s);
        }
    }
};

/* One byte holds a thread's four weights for one MMA. */
template <int TYPE> struct neighbouring_pairs : packed_fragment<TYPE, 4> {
    using packed_fragment<TYPE, 4>::packed_fragment;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        const uint32_t multiplier = this->begin_quarter(q);
        const uint32_t even = multiply_pairs(multiplier, choose_bits(0xFFFF, f16_pair(1), f16_pair(1, 16)));
        const uint32_t addend = centring(multiplier, 1);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t twice = __byte_perm(this->bits.word(q), 0, 0x1111 * s);
            out[s] = {multiply_add_pairs(twice & 0x00300003, even, addend),
                      multiply_add_pairs(twice & 0x00C0000C, for_fields_at(even, 2), addend)};
        }
    }
};

template <> struct dequantizer<LS_Q2_0> : neighbouring_pairs<LS_Q2_0> { using neighbouring_pairs::neighbouring_pairs; };

template <> struct dequantizer<LS_PQ2_0> : neighbouring_pairs<LS_PQ2_0> {
    using neighbouring_pairs::neighbouring_pairs;
};

template <> struct dequantizer<LS_TQ2_0> {
    fragment_source from;
    strided_pairs<2> pairs;
    float unit;

    METHOD dequantizer(fragment_source source) : from(source) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            unit = factored_unit<LS_TQ2_0>(half_at(from.k_block + 64));
        }
        pairs.fetch(from.k_block, from.fragment, q);
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        constexpr int N = ls_numerator_of(LS_TQ2_0);
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(pairs.for_mma(from.fragment, q, s), f16_pair(N, q < 2 ? 1 : 4), N * BOTH | SIGNS);
        }
    }
};

/* The base-3 digit that `power` brings to the front of each byte, less one, as an ordinary number. With f the product's low byte,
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
    float unit;

    METHOD dequantizer(fragment_source source) : from(source) {}

    METHOD uint32_t by_fragment(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) const {
        return permute(first | second << 8 | third << 16 | fourth << 24, 0, 0x4440 + from.fragment);
    }

    METHOD void fetch(int q) {
        if (q == 0) {
            unit = factored_unit<LS_TQ1_0>(half_at(from.k_block + 52));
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
            out[s] = scaled(from_base_3(from_bytes(word), power), ls_numerator_of(LS_TQ1_0) * SMALLEST_STEP);
        }
    }
};

/* A block's first K fragment is the first four digits of 16 bytes. Its second is the fifth digit of those bytes, then
 * five digits of 8 bytes, and four digits of 2 bytes. */
template <> struct dequantizer<LS_PTQ1_0> : scaled_rule<LS_PTQ1_0, 1> {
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
        if (q == 0) {
            apply({float_of_half(tail >> 16)});
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t in_first = 0x1B090301 >> 8 * q & 255;
            const uint32_t in_second = (s < 2 ? 0x51090151 : 0x011B0351) >> 8 * q & 255;
            if (q < 2) {
                lanes[s] = from_bytes(q == 1 && second ? second_run.word(s % 2) : first_run.word(s));
            } else if (q == 3 && s >= 2 && second) { /* a byte for two digits in a row */
                lanes[s] = {(tail & 255) * 0x30001, (tail >> 8 & 255) * 0x30001};
            }
            out[s] = scaled(from_base_3(lanes[s], !second            ? in_first
                                                  : q == 3 && s == 3 ? 9
                                                                     : in_second),
                            multiply_pairs(multipliers[0], SMALLEST_STEP));
        }
    }
};

#endif
