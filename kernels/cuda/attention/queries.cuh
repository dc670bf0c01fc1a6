/* Converts query rows to f16 smem tiles, for decode and for prefill attention. */
#ifndef LS_CUDA_ATTENTION_QUERIES_CUH
#define LS_CUDA_ATTENTION_QUERIES_CUH

#include "kernels/cuda/attention/cell.cuh"
#include "kernels/cuda/common/rows.cuh"

/* A thread's COUNT vec16s of one row, which LANES threads share. They are the numbers first, first + LANES, ... */
template <int COUNT, int LANES> struct query_vec16s {
    float x[COUNT][VEC16_ELEMENTS];

    /* Elements past the row's `size` are zeros. */
    template <bool ALIGNED> METHOD void load(const float *query, int first, int size) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            load_run<ALIGNED>(query, (first + i * LANES) * VEC16_ELEMENTS, size, 0.0F, x[i]);
        }
    }

    METHOD uint32_t largest(uint32_t so_far) const {
#pragma unroll
        for (const auto &run : x) {
            so_far = largest_of_run(so_far, run);
        }
        return so_far;
    }

    /* Scales and stores those below number `end`. A row that is not finite gets NaN as the factor on its scores, so
     * what is stored for it does not matter. */
    template <int ROWS> METHOD void store(char *smem_tiles, int row, int first, int end, float scale) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
#pragma unroll
            for (float &value : x[i]) {
                value *= scale;
            }
            if (first + i * LANES < end) {
                *reinterpret_cast<uint4 *>(smem_tiles + smem_tile_offset(ROWS, row, first + i * LANES)) =
                    pack_vec16(x[i]);
            }
        }
    }
};

#endif
