/* Rows that are normalised as they are read. */
#ifndef LS_CPU_ROWS_H
#define LS_CPU_ROWS_H

#include "kernels/cpu/runtime.h"

/* Adds neighbours in pairs until one sum is left. `count` is a power of two. */
LS_FN float ls_sum_in_pairs(float *lanes, int count) {
    for (count /= 2; count; count /= 2) {
        for (int64_t i = 0; i < count; i++) {
            lanes[i] = lanes[2 * i] + lanes[2 * i + 1];
        }
    }
    return lanes[0];
}

LS_FN float ls_row_factor(const struct ls_normed_rows *rows, const float *x) {
    if (!rows->normalise) {
        return 1.0F;
    }
    float lanes[LS_NORM_LANES] = {0};
    for (int64_t i = 0; i < rows->x.ne[0]; i++) {
        float *lane = &lanes[i / LS_NORM_RUN % LS_NORM_LANES];
        *lane = fmaf(x[i], x[i], *lane);
    }
    return ls_norm_factor(ls_sum_in_pairs(lanes, LS_NORM_LANES), rows->x.ne[0], rows->eps);
}

LS_FN float ls_row_value(const struct ls_normed_rows *rows, const float *x, float factor, int64_t i) {
    return rows->gain ? x[i] * factor * rows->gain[i] : x[i] * factor;
}

#endif
