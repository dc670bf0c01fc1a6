/* RMS norm. One task takes a whole row. */
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 8192 };

static int norm_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_norm_args *args = opaque;
    const struct ls_normed_rows rows = args->rows; /* a copy, which no store to the result can change */
    for (int64_t row = first; row < end; row++) {
        const float *x = (const float *)ls_row(&rows.x, row);
        float *dst = (float *)ls_row(&args->dst, row);
        const float *addend = args->addend.data ? (const float *)ls_row(&args->addend, row) : NULL;
        const float factor = ls_row_factor(&rows, x);
#pragma omp simd
        for (int64_t i = 0; i < rows.x.ne[0]; i++) {
            dst[i] = ls_canonical(ls_row_value(&rows, x, factor, i) + (addend ? addend[i] : -0.0F));
        }
    }
    return 0;
}

int LS_VARIANT(norm)(const struct ls_norm_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(norm_task, args, how, ls_rows(&args->dst), GRAIN_ELEMENTS / args->dst.ne[0]);
}
