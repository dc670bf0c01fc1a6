/* The GEMMs' tensor maps of their weights. A TMA tile is half the rows of a stage, at the stage's pitch, with zeros for
 * whatever lies outside the matrix. Rows must start at multiples of 16 bytes. */
#ifndef LS_CUDA_GEMM_WEIGHT_TMA_CUH
#define LS_CUDA_GEMM_WEIGHT_TMA_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"
#include "kernels/cuda/common/tensor_map.cuh"
#include "kernels/cuda/gemm/warp_tile.cuh"

/* GeForce Blackwell runs a copy to the cluster's address space in software. */
#if __CUDA_ARCH__ >= 1200
#define TMA_TILE_COPY "cp.async.bulk.tensor.3d.shared::cta"
#else
#define TMA_TILE_COPY "cp.async.bulk.tensor.3d.shared::cluster"
#endif

/* A stage is two TMA tiles. They hold the tile's rows in order, or its gate rows and then its up rows. */
DEVICE int stage_row(bool gated, int tile_rows, int warp_tile, int half) {
    return gated ? half * (tile_rows / 2) + warp_tile * HALF_ROWS : warp_tile * WARP_TILE_ROWS + half * HALF_ROWS;
}

/* As a kernel's parameter it must be __grid_constant__. */
struct weight_tensor_maps {
    CUtensorMap maps[LS_MATMUL_PARTS];
    bool exist;

    /* Loads a TMA tile from byte `at` of the rows. L2 evicts it first, as in tma_load_evict_first. */
    METHOD void copy(uint32_t to, int part, int at, int row, int expert, uint32_t barrier) const {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile(TMA_TILE_COPY ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                                   "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                     "l"(maps + part), "r"(at / 8), "r"(row), "r"(expert), "r"(barrier), "l"(policy)
                     : "memory");
    }

    /* Loads the K block at byte `at` of a tile's rows, and arrives at the barrier. One thread calls it. */
    METHOD void copy_stage(const ls_matmul_args &args, uint32_t to, int pitch, int tile_rows, int part, int at,
                           int first_row, int expert, uint32_t barrier) const {
        const bool gated = args.gate != LS_IDENTITY;
        mbarrier_expect_tx(barrier, tile_rows * pitch);
#pragma unroll
        for (int tma_tile = 0; tma_tile < 2; tma_tile++) {
            const int row = tma_tile * (tile_rows / 2);
            copy(to + row * pitch, gated ? tma_tile : part, at & -LS_VEC16, first_row + (gated ? 0 : row), expert,
                 barrier);
        }
    }
};

/* There are no maps if some part's rows are misaligned, or if the driver refuses one. */
static inline weight_tensor_maps tensor_maps_of(const ls_matmul_args &args, int stage_rows) {
    weight_tensor_maps tma = {};
    tma.exist = true;
    for (int i = 0; i < args.part_count && tma.exist; i++) {
        const ls_matmul_part &part = args.parts[i];
        const cuuint64_t row_bytes = part.row_bytes;
        const cuuint64_t sizes[] = {row_bytes / 8, static_cast<cuuint64_t>(part.rows),
                                    static_cast<cuuint64_t>(ls_expert_count(&args.experts))};
        const cuuint64_t strides[] = {row_bytes, row_bytes * part.rows};
        const cuuint32_t tma_tile[] = {static_cast<cuuint32_t>(ls_row_pitch(part.type)) / 8,
                                       static_cast<cuuint32_t>(stage_rows) / 2, 1};
        tma.exist = row_bytes % LS_VEC16 == 0 &&
                    encode_tensor_map(tma.maps[i], CU_TENSOR_MAP_DATA_TYPE_UINT64, part.weights, sizes, strides,
                                      tma_tile, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE);
    }
    return tma;
}

#endif
