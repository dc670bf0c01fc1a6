/* A copy between equal types whose sides are contiguous along different dimensions. */
#ifndef LS_CUDA_MISC_TRANSPOSE_CUH
#define LS_CUDA_MISC_TRANSPOSE_CUH

#include "kernels/cuda/common/launch.cuh"

/* Both have one shape. Dimension 0 is contiguous in dst, and dimension 1 in src. */
struct transposition {
    ls_view dst, src;
};

/* Returns false if the copy, which must be in order, is not of that kind. */
bool plan_transposition(ls_copy_args args, transposition &job);
int launch_transposition(const transposition &job, const ls_launch_config *how);

#endif
