/* mma without tensor cores: each lane gathers its two rows and two columns, and takes ls_tensor_step four times. */
#ifndef LS_CUDA_COMMON_SOFTWARE_MMA_CUH
#define LS_CUDA_COMMON_SOFTWARE_MMA_CUH

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/numerics/mma.h"

constexpr int ON_TENSOR_CORES = -1;

/* The family whose steps a launch takes in software, or ON_TENSOR_CORES. */
static inline int software_family(const ls_launch *how, bool bf16) {
    return how->in_software[bf16] ? how->arithmetic : ON_TENSOR_CORES;
}

/* Of the four lanes of a group, lane t holds slots 2t and 2t + 1 in `early`, and those 8 later in `late`. */
DEVICE void gather_slots(uint16_t (&slots)[LS_STEP], uint32_t early, uint32_t late, int group) {
#pragma unroll
    for (int pair = 0; pair < LS_STEP / 2; pair++) {
        const uint32_t both = __shfl_sync(ALL_LANES, pair < 4 ? early : late, group * 4 + pair % 4);
        slots[2 * pair] = static_cast<uint16_t>(both);
        slots[2 * pair + 1] = static_cast<uint16_t>(both >> 16);
    }
}

/* One sum of each lane: the row of its own group, with the column of group `column`. */
static __device__ __noinline__ float software_step(int family, bool bf16, uint2 a, uint2 b, int column, float sum) {
    uint16_t row_slots[LS_STEP];
    uint16_t column_slots[LS_STEP];
    gather_slots(row_slots, a.x, a.y, lane_index() / 4);
    gather_slots(column_slots, b.x, b.y, column);
    return ls_tensor_step(family, bf16, row_slots, column_slots, sum);
}

DEVICE void software_mma(int family, bool bf16, float *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        sums[i] =
            software_step(family, bf16, {a[i / 2], a[i / 2 + 2]}, {b0, b1}, lane_index() % 4 * 2 + i % 2, sums[i]);
    }
}

#endif
