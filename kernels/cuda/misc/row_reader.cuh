/* One block reads one row, and normalises it on the way. A thread takes runs of 8 elements, 256 runs apart, and keeps
 * RUNS of them in registers. A longer row is read again in each pass, batch by batch. */
#ifndef LS_CUDA_MISC_ROW_READER_CUH
#define LS_CUDA_MISC_ROW_READER_CUH

#include "kernels/cuda/common/rows.cuh"

constexpr int SHORT_RUNS = 2;
constexpr int LONG_RUNS = 8;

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

    METHOD row_reader(const ls_normed_rows &source, const float *row, int count) : rows(source), x(row), length(count) {
        load(0);
        if (rows.normalise) {
            measure();
            scale(0);
        }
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
            if (Kind::IS_SHORT) {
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
