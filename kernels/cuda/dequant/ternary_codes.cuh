/* The codes of PQ2_0 and PTQ1_0 as bytes, for an int8 MMA. A weight is its code less one, times its block's multiplier.
 * A thread takes half of block fragment / 2, in whatever order is cheapest, and `gather` gives it one byte of each
 * activation in that order. Words 2i and 2i + 1 are its share of MMA i. */
#ifndef LS_CUDA_DEQUANT_TERNARY_CODES_CUH
#define LS_CUDA_DEQUANT_TERNARY_CODES_CUH

#include "kernels/cuda/dequant/ternary.cuh"

constexpr int CODE_WORDS = 16;
using code_words = uint32_t[CODE_WORDS];

template <int TYPE> struct ternary_codes;

template <> struct ternary_codes<LS_PQ2_0> : packed_fragment<LS_PQ2_0, 4> {
    static constexpr int ODD_SHIFT = 2; /* the codes of every second MMA stay this many bits up */
    code_words codes;

    METHOD ternary_codes(fragment_source from) : packed_fragment(from) {
        fetch(0);
        begin_quarter(0);
#pragma unroll
        for (int i = 0; i < CODE_WORDS; i++) {
            codes[i] = bits.word(i / 4, i % 2 * 4) & 0x03030303U << i / 2 % 2 * ODD_SHIFT;
        }
    }

    static METHOD void gather(const char *bytes, int fragment, code_words &out) {
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            const words four = load_words(bytes + fragment * 64 + q * 16);
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                const uint32_t first = __byte_perm(four.at[0], four.at[1], 0x6240 + odd * 0x1111);
                const uint32_t second = __byte_perm(four.at[2], four.at[3], 0x6240 + odd * 0x1111);
                out[4 * q + 2 * odd] = __byte_perm(first, second, 0x5410);
                out[4 * q + 2 * odd + 1] = __byte_perm(first, second, 0x7632);
            }
        }
    }
};

/* A thread takes three words of five digits a byte, and one byte of four. The first n digits of a byte b are the number
 * b * 3^n / 256, so a digit is that less three times the number before it. */
template <> struct ternary_codes<LS_PTQ1_0> : scaled_rule<LS_PTQ1_0, 1> {
    static constexpr int ODD_SHIFT = 0;
    static constexpr int DIGITS = 5, WORDS = 3;
    code_words codes;

    static METHOD uint32_t high_bytes(uint32_t even, uint32_t odd) {
        return __byte_perm(even, odd, 0x7351);
    }

    METHOD ternary_codes(fragment_source from) {
        const char *block = from.k_block + from.fragment / 2 * LS_PTQ1_0_BYTES;
        const uint32_t tail = word_at(block + 24);
        apply({float_of_half(tail >> 16)});
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const mma_pairs lanes = from_bytes(word_at(block + (from.fragment % 2 * WORDS + i) * 4));
            uint32_t before = 0;
            uint32_t power = 3;
#pragma unroll
            for (int n = 0; n < DIGITS; n++, power *= 3) {
                const uint32_t number = high_bytes(lanes.even * power, lanes.odd * power);
                codes[i * DIGITS + n] = number - 3 * before;
                before = number;
            }
        }
        const uint32_t byte = permute(tail, 0, 0x4440 + from.fragment % 2);
        codes[WORDS * DIGITS] = high_bytes(byte * (3 | 27 << 16), byte * (9 | 81 << 16)) * (1U - (3 << 8));
    }

    static METHOD void gather(const char *bytes, int fragment, code_words &out) {
        const char *block = bytes + fragment / 2 * LS_PTQ1_0_ELEMENTS;
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const int word = fragment % 2 * WORDS + i;
            const char *first = block + (word < 4 ? 4 * word : 64 + 4 * word);
#pragma unroll
            for (int n = 0; n < DIGITS; n++) {
                out[i * DIGITS + n] = word_at(first + n * (word < 4 ? 16 : 8));
            }
        }
        out[WORDS * DIGITS] = permute(word_at(block + 120), word_at(block + 124), 0x6420 + fragment % 2 * 0x1111);
    }
};

#endif
