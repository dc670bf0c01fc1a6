/* One block reads one row, and normalises it on the way if asked. A thread takes runs of 8 elements, 256 runs apart,
 * and keeps RUNS of them in registers. A longer row is read again in each pass, batch by batch. */
#ifndef LS_CUDA_COMMON_ROWS_CUH
#define LS_CUDA_COMMON_ROWS_CUH

#include "kernels/cuda/common/lanes.cuh"

/* These are few enough to fit on an SM beside a matmul that is still running. */
constexpr int ROW_THREADS = 256;
constexpr int ROW_WARPS = ROW_THREADS / WARP;
constexpr int SHORT_RUNS = 2;
constexpr int LONG_RUNS = 8;

using run_of_floats = float[LS_NORM_RUN];

LS_FN bool is_in_runs(const ls_view &rows) {
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.nb[1] | rows.nb[2] | rows.nb[3]) % sizeof(uint4) == 0 &&
           rows.ne[0] % LS_NORM_RUN == 0;
}

template <int RUNS_, bool ALIGNED_> struct row_kind {
    static constexpr int RUNS = RUNS_;
    static constexpr bool ALIGNED = ALIGNED_; /* rows are whole runs, at multiples of 16 bytes */
    static constexpr bool IS_SHORT = ALIGNED && RUNS == SHORT_RUNS;
};

/* Returns launch_for(kind), for the kind that suits the rows. */
template <typename Launcher> static int with_row_kind(const ls_normed_rows &rows, bool aligned, Launcher launch_for) {
    if (!aligned || !is_in_runs(rows.x) || reinterpret_cast<uintptr_t>(rows.gain) % sizeof(uint4)) {
        return launch_for(row_kind<SHORT_RUNS, false>());
    }
    return rows.x.ne[0] <= SHORT_RUNS * ROW_THREADS * LS_NORM_RUN ? launch_for(row_kind<SHORT_RUNS, true>())
                                                                  : launch_for(row_kind<LONG_RUNS, true>());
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

/* The gain is a weight, so it would come from DRAM without this. */
DEVICE void prefetch_gain(const ls_normed_rows &rows) {
    for (int i = threadIdx.x * WARP; rows.gain && i < rows.x.ne[0]; i += ROW_THREADS * WARP) {
        prefetch_l2(rows.gain + i);
    }
}

template <typename Kind> struct row_reader {
    static constexpr int RUNS = Kind::RUNS;
    static constexpr int BATCH = RUNS * ROW_THREADS * LS_NORM_RUN;
    static constexpr int LANES = LS_NORM_LANES / ROW_THREADS; /* the lanes of the norm's sum that one thread has */

    const ls_normed_rows &rows;
    const float *x;
    int length; /* 0 reads nothing, and gives zeros */
    float factor = 1.0F;
    float values[RUNS][LS_NORM_RUN];
    float gains[Kind::IS_SHORT ? RUNS : 1][LS_NORM_RUN]; /* a short row's gains are loaded with it */

    bool scales;

    METHOD row_reader(const ls_normed_rows &source, const float *row, int count, bool only_measures = false)
        : rows(source), x(row), length(count), scales(!only_measures) {
        load(0);
        if (rows.normalise) {
            measure();
            if (scales) {
                scale(0);
            }
        }
    }

    static METHOD float factor_of(const ls_normed_rows &source, const float *row, int count) {
        return row_reader(source, row, count, true).factor;
    }

    METHOD bool is_held() const {
        return Kind::IS_SHORT || length <= BATCH;
    }

    static METHOD int first_of(int batch, int run) {
        return batch + (run * ROW_THREADS + static_cast<int>(threadIdx.x)) * LS_NORM_RUN;
    }

    METHOD void load_gain(int batch, int run, float (&gain)[LS_NORM_RUN]) const {
        load_run<Kind::ALIGNED>(rows.gain, first_of(batch, run), rows.gain ? length : 0, 1.0F, gain);
    }

    METHOD void load(int batch) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            load_run<Kind::ALIGNED>(x, first_of(batch, run), length, 0.0F, values[run]);
            if (Kind::IS_SHORT && scales) {
                load_gain(batch, run, gains[Kind::IS_SHORT ? run : 0]);
            }
        }
    }

    METHOD void measure() {
        __shared__ float warp_sums[LANES][ROW_WARPS];
        float lanes[LANES] = {};
#pragma unroll 1
        for (int batch = 0; batch == 0 || (!is_held() && batch < length); batch += BATCH) {
            if (batch) {
                load(batch);
            }
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
#pragma unroll
                for (int lane = run % LANES; lane < LANES; lane += RUNS) { /* short batches take turns at the lanes */
                    const bool mine = RUNS >= LANES || lane / RUNS == batch / BATCH % (LANES / min(RUNS, LANES));
#pragma unroll
                    for (const float value : values[run]) {
                        lanes[lane] = mine ? fmaf(value, value, lanes[lane]) : lanes[lane];
                    }
                }
            }
        }
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            const float sum = Kind::IS_SHORT && lane >= RUNS ? 0.0F : add_lanes<WARP>(lanes[lane]);
            if (lane_index() == 0) {
                warp_sums[lane][threadIdx.x / WARP] = sum;
            }
        }
        __syncthreads();
        const float squares = add_lanes<WARP>(warp_sums[lane_index() / ROW_WARPS][lane_index() % ROW_WARPS]);
        factor = ls_norm_factor(length ? squares : 1.0F, rows.x.ne[0], rows.eps);
    }

    METHOD void scale(int batch) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            auto &gain = gains[Kind::IS_SHORT ? run : 0];
            if constexpr (!Kind::IS_SHORT) {
                load_gain(batch, run, gain);
            }
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                const bool exists = first_of(batch, run) + (Kind::ALIGNED ? 0 : i) < length;
                values[run][i] = values[run][i] * (exists ? factor : 0.0F) * gain[i];
            }
        }
    }

    /* Calls visit(first, values) for this thread's runs in every batch that starts before `end`. */
    template <typename Visitor> METHOD void for_each_run(int end, Visitor visit) {
#pragma unroll 1
        for (int batch = 0; batch == 0 || (!Kind::IS_SHORT && batch < end); batch += BATCH) {
            if (!is_held() || batch) {
                load(batch);
                if (rows.normalise) {
                    scale(batch);
                }
            }
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                visit(first_of(batch, run), values[run]);
            }
        }
    }
};

#endif
