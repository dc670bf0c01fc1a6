/* ls_convert_activations, with vectors. */
#include "kernels/cpu/matmul/parts.h"

enum { VECTORS = LS_K_BLOCK / LS_LANES, GROUP_VECTORS = LS_GROUP / LS_LANES };

LS_FN i32v magnitudes_of(i32v x) {
    return v_max(x, -x);
}

/* Also gives each group's sum. */
static void store_limbs(const i32v x[VECTORS], int16_t *limbs, int32_t sums[LS_BLOCK_GROUPS]) {
    for (int64_t step = 0; step < LS_BLOCK_STEPS; step++) {
        v_narrow(&x[4 * step], (i16v *)limbs + 2 * step);
    }
    for (int64_t group = 0; group < LS_BLOCK_GROUPS; group++) {
        i32v sum = {0};
        for (int i = 0; i < GROUP_VECTORS; i++) {
            sum += x[group * GROUP_VECTORS + i];
        }
        sums[group] = v_sum(sum);
    }
}

void LS_VARIANT(convert_activations)(const float x[LS_K_BLOCK], float refining_peak, struct ls_limbs *high,
                                     struct ls_limbs *low, float *unrounded) {
    i32v tops = {0};
    for (int64_t i = 0; i < VECTORS; i++) {
        tops = v_max(tops, v_magnitude_bits((f32v)v_load(x + i * LS_LANES)));
    }
    const uint32_t largest = (uint32_t)v_largest(tops);
    if (largest >= LS_INFINITY_BITS) {
        *high = (struct ls_limbs){.scale = ls_nan()};
        if (unrounded) {
            memset(unrounded, 0, sizeof(ls_unrounded_block));
        }
        return;
    }
    const int shift = ls_activation_shift(largest);
    f32v shifted[VECTORS];
    i32v sum = {0};
    i32v magnitudes = {0};
    for (int64_t i = 0; i < VECTORS; i++) {
        shifted[i] = (f32v)v_load(x + i * LS_LANES) * ls_pow2(shift);
        const i32v whole = v_product_to_int(shifted[i], v_splat(1.0F));
        sum += whole;
        magnitudes += magnitudes_of(whole);
    }
    const struct ls_activation_scale scale = ls_activation_scale_for(shift, v_sum(sum), v_sum(magnitudes));
    const f32v in = v_splat(scale.in);
    i32v limbs[VECTORS];
    i32v spare = {0};
    for (int i = 0; i < VECTORS; i++) {
        limbs[i] = v_truncate(v_round_to_f16(v_fma(shifted[i], in, v_splat(LS_ROUNDER)) - LS_ROUNDER));
        spare += (shifted[i] != 0.0F) & (v_min(magnitudes_of(limbs[i]), v_splat_int(128)) - 32);
    }
    for (int64_t i = 0; unrounded && i < VECTORS; i++) {
        v_store(unrounded + i * LS_LANES, (u8v)(shifted[i] * in));
    }
    int32_t high_sums[LS_BLOCK_GROUPS];
    int32_t low_sums[LS_BLOCK_GROUPS] = {0};
    store_limbs(limbs, high->limbs, high_sums);
    high->scale = scale.out;
    high->refined = v_sum(spare) < 0 || ls_reaches_peak(largest, shift, scale.in, refining_peak);
    if (high->refined) {
        for (int i = 0; i < VECTORS; i++) {
            limbs[i] = v_product_to_int(v_fma(shifted[i], in, -v_to_float(limbs[i])), v_splat(LS_LOW_LIMB));
        }
        store_limbs(limbs, low->limbs, low_sums);
    }
    for (int group = 0; group < LS_BLOCK_GROUPS; group++) {
        high->group_sums[group] = (float)ls_group_sum(high_sums[group], low_sums[group]);
    }
}
