/* Four neighbouring floats of any type, from the words of one load. */
#ifndef LS_CUDA_COMMON_WIDEN_CUH
#define LS_CUDA_COMMON_WIDEN_CUH

#include "kernels/cuda/common/launch.cuh"

DEVICE float4 widen_run(int type, uint4 run) {
    if (type == LS_F32) {
        return reinterpret_cast<const float4 &>(run);
    }
    if (type == LS_F16) {
        return {ls_from_f16(run.x), ls_from_f16(run.x >> 16), ls_from_f16(run.y), ls_from_f16(run.y >> 16)};
    }
    return {ls_from_bf16(run.x), ls_from_bf16(run.x >> 16), ls_from_bf16(run.y), ls_from_bf16(run.y >> 16)};
}

#endif
