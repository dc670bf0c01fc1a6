/* A thread's scores of one query row for one tile of keys. Four neighbouring lanes share a row, and
 * a thread has a pair of neighbouring keys in every eight, as in an MMA's accumulators. */
#ifndef LS_CUDA_ATTENTION_SCORES_CUH
#define LS_CUDA_ATTENTION_SCORES_CUH

#include "kernels/cuda/attention/queries.cuh"
#include "kernels/cuda/attention/shared.cuh"

constexpr int SCORE_LIMIT = static_cast<int>(LS_SCORE_LIMIT);

struct score_range {
    int2 peaks;   /* the highest exponent, without and with the value exponents added */
    bool is_safe; /* no score is near its limit, and all values are finite */
};

/* The pointers to each key's notes point at those of the thread's first key. */
template <int COUNT> struct row_scores {
    float of[COUNT] = {}; /* first the products, then the scores */
    int exponents[COUNT]; /* of the keys' values */

    static METHOD int key_of(int n) {
        return n / 2 * 8 + n % 2;
    }

    METHOD void add_part(const float (&sums)[2 * COUNT], const float *units) {
#pragma unroll
        for (int n = 0; n < COUNT; n += 2) {
            const float2 unit = *reinterpret_cast<const float2 *>(units + key_of(n));
            of[n] = ls_add_part(of[n], join_query_limbs(sums[2 * n], sums[2 * n + 2]), unit.x);
            of[n + 1] = ls_add_part(of[n + 1], join_query_limbs(sums[2 * n + 1], sums[2 * n + 3]), unit.y);
        }
    }

    METHOD void load_exponents(const int *of_keys) {
#pragma unroll
        for (int n = 0; n < COUNT; n += 2) {
            const int2 pair = *reinterpret_cast<const int2 *>(of_keys + key_of(n));
            exponents[n] = pair.x, exponents[n + 1] = pair.y;
        }
    }

    /* Applies the tanh of a soft cap, if there is one. Returns the factor with which ls_score has no cap left to do. */
    template <int AT_ONCE> METHOD float squash(float factor, float cap) {
        if (__builtin_expect(cap == 0.0F, 1)) {
            return factor;
        }
        /* The products leave at the start and come back at the end, so that the loop can stay rolled. */
#pragma unroll 1
        for (int done = 0; done < COUNT; done += AT_ONCE) {
            float squashed[AT_ONCE];
#pragma unroll
            for (int n = 0; n < AT_ONCE; n++) {
                squashed[n] = ls_tanh(of[n] * factor);
            }
#pragma unroll
            for (int n = 0; n < COUNT; n++) {
                of[n] = n + AT_ONCE < COUNT ? of[(n + AT_ONCE) % COUNT] : squashed[n % AT_ONCE];
            }
        }
        return cap;
    }

    /* Turns the products of an even tile into scores. */
    METHOD void scale(float factor) {
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            of[n] = ls_score(of[n], factor, 0.0F, 0.0F);
        }
    }

    /* The same for an uneven tile, where entry(n) gives the mask's entry for score n. Returns whether all visible
     * scores are usable. */
    template <typename Entries> METHOD bool mask(float factor, float mask_factor, Entries entry) {
        bool usable = true;
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            const float score = ls_score(of[n], factor, 0.0F, entry(n) * mask_factor);
            const bool hidden = entry(n) == -INFINITY;
            usable &= hidden | ls_score_is_usable(score);
            of[n] = hidden ? LS_HIDDEN_SCORE : score;
            exponents[n] = hidden ? 0 : exponents[n];
        }
        return usable;
    }

    METHOD score_range range() const {
        constexpr int NONE = LS_NO_TOP + LS_ROUNDER_BITS;
        int highest = NONE;
        int lowest = INT32_MAX;
        int with_values[2] = {NONE, NONE};
#pragma unroll
        for (int n = 0; n < COUNT; n += 2) {
            const int pair[2] = {static_cast<int>(ls_bits(of[n] + LS_ROUNDER)),
                                 static_cast<int>(ls_bits(of[n + 1] + LS_ROUNDER))};
            highest = __vimax3_s32(highest, pair[0], pair[1]);
            lowest = __vimin3_s32(lowest, pair[0], pair[1]);
            with_values[0] = __viaddmax_s32(pair[0], exponents[n], with_values[0]);
            with_values[1] = __viaddmax_s32(pair[1], exponents[n + 1], with_values[1]);
        }
        const int2 peaks = {highest - LS_ROUNDER_BITS, max(with_values[0], with_values[1]) - LS_ROUNDER_BITS};
        return {peaks, (max(peaks.x, peaks.y) < SCORE_LIMIT) && (lowest > LS_ROUNDER_BITS - SCORE_LIMIT)};
    }

    /* Whether the keys leave the row unspoiled. mask() has checked the scores of an uneven tile. */
    METHOD bool is_sound(score_range found, bool is_uneven) {
        bool usable = true;
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            fence_operand(of[n]); /* keeps these comparisons out of the usual path */
            usable &= ls_score_is_usable(of[n]);
        }
        return (usable | is_uneven) & (found.peaks.y < NOTED_NOT_FINITE - 2 * SCORE_LIMIT);
    }
};

#endif
