/* softmax over a row of x * scale + slope * mask, with an optional sink in the denominator.
 * Takes   contiguous f32 rows; an f16 or f32 mask. A masked element is absent, whatever it holds.
 * Sums    as integers on a grid 2^-40 below the largest term, so order and padding play no part.
 * Gives   zeros for a row with nothing visible, NaN for one that sees NaN or +infinity. */
#ifndef LS_NUMERICS_SOFTMAX_H
#define LS_NUMERICS_SOFTMAX_H

#include "kernels/numerics/view.h"

#define LS_SOFTMAX_MAX_LENGTH (1 << 22)

struct ls_softmax_args {
    struct ls_view dst, x, mask;
    const float *sinks; /* NULL, or one per head */
    float scale, max_bias;
};

struct ls_softmax_row {
    float *dst;
    const float *x;
    const char *mask;
    float slope, sink;
};

LS_FN struct ls_softmax_row ls_softmax_row_at(const struct ls_softmax_args *args, int64_t number) {
    const struct ls_index at = ls_unravel(&args->x, 1, number);
    const struct ls_view *mask = &args->mask;
    struct ls_softmax_row row;
    row.dst = (float *)ls_element(&args->dst, at);
    row.x = (const float *)ls_element(&args->x, at);
    row.mask =
        mask->data ? ls_row_at(mask, at.i[1], ls_wrap(at.i[2], mask->ne[2]), ls_wrap(at.i[3], mask->ne[3])) : NULL;
    row.slope = ls_alibi_slope(args->max_bias, at.i[2], args->x.ne[2]);
    row.sink = args->sinks ? args->sinks[at.i[2]] : -INFINITY;
    return row;
}

LS_FN float ls_softmax_logit(const struct ls_softmax_args *args, const struct ls_softmax_row *row, int64_t i) {
    const float mask = row->mask ? ls_load_float((int)args->mask.type, row->mask + i * args->mask.nb[0]) : 0.0F;
    return mask == -INFINITY ? mask : fmaf(row->x[i], args->scale, mask * row->slope);
}

/* The running maximum. NaN counts as +infinity, which spoils the row. */
LS_FN float ls_softmax_peak(float peak, float logit) {
    return logit <= peak ? peak : logit > peak ? logit : INFINITY;
}

LS_FN float ls_softmax_weight(float logit, float peak) {
    return logit == -INFINITY || peak == INFINITY ? 0.0F : ls_exp(logit - peak);
}

LS_FN int64_t ls_softmax_units(float logit, float peak) {
    return (int64_t)(ls_softmax_weight(logit, peak) * 0x1p40F);
}

LS_FN float ls_softmax_result(float logit, float peak, int64_t units) {
    if (peak == INFINITY) {
        return ls_nan();
    }
    return units ? ls_softmax_weight(logit, peak) / ((float)units * 0x1p-40F) : 0.0F;
}

#endif
