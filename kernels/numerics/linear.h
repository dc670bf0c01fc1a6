/* Small linear ops on f32 with any strides. An item has all the terms of its sums, and takes them by rising index. */
#ifndef LS_NUMERICS_LINEAR_H
#define LS_NUMERICS_LINEAR_H

#include "kernels/numerics/view.h"

LS_FN float *ls_float_at(const struct ls_view *view, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    return (float *)(ls_row_at(view, i1, i2, i3) + i0 * view->nb[0]);
}

/* add_rows: dst row (i1, i2, i3) = that row of a + row ids[i1, i2] of the table. One item is an element.
 * Fails on an id out of range, and its row reads as NaN. */
struct ls_add_rows_args {
    struct ls_view dst, a, table, ids;
    int64_t skips; /* the id -1 is no fault, and adds nothing */
};

LS_FN int64_t ls_add_rows_items(const struct ls_add_rows_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN bool ls_add_rows_item(const struct ls_add_rows_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const float a = *(const float *)ls_element(&args->a, at);
    const int32_t id = *(const int32_t *)(ls_row_at(&args->ids, at.i[2], 0, 0) + at.i[1] * args->ids.nb[0]);
    const bool valid = id >= 0 && id < args->table.ne[1];
    const bool skipped = args->skips && id == -1;
    ls_store_float(LS_F32, ls_element(&args->dst, at),
                   valid     ? a + *ls_float_at(&args->table, at.i[0], id, 0, 0)
                   : skipped ? a
                             : ls_nan());
    return valid || skipped;
}

/* convolve: dst[channel, token, sequence] = sum over i of x[token + i, channel, sequence] * taps[i, channel].
 * One item is a channel's run of tokens, whose inputs share a few sectors. */
enum { LS_CONVOLVE_RUN = 8 };

struct ls_convolve_args {
    struct ls_view dst, x, taps;
};

LS_FN int64_t ls_convolve_items(const struct ls_convolve_args *args) {
    return args->dst.ne[0] * ls_ceil_div(args->dst.ne[1], LS_CONVOLVE_RUN) * args->dst.ne[2];
}

LS_FN bool ls_convolve_item(const struct ls_convolve_args *args, int64_t item) {
    const int64_t channel = ls_peel(&item, args->dst.ne[0]);
    const int64_t first = ls_peel(&item, ls_ceil_div(args->dst.ne[1], LS_CONVOLVE_RUN)) * LS_CONVOLVE_RUN;
    const int count = (int)ls_min(args->dst.ne[1] - first, LS_CONVOLVE_RUN);
    float sums[LS_CONVOLVE_RUN] = {0};
    LS_UNROLL(4)
    for (int64_t i = 0; i < args->taps.ne[0]; i++) {
        const float tap = *ls_float_at(&args->taps, i, channel, 0, 0);
        for (int t = 0; t < LS_CONVOLVE_RUN; t++) {
            const float x = t < count ? *ls_float_at(&args->x, first + t + i, channel, item, 0) : 0.0F;
            sums[t] = fmaf(x, tap, sums[t]);
        }
    }
    for (int t = 0; t < LS_CONVOLVE_RUN; t++) {
        if (t < count) {
            *ls_float_at(&args->dst, channel, first + t, item, 0) = ls_canonical(sums[t]);
        }
    }
    return true;
}

/* solve: the dst for which lower * dst = b, by forward substitution. One item is a column. */
struct ls_solve_args {
    struct ls_view dst, lower, b;
};

LS_FN int64_t ls_solve_items(const struct ls_solve_args *args) {
    return args->dst.ne[0] * args->dst.ne[2] * args->dst.ne[3];
}

LS_FN bool ls_solve_item(const struct ls_solve_args *args, int64_t item) {
    const int64_t column = ls_peel(&item, args->dst.ne[0]);
    const int64_t i2 = ls_peel(&item, args->dst.ne[2]);
    for (int64_t row = 0; row < args->dst.ne[1]; row++) {
        float rest = *ls_float_at(&args->b, column, row, i2, item);
        for (int64_t i = 0; i < row; i++) {
            rest = fmaf(-*ls_float_at(&args->lower, i, row, i2, item), *ls_float_at(&args->dst, column, i, i2, item),
                        rest);
        }
        *ls_float_at(&args->dst, column, row, i2, item) =
            ls_canonical(rest / *ls_float_at(&args->lower, row, row, i2, item));
    }
    return true;
}

#endif
