/* dot_exact's sum of terms that are cut to a grid, in f32 and 32-bit instructions.
 *
 * A term is scaled so that the grid is f32's smallest step, 2^-149. Rounding that product toward zero is the cut, and a
 * GPU takes subnormals at full speed. The term is then added, rounding down, to `high`, whose last bit is 2^24 steps.
 * What that drops is from 0 to 2^24 - 1 steps, so its bits are that very integer, which is added to `low`. */
#ifndef LS_CUDA_GEMM_DOT_SUM_CUH
#define LS_CUDA_GEMM_DOT_SUM_CUH

#include "kernels/cuda/common/lanes.cuh"

struct exact_sum {
    static constexpr int LOW_BITS = 24;
    static constexpr int MOST_TERMS = 1 << (32 - LOW_BITS - 1); /* between carries */
    static constexpr float START = 0x1.8p-102F;
    static constexpr int TOP_EXPONENT = LS_DOT_GRID_BITS + 127; /* of the largest term whose scale is an f32 */
    static_assert(int64_t{MOST_TERMS} << (LS_DOT_GRID_BITS + 1) <= int64_t{1} << (LOW_BITS + 22),
                  "`high` keeps its exponent");

    float scale; /* NaN if a term is not finite, and 0 if one is too large for this way of adding */
    float high = START;
    uint32_t low = 0;
    int64_t units = 0;

    METHOD void set_largest(float largest) {
        const int shift = TOP_EXPONENT - static_cast<int>(ls_bits(largest) >> 23);
        const uint32_t bits = shift >= 23 ? static_cast<uint32_t>(shift - 22) << 23 : shift >= 0 ? 1U << shift : 0U;
        scale = largest < INFINITY ? ls_from_bits(bits) : ls_nan();
    }

    METHOD void add(float term) {
        const float cut = __fmul_rz(term, scale);
        const float before = high;
        high = __fadd_rd(before, cut);
        low += ls_bits(__fadd_rn(__fsub_rn(before, high), cut)); /* in this order, a zero is +0 */
    }

    METHOD void carry() {
        units += static_cast<int32_t>(ls_bits(high) - ls_bits(START)) * (int64_t{1} << LOW_BITS) + low;
        scale = isnan(high) ? ls_nan() : scale;
        high = START;
        low = 0;
    }

    /* Joins the sums of lanes that had the same largest term. */
    template <int LANES> METHOD void join() {
        units = add_lanes<LANES>(units);
        scale = ls_from_bits(largest_of_lanes<LANES>(ls_bits(scale)));
    }

    METHOD bool is_too_large() const {
        return scale == 0.0F;
    }

    METHOD float result() const {
        const uint32_t bits = ls_bits(scale);
        const int shift = bits >> 23 ? static_cast<int>(bits >> 23) + 22 : 31 - __clz(static_cast<int>(bits));
        return isnan(scale) ? ls_nan() : ls_dot_result(units, static_cast<uint32_t>(TOP_EXPONENT - shift) << 23);
    }
};

#endif
