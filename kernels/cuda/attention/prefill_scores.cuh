/* The softmax of prefill attention, which turns sums of Q.K into the limbs of weights. A thread holds one row for 16 keys
 * of a tile, and four neighbouring lanes hold the same row. The arithmetic is in kernels/numerics/attention.h. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SCORES_CUH
#define LS_CUDA_ATTENTION_PREFILL_SCORES_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"
#include "kernels/cuda/attention/weights.cuh"

using tile_scores = row_scores<SCORES>;
using tile_shifts = uint2[SCORES]; /* for the denominator, and for the numerators */

struct tile_weights {
    uint32_t of_denominator[SCORES];
    weight_limbs limbs; /* of the numerators */
};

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
    METHOD bool apply_mask(int tile, float last_factor, tile_scores &scores) const {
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
        return scores.mask(last_factor, block.shared.mask_factors[thread / ROW_LANES],
                           [&](int n) { return f16_of_pair(pairs[n / 2], n % 2); });
    }

    /* Raises the row's tops over the scores, whose shifts follow. Returns by how many limbs the numerators move down. */
    METHOD uint32_t raise_tops(tile_shifts &shifts, bool usable) {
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

    /* A weight is its mantissa, shifted by its distance from a top. Returns the OR of all shifts, which is under NEAR
     * unless a top must rise or a score may be unusable. */
    METHOD uint32_t measure(const tile_scores &scores, tile_shifts &shifts) const {
        const uint32_t over = opaque(weights.tops.x + LS_ROUNDER_BITS);
        const uint32_t apart = opaque(weights.tops.y - weights.tops.x);
        uint32_t all = 0;
#pragma unroll
        for (int n = 0; n < SCORES; n++) {
            shifts[n].x = over - ls_bits(scores.of[n] + LS_ROUNDER);
            shifts[n].y = shifts[n].x + apart - scores.exponents[n];
            all |= shifts[n].x | shifts[n].y;
        }
        return all;
    }

    static METHOD void cut(const tile_scores &scores, const tile_shifts &shifts, tile_weights &out) {
#pragma unroll
        for (int n = 0; n < SCORES; n++) {
            const uint32_t mantissa = ls_mantissa(scores.of[n]);
            out.of_denominator[n] = __funnelshift_rc(mantissa, 0, shifts[n].x);
            out.limbs[n / 4][n % 4] = __funnelshift_rc(mantissa, 0, shifts[n].y);
        }
#pragma unroll
        for (uint32_t(&of_strip)[LS_LIMBS] : out.limbs) {
            transpose_bytes(of_strip);
        }
    }

    /* Whether a tile is likely to be a usual one: even, without a cap, and under tops that are near zero. */
    METHOD bool may_be_usual(int listed) const {
        return !(listed & 1) & (block.args.cap == 0.0F) & (weights.tops.x + NEAR < 2 * NEAR);
    }

    /* Weighs the products of a usual tile, with no branch. Returns whether it was one for the whole warp. */
    METHOD bool weigh_usual(tile_scores scores, uint32_t words, tile_weights &out) const {
        tile_shifts shifts;
        load_key_words(words, scores.exponents);
        scores.scale(factor);
        const bool is_usual = __all_sync(ALL_LANES, measure(scores, shifts) < NEAR);
        cut(scores, shifts, out);
        return is_usual;
    }

    /* Weighs the products of any tile. lower(rise) moves the numerators down. */
    template <typename Lower>
    METHOD void weigh_any(int listed, tile_scores &scores, uint32_t words, tile_weights &out, Lower lower) {
        const float last_factor = scores.squash<4>(factor, block.args.cap);
        load_key_words(words, scores.exponents);
        bool usable = true;
        if (listed & 1) {
            usable = apply_mask(block.tile_of(listed), last_factor, scores);
        } else {
            scores.scale(last_factor);
#pragma unroll
            for (const float score : scores.of) {
                usable &= ls_score_is_usable(score);
            }
        }
        tile_shifts shifts;
        measure(scores, shifts);
        const uint32_t rise = raise_tops(shifts, usable);
        cut(scores, shifts, out);
        lower(rise);
    }

    METHOD void add_to_denominator(const tile_weights &tile) {
        constexpr int PAIR_BITS = row_weights::PAIR_BITS;
        uint32_t pairs[2] = {}; /* this tile's sums: two limbs in each, the higher from bit PAIR_BITS */
#pragma unroll
        for (const uint32_t weight : tile.of_denominator) {
            pairs[0] = __dp2a_lo(1U << (16 + PAIR_BITS) | 1U, weight, pairs[0]);
            pairs[1] = __dp2a_hi(1U << (16 + PAIR_BITS) | 1U, weight, pairs[1]);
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
