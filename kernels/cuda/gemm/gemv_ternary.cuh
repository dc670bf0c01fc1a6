/* The GEMV's product of PQ2_0 or PTQ1_0 with a lone token. It multiplies the codes as they lie, in an int8 MMA, and
 * gets the same integers as from f16. An activation is 256 * high + low with two signed bytes, and the MMA's columns
 * keep apart all that needs a factor of its own. The lanes of K fragment f get the sums of columns 2f and 2f + 1:
 *
 *   column      0     1     2     3     4     5     6     7
 *   byte        high  low   high  low   high  low   high  low
 *   limb        high        low         high        low          the low limbs are zeros unless the block is refined
 *   block       first                   second                   the other block's activations are zeros */
#ifndef LS_CUDA_GEMM_GEMV_TERNARY_CUH
#define LS_CUDA_GEMM_GEMV_TERNARY_CUH

#include "kernels/cuda/dequant/ternary_codes.cuh"
#include "kernels/cuda/gemm/byte_limbs.cuh"
#include "kernels/cuda/gemm/warp_tile.cuh"

/* They take the registers of the f16 operands. */
struct byte_activations {
    uint4 (*quarters)[1];
    uint32_t (&sums)[2]; /* of this lane's two columns, negated: what the codes' offset of one is worth */

    METHOD void multiply(int32_t (&acc)[4], int i, const uint32_t (&a)[4]) const {
        const uint4 &four = quarters[i / 2][0];
        mma_signed_bytes(acc, a, i % 2 ? four.z : four.x, i % 2 ? four.w : four.y);
    }

    /* Takes one limb of this lane's eight activations. The other columns stay as they are. `planes` is shared memory of this warp's. */
    METHOD void take(int type, uint4 limbs, bool low, char *planes, int lane) const {
        const uint4 bytes = byte_limbs_of(limbs);
        const auto high = [](uint32_t floor, uint32_t rest) { return __vadd4(floor, rest >> 7 & 0x01010101); };
        __syncwarp();
        reinterpret_cast<uint2 *>(planes)[lane] = {high(bytes.x, bytes.z), high(bytes.y, bytes.w)};
        reinterpret_cast<uint2 *>(planes + LS_K_BLOCK)[lane] = {bytes.z, bytes.w};
        __syncwarp();
        const int column = lane / ROW_LANES;
        const int fragment = lane % ROW_LANES;
        const char *plane = planes + column % 2 * LS_K_BLOCK;
        code_words got;
        type == LS_PQ2_0 ? ternary_codes<LS_PQ2_0>::gather(plane, fragment, got)
                         : ternary_codes<LS_PTQ1_0>::gather(plane, fragment, got);
        const bool wanted = column / 2 == (fragment & 2) + low;
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            const uint4 other = quarters[q][0];
            quarters[q][0] = {wanted ? got[4 * q] : other.x, wanted ? got[4 * q + 1] : other.y,
                              wanted ? got[4 * q + 2] : other.z, wanted ? got[4 * q + 3] : other.w};
        }
    }

    METHOD void add_up() const {
        int32_t chains[2][4] = {};
#pragma unroll
        for (int i = 0; i < CODE_WORDS / 2; i++) {
            multiply(chains[i % 2], i, {~0U, ~0U, ~0U, ~0U});
        }
        sums[0] = chains[0][0] + chains[1][0];
        sums[1] = chains[0][1] + chains[1][1];
    }

    /* Gives the K block's values, as the first column of an MMA's accumulators. */
    template <int TYPE>
    METHOD void multiply_k_block(const fragment_source (&rows)[2], bool refined, float (&values)[4]) const {
        const ternary_codes<TYPE> halves[2] = {rows[0], rows[1]};
        int32_t chains[2][4] = {};
#pragma unroll
        for (int i = 0; i < CODE_WORDS / 2; i++) {
            multiply(chains[i % 2], i,
                     {halves[0].codes[2 * i], halves[1].codes[2 * i], halves[0].codes[2 * i + 1],
                      halves[1].codes[2 * i + 1]});
        }
        const int32_t offset = static_cast<int32_t>(sums[0] * 256 + sums[1]);
        float totals[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto sum_of = [&](int chain) { return chains[chain][2 * half] * 256 + chains[chain][2 * half + 1]; };
            const int32_t sum = sum_of(0) + (sum_of(1) >> ternary_codes<TYPE>::ODD_SHIFT) + offset;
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
};

#endif
