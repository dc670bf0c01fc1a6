#ifndef LS_CUDA_MOE_ROUTER_CUH
#define LS_CUDA_MOE_ROUTER_CUH

#include "kernels/cuda/common/launch.cuh"

/* A NaN that no arithmetic of a GPU gives. It marks a word that another block has yet to write. */
constexpr uint32_t UNWRITTEN = UINT32_MAX;

/* What the router's kernel does besides for an expert block. */
struct router_extras {
    const float *addend; /* NULL, or the rows are first added to these */
    float *sums;         /* and the sums stored here */
    int unwritten_bytes; /* at the start of scratch, which it marks */
};

int launch_router(const ls_router_args &args, router_extras extras, const ls_launch_config *how);

#endif
