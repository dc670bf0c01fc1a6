/* Turns a thread's scores of one row into the limbs of their weights, and keeps its share of the row's denominator. */
#ifndef LS_CUDA_ATTENTION_WEIGHTS_CUH
#define LS_CUDA_ATTENTION_WEIGHTS_CUH

#include "kernels/cuda/attention/scores.cuh"

struct row_weights {
    static constexpr int PAIR_BITS = 12; /* enough for the sum of 16 bytes */

    int2 tops = {LS_NO_TOP, LS_NO_TOP}; /* of the denominator, and of the numerators */
    int32_t limbs[LS_LIMBS] = {};

    METHOD bool is_under(int2 peaks) const {
        return (peaks.x > tops.x) | (peaks.y > tops.y);
    }

    /* Returns by how many limbs the row's numerators must move down. A row without a top has only zeros, which need no
     * moving. */
    METHOD uint32_t follow(int2 risen) {
        const uint32_t rise = tops.y == LS_NO_TOP ? 0 : min(static_cast<uint32_t>(risen.y - tops.y) / 8, LS_LIMBS);
        lower_limbs(limbs[0], limbs[1], limbs[2], limbs[3], risen.x - tops.x);
        tops = risen;
        return rise;
    }

    /* Where this lane's stores begin in a stage of limbs, if its warp has the eight rows from `first_row`. */
    template <int ROWS, bool STMATRIX> static METHOD int offset_of_lane(int lane, int first_row, int first_key) {
        return STMATRIX ? limb_offset<ROWS>(first_row + (lane & 7), lane >> 3, first_key)
                        : limb_offset<ROWS>(first_row, 0, first_key) + lane * 4;
    }

    /* Writes a warp's weights to a stage of limbs for ROWS rows. `to` includes the lane's offset. */
    template <int ROWS, bool STMATRIX, int COUNT> METHOD void write(const row_scores<COUNT> &scores, uint32_t to) {
        static_assert(COUNT * 255 < 1 << PAIR_BITS, "a limb's sum must fit its bits");
        /* The tops and the exponents both keep LS_ROUNDER_BITS, which cancels. */
        const int2 over = {opaque(tops.x + LS_ROUNDER_BITS), opaque(tops.y + LS_ROUNDER_BITS)};
        uint32_t pairs[2] = {}; /* this tile's sums: two limbs in each, the higher from bit PAIR_BITS */
#pragma unroll
        for (int first = 0; first < COUNT; first += 4) {
            uint32_t word[4];
#pragma unroll
            for (int n = first; n < first + 4; n++) {
                const float score = scores.of[n];
                const int score_exponent = static_cast<int>(ls_bits(score + LS_ROUNDER));
                const uint32_t weight = ls_weight(ls_mantissa(score), score_exponent, over.x);
                pairs[0] = __dp2a_lo(1U << (16 + PAIR_BITS) | 1U, weight, pairs[0]);
                pairs[1] = __dp2a_hi(1U << (16 + PAIR_BITS) | 1U, weight, pairs[1]);
                word[n - first] = ls_weight(ls_mantissa(score), score_exponent + scores.exponents[n], over.y);
            }
            transpose_bytes(word);
            if constexpr (STMATRIX) {
                stmatrix(to + limb_offset<ROWS>(0, 0, scores.key_of(first)), word);
            } else {
#pragma unroll
                for (int limb = 0; limb < LS_LIMBS; limb++) {
                    *shared_pointer<uint32_t>(to + limb_offset<ROWS>(0, limb, scores.key_of(first))) = word[limb];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            limbs[2 * i] += pairs[i] % (1 << PAIR_BITS);
            limbs[2 * i + 1] += pairs[i] >> PAIR_BITS;
        }
    }

    /* The four lanes that share the row call this, once they have followed its final tops. Each gets their total. */
    METHOD void total() {
#pragma unroll
        for (int32_t &limb : limbs) {
            limb = add_lanes<4>(limb);
        }
    }
};

#endif
