#ifndef LS_CUDA_MOE_EXPERT_BIAS_CUH
#define LS_CUDA_MOE_EXPERT_BIAS_CUH

#include "kernels/cuda/common/launch.cuh"

/* For use before pdl_wait. The id may be stale then, which only wastes the prefetch, and L1 does not keep it. */
DEVICE void prefetch_bias(const ls_expert_bias &bias, const int32_t *id, int64_t length, int64_t i) {
    if (const float *row = ls_bias_row_for(&bias, __ldcg(id), length).row) {
        prefetch_l2(row + i);
    }
}

#endif
