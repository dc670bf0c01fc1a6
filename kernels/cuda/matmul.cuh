/* The launchers of matmul's kernels. Those that sum find the converted activations in scratch. */
#ifndef LS_CUDA_MATMUL_CUH
#define LS_CUDA_MATMUL_CUH

#include "kernels/cuda/launch.cuh"

int launch_routing(const ls_matmul_args &args, const ls_launch *how);

/* The build gives each family a source file for each of these two. */
template <int FAMILY> int launch_narrow_matmul(const ls_matmul_args &args, const ls_launch *how);
template <int FAMILY> int launch_wide_matmul(const ls_matmul_args &args, const ls_launch *how);

int launch_portable_matmul(const ls_matmul_args &args, const ls_launch *how);

/* For a product with splits. */
int launch_adding_pieces(const ls_matmul_args &args, const ls_launch *how);

#endif
