/* The kernel that takes the jobs of rope and hadamard in the layouts that models have. */
#ifndef LS_CUDA_MISC_HEADS_CUH
#define LS_CUDA_MISC_HEADS_CUH

#include "kernels/cuda/common/launch.cuh"

bool are_heads_in_runs(const ls_rope_args &args);
int launch_heads(const ls_rope_args &args, const ls_launch_config *how);

#endif
