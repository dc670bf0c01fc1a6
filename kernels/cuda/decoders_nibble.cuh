/* Decoders of the formats whose nibbles are places in a book of 16, which they keep in registers. */
#ifndef LS_CUDA_DECODERS_NIBBLE_CUH
#define LS_CUDA_DECODERS_NIBBLE_CUH

#include "kernels/cuda/decoder.cuh"

struct nibble_book {
    words entries; /* plus 128 */

    METHOD void load(const char *book) {
        entries = load_words(book);
#pragma unroll
        for (uint32_t &word : entries.at) {
            word ^= 0x80808080U;
        }
    }

    /* The entries of the 8 nibbles of a word. `even` has those of bytes 0 and 2, as low, high, low, high. */
    METHOD step_pairs look_up(uint32_t word) const {
        const uint32_t ordered = __byte_perm(word, 0, 0x3120);
        const uint32_t places = ordered & 0x77777777U;
        const uint32_t sides = mask_and_set(ordered >> 1, 0x44444444U, 0x32103210U);
        const auto four = [&](int shift) {
            return permute(permute(entries.at[0], entries.at[1], places >> shift),
                           permute(entries.at[2], entries.at[3], places >> shift), sides >> shift);
        };
        return {four(0), four(16)};
    }

    static METHOD step_pairs step(step_pairs found, bool high) {
        const uint32_t spread = high ? 0x5351 : 0x5250;
        return {subtract_pairs(__byte_perm(found.even, F16_1024, spread), F16_1024 + 128 * BOTH),
                subtract_pairs(__byte_perm(found.odd, F16_1024, spread), F16_1024 + 128 * BOTH)};
    }
};

/* A span is two groups of 16 bytes, each with one scale. */
template <int ALIGNMENT> struct nibble_groups {
    span_source from;
    nibble_book book;
    loose_words<4, ALIGNMENT> bytes;
    step_pairs found[QUARTER_STEPS];

    METHOD nibble_groups(span_source source) : from(source) {}

    METHOD void fetch_group(int q, const char *nibbles) {
        if (q == 0) {
            book.load(from.book);
        }
        if (q % 2 == 0) {
            bytes.load(nibbles);
        }
    }

    METHOD void decode(int q, uint32_t scale, step_pairs (&out)[QUARTER_STEPS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            if (q % 2 == 0) {
                found[s] = book.look_up(bytes.word(s));
            }
            out[s] = scaled(nibble_book::step(found[s], q % 2), scale);
        }
    }
};

template <> struct decoder<LS_IQ4_NL> : nibble_groups<2> {
    using nibble_groups::nibble_groups;
    uint32_t scale;

    METHOD void fetch(int q) {
        const char *block = from.chunk + (from.span * 2 + q / 2) * LS_IQ4_NL_BYTES;
        if (q % 2 == 0) {
            scale = half_at(block);
        }
        fetch_group(q, block + 2);
    }

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        decode(q, both(scale, 0), out);
    }
};

template <> struct decoder<LS_MXFP4> : nibble_groups<1> {
    using nibble_groups::nibble_groups;
    uint32_t scale;

    METHOD void fetch(int q) {
        const char *block = from.chunk + (from.span * 2 + q / 2) * LS_MXFP4_BYTES;
        if (q % 2 == 0) {
            scale = byte_at(block);
        }
        fetch_group(q, block + 1);
    }

    /* Where a byte is no f32 exponent, at 0 and 255, its scale is zero or infinite in f16 all the same. */
    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q % 2 == 0) {
            const float half = ls_from_bits(scale << 23) * 0.5F;
            scale = pack_f16(half, half);
        }
        decode(q, scale, out);
    }
};

template <> struct decoder<LS_IQ4_XS> : nibble_groups<4> {
    using nibble_groups::nibble_groups;
    uint32_t head, factors;

    METHOD void fetch(int q) {
        if (q == 0) {
            head = word_at(from.chunk);
            factors = byte_at(from.chunk + 4 + from.span);
        }
        fetch_group(q, from.chunk + 8 + from.span * 32 + q / 2 * 16);
    }

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q == 0) { /* multiplying puts the second group's bits in the upper half */
            const uint32_t high = (head >> (16 + from.span * 4) & 15) * 0x40010;
            const uint32_t six_bits = choose_bits(15 * BOTH, factors * 0x1001, high);
            factors = multiply_pairs(pair_of_fields(six_bits, 0, 0, 6, 32), both(head, 0));
        }
        decode(q, both(factors, q / 2), out);
    }
};

/* A span is one block, and a quarter 8 bytes of it. */
template <> struct decoder<LS_NVFP4> {
    const char *block, *entries;
    nibble_book book;
    loose_words<2, 4> bytes;
    uint32_t head;
    step_pairs scales;

    METHOD decoder(span_source from) : block(from.chunk + from.span * LS_NVFP4_BYTES), entries(from.book) {}

    METHOD void fetch(int q) {
        if (q == 0) {
            book.load(entries);
            head = word_at(block);
        }
        bytes.load(block, 4 + q * 8);
    }

    METHOD void quarter(int q, step_pairs (&out)[QUARTER_STEPS]) {
        if (q == 0) {
            const uint32_t kept = head & ~__vcmpeq4(head, 0x7F7F7F7F);
            scales = scaled({kept << 7 & 0x3F80 * BOTH, kept >> 1 & 0x3F80 * BOTH}, 0x5800 * BOTH); /* times 128 */
        }
#pragma unroll
        for (int word = 0; word < 2; word++) {
            const step_pairs found = book.look_up(bytes.word(word));
            out[word] = scaled(nibble_book::step(found, false), of_quarter(scales, q));
            out[word + 2] = scaled(nibble_book::step(found, true), of_quarter(scales, q));
        }
    }
};

#endif
