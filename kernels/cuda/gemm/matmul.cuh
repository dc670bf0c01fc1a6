/* The launchers of matmul's kernels, and the layout of the converted activations that they find in scratch. */
#ifndef LS_CUDA_GEMM_MATMUL_CUH
#define LS_CUDA_GEMM_MATMUL_CUH

#include "kernels/cuda/common/launch.cuh"

/* For mma.sync, the converted activations are vec16s in the order [K block][slot][header, then 8 pairs of MMAs][lane % 4].
 * The low limbs lie in the same way at low_limbs_at, but only those of refined blocks are written. */
constexpr int SLOT_BYTES = LS_SLOT_BYTES;
constexpr int PAIR_BYTES = 4 * LS_VEC16;

DEVICE int64_t operands_at(const ls_matmul_args &args, int k_block, int slot) {
    return (static_cast<int64_t>(k_block) * args.padded_tokens + slot) * SLOT_BYTES;
}

/* From a lane's header to its pair. */
DEVICE int pair_at(int pair) {
    return (pair + 1) * PAIR_BYTES;
}

/* A lane's header. The sums of its K fragment's two groups are 256 * high + low, and are the operand of one MMA. The
 * sign of the scale says that the block is refined. */
struct alignas(LS_VEC16) lane_header {
    uint32_t high_sums, low_sums;
    float scale;
    uint32_t unused;
};

DEVICE bool is_refined(float scale) {
    return static_cast<int32_t>(ls_bits(scale)) < 0;
}

/* For wgmma, the operands are an smem tile of all slots for each quarter of a K block. The headers follow them: for each
 * K block the scales of all slots, a strip of the high limbs of their group sums, and a strip of the low ones. */
DEVICE int64_t smem_tile_at(const ls_matmul_args &args, int quarter, int slot) {
    return (static_cast<int64_t>(quarter) * args.padded_tokens + slot) * LS_SMEM_TILE_ROW;
}

struct wgmma_header {
    int64_t scales_at, sums_at[2];

    METHOD wgmma_header(const ls_matmul_args &args, int k_block, int slot) {
        const int64_t slots = (args.padded_tokens + 3) & -4;
        const int64_t first = smem_tile_at(args, ls_matmul_k_blocks(args.k) * 4, 0) +
                              k_block * slots * (static_cast<int>(sizeof(float)) + LS_GROUP_SUM_BYTES);
        scales_at = first + slot * static_cast<int>(sizeof(float));
        sums_at[0] = first + slots * static_cast<int>(sizeof(float)) + slot * LS_VEC16;
        sums_at[1] = sums_at[0] + slots * LS_VEC16;
    }
};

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
int launch_conversion(const ls_matmul_args &args, const ls_launch_config *how);

/* The build makes a source file for each of these two kernels and each type group. */
template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how);
template <int TYPE_GROUP> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch_config *how);

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch_config *how);

/* The last kernel of a product with split-K. */
int launch_split_k_reduce(const ls_matmul_args &args, const ls_launch_config *how);

#endif
