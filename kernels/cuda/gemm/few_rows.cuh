#ifndef LS_CUDA_GEMM_FEW_ROWS_CUH
#define LS_CUDA_GEMM_FEW_ROWS_CUH

#include "kernels/kernels.h"

/* Whether launch_few_rows takes the product, in place of all its other kernels. */
bool has_few_rows(const ls_matmul_args &args, const ls_launch_config *how);
int launch_few_rows(const ls_matmul_args &args, const ls_launch_config *how);

#endif
