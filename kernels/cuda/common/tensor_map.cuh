/* Makes the tensor maps that TMA loads its tiles by.
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk-tensor */
#ifndef LS_CUDA_COMMON_TENSOR_MAP_CUH
#define LS_CUDA_COMMON_TENSOR_MAP_CUH

#include "kernels/cuda/common/driver_function.h"

/* `strides` are the bytes between neighbours in each dimension but the first. Elements outside `sizes` read as zeros.
 * Returns false if the driver refuses. */
template <int RANK>
static bool encode_tensor_map(CUtensorMap &map, CUtensorMapDataType type, const void *data,
                              const cuuint64_t (&sizes)[RANK], const cuuint64_t (&strides)[RANK - 1],
                              const cuuint32_t (&tma_tile)[RANK], CUtensorMapSwizzle swizzle,
                              CUtensorMapL2promotion promotion) {
    static_assert(RANK <= 4, "each dimension needs an element stride");
    const cuuint32_t element_strides[] = {1, 1, 1, 1};
    PFN_cuTensorMapEncodeTiled_v12000 encode = nullptr;
    return !ls_bind_driver_function("cuTensorMapEncodeTiled", &encode) &&
           !encode(&map, type, RANK, const_cast<void *>(data), sizes, strides, tma_tile, element_strides,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

#endif
