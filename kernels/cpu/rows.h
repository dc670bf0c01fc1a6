/* Rows that are normalised as they are read. */
#ifndef LS_CPU_ROWS_H
#define LS_CPU_ROWS_H

#include "kernels/cpu/runtime.h"

LS_FN float ls_row_factor(const struct ls_normed_rows *rows, const float *x) {
    if (!rows->normalise) {
        return 1.0F;
    }
    const int64_t length = rows->x.ne[0];
    const int64_t runs = length / LS_NORM_RUN;
    int used = 1;
    while (used < LS_NORM_LANES && (int64_t)used * LS_NORM_RUN < length) {
        used *= 2;
    }
    float lanes[LS_NORM_LANES];
    memset(lanes, 0, (size_t)used * sizeof *lanes);
    for (int64_t first = 0; first < runs; first += LS_NORM_LANES) {
        for (int64_t lane = 0; lane < ls_min(runs - first, LS_NORM_LANES); lane++) {
            const float *run = x + (first + lane) * LS_NORM_RUN;
            for (int i = 0; i < LS_NORM_RUN; i++) {
                lanes[lane] = fmaf(run[i], run[i], lanes[lane]);
            }
        }
    }
    for (int64_t i = runs * LS_NORM_RUN; i < length; i++) {
        lanes[runs % LS_NORM_LANES] = fmaf(x[i], x[i], lanes[runs % LS_NORM_LANES]);
    }
    return ls_norm_factor(ls_sum_in_pairs(lanes, used), length, rows->eps);
}

LS_FN float ls_row_value(const struct ls_normed_rows *rows, const float *x, float factor, int64_t i) {
    return rows->gain ? x[i] * factor * rows->gain[i] : x[i] * factor;
}

#ifdef LS_SIMD
/* Writes the prologue's results, and then calls matmul without it. */
int LS_VARIANT(matmul_with_prologue)(const struct ls_matmul_args *, const struct ls_launch_config *);
#endif

#endif
