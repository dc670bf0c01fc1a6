/* The GEMV's product of a lone token with Q4_K, PQ2_0 or PTQ1_0. It multiplies the codes as they lie, in int8 MMAs, and
 * gets the same integers as from f16. An activation is 256 * high + low with two signed bytes. The token leaves columns
 * free, and those keep apart all that needs a factor of its own. Columns 2f and 2f + 1 have the high and the low bytes
 * of some activations and zeros for the rest, and their sums go to the lanes of K fragment f:
 *
 *   f           0             1             2             3
 *   Q4_K        fragment 0    fragment 1    fragment 2    fragment 3    low limbs take MMAs of their own
 *   ternary     first block   its low limbs second block  its low limbs */
#ifndef LS_CUDA_GEMM_GEMV_BYTES_CUH
#define LS_CUDA_GEMM_GEMV_BYTES_CUH

#include "kernels/cuda/dequant/ternary_codes.cuh"
#include "kernels/cuda/gemm/warp_tile.cuh"

constexpr int BYTE_MMAS = CODE_WORDS / 2;

/* One limb of a lane's activations, for all the MMAs of a K block. */
struct byte_operands {
    uint4 quarters[QUARTERS] = {};

    METHOD void multiply(int32_t (&acc)[4], int i, const uint32_t (&a)[4]) const {
        const uint4 &four = quarters[i / 2];
        mma_codes(acc, a, i % 2 ? four.z : four.x, i % 2 ? four.w : four.y);
    }

    /* `planes` has the K block's high bytes and then its low ones, in the order of the elements. */
    METHOD void gather_fragment(const char *planes, int lane) {
        const int column = lane / ROW_LANES;
        const int fragment = lane % ROW_LANES;
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            load_shared_if(column / 2 == fragment, planes + column % 2 * LS_K_BLOCK + fragment * 64 + q * 16,
                           quarters[q]);
        }
    }

    METHOD void gather_ternary(int type, bool low, const char *planes, int lane) {
        const int column = lane / ROW_LANES;
        const int fragment = lane % ROW_LANES;
        const char *plane = planes + column % 2 * LS_K_BLOCK;
        const bool wanted = column / 2 == (fragment & 2) + low;
        code_words got;
        type == LS_PQ2_0 ? ternary_codes<LS_PQ2_0>::gather(plane, fragment, got)
                         : ternary_codes<LS_PTQ1_0>::gather(plane, fragment, got);
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            uint4 &four = quarters[q];
            four = {wanted ? got[4 * q] : four.x, wanted ? got[4 * q + 1] : four.y, wanted ? got[4 * q + 2] : four.z,
                    wanted ? got[4 * q + 3] : four.w};
        }
    }
};

struct byte_activations {
    char *planes; /* shared memory of this warp's. Q4_K's low limbs stay there. */
    byte_operands operands = {};
    int32_t block_sum = 0; /* of this lane's columns of a ternary block, which the codes' offset of one meets */

    static METHOD int32_t sum_of(const int32_t (&acc)[4], int half) {
        return acc[2 * half] * 256 + acc[2 * half + 1];
    }

    /* Takes one limb of each lane's eight activations, as pairs of f16 in the order (0, 2), (1, 3), (4, 6), (5, 7). With
     * 128 added, an activation's second byte is its high one, and its first is 128 more than its low one. */
    METHOD void fill_planes(uint4 limbs, int lane) const {
        const auto shorts = [](uint32_t pair) {
            constexpr float BIASED = LS_ROUNDER + 128;
            return __byte_perm(ls_bits(float_of_half(pair) + BIASED), ls_bits(float_of_half(pair >> 16) + BIASED),
                               0x5410);
        };
        const uint4 all = {shorts(limbs.x), shorts(limbs.y), shorts(limbs.z), shorts(limbs.w)};
        __syncwarp();
        reinterpret_cast<uint2 *>(planes)[lane] = {__byte_perm(all.x, all.y, 0x7351),
                                                   __byte_perm(all.z, all.w, 0x7351)};
        reinterpret_cast<uint2 *>(planes + LS_K_BLOCK)[lane] = {__byte_perm(all.x, all.y, 0x6240) ^ 0x80808080U,
                                                                __byte_perm(all.z, all.w, 0x6240) ^ 0x80808080U};
        __syncwarp();
    }

    template <bool TERNARY> METHOD void take(int type, const uint4 (&limbs)[2], bool refined) {
        const int lane = fresh_lane_index();
        operands = {};
        fill_planes(limbs[0], lane);
        TERNARY ? operands.gather_ternary(type, false, planes, lane) : operands.gather_fragment(planes, lane);
        if (__builtin_expect(refined, 0)) {
            fill_planes(limbs[1], lane);
            if constexpr (TERNARY) {
                operands.gather_ternary(type, true, planes, lane);
            }
        }
        if constexpr (TERNARY) {
            constexpr uint32_t ONES = 0x01010101;
            int32_t chains[2][4] = {};
#pragma unroll
            for (int i = 0; i < BYTE_MMAS; i++) {
                operands.multiply(chains[i % 2], i, {ONES, ONES, ONES, ONES});
            }
            block_sum = sum_of(chains[0], 0) + sum_of(chains[1], 0);
        }
    }

    /* The two functions of this name give the K block's values, as the first column of an MMA's accumulators. */
    template <int TYPE>
    METHOD void multiply_k_block(type_tag<TYPE>, const fragment_source (&rows)[2], bool refined, const uint32_t (&)[2],
                                 float (&values)[4]) const {
        const ternary_codes<TYPE> halves[2] = {rows[0], rows[1]};
        int32_t chains[2][4] = {};
#pragma unroll
        for (int i = 0; i < BYTE_MMAS; i++) {
            operands.multiply(chains[i % 2], i,
                              {halves[0].codes[2 * i], halves[1].codes[2 * i], halves[0].codes[2 * i + 1],
                               halves[1].codes[2 * i + 1]});
        }
        float totals[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int32_t sum =
                sum_of(chains[0], half) + (sum_of(chains[1], half) >> ternary_codes<TYPE>::ODD_SHIFT) - block_sum;
            const float own =
                static_cast<float>(sum) * (float_of_half(halves[half].multipliers[0]) * (1.0F / OPERAND_STEPS));
            totals[half] = own + __shfl_xor_sync(ALL_LANES, own, 2);
        }
        if (__builtin_expect(refined, 0)) {
#pragma unroll
            for (float &total : totals) {
                total += carry_of(__shfl_xor_sync(ALL_LANES, total, 1), -1.0F);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = i % 2 ? 0.0F : totals[i / 2] * halves[i / 2].unit;
        }
    }

    /* A chain is one of the K fragment's two groups. The second's codes stay in the high nibbles. */
    static METHOD void multiply_limb(const fragment_source (&rows)[2], const uint32_t (&factors)[2],
                                     const byte_operands &limb, int32_t (&totals)[2]) {
        words nibbles[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            nibbles[i % 2][i / 2] = load_words(rows[i % 2].k_block + 16 + rows[i % 2].fragment * 32 + i / 2 * 16);
        }
        int32_t chains[2][4] = {};
#pragma unroll
        for (int i = 0; i < BYTE_MMAS; i++) {
            const auto codes = [&](int half, int n) {
                return nibbles[half][i / 4].at[i / 2 % 2 * 2 + n] & 0x0F0F0F0FU << i % 2 * 4;
            };
            limb.multiply(chains[i % 2], i % 2 * 4 + i / 2, {codes(0, 0), codes(1, 0), codes(0, 1), codes(1, 1)});
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            /* The products of bytes pick a scale each, on another pipe than that of the masks. */
            totals[half] = sum_of(chains[0], half) * static_cast<int32_t>(__dp4a(factors[half], 0x10U, 0U)) +
                           sum_of(chains[1], half) * static_cast<int32_t>(__dp4a(factors[half], 0x100U, 0U));
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            totals[i % 2] += __shfl_xor_sync(ALL_LANES, totals[i % 2], 1 + i / 2);
        }
    }

    /* The totals are 16 times too large, and the minimums are subnormals, as the operands of a dequantizer are. */
    METHOD void multiply_k_block(type_tag<LS_Q4_K>, const fragment_source (&rows)[2], bool refined,
                                 const uint32_t (&group_sums)[2], float (&values)[4]) const {
        const words heads[2] = {load_words(rows[0].k_block), load_words(rows[1].k_block)};
        const uint32_t factors[2] = {k_quant_factors(heads[0], rows[0].fragment),
                                     k_quant_factors(heads[1], rows[1].fragment)};
        const uint32_t low[2] = {permute(factors[0], 0, 0x4342), permute(factors[1], 0, 0x4342)};
        float minimums[4] = {};
        mma(minimums, {multiply_pairs(low[0], f16_pair(256)), multiply_pairs(low[1], f16_pair(256)), low[0], low[1]},
            group_sums[0], group_sums[1]);
        int32_t totals[2];
        multiply_limb(rows, factors, operands, totals);
        if (__builtin_expect(refined, 0)) {
            byte_operands low_limb;
            low_limb.gather_fragment(planes, fresh_lane_index());
            __syncwarp();
            int32_t lows[2];
            multiply_limb(rows, factors, low_limb, lows);
            totals[0] += ls_round_low_sum(lows[0] >> 4) * 16;
            totals[1] += ls_round_low_sum(lows[1] >> 4) * 16;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t units = multiply_add_pairs(heads[half].at[0], 0, heads[half].at[0]); /* finite, or NaN */
            values[2 * half] =
                ls_block_value(static_cast<float>(totals[half]), float_of_half(units) * (1.0F / 16), minimums[2 * half],
                               float_of_half(units >> 16) * (OPERAND_STEPS / LS_GROUP_SUM_UNIT));
            values[2 * half + 1] = 0.0F;
        }
    }
};

#endif
