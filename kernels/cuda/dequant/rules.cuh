/* The rules of kernels/numerics/weights.h, for the four lanes that share a K block of a row. Each turns the scales of a
 * lane's K fragment into f16 multipliers, and gives the block's unit. */
#ifndef LS_CUDA_DEQUANT_RULES_CUH
#define LS_CUDA_DEQUANT_RULES_CUH

#include "kernels/cuda/dequant/dequantizer.cuh"

DEVICE uint32_t largest_of_row(uint32_t largest) {
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    return max(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
}

DEVICE float top_of_row(uint32_t largest) {
    return ls_weights_top(largest_of_row(largest));
}

/* `scale` has the bits of an f16 in its low half, and the block's scale is `factor` times that. */
template <int TYPE> DEVICE float factored_unit(uint32_t scale, float factor = 1.0F) {
    return ls_finite_or_nan(float_of_half(scale)) * (ls_unit_of(TYPE, factor) * OPERAND_STEPS);
}

/* Takes a pair of factors. Where they have to be made odd, the numerator is even. */
template <int TYPE> DEVICE uint32_t factored_multipliers(uint32_t factors) {
    constexpr int NUMERATOR = ls_numerator_of(TYPE);
    constexpr int DIVISOR = ls_divisor_of(TYPE);
    return NUMERATOR == DIVISOR ? factors
           : NUMERATOR % 2      ? multiply_pairs(factors, f16_pair(NUMERATOR, DIVISOR))
                                : multiply_add_pairs(factors, f16_pair(NUMERATOR, DIVISOR), f16_pair(1, DIVISOR));
}

/* The multipliers are 2^-SHIFT times their true size. */
template <int TYPE, int COUNT, int SHIFT = 0> struct scaled_rule {
    float unit;
    uint32_t multipliers[(COUNT + 1) / 2];

    METHOD void apply(const float (&scales)[COUNT]) {
        constexpr float STEP = 1.0F / (ls_divisor_of(TYPE) << SHIFT);
        uint32_t largest = 0;
#pragma unroll
        for (const float scale : scales) {
            largest = ls_larger_magnitude(largest, scale);
        }
        const float top = top_of_row(largest);
        const float ratio = ls_scaled_ratio(TYPE, top);
        const auto multiplier = [&](float scale) {
            const float n = ls_divisor_of(TYPE) > 1 ? ls_from_bits(ls_bits(__fadd_rd(scale * ratio, LS_ROUNDER)) | 1)
                                                    : fmaf(scale, ratio, LS_ROUNDER);
            return fmaf(n, STEP, -LS_ROUNDER * STEP);
        };
#pragma unroll
        for (int i = 0; i < COUNT; i += 2) {
            multipliers[i / 2] = pack_f16(multiplier(scales[i]), multiplier(scales[(i + 1) % COUNT]));
        }
        unit = top * (ls_unit_of(TYPE, 1.0F) * OPERAND_STEPS);
    }

    METHOD uint32_t multiplier(int i) const {
        return both(multipliers[i / 2], i % 2);
    }
};

template <int TYPE, int COUNT> struct shifted_rule {
    float unit;
    uint32_t terms[COUNT]; /* a multiplier, and an addend in the high half */

    METHOD void apply(const float (&scales)[COUNT], const float (&offsets)[COUNT]) {
        /* As in ls_shifted_reach. Among floats' bits, the signed maximum is the highest float, and the unsigned one is
         * the lowest if any has a sign. */
        constexpr uint32_t SIGN = 0x80000000U;
        int32_t above = 0;
        uint32_t below = SIGN;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const uint32_t first = ls_bits(-offsets[i]);
            const uint32_t last = ls_bits(fmaf(scales[i], static_cast<float>(ls_numerator_of(TYPE)), -offsets[i]));
            above = max(above, max(static_cast<int32_t>(first), static_cast<int32_t>(last)));
            below = max(below, max(first, last));
        }
        const float span = ls_shifted_span({largest_of_row(above), largest_of_row(below) - SIGN});
        const float ratio = ls_shifted_ratio(span);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            terms[i] = pack_f16(ls_shifted_multiplier(TYPE, scales[i], offsets[i], ratio),
                                ls_round_product(offsets[i], ratio) * (-1.0F / OPERAND_STEPS));
        }
        unit = span * (OPERAND_STEPS / LS_SHIFTED_SPAN);
    }

    METHOD mma_pairs weights(int i, mma_pairs codes, int at) const {
        return scaled(codes, for_fields_at(both(terms[i], 0), at), both(terms[i], 1));
    }
};

#endif
