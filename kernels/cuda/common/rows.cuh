/* Rows of floats, which threads load and store in runs of 8 elements. */
#ifndef LS_CUDA_COMMON_ROWS_CUH
#define LS_CUDA_COMMON_ROWS_CUH

#include "kernels/cuda/common/lanes.cuh"

/* These are few enough to fit on an SM beside a matmul that is still running. */
constexpr int ROW_THREADS = 256;
constexpr int ROW_WARPS = ROW_THREADS / WARP;

using run_of_floats = float[LS_NORM_RUN];

LS_FN bool is_in_runs(const ls_view &rows) {
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.nb[1] | rows.nb[2] | rows.nb[3]) % sizeof(uint4) == 0 &&
           rows.ne[0] % LS_NORM_RUN == 0;
}

/* Elements past the end of the row are `fill`. */
template <bool ALIGNED>
DEVICE void load_run(const float *row, int first, int length, float fill, float (&out)[LS_NORM_RUN]) {
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i += ALIGNED ? 4 : 1) {
        if constexpr (ALIGNED) {
            uint4 four = {ls_bits(fill), ls_bits(fill), ls_bits(fill), ls_bits(fill)};
            load_if(first < length, row + first + i, four);
            out[i] = ls_from_bits(four.x);
            out[i + 1] = ls_from_bits(four.y);
            out[i + 2] = ls_from_bits(four.z);
            out[i + 3] = ls_from_bits(four.w);
        } else {
            out[i] = load_if(first + i < length, row + first + i, fill);
        }
    }
}

DEVICE void store_run(bool wanted, float *to, const run_of_floats &run) {
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i += 4) {
        store_if(wanted, to + i, uint4{ls_bits(run[i]), ls_bits(run[i + 1]), ls_bits(run[i + 2]), ls_bits(run[i + 3])});
    }
}

/* The logarithm of the fewest threads, a power of two, that hold a row with a run each. */
static inline int lane_bits_for(int64_t length) {
    int bits = 0;
    while (LS_NORM_RUN << bits < length) {
        bits++;
    }
    return bits;
}

/* Raises `largest` to the magnitude bits of each value of the run. */
DEVICE uint32_t largest_of_run(uint32_t largest, const float (&run)[LS_NORM_RUN]) {
#pragma unroll
    for (const float value : run) {
        largest = max(largest, ls_magnitude_bits(value));
    }
    return largest;
}

#endif
