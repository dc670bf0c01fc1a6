#ifndef LS_CUDA_GEMM_SHORT_STACK_CUH
#define LS_CUDA_GEMM_SHORT_STACK_CUH

#include "kernels/kernels.h"

/* Whether launch_short_stack takes the product, in place of all its other kernels. */
bool is_short_stack(const ls_matmul_args &args, const ls_launch_config *how);
int launch_short_stack(const ls_matmul_args &args, const ls_launch_config *how);

#endif
