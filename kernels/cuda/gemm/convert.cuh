/* A warp turns one K block of activations into the integers of kernels/numerics/activations.h, as MMA operands. Lane l
 * brings elements 8l to 8l + 7. With K fragments, lane 8 * f + j then has fragment f's part of MMAs 2j and 2j + 1.
 * Without, lane l has half of MMA l / 2. */
#ifndef LS_CUDA_GEMM_CONVERT_CUH
#define LS_CUDA_GEMM_CONVERT_CUH

#include "kernels/cuda/common/rows.cuh"

static_assert(WARP * LS_NORM_RUN == LS_K_BLOCK, "a warp's runs are one K block");

/* For an integer under 2^22, this is faster than a conversion. */
DEVICE float float_of(int32_t small) {
    return ls_from_bits(small + LS_ROUNDER_BITS) - LS_ROUNDER;
}

/* Also rounds the limbs to f16. */
template <bool FRAGMENTS> DEVICE uint4 pack_limbs(run_of_floats &run) {
    uint32_t word[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float &low = run[FRAGMENTS ? i / 2 * 4 + i % 2 : 2 * i];
        float &high = run[FRAGMENTS ? i / 2 * 4 + i % 2 + 2 : 2 * i + 1];
        word[i] = pack_f16(low, high);
        low = ls_from_f16(static_cast<uint16_t>(word[i]));
        high = ls_from_f16(static_cast<uint16_t>(word[i] >> 16));
    }
    return {word[0], word[1], word[2], word[3]};
}

/* Four lanes share a group, and each gets its sum. */
DEVICE int32_t sum_of_group(const run_of_floats &run) {
    float sum = 0.0F;
#pragma unroll
    for (const float value : run) {
        sum += value;
    }
    return ls_product_to_int(add_lanes<LS_GROUP / LS_NORM_RUN>(sum), 1.0F);
}

struct block_header {
    float scale; /* negative if the block is refined */
    /* In the first two lanes of each K fragment: the high and the low limbs of its two group sums. */
    uint32_t group_sums;
};

/* The first step of the conversion, for a lane that has any 8 of the block's elements. */
struct shifted_k_block {
    run_of_floats shifted;
    uint32_t largest;
    int shift;
    ls_activation_scale scale;

    METHOD explicit shifted_k_block(const run_of_floats &x)
        : largest(largest_in_warp(largest_of_run(0, x))), shift(ls_activation_shift(largest)) {
        int32_t sum = 0;
        int32_t magnitudes = 0;
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            shifted[i] = is_finite() ? x[i] * ls_pow2(shift) : 0.0F;
            sum += ls_product_to_int(shifted[i], 1.0F);
            magnitudes += ls_product_to_int(fabsf(shifted[i]), 1.0F);
        }
        scale = ls_activation_scale_for(shift, sum_in_warp(sum), sum_in_warp(magnitudes));
    }

    METHOD bool is_finite() const {
        return largest < LS_INFINITY_BITS;
    }

    /* `spare` is the lane's sum of ls_spare_levels. */
    METHOD bool is_refined(float spare, float refining_peak) const {
        return sum_in_warp(ls_product_to_int(spare, 1.0F)) < 0 ||
               (is_finite() && ls_reaches_peak(largest, shift, scale.in, refining_peak));
    }
};

/* The K block with its high limbs, for a product without tensor cores. */
struct rounded_k_block : shifted_k_block {
    run_of_floats high;
    bool refined;

    METHOD rounded_k_block(const run_of_floats &x, float refining_peak) : shifted_k_block(x) {
        float spare = 0.0F;
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            high[i] = ls_activation(shifted[i], scale.in);
            spare += ls_spare_levels(shifted[i], high[i]);
        }
        refined = is_refined(spare, refining_peak);
    }

    METHOD float scale_or_nan() const {
        return is_finite() ? scale.out : ls_nan();
    }
};

/* Whether a part's result lies over the activations. Then only a kernel of its own can convert them. */
static inline bool overwrites_activations(const ls_matmul_args &args, const ls_matmul_part &part) {
    const ls_view &x = args.activations.x;
    const char *end = ls_row_at(&x, x.ne[1] - 1, x.ne[2] - 1, x.ne[3] - 1) + args.k * sizeof(float);
    return reinterpret_cast<const char *>(
               part.dst)<end &&reinterpret_cast<const char *>(part.dst + int64_t{part.rows} * args.tokens)>
        x.data;
}

/* Calls unrounded(shifted, in), emit(operands, false) with the high limbs, and then emit(operands, true) with the low
 * ones if there are any. */
template <bool FRAGMENTS, bool SUMS, typename Unrounded, typename Emit>
DEVICE block_header convert_k_block(const run_of_floats &x, float refining_peak, Unrounded unrounded, Emit emit) {
    const shifted_k_block block(x);
    const run_of_floats &shifted = block.shifted;
    const ls_activation_scale scale = block.scale;
    run_of_floats limbs;
    float spare = 0.0F;
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        limbs[i] = ls_round_product(shifted[i], scale.in);
        spare += ls_spare_levels(shifted[i], limbs[i]);
    }
    const uint4 high = pack_limbs<FRAGMENTS>(limbs);
    const int32_t high_sum = SUMS ? sum_of_group(limbs) : 0;
    const bool refined = block.is_refined(spare, refining_peak);
    unrounded(shifted, scale.in);
    emit(high, false);
    int32_t low_sum = 0;
    if (__builtin_expect(refined, 0)) {
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            limbs[i] = ls_low_limb(shifted[i], scale.in, limbs[i]);
        }
        emit(pack_limbs<FRAGMENTS>(limbs), true);
        low_sum = SUMS ? sum_of_group(limbs) : 0;
    }
    const int32_t group_sum = ls_group_sum(high_sum, low_sum);
    const float limb = float_of(lane_index() % 2 ? group_sum & 255 : group_sum >> 8);
    return {!block.is_finite() ? ls_nan()
            : refined          ? -scale.out
                               : scale.out,
            SUMS ? pack_f16(limb, __shfl_down_sync(ALL_LANES, limb, 4)) : 0};
}

#endif
