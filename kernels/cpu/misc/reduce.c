/* reduce. A row is taken in rounds, in which each lane has one element. */
#include "kernels/cpu/misc/floats.h"
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 8192, CHUNK = LS_REDUCE_MANY_LANES };

/* Sums the elements, or the squares of their deviations from `mean`. */
LS_FN float sum_row(const struct ls_reduce_args *args, const struct ls_reduce_row *row, bool squares, float mean) {
    _Alignas(64) float room[CHUNK];
    _Alignas(64) float lanes[LS_REDUCE_MANY_LANES];
    memset(lanes, 0, (size_t)row->lanes * sizeof *lanes);
    for (int64_t first = 0; first < row->length; first += row->lanes) {
        const int64_t count = ls_min(row->length - first, row->lanes);
        const float *x = ls_read_floats(&args->x, NULL, row->x, first, count, room);
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            lanes[i] = squares ? fmaf(x[i] - mean, x[i] - mean, lanes[i]) : lanes[i] + x[i];
        }
    }
    return ls_sum_in_pairs(lanes, row->lanes);
}

static void scale_row(const struct ls_reduce_args *args, const struct ls_reduce_row *row, float mean) {
    _Alignas(64) float room[CHUNK];
    const float squares = sum_row(args, row, true, mean);
    const float factor = args->reduction == LS_UNIT_LENGTH ? 1.0F / ls_clamp(sqrtf(squares), args->eps, INFINITY)
                                                           : ls_norm_factor(squares, row->length, args->eps);
    for (int64_t first = 0; first < row->length; first += CHUNK) {
        const int64_t count = ls_min(row->length - first, CHUNK);
        const float *x = ls_read_floats(&args->x, NULL, row->x, first, count, room);
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            room[i] = (x[i] - mean) * factor;
        }
        ls_write_floats(&args->dst, row->dst, first, count, room);
    }
}

static int reduce_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_reduce_args *args = opaque;
    for (int64_t number = first; number < end; number++) {
        const struct ls_reduce_row row = ls_reduce_row_at(args, number);
        const float sum = ls_reduce_needs_sum(args) ? sum_row(args, &row, false, 0.0F) : 0.0F;
        if (ls_reduce_needs_squares(args)) {
            scale_row(args, &row, ls_reduce_mean(&row, sum));
        } else {
            ls_lane_finish(args, &row, 0, sum, 0.0F);
        }
    }
    return 0;
}

int LS_VARIANT(reduce)(const struct ls_reduce_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(reduce_task, args, how, ls_rows(&args->x), GRAIN_ELEMENTS / (args->x.ne[0] + 1));
}
