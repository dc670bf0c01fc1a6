/* A thread's scores of one query row for one tile of keys, in Hopper's kernels. Four neighbouring lanes share a row, and
 * a thread has a pair of neighbouring keys in every eight, as in an MMA's accumulators. */
#ifndef LS_CUDA_ATTENTION_SCORES_CUH
#define LS_CUDA_ATTENTION_SCORES_CUH

#include "kernels/cuda/attention/queries.cuh"
#include "kernels/cuda/attention/shared.cuh"

/* Starts the Q.K of a part that has SMEM_TILES smem tiles, for 32 queries and 64 keys. The queries' smem tiles hold
 * ROWS queries. */
template <int ROWS, int SMEM_TILES> DEVICE void start_part(float (&sums)[32], uint32_t queries, uint32_t keys) {
    const uint64_t a = smem_tile_descriptor(queries);
    const uint64_t b = smem_tile_descriptor(keys);
#pragma unroll
    for (int i = 0; i < 32; i++) {
        asm volatile("" : "=f"(sums[i])); /* the first wgmma ignores them */
    }
    wgmma_fence();
#pragma unroll
    for (int vec16 = 0; vec16 < SMEM_TILES * SMEM_TILE_VEC16S; vec16 += 2) {
        wgmma_smem_tiles(sums, a + smem_tile_offset(2 * ROWS, 0, vec16) / VEC16,
                         b + smem_tile_offset(64, 0, vec16) / VEC16, vec16);
    }
    wgmma_commit();
}

template <int ROWS, int SMEM_TILES> DEVICE void multiply_part(float (&sums)[32], uint32_t queries, uint32_t keys) {
    start_part<ROWS, SMEM_TILES>(sums, queries, keys);
    wgmma_wait<0>();
    fence_operand(sums);
}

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
    METHOD float squash(float factor, float cap) {
        if (__builtin_expect(cap == 0.0F, 1)) {
            return factor;
        }
#pragma unroll
        for (float &product : of) {
            product = ls_tanh(product * factor);
        }
        return cap;
    }

    /* These two turn the products into scores, and return false if one spoils the row. */
    METHOD bool finish_even(float factor) {
        float squares[2] = {};
        int largest = 0;
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            of[n] = ls_score(of[n], factor, 0.0F, 0.0F);
            squares[n % 2] = fmaf(of[n], of[n], squares[n % 2]);
            largest = max(largest, exponents[n]);
        }
        bool usable = largest != LS_VALUES_NOT_FINITE;
        /* A sum of squares rules out a score that is too large, because multiplying has twice the rate of comparing. */
        if (__builtin_expect(!(squares[0] + squares[1] < LS_SCORE_LIMIT * LS_SCORE_LIMIT), 0)) {
#pragma unroll
            for (float &score : of) {
                fence_operand(score);
                usable &= ls_score_is_usable(score);
            }
        }
        return usable;
    }

    /* entry(n) gives the mask's entry for score n. */
    template <typename Entries> METHOD bool finish_uneven(float factor, float mask_factor, Entries entry) {
        bool usable = true;
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            const float score = ls_score(of[n], factor, 0.0F, entry(n) * mask_factor);
            const bool hidden = entry(n) == -INFINITY;
            usable &= hidden | (ls_score_is_usable(score) & (exponents[n] != LS_VALUES_NOT_FINITE));
            of[n] = hidden ? LS_HIDDEN_SCORE : score;
        }
        return usable;
    }

    /* Returns the highest exponent among the scores, without and with the value exponents added. `rounder` must equal
     * LS_ROUNDER. If ptxas knows that, it keeps each exponent in a register for the weights. */
    METHOD int2 peaks(float rounder = LS_ROUNDER) const {
        constexpr int NONE = LS_NO_TOP + LS_ROUNDER_BITS;
        int2 chains[2] = {{NONE, NONE}, {NONE, NONE}};
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            int2 &peak = chains[n / 2 % 2];
            const int score_exponent = static_cast<int>(ls_bits(of[n] + rounder));
            peak = {max(peak.x, score_exponent), __viaddmax_s32(score_exponent, exponents[n], peak.y)};
        }
        return {max(chains[0].x, chains[1].x) - LS_ROUNDER_BITS, max(chains[0].y, chains[1].y) - LS_ROUNDER_BITS};
    }
};

#endif
