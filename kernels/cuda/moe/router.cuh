#ifndef LS_CUDA_MOE_ROUTER_CUH
#define LS_CUDA_MOE_ROUTER_CUH

#include "kernels/kernels.h"

int launch_router_sm90(const ls_router_args &args, const ls_launch_config *how);

#endif
