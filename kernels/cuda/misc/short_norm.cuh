#ifndef LS_CUDA_MISC_SHORT_NORM_CUH
#define LS_CUDA_MISC_SHORT_NORM_CUH

#include "kernels/cuda/common/launch.cuh"

bool has_many_short_rows(const ls_norm_args &args);
int launch_short_norm(const ls_norm_args &args, const ls_launch_config *how);

#endif
