/* Dequantizers of float weights. quarter(0) reads the whole K block for the largest magnitude of each set. Besides quarter, they have
 * low_quarter, which gives the low limbs. Only FP8 has K fragments: with the wider types, MMA s takes the 16
 * neighbours from 16s. */
#ifndef LS_CUDA_DEQUANT_FLOATS_CUH
#define LS_CUDA_DEQUANT_FLOATS_CUH

#include "kernels/cuda/dequant/rules.cuh"

/* Of the largest magnitudes of a lane's four sets: the greatest, and the least that is not 0, if there is one. */
struct set_extremes {
    uint32_t greatest = 0, least = 0;

    METHOD void take(uint32_t largest) {
        greatest = max(greatest, largest);
        least = min(least - 1, largest - 1) + 1;
    }

    template <bool BF16> METHOD set_extremes widened() const {
        return BF16 ? set_extremes{greatest << 16, least << 16}
                    : set_extremes{ls_magnitude_bits(float_of_half(greatest)), ls_bits(float_of_half(least))};
    }
};

struct float_rule {
    float unit, ratio;
    uint32_t uneven;  /* the lanes that find their row's block uneven. Such a row's unit is 0. */
    uint32_t factors; /* for f16: a power of two, and in the high half a factor that then rounds to an operand */

    /* An f16 holds the second factor exactly once the first has brought the top under 1/2. */
    METHOD void apply(set_extremes sets) {
        const float top = top_of_row(sets.greatest);
        const int down = min(max(static_cast<int>(ls_bits(top) >> 23) - 125, 0), 17);
        ratio = ls_float_ratio(top);
        uneven = __ballot_sync(ALL_LANES, sets.least && ls_is_far_below(ls_from_bits(sets.least), top));
        unit = ls_reciprocal(ratio) * (uneven & 15U << (lane_index() & 28) ? 0.0F : OPERAND_STEPS);
        factors = pack_f16(ls_pow2(-down), fminf(ratio * ls_pow2(down - 24), LS_FLOAT_TOP));
    }

    static METHOD uint32_t rounded(float2 x, float factor) {
        constexpr float BIASED = LS_ROUNDER + LS_FLOAT_TOP;
        return subtract_pairs(
            __byte_perm(ls_bits(fmaf(x.x, factor, BIASED)), ls_bits(fmaf(x.y, factor, BIASED)), 0x5410),
            LS_FLOAT_TOP * BOTH);
    }

    METHOD uint32_t high(float2 x) const {
        return rounded(x, ratio);
    }

    METHOD uint32_t high(uint32_t f16s) const {
        return multiply_pairs(multiply_pairs(f16s, both(factors, 0)), both(factors, 1));
    }

    METHOD uint32_t low(float2 x) const {
        return rounded(
            {fmaf(x.x, ratio, -ls_round_product(x.x, ratio)), fmaf(x.y, ratio, -ls_round_product(x.y, ratio))},
            LS_LOW_LIMB);
    }

    METHOD uint32_t low(uint32_t f16s) const {
        return low(float2{float_of_half(f16s), float_of_half(f16s >> 16)});
    }
};

/* Source gives a quarter's pairs, in the order of their MMAs, as f16 or as float2. */
template <typename Source> struct float_dequantizer : Source, float_rule {
    using Source::Source;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            apply(this->extremes());
            unit *= Source::SIZE;
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = {high(this->pair(q, 2 * s)), high(this->pair(q, 2 * s + 1))};
        }
    }

    METHOD void low_quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            apply(this->extremes());
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = {low(this->pair(q, 2 * s)), low(this->pair(q, 2 * s + 1))};
        }
    }
};

/* ldmatrix loads for eight rows at once. If HOLDS, the K block stays in registers, and is read only once. */
template <bool BF16, bool HOLDS> struct halves_source {
    static constexpr float SIZE = 1.0F;
    fragment_source from;
    uint32_t vec16;
    uint32_t pairs[2 * QUARTERS][4];

    METHOD halves_source(fragment_source source)
        : from(source),
          vec16(__shfl_sync(ALL_LANES, shared_address(from.k_block), lane_index() % 8 * 4) + lane_index() / 8 * 16) {}

    METHOD void fetch(int q) {
#pragma unroll
        for (int i = 2 * q; i < (HOLDS ? (q ? 0 : 2 * QUARTERS) : 2 * q + 2); i++) {
            ldmatrix(pairs[i], vec16 + i * 64);
        }
    }

    METHOD set_extremes extremes() const {
        set_extremes sets;
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            uint32_t two = 0;
#pragma unroll
            for (int i = 2 * q; i < 2 * q + 2; i++) {
                uint32_t loaded[4];
                if (!HOLDS && q) {
                    ldmatrix(loaded, vec16 + i * 64);
                }
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    two = raise_pair<BF16>(two, !HOLDS && q ? loaded[n] : pairs[i][n]);
                }
            }
            sets.take(max(two & 0x7FFF, two >> 16 & 0x7FFF));
        }
        return sets.widened<BF16>();
    }

    METHOD auto pair(int q, int n) const {
        const uint32_t word = pairs[2 * q + n / 4][n % 4];
        if constexpr (BF16) {
            return float2{ls_from_bits(word << 16), ls_from_bits(word & 0xFFFF0000U)};
        } else {
            return word;
        }
    }
};

struct singles_source {
    static constexpr float SIZE = 1.0F;
    fragment_source from;

    METHOD singles_source(fragment_source source) : from(source) {}

    METHOD void fetch(int) {}

    METHOD set_extremes extremes() const {
        set_extremes sets;
#pragma unroll 2
        for (int q = 0; q < QUARTERS; q++) {
            uint32_t top = 0;
#pragma unroll
            for (int n = 0; n < 2 * QUARTER_MMAS; n++) {
                top = ls_larger_magnitude(ls_larger_magnitude(top, pair(q, n).x), pair(q, n).y);
            }
            sets.take(top);
        }
        return sets;
    }

    METHOD float2 pair(int q, int n) const {
        return reinterpret_cast<const float2 *>(from.k_block)[q * 32 + n * 4 + from.fragment];
    }
};

/* Its bits are those of an f16 that is 256 times smaller. */
struct f8_source {
    static constexpr float SIZE = 256.0F;
    const char *bytes;
    words codes;

    METHOD f8_source(fragment_source from) : bytes(from.k_block + from.fragment * 64) {}

    METHOD void fetch(int q) {
        codes = load_words(bytes + q * 16);
    }

    /* A K fragment has four sets, and each half of a word belongs to one. */
    METHOD set_extremes extremes() const {
        uint32_t twos[2] = {};
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            const words all = load_words(bytes + q * 16);
#pragma unroll
            for (int n = 0; n < 4; n++) {
                twos[n % 2] = raise_pair<false>(raise_pair<false>(twos[n % 2], all.at[n] << 7 & 0x3F80 * BOTH),
                                                all.at[n] >> 1 & 0x3F80 * BOTH);
            }
        }
        set_extremes sets;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sets.take(twos[i / 2] >> i % 2 * 16 & 0xFFFF);
        }
        return sets.greatest == 0x3F80 ? set_extremes{LS_INFINITY_BITS, 0} : sets.widened<false>();
    }

    METHOD uint32_t pair(int, int n) const {
        const uint32_t word = codes.at[n / 2] << (n % 2 ? 0 : 8);
        return (word & SIGNS) | (word >> 1 & 0x3F80 * BOTH);
    }
};

/* For a kernel that has the registers to hold a K block. Floats of 16 bits then read their stage only once. */
template <int TYPE> struct holding_dequantizer : dequantizer<TYPE> { using dequantizer<TYPE>::dequantizer; };

template <> struct holding_dequantizer<LS_BF16> : float_dequantizer<halves_source<true, true>> {
    using float_dequantizer::float_dequantizer;
};

/* The first factor is 1 unless a weight reaches 1/2, so most warps multiply once. */
template <> struct holding_dequantizer<LS_F16> : halves_source<false, true>, float_rule {
    using halves_source::halves_source;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
        if (q == 0) {
            apply(extremes());
            if (__builtin_expect(__any_sync(ALL_LANES, both(factors, 0) != f16_pair(1)), 0)) {
#pragma unroll
                for (int i = 0; i < 2 * QUARTERS * 4; i++) {
                    pairs[i / 4][i % 4] = multiply_pairs(pairs[i / 4][i % 4], both(factors, 0));
                }
            }
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled({pair(q, 2 * s), pair(q, 2 * s + 1)}, both(factors, 1));
        }
    }
};

template <> struct dequantizer<LS_F16> : float_dequantizer<halves_source<false, false>> {
    using float_dequantizer::float_dequantizer;
};

template <> struct dequantizer<LS_BF16> : float_dequantizer<halves_source<true, false>> {
    using float_dequantizer::float_dequantizer;
};

template <> struct dequantizer<LS_F32> : float_dequantizer<singles_source> {
    using float_dequantizer::float_dequantizer;
};

template <> struct dequantizer<LS_F8> : float_dequantizer<f8_source> { using float_dequantizer::float_dequantizer; };

#endif
