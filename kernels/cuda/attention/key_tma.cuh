/* Prefill attention loads f16 keys straight from the KV cache with TMA, so they need no packing. A TMA tile is one smem
 * tile: 64 elements of 64 keys, with zeros for whatever lies outside the cache. */
#ifndef LS_CUDA_ATTENTION_KEY_TMA_CUH
#define LS_CUDA_ATTENTION_KEY_TMA_CUH

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/tensor_map.cuh"

/* As a kernel's parameter it must be __grid_constant__. */
struct key_tensor_map {
    CUtensorMap map;
    bool exist;

    METHOD void copy(uint32_t to, int element, int key, ls_query_tile of, uint32_t barrier) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                     "l"(&map), "r"(element), "r"(key), "r"(of.kv_head), "r"(of.stream), "r"(barrier)
                     : "memory");
    }
};

/* There is no map for keys of another type, for cells that are listed or misaligned, or if the driver refuses it. */
static inline key_tensor_map key_tensor_map_of(const ls_attention_args &args) {
    const ls_view &keys = args.k;
    const auto u64 = [](int64_t count) { return static_cast<cuuint64_t>(count); };
    const cuuint64_t sizes[] = {u64(keys.ne[0]), u64(keys.ne[1]), u64(keys.ne[2]), u64(keys.ne[3])};
    const cuuint64_t strides[] = {u64(keys.nb[1]), u64(keys.nb[2]), u64(keys.nb[3])};
    const cuuint32_t tma_tile[] = {LS_SMEM_TILE_ROW / 2, LS_PREFILL_KEYS, 1, 1};
    key_tensor_map tma = {};
    tma.exist = keys.type == LS_F16 && !args.lists.cells &&
                (reinterpret_cast<uintptr_t>(keys.data) | strides[0] | strides[1] | strides[2]) % LS_VEC16 == 0 &&
                encode_tensor_map(tma.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, keys.data, sizes, strides, tma_tile,
                                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    return tma;
}

#endif
