/* The launchers of matmul's kernels, and the layout of the converted activations that they find in scratch. */
#ifndef LS_CUDA_GEMM_MATMUL_CUH
#define LS_CUDA_GEMM_MATMUL_CUH

#include "kernels/cuda/common/launch.cuh"

/* The converted activations are the operands of all K blocks, and then their headers. The low limbs lie like the
 * operands, at low_limbs_at, but only those of refined blocks are written.
 *
 * For the GEMV, the operands are vec16s in the order [K block][two slots][pair of MMAs][slot][lane % 4], so that a warp
 * loads whole cache lines. */
constexpr int PAIR_BYTES = 2 * 4 * LS_VEC16;

DEVICE int64_t k_block_at(const ls_matmul_args &args, int k_block) {
    return static_cast<int64_t>(k_block) * ls_slot_pitch(&args) * LS_OPERAND_BYTES;
}

/* Where the first pair of MMAs is, for one of the four lanes that share a slot. */
DEVICE int64_t operands_at(const ls_matmul_args &args, int k_block, int slot, int lane) {
    return k_block_at(args, k_block) + static_cast<int64_t>(slot & -2) * LS_OPERAND_BYTES +
           ((slot & 1) * 4 + lane % 4) * LS_VEC16;
}

/* With float weights, each K block of each slot is also there as f32, in the order of its elements. */
DEVICE int64_t unrounded_at(const ls_matmul_args &args, int k_block, int slot) {
    return args.unrounded_at +
           (static_cast<int64_t>(k_block) * ls_slot_pitch(&args) + slot) * LS_K_BLOCK * sizeof(float);
}

/* For the GEMMs, the operands are an smem tile of all slots for each quarter of a K block. */
DEVICE int64_t smem_tile_at(const ls_matmul_args &args, int quarter, int slot) {
    return (static_cast<int64_t>(quarter) * ls_slot_pitch(&args) + slot) * LS_SMEM_TILE_ROW;
}

/* The headers of a K block are the scales of all slots, and two strips with a vec16 for each slot. The strips hold the
 * 8 group sums as 256 * high + low, and are the operand of one MMA. A negative scale says that the block is refined. */
struct header_layout {
    const ls_matmul_args &args;

    METHOD int slots() const {
        return ls_slot_pitch(&args);
    }

    METHOD int64_t k_block_bytes() const {
        return static_cast<int64_t>(slots()) * (sizeof(float) + LS_GROUP_SUM_BYTES);
    }

    METHOD int64_t scale_at(int k_block, int slot) const {
        return k_block_at(args, ls_matmul_k_blocks(args.k)) + k_block * k_block_bytes() + slot * int64_t{sizeof(float)};
    }

    METHOD int64_t sums_at(int k_block, int slot, int limb) const {
        return scale_at(k_block, slots()) + (static_cast<int64_t>(limb) * slots() + slot) * LS_VEC16;
    }
};

DEVICE bool is_refined(float scale) {
    return static_cast<int32_t>(ls_bits(scale)) < 0;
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
int launch_conversion(const ls_matmul_args &args, const ls_launch_config *how);

/* The build makes a source file for each of these kernels and each type group. */
template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how);
template <int TYPE_GROUP> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch_config *how);
template <int TYPE_GROUP> int launch_gemm_mma(const ls_matmul_args &args, const ls_launch_config *how);

int launch_gemm_int8(const ls_matmul_args &args, const ls_launch_config *how);

/* The last kernel of a product with split-K. */
int launch_split_k_reduce(const ls_matmul_args &args, const ls_launch_config *how);

#endif
