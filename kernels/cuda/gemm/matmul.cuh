/* The launchers of matmul's kernels, and the layout of the converted activations that they find in scratch. */
#ifndef LS_CUDA_GEMM_MATMUL_CUH
#define LS_CUDA_GEMM_MATMUL_CUH

#include "kernels/cuda/common/launch.cuh"

constexpr int SLOT_BYTES = 2 * LS_K_BLOCK;

/* For mma.sync, the converted activations are vec16s in the order [K block][slot][pair of MMAs][lane % 4]. */
DEVICE int64_t operands_at(const ls_matmul_args &args, int k_block, int slot) {
    return (static_cast<int64_t>(k_block) * args.padded_tokens + slot) * SLOT_BYTES;
}

/* Odd slots swap neighbouring pairs, so that two slots do not conflict in a bank of L1. */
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

/* The build makes a source file for each of these two kernels and each type group. */
template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how);
template <int TYPE_GROUP> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch_config *how);

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch_config *how);

/* The last kernel of a product with split-K. */
int launch_split_k_reduce(const ls_matmul_args &args, const ls_launch_config *how);

#endif
