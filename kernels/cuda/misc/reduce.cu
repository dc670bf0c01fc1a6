/* reduce, total and cumsum. The arithmetic is in kernels/numerics/reduce.h and total.h.
 * Split   reduce: a thread for each lane, so a warp or a block for each row.
 *         total: one block. cumsum: a block for each row, and a warp for each stretch of it. */
#include "kernels/cuda/common/lanes.cuh"

constexpr int SHORT_ROWS = 4;
constexpr int TOTAL_THREADS = 1024;
static_assert(LS_REDUCE_FEW_LANES == WARP, "the rows of a block finish apart, so each must have whole warps");

template <int LANES, int ROWS>
static __global__ void __launch_bounds__(LANES *ROWS)
    reduce_kernel(kernel_context ctx, const __grid_constant__ ls_reduce_args args) {
    pdl_trigger();
    pdl_wait(ctx);
    const int lane = threadIdx.x % LANES;
    for (int64_t number = blockIdx.x * ROWS + threadIdx.x / LANES; number < ls_rows(&args.x);
         number += gridDim.x * ROWS) {
        const ls_reduce_row row = ls_reduce_row_at(&args, number);
        const float sum = ls_reduce_needs_sum(&args) ? add_lanes<LANES>(ls_lane_sum(&args, &row, lane)) : 0.0F;
        const float squares =
            ls_reduce_needs_squares(&args) ? add_lanes<LANES>(ls_lane_squares(&args, &row, lane, sum)) : 0.0F;
        ls_lane_finish(&args, &row, lane, sum, squares);
    }
}

int ls_cuda_reduce(const ls_reduce_args *args, const ls_launch_config *how) {
    const int64_t rows = ls_rows(&args->x);
    if (ls_lanes_for(args->x.ne[0]) == LS_REDUCE_FEW_LANES) {
        return launch<reduce_kernel<LS_REDUCE_FEW_LANES, SHORT_ROWS>>(
            how, {blocks_for(rows, SHORT_ROWS), LS_REDUCE_FEW_LANES * SHORT_ROWS}, *args);
    }
    return launch<reduce_kernel<LS_REDUCE_MANY_LANES, 1>>(how, {blocks_for(rows, 1), LS_REDUCE_MANY_LANES}, *args);
}

template <typename Term> DEVICE ls_term_scan scan_terms(int64_t count, Term term) {
    ls_term_scan mine = ls_empty_scan();
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += TOTAL_THREADS) {
        ls_scan_term(&mine, i, term(i));
    }
    const auto earlier = [](int64_t a, int64_t b) { return ls_min(a, b); };
    mine.largest = combine_lanes<TOTAL_THREADS>(mine.largest, [](int64_t a, int64_t b) { return ls_max(a, b); });
    mine.first_high = combine_lanes<TOTAL_THREADS>(mine.first_high, earlier);
    mine.first_low = combine_lanes<TOTAL_THREADS>(mine.first_low, earlier);
    return mine;
}

static __global__ void __launch_bounds__(TOTAL_THREADS)
    total_kernel(kernel_context ctx, const __grid_constant__ ls_total_args args) {
    pdl_trigger();
    pdl_wait(ctx);
    const int64_t count = ls_total_terms(&args);
    const ls_term_scan scan = scan_terms(count, [&](int64_t i) { return ls_total_term(&args, i); });
    int64_t high = 0;
    int64_t low = 0;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += TOTAL_THREADS) {
        ls_total_add(ls_grid_units(&scan, ls_total_term(&args, i)), &high, &low);
    }
    high = add_lanes<TOTAL_THREADS>(high);
    low = add_lanes<TOTAL_THREADS>(low);
    if (threadIdx.x == 0) {
        ls_total_finish(&args, &scan, high, low);
    }
}

int ls_cuda_total(const ls_total_args *args, const ls_launch_config *how) {
    return launch<total_kernel>(how, {1, TOTAL_THREADS}, *args);
}

/* The sum over this lane and those below it. */
DEVICE int64_t add_lower_lanes(int64_t mine) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int64_t lower = __shfl_up_sync(ALL_LANES, mine, distance);
        mine += lane_index() >= distance ? lower : 0;
    }
    return mine;
}

static __global__ void __launch_bounds__(TOTAL_THREADS)
    cumsum_kernel(kernel_context ctx, const __grid_constant__ ls_total_args args) {
    constexpr int WARPS = TOTAL_THREADS / WARP;
    constexpr int RUN = 4; /* neighbours that a lane sums by itself */
    static_assert(WARPS == WARP, "a lane fetches the sum of one warp");
    __shared__ int64_t of_warps[WARPS];
    pdl_trigger();
    pdl_wait(ctx);
    const int length = static_cast<int>(args.x.ne[0]);
    const int stretch = static_cast<int>(ls_round_up(ls_ceil_div(length, WARPS), WARP * RUN));
    const int begin = warp_index() * stretch;
    const int end = min(begin + stretch, length);
    for (int64_t row = blockIdx.x; row < ls_rows(&args.x); row += gridDim.x) {
        const char *x = ls_row(&args.x, row);
        char *dst = ls_row(&args.dst, row);
        const auto term = [&](int64_t i) { return *reinterpret_cast<const float *>(x + i * args.x.nb[0]); };
        const ls_term_scan scan = scan_terms(length, term); /* its barriers separate the rows' uses of of_warps */
        int64_t units = 0;
#pragma unroll 4
        for (int i = begin + lane_index(); i < end; i += WARP) {
            units += ls_grid_units(&scan, term(i));
        }
        units = add_lanes<WARP>(units);
        if (lane_index() == 0) {
            of_warps[threadIdx.x / WARP] = units;
        }
        __syncthreads();
        int64_t before = add_lanes<WARP>(lane_index() < threadIdx.x / WARP ? of_warps[lane_index()] : 0);
        for (int batch = begin; batch < end; batch += WARP * RUN) {
            const int first = batch + lane_index() * RUN;
            int64_t sums[RUN];
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                sums[i] = (i ? sums[i - 1] : 0) + ls_grid_units(&scan, first + i < end ? term(first + i) : 0.0F);
            }
            const int64_t through = add_lower_lanes(sums[RUN - 1]);
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                const int64_t sum = before + through - sums[RUN - 1] + sums[i];
                if (first + i < end) {
                    *reinterpret_cast<float *>(dst + (first + i) * args.dst.nb[0]) =
                        ls_grid_sum(&scan, first + i, static_cast<double>(sum));
                }
            }
            before += __shfl_sync(ALL_LANES, through, WARP - 1);
        }
    }
}

int ls_cuda_cumsum(const ls_total_args *args, const ls_launch_config *how) {
    return launch<cumsum_kernel>(how, {blocks_for(ls_rows(&args->x), 1), TOTAL_THREADS}, *args);
}
