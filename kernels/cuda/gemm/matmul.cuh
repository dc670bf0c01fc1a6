/* The launchers of matmul's kernels. Those that sum find the converted activations in scratch. */
#ifndef LS_CUDA_GEMM_MATMUL_CUH
#define LS_CUDA_GEMM_MATMUL_CUH

#include "kernels/cuda/common/launch.cuh"

constexpr int SLOT_BYTES = 2 * LS_K_BLOCK;

/* For mma.sync, the converted activations are [chunk][place][pair of steps][thread of four], in units of 16 bytes. */
DEVICE int64_t operands_at(const ls_matmul_args &args, int k_block, int slot) {
    return (static_cast<int64_t>(k_block) * args.padded_tokens + slot) * SLOT_BYTES;
}

/* Odd places swap neighbouring pairs, so that two places meet in no bank of L1. */
DEVICE int pair_at(int slot, int pair, int lane) {
    return ((pair ^ (slot & 1)) * 4 + lane % 4) * LS_VEC16;
}

/* A column of a routed product, found without touching memory. */
struct routed_column {
    const float *x;
    const int32_t *id;
    int expert; /* if it has no id */

    METHOD int load_expert(bool wanted) const {
        return load_if(wanted && id, id, expert);
    }
};

inline __device__ __noinline__ routed_column locate_column(const ls_matmul_args &args, int number) {
    const int32_t *id;
    const ls_column column = ls_locate_column(&args.experts, &args.activations.x, number, &id);
    return {reinterpret_cast<const float *>(column.activations), id, ls_expert_of(&args.experts, column)};
}

int launch_sort_by_expert(const ls_matmul_args &args, const ls_launch_config *how);

/* The build gives each family a source file for each of these two. */
template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how);
template <int TYPE_GROUP> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch_config *how);

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch_config *how);

/* For a product with splits. */
int launch_split_k_reduce(const ls_matmul_args &args, const ls_launch_config *how);

#endif
