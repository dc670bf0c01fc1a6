/* softmax and reduce. One task takes a whole row, and goes through its elements or its lanes in turn. */
#include "kernels/cpu/rows.h"
#include "kernels/cpu/reference/reference.h"

enum { GRAIN_ELEMENTS = 8192 };

static int softmax_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_softmax_args *args = opaque;
    const int64_t length = args->x.ne[0];
    for (int64_t number = first; number < end; number++) {
        const struct ls_softmax_row row = ls_softmax_row_at(args, number);
        float peak = ls_softmax_peak(-INFINITY, row.sink);
        for (int64_t i = 0; i < length; i++) {
            peak = ls_softmax_peak(peak, ls_softmax_logit(args, &row, i));
        }
        int64_t units = ls_softmax_units(row.sink, peak);
        for (int64_t i = 0; i < length; i++) {
            units += ls_softmax_units(ls_softmax_logit(args, &row, i), peak);
        }
        for (int64_t i = 0; i < length; i++) {
            row.dst[i] = ls_softmax_result(ls_softmax_logit(args, &row, i), peak, units);
        }
    }
    return 0;
}

int ls_reference_softmax(const struct ls_softmax_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(softmax_task, args, how, ls_rows(&args->x), GRAIN_ELEMENTS / args->x.ne[0]);
}

static int reduce_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_reduce_args *args = opaque;
    float lanes[LS_REDUCE_MANY_LANES];
    for (int64_t number = first; number < end; number++) {
        const struct ls_reduce_row row = ls_reduce_row_at(args, number);
        for (int lane = 0; lane < row.lanes; lane++) {
            lanes[lane] = ls_reduce_needs_sum(args) ? ls_lane_sum(args, &row, lane) : 0.0F;
        }
        const float sum = ls_sum_in_pairs(lanes, row.lanes);
        for (int lane = 0; lane < row.lanes; lane++) {
            lanes[lane] = ls_reduce_needs_squares(args) ? ls_lane_squares(args, &row, lane, sum) : 0.0F;
        }
        const float squares = ls_sum_in_pairs(lanes, row.lanes);
        for (int lane = 0; lane < row.lanes; lane++) {
            ls_lane_finish(args, &row, lane, sum, squares);
        }
    }
    return 0;
}

int ls_reference_reduce(const struct ls_reduce_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(reduce_task, args, how, ls_rows(&args->x), GRAIN_ELEMENTS / (args->x.ne[0] + 1));
}
