/* An MMA without tensor cores. Each lane gathers its two rows and two columns, and calls ls_emulate_mma four times. */
#ifndef LS_CUDA_COMMON_SOFTWARE_MMA_CUH
#define LS_CUDA_COMMON_SOFTWARE_MMA_CUH

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/numerics/mma.h"

constexpr int ON_TENSOR_CORES = -1;

/* The family whose MMAs this launch does in software, or ON_TENSOR_CORES. */
static inline int software_family(const ls_launch_config *how, bool bf16) {
    return how->in_software[bf16] ? how->arithmetic : ON_TENSOR_CORES;
}

/* Among the four lanes of a group, lane t holds k = 2t and 2t + 1 in `low`, and k = 2t + 8 and 2t + 9 in `high`. */
DEVICE void gather_operands(uint16_t (&operands)[LS_MMA_K], uint32_t low, uint32_t high, int group) {
#pragma unroll
    for (int pair = 0; pair < LS_MMA_K / 2; pair++) {
        const uint32_t both = __shfl_sync(ALL_LANES, pair < 4 ? low : high, group * 4 + pair % 4);
        operands[2 * pair] = static_cast<uint16_t>(both);
        operands[2 * pair + 1] = static_cast<uint16_t>(both >> 16);
    }
}

/* Updates one accumulator in each lane, from the row of the lane's own group and the column of group `column`. */
static __device__ __noinline__ float software_mma_element(int family, bool bf16, uint2 a, uint2 b, int column,
                                                          float sum) {
    uint16_t row_operands[LS_MMA_K];
    uint16_t column_operands[LS_MMA_K];
    gather_operands(row_operands, a.x, a.y, lane_index() / 4);
    gather_operands(column_operands, b.x, b.y, column);
    return ls_emulate_mma(family, bf16, row_operands, column_operands, sum);
}

DEVICE void software_mma(int family, bool bf16, float *acc, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        acc[i] = software_mma_element(family, bf16, {a[i / 2], a[i / 2 + 2]}, {b0, b1}, lane_index() % 4 * 2 + i % 2,
                                      acc[i]);
    }
}

#endif
