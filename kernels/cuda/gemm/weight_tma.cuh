/* The sm_90 GEMM's tensor maps of its weights. A TMA tile is 64 rows of a stage, at the stage's pitch, with zeros for
 * whatever lies outside the matrix. Rows must start at multiples of 16 bytes. */
#ifndef LS_CUDA_GEMM_WEIGHT_TMA_CUH
#define LS_CUDA_GEMM_WEIGHT_TMA_CUH

#include "kernels/cuda/common/tensor_map.cuh"
#include "kernels/cuda/gemm/matmul.cuh"

constexpr int TMA_TILE_ROWS = 64;

/* As a kernel's parameter it must be __grid_constant__. */
struct weight_tensor_maps {
    CUtensorMap maps[LS_MATMUL_PARTS];
    bool exist;

    /* Loads a TMA tile from byte `at` of the rows. L2 evicts it first, as in tma_load_evict_first. */
    METHOD void copy(uint32_t to, int part, int at, int row, int expert, uint32_t barrier) const {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                     "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                     "l"(maps + part), "r"(at / 8), "r"(row), "r"(expert), "r"(barrier), "l"(policy)
                     : "memory");
    }
};

/* There are no maps if some part's rows are misaligned, or if the driver refuses one. */
static inline weight_tensor_maps tensor_maps_of(const ls_matmul_args &args) {
    weight_tensor_maps tma = {};
    tma.exist = true;
    for (int i = 0; i < args.part_count && tma.exist; i++) {
        const ls_matmul_part &part = args.parts[i];
        const cuuint64_t row_bytes = part.row_bytes;
        const cuuint64_t sizes[] = {row_bytes / 8, static_cast<cuuint64_t>(part.rows),
                                    static_cast<cuuint64_t>(ls_expert_count(&args.experts))};
        const cuuint64_t strides[] = {row_bytes, row_bytes * part.rows};
        const cuuint32_t tma_tile[] = {static_cast<cuuint32_t>(ls_row_pitch(LS_GEMM_SM90, part.type)) / 8,
                                       TMA_TILE_ROWS, 1};
        tma.exist = row_bytes % LS_VEC16 == 0 &&
                    encode_tensor_map(tma.maps[i], CU_TENSOR_MAP_DATA_TYPE_UINT64, part.weights, sizes, strides,
                                      tma_tile, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE);
    }
    return tma;
}

#endif
