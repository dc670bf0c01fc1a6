/* The softmax of prefill attention, which turns sums of Q.K into the limbs of weights. A thread holds one row for 16 keys
 * of a tile, and four neighbouring lanes hold the same row. The arithmetic is in kernels/numerics/attention.h. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SCORES_CUH
#define LS_CUDA_ATTENTION_PREFILL_SCORES_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"
#include "kernels/cuda/attention/weights.cuh"

using tile_scores = row_scores<SCORES>;

/* Loads this thread's share of a slab's words. */
DEVICE void load_key_words(uint32_t words, int (&mine)[SCORES]) {
#pragma unroll
    for (int n = 0; n < SCORES; n += 4) {
        const int4 four = shared_pointer<const int4>(words)[n + lane_index() % ROW_LANES];
        mine[n] = four.x, mine[n + 1] = four.y, mine[n + 2] = four.z, mine[n + 3] = four.w;
    }
}

DEVICE void add_part(tile_scores &scores, const key_sums &sums, uint32_t words) {
    int units[SCORES];
    load_key_words(words, units);
#pragma unroll
    for (int n = 0; n < SCORES; n++) {
        scores.of[n] = ls_add_part(scores.of[n], static_cast<float>(sums[n]), __int_as_float(units[n]));
    }
}

/* Values that are not finite lift the numerators' top far above that of any sound key, and so mark their row as spoiled.
 * A score that is not usable is made to do the same. */
struct prefill_softmax {
    /* A score is usable if it is less than this below a top, and the top is less than this from zero. */
    static constexpr uint32_t NEAR = SCORE_LIMIT / 2;

    const prefill_block &block;
    float factor;
    row_weights weights;

    static METHOD int row() {
        return static_cast<int>(threadIdx.x) / ROW_LANES;
    }

    /* The planner ensures that the cache ends with a whole pair of keys, and that a pair's entries in the mask are one
     * aligned word. */
    METHOD void apply_mask(int tile, float last_factor, tile_scores &scores) const {
        const int thread = opaque(static_cast<int>(threadIdx.x));
        const int key = tile * KEYS + thread % ROW_LANES * 2;
        const int last = static_cast<int>(block.args.k.ne[1]) - 2;
        const uint16_t *mask = block.shared.masks[thread / ROW_LANES];
        uint32_t pairs[SCORES / 2];
#pragma unroll
        for (int i = 0; i < SCORES / 2; i++) {
            pairs[i] = load_if(mask, reinterpret_cast<const int32_t *>(mask + min(key + i * 8, last)), 0);
        }
#pragma unroll
        for (int i = 0; i < SCORES / 2; i++) {
            pairs[i] = key + i * 8 <= last ? pairs[i] : HIDDEN_PAIR;
        }
        const bool usable = scores.mask(last_factor, block.shared.mask_factors[thread / ROW_LANES],
                                        [&](int n) { return f16_of_pair(pairs[n / 2], n % 2); });
        scores.of[0] = usable ? scores.of[0] : 0.0F;
        scores.exponents[0] = usable ? scores.exponents[0] : NOTED_NOT_FINITE;
    }

    /* Raises the row's tops over the scores, whose shifts follow. Returns by how many limbs the numerators move down. */
    METHOD uint32_t raise_tops(uint2 (&shifts)[SCORES], bool usable) {
        int2 least = {0, usable ? 0 : INT32_MIN};
#pragma unroll
        for (const uint2 &shift : shifts) {
            least = {min(least.x, static_cast<int>(shift.x)), min(least.y, static_cast<int>(shift.y))};
        }
        /* Only the scores of a spoiled row can pass the limit, which keeps its tops from overflowing. */
        const auto risen = [](int top, int shift) {
            return ls_top(min(largest_of_lanes<ROW_LANES>(top - max(shift, -4 * NOTED_NOT_FINITE)), NOTED_NOT_FINITE));
        };
        const int2 before = weights.tops;
        const uint32_t rise = weights.follow({risen(before.x, least.x), risen(before.y, least.y)});
#pragma unroll
        for (uint2 &shift : shifts) {
            shift.x += weights.tops.x - before.x;
            shift.y += weights.tops.y - before.y;
        }
        return rise;
    }

    /* Turns a tile's products into weights. lower(rise) moves the numerators down.
     *
     * A weight is its mantissa, shifted by its distance from a top. So one OR of all shifts shows whether a top must
     * rise or a score may be unusable, and the usual tile takes one vote. */
    template <typename Lower>
    METHOD void weigh(int listed, tile_scores &scores, uint32_t words, weight_limbs &limbs, Lower lower) {
        const float last_factor = scores.squash<4>(factor, block.args.cap);
        load_key_words(words, scores.exponents);
        if (__builtin_expect(listed & 1, 0)) {
            apply_mask(block.tile_of(listed), last_factor, scores);
        } else {
            scores.scale(last_factor);
        }
        const uint32_t over = opaque(weights.tops.x + LS_ROUNDER_BITS);
        const uint32_t apart = opaque(weights.tops.y - weights.tops.x);
        float fractions[SCORES];
        uint2 shifts[SCORES]; /* for the denominator, and for the numerators */
        uint32_t all = (weights.tops.x + NEAR) / 2;
#pragma unroll
        for (int n = 0; n < SCORES; n++) {
            fractions[n] = ls_score_fraction(scores.of[n]);
            shifts[n].x = over - ls_bits(scores.of[n] + LS_ROUNDER);
            shifts[n].y = shifts[n].x + apart - scores.exponents[n];
            all |= shifts[n].x | shifts[n].y;
        }
        if (__builtin_expect(__any_sync(ALL_LANES, all >= NEAR), 0)) {
            bool usable = true;
#pragma unroll
            for (int n = 0; n < SCORES; n++) {
                /* Keeping the scores would take more registers than putting them together again. */
                const float score = ls_from_bits(over - opaque(shifts[n].x)) - LS_ROUNDER + fractions[n];
                usable &= ls_score_is_usable(score);
            }
            lower(raise_tops(shifts, usable || listed & 1));
        }
        cut(fractions, shifts, limbs);
    }

    METHOD void cut(const float (&fractions)[SCORES], const uint2 (&shifts)[SCORES], weight_limbs &limbs) {
        constexpr int PAIR_BITS = row_weights::PAIR_BITS;
        uint32_t pairs[2] = {}; /* this tile's sums: two limbs in each, the higher from bit PAIR_BITS */
#pragma unroll
        for (int n = 0; n < SCORES; n++) {
            const uint32_t mantissa = ls_fraction_mantissa(fractions[n]);
            const uint32_t weight = __funnelshift_rc(mantissa, 0, shifts[n].x);
            pairs[0] = __dp2a_lo(1U << (16 + PAIR_BITS) | 1U, weight, pairs[0]);
            pairs[1] = __dp2a_hi(1U << (16 + PAIR_BITS) | 1U, weight, pairs[1]);
            limbs[n / 4][n % 4] = __funnelshift_rc(mantissa, 0, shifts[n].y);
        }
#pragma unroll
        for (uint32_t(&of_strip)[LS_LIMBS] : limbs) {
            transpose_bytes(of_strip);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            weights.limbs[2 * i] += pairs[i] % (1 << PAIR_BITS);
            weights.limbs[2 * i + 1] += pairs[i] >> PAIR_BITS;
        }
    }

    METHOD ls_split_record record(int head) {
        const bool is_sound = weights.tops.y < NOTED_NOT_FINITE - 2 * SCORE_LIMIT;
        weights.total();
        const int32_t(&limbs)[LS_LIMBS] = weights.limbs;
        return {{limbs[0], limbs[1], limbs[2], limbs[3]}, weights.tops.x, weights.tops.y, !is_sound, head};
    }
};

#endif
