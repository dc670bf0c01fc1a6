/* What dot_f32's kernels share. */
#ifndef LS_CUDA_GEMM_DOT_CUH
#define LS_CUDA_GEMM_DOT_CUH

#include "kernels/cuda/common/lanes.cuh"

static_assert(LS_DOT_LANES == WARP && LS_DOT_RUN * sizeof(float) == LS_VEC16, "a lane's run is one load");

DEVICE float add_run(float4 w, float4 x, float sum) {
    return fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
}

int launch_dot_tiles(const ls_dot_args &args, const ls_launch_config *how);

#endif
