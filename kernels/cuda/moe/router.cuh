#ifndef LS_CUDA_MOE_ROUTER_CUH
#define LS_CUDA_MOE_ROUTER_CUH

#include "kernels/cuda/common/launch.cuh"

/* A NaN that no arithmetic of a GPU gives. It marks a word that another block has yet to write. */
constexpr uint32_t UNWRITTEN = UINT32_MAX;

/* The router's kernel, which also marks the first `unwritten_bytes` of scratch. */
int launch_router(const ls_router_args &args, int64_t unwritten_bytes, const ls_launch_config *how);

#endif
