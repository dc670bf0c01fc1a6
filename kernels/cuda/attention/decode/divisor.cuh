/* Division by a number that the launcher knows, in two instructions. A kernel starts with a cold icache, and a plain
 * division takes twenty. */
#ifndef LS_CUDA_ATTENTION_DECODE_DIVISOR_CUH
#define LS_CUDA_ATTENTION_DECODE_DIVISOR_CUH

#include "kernels/cuda/arch/ptx.cuh"

/* It is exact for dividends below 2^31. */
struct divisor {
    int value;
    uint32_t multiplier;
    int shift;

    explicit divisor(int64_t by) : value(static_cast<int>(ls_min(ls_max(by, 1), INT32_MAX))) {
        shift = 31 + (value > 1 ? 32 - __builtin_clz(value - 1) : 0);
        multiplier = static_cast<uint32_t>(ls_ceil_div(int64_t{1} << shift, value));
    }

    METHOD int quotient(int dividend) const {
        return static_cast<int>(uint64_t{multiplier} * static_cast<uint32_t>(dividend) >> shift);
    }

    METHOD int remainder(int dividend) const {
        return dividend - quotient(dividend) * value;
    }
};

#endif
