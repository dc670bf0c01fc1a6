/* Turns a thread's scores of one row into the limbs of their weights, and keeps its share of the row's denominator. */
#ifndef LS_CUDA_ATTENTION_WEIGHTS_CUH
#define LS_CUDA_ATTENTION_WEIGHTS_CUH

#include "kernels/cuda/attention/shared.cuh"

struct row_weights {
    static constexpr int PAIR_BITS =
        12; /* enough for the sum of 16 bytes, and a thread has at most 16 keys in a tile */

    int2 tops = {LS_NO_TOP, LS_NO_TOP}; /* of the denominator, and of the numerators */
    int32_t limbs[LS_LIMBS] = {};
    uint32_t pairs[2] = {}; /* this tile's sums: two limbs in each, the higher from bit PAIR_BITS */

    METHOD void follow(int2 risen) {
        lower_limbs(limbs[0], limbs[1], limbs[2], limbs[3], risen.x - tops.x);
        tops = risen;
    }

    /* Writes the weights of two pairs of neighbouring keys, whose scores lie as in an MMA's accumulators. `row` is this
     * lane's address for stmatrix. */
    METHOD void write(const float *scores, const int2 (&exponents)[2], uint32_t row) {
        /* The tops and the exponents both keep LS_ROUNDER_BITS, which cancels. */
        const int2 over = {opaque(tops.x + LS_ROUNDER_BITS), opaque(tops.y + LS_ROUNDER_BITS)};
        uint32_t word[4];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const float score = scores[n / 2 * 4 + n % 2];
            const int score_exponent = static_cast<int>(ls_bits(score + LS_ROUNDER));
            const uint32_t weight = ls_weight(ls_mantissa(score), score_exponent, over.x);
            pairs[0] = __dp2a_lo(1U << (16 + PAIR_BITS) | 1U, weight, pairs[0]);
            pairs[1] = __dp2a_hi(1U << (16 + PAIR_BITS) | 1U, weight, pairs[1]);
            word[n] = ls_weight(ls_mantissa(score), score_exponent + (n % 2 ? exponents[n / 2].y : exponents[n / 2].x),
                                over.y);
        }
        transpose_bytes(word);
        stmatrix(row, word);
    }

    METHOD void end_tile() {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            limbs[2 * i] += pairs[i] % (1 << PAIR_BITS);
            limbs[2 * i + 1] += pairs[i] >> PAIR_BITS;
            pairs[i] = 0;
        }
    }

    /* The four lanes that share the row call this, once they have followed its final tops. */
    METHOD void add_to(ls_split_record &record) const {
        const int t = lane_index() % 4;
        int32_t mine = 0;
#pragma unroll
        for (int limb = 0; limb < LS_LIMBS; limb++) {
            const int32_t sum = add_lanes<4>(limbs[limb]);
            mine = limb == t ? sum : mine;
        }
        atomicAdd(&record.weight[t], mine);
    }
};

#endif
