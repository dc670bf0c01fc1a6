/* The reductions over one row: RMS norm and soft maximum. */
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 8192 };

static int norm_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_norm_args *args = opaque;
    for (int64_t row = first; row < end; row++) {
        const float *x = (const float *)ls_row(&args->rows.x, row);
        float *dst = (float *)ls_row(&args->dst, row);
        const float *addend = args->addend.data ? (const float *)ls_row(&args->addend, row) : NULL;
        const float factor = ls_row_factor(&args->rows, x);
        for (int64_t i = 0; i < args->dst.ne[0]; i++) {
            dst[i] = ls_canonical(ls_row_value(&args->rows, x, factor, i) + (addend ? addend[i] : -0.0F));
        }
    }
    return 0;
}

int LS_VARIANT(norm)(const struct ls_norm_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(norm_task, args, how, ls_rows(&args->dst), GRAIN_ELEMENTS / args->dst.ne[0]);
}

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

int LS_VARIANT(softmax)(const struct ls_softmax_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(softmax_task, args, how, ls_rows(&args->x), GRAIN_ELEMENTS / args->x.ne[0]);
}
