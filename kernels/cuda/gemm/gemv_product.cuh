/* The GEMV's product of a warp tile's K block with the activations that a consumer holds, in f16 MMAs. */
#ifndef LS_CUDA_GEMM_GEMV_PRODUCT_CUH
#define LS_CUDA_GEMM_GEMV_PRODUCT_CUH

#include "kernels/cuda/gemm/gemv_activations.cuh"

template <int GROUPS> struct accumulators { float of[GROUPS][4]; };

/* Whether ptxas would spill registers to overlap this quarter with the next. */
DEVICE constexpr bool ends_overlap(int type, [[maybe_unused]] int quarter) {
#if __CUDA_ARCH__ == 800
    if (type == LS_Q6_K) {
        return quarter == 1;
    }
#endif
    return ls_rule_of(type) == LS_FLOAT_RULE || (type == LS_Q5_K && !IS_HOPPER);
}

/* Multiplies one limb of a K block by the activations that are held. MMA s adds to chain s % CHAINS. */
template <bool LOW_WEIGHTS, int TYPE, int GROUPS, int CHAINS>
DEVICE void mma_limbs(dequantizer<TYPE> (&halves)[2], const held_activations<GROUPS> &held, uint32_t zero,
                      accumulators<GROUPS> (&chains)[CHAINS]) {
    fetch_quarter(halves, 0);
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        uint32_t a[QUARTER_MMAS][4];
        dequantize_quarter<LOW_WEIGHTS>(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
#pragma unroll
        for (int i = 0; i < QUARTER_MMAS * GROUPS; i++) {
            const int s = i / GROUPS;
            const uint4 &pair = held.pairs[quarter * 2 + s / 2][i % GROUPS];
            mma(chains[s % CHAINS].of[i % GROUPS], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
        }
        if (ends_overlap(TYPE, quarter)) {
            scheduling_barrier(zero);
        }
    }
}

/* Finds what the low limbs in scratch carry into the accumulators. They borrow the registers of the high limbs, which
 * find_operands() finds again each time, so that no address is held meanwhile. */
template <int TYPE, int GROUPS, typename Locator>
DEVICE accumulators<GROUPS> find_carries(const ls_matmul_args &args, const fragment_source (&rows)[2],
                                         Locator find_operands, held_activations<GROUPS> &held) {
    accumulators<GROUPS> acc[1] = {};
    float scales[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        scales[group] = __shfl_sync(ALL_LANES, held.scale, group, ROW_LANES);
    }
    if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
        dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
        mma_limbs<true>(halves, held, args.k >> 31, acc);
    }
    held.load_refined(scales, find_operands() + args.low_limbs_at);
    dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
    mma_limbs<false>(halves, held, args.k >> 31, acc);
    held.load_refined(scales, find_operands());
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        acc[0].of[i / 4][i % 4] = carry_of(acc[0].of[i / 4][i % 4], scale_of_accumulator(scales[i / 4], i));
    }
    scheduling_barrier(args.k >> 31);
    return acc[0];
}

/* The same from folded limbs, whose sums lie two lanes further on. */
DEVICE void add_folded_carries(float (&acc)[4], float scale) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        acc[i] +=
            carry_of(__shfl_xor_sync(ALL_LANES, acc[i], LS_GEMV_FOLDED_TOKENS / 2), scale_of_accumulator(scale, i));
    }
}

/* Returns the K block's values. An SM has few consumers, so each keeps two MMAs under way. The sums are exact, in
 * any order. */
template <int TYPE, int GROUPS>
DEVICE accumulators<GROUPS> mma_k_block(dequantizer<TYPE> (&halves)[2], const held_activations<GROUPS> &held,
                                        uint32_t zero, const accumulators<GROUPS> &carries) {
    constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    accumulators<GROUPS> chains[2 / GROUPS] = {carries};
    mma_limbs<false>(halves, held, zero, chains);
    const k_block_units<MINIMUMS> units(halves);
    float minimums[GROUPS][4] = {};
#pragma unroll
    for (int group = 0; MINIMUMS && group < GROUPS; group++) {
        mma(minimums[group], units.minimums, held.group_sums[group][0], held.group_sums[group][1]);
    }
    accumulators<GROUPS> values = chains[0];
    if constexpr (GROUPS == 1) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values.of[0][i] += chains[1].of[0][i];
        }
        if (ls_rule_of(TYPE) != LS_FLOAT_RULE && __builtin_expect(held.low_limbs == FOLDED, 0)) {
            add_folded_carries(values.of[0], held.scale);
        }
    }
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        values.of[i / 4][i % 4] = units.value(i % 4, values.of[i / 4][i % 4], minimums[i / 4][i % 4]);
    }
    return values;
}

#endif
