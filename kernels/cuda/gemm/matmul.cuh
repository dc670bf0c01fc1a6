/* The launchers of matmul's kernels. Those that sum find the converted activations in scratch. */
#ifndef LS_CUDA_GEMM_MATMUL_CUH
#define LS_CUDA_GEMM_MATMUL_CUH

#include "kernels/cuda/common/launch.cuh"

constexpr int PLACE_BYTES = 2 * LS_CHUNK;

/* For mma.sync, the converted activations are [chunk][place][pair of steps][thread of four], in units of 16 bytes. */
DEVICE int64_t operands_at(const ls_matmul_args &args, int chunk, int place) {
    return (static_cast<int64_t>(chunk) * args.padded_tokens + place) * PLACE_BYTES;
}

/* Odd places swap neighbouring pairs, so that two places meet in no bank of L1. */
DEVICE int pair_at(int place, int pair, int lane) {
    return ((pair ^ (place & 1)) * 4 + lane % 4) * LS_UNIT;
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

int launch_routing(const ls_matmul_args &args, const ls_launch *how);

/* The build gives each family a source file for each of these two. */
template <int FAMILY> int launch_gemv(const ls_matmul_args &args, const ls_launch *how);
template <int FAMILY> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch *how);

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch *how);

/* For a product with splits. */
int launch_adding_pieces(const ls_matmul_args &args, const ls_launch *how);

#endif
