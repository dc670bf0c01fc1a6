/* One row read by one block, normalised on the way if asked. A thread takes runs of 8 elements, 256 runs
 * apart, and keeps RUNS of them in registers; a longer row is read again, batch by batch, in each pass. */
#ifndef LS_CUDA_ROWS_CUH
#define LS_CUDA_ROWS_CUH

#include "kernels/cuda/launch.cuh"

/* Few enough to find room beside a product that is still running. */
constexpr int ROW_THREADS = 256;
constexpr int ROW_WARPS = ROW_THREADS / WARP;
constexpr int SHORT_RUNS = 2;
constexpr int LONG_RUNS = 8;

static inline bool is_short_row(int64_t length) {
    return length <= SHORT_RUNS * ROW_THREADS * LS_NORM_RUN;
}

DEVICE float sum_in_pairs(float x) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

/* Zeros past the end. */
DEVICE void load_run(const float *row, int first, int length, float (&out)[LS_NORM_RUN]) {
    if (first + LS_NORM_RUN <= length && reinterpret_cast<uintptr_t>(row) % sizeof(float4) == 0) {
        *reinterpret_cast<float4 *>(out) = *reinterpret_cast<const float4 *>(row + first);
        *reinterpret_cast<float4 *>(out + 4) = *reinterpret_cast<const float4 *>(row + first + 4);
        return;
    }
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        out[i] = first + i < length ? row[first + i] : 0.0F;
    }
}

/* The gain is a weight, so it comes from DRAM unless it is asked for early. */
DEVICE void prefetch_gain(const ls_normed_rows &rows) {
    for (int i = threadIdx.x * WARP; rows.gain && i < rows.x.ne[0]; i += ROW_THREADS * WARP) {
        prefetch_line(rows.gain + i);
    }
}

template <int RUNS> struct row_reader {
    static constexpr int BATCH = RUNS * ROW_THREADS * LS_NORM_RUN;
    static constexpr int LANES = LS_NORM_LANES / ROW_THREADS; /* of the norm's sum, in one thread */
    static_assert(RUNS <= LANES || RUNS % LANES == 0, "a run must keep its lane from batch to batch");

    const ls_normed_rows &rows;
    const float *x;
    int length;
    float factor = 1.0F;
    alignas(16) float values[RUNS][LS_NORM_RUN];

    METHOD row_reader(const ls_normed_rows &source, int64_t row)
        : rows(source), x(reinterpret_cast<const float *>(ls_row(&source.x, row))),
          length(static_cast<int>(source.x.ne[0])) {
        if (rows.normalise) {
            measure();
        } else if (is_held()) {
            load(0);
        }
        if (is_held()) {
            scale(0);
        }
    }

    METHOD bool is_held() const {
        return RUNS == SHORT_RUNS || length <= BATCH;
    }

    static METHOD int first_of(int batch, int run) {
        return batch + (run * ROW_THREADS + static_cast<int>(threadIdx.x)) * LS_NORM_RUN;
    }

    METHOD void load(int batch) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            load_run(x, first_of(batch, run), length, values[run]);
        }
    }

    METHOD void measure() {
        __shared__ float warp_sums[LANES][ROW_WARPS];
        float lanes[LANES] = {};
        for (int batch = 0; batch < length; batch += BATCH) {
            load(batch);
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
#pragma unroll
                for (const float value : values[run]) {
                    lanes[run % LANES] = fmaf(value, value, lanes[run % LANES]);
                }
            }
        }
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            const float sum = lane < RUNS ? sum_in_pairs(lanes[lane]) : 0.0F;
            if (threadIdx.x % WARP == 0) {
                warp_sums[lane][threadIdx.x / WARP] = sum;
            }
        }
        __syncthreads();
        const int mine = static_cast<int>(threadIdx.x) % WARP;
        factor =
            ls_norm_factor(sum_in_pairs(warp_sums[mine / ROW_WARPS][mine % ROW_WARPS]), length, rows.eps);
    }

    METHOD void scale(int batch) {
        if (!rows.normalise) {
            return;
        }
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const int first = first_of(batch, run);
            alignas(16) float gain[LS_NORM_RUN] = {1, 1, 1, 1, 1, 1, 1, 1};
            if (rows.gain) {
                load_run(rows.gain, first, length, gain);
            }
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                values[run][i] = first + i < length ? values[run][i] * factor * gain[i] : 0.0F;
            }
        }
    }

    /* Calls visit(first, values) for this thread's runs that start before `end`. */
    template <typename Visitor> METHOD void for_each_run(int end, Visitor visit) {
        for (int batch = 0; batch < end; batch += BATCH) {
            if (!is_held()) {
                load(batch);
                scale(batch);
            }
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (first_of(batch, run) < end) {
                    visit(first_of(batch, run), values[run]);
                }
            }
        }
    }
};

#endif
