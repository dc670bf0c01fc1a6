/* Ops that lay a signal or an image on another grid. They take f32 with any strides, and one item is an element.
 * Positions in the source are f32 and are formed as ggml forms them, so that both pick the same elements. */
#ifndef LS_NUMERICS_ENCODERS_RESAMPLE_H
#define LS_NUMERICS_ENCODERS_RESAMPLE_H

#include "kernels/numerics/view.h"

/* regrid: each element of dst is one of x, with its bits, or +0. */
enum ls_regrid {
    LS_NEAREST,
    LS_REFLECT,      /* rows are mirrored about their first and last elements */
    LS_TO_WINDOWS,   /* dimensions 1 and 2 are cut into squares, which dimension 3 numbers row by row */
    LS_FROM_WINDOWS, /* and put together again */
};

struct ls_regrid_args {
    struct ls_view dst, x;
    int64_t mode;
    float scales[4];      /* LS_NEAREST: elements of dst for each of x */
    int64_t before;       /* LS_REFLECT: elements added before a row */
    int64_t side, across; /* of a window, and the windows in a row of them */
};

LS_FN int64_t ls_regrid_items(const struct ls_regrid_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN struct ls_index ls_regrid_source(const struct ls_regrid_args *args, struct ls_index at) {
    struct ls_index from = at;
    if (args->mode == LS_NEAREST) {
        for (int d = 0; d < 4; d++) {
            from.i[d] = ls_min((int64_t)((float)at.i[d] / args->scales[d]), args->x.ne[d] - 1);
        }
    } else if (args->mode == LS_REFLECT) {
        const int64_t distance = ls_max(at.i[0] - args->before, args->before - at.i[0]);
        from.i[0] = ls_min(distance, 2 * (args->x.ne[0] - 1) - distance);
    } else if (args->mode == LS_TO_WINDOWS) {
        from.i[1] += ls_peel(&at.i[3], args->across) * args->side;
        from.i[2] += at.i[3] * args->side;
        from.i[3] = 0;
    } else {
        from.i[1] = ls_peel(&at.i[1], args->side);
        from.i[2] = ls_peel(&at.i[2], args->side);
        from.i[3] = at.i[2] * args->across + at.i[1];
    }
    return from;
}

LS_FN bool ls_regrid_item(const struct ls_regrid_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const struct ls_index from = ls_regrid_source(args, at);
    const bool inside = from.i[1] < args->x.ne[1] && from.i[2] < args->x.ne[2];
    *(uint32_t *)ls_element(&args->dst, at) = inside ? *(const uint32_t *)ls_element(&args->x, from) : 0;
    return true;
}

/* interpolate: a filter along dimension 0, then along dimension 1. Dimensions 2 and 3 take the nearest plane. */
enum ls_filter { LS_BILINEAR, LS_BICUBIC, LS_ANTIALIASED };

struct ls_interpolate_args {
    struct ls_regrid_args nearest;
    int filter;
    float centre; /* where in an element its value lies: 0.5, or 0 if the corners are aligned */
};

/* Along one axis, the elements under the filter. Those past an edge stand for the edge. */
struct ls_footprint {
    int64_t first, end;
    float position, support;
};

LS_FN int64_t ls_interpolate_items(const struct ls_interpolate_args *args) {
    return ls_regrid_items(&args->nearest);
}

LS_FN struct ls_footprint ls_footprint_of(const struct ls_interpolate_args *args, int axis, int64_t result) {
    const float scale = args->nearest.scales[axis];
    const float middle = ((float)result + args->centre) / scale;
    struct ls_footprint under;
    under.position = middle - args->centre;
    if (args->filter == LS_ANTIALIASED) {
        under.support = scale < 1.0F ? 1.0F / scale : 1.0F;
        under.first = ls_max((int64_t)(middle - under.support + args->centre), 0);
        under.end = ls_min((int64_t)(middle + under.support + args->centre), args->nearest.x.ne[axis]);
    } else {
        const int64_t reach = args->filter == LS_BICUBIC ? 2 : 1;
        under.support = 1.0F;
        under.first = (int64_t)floorf(under.position) + 1 - reach;
        under.end = under.first + 2 * reach;
    }
    return under;
}

/* A triangle, or Keys' cubic with a = -0.75. */
LS_FN float ls_filter_weight(int filter, const struct ls_footprint *under, int64_t source) {
    const float d = fabsf((float)source - under->position) / under->support;
    if (filter != LS_BICUBIC) {
        return d < 1.0F ? 1.0F - d : 0.0F;
    }
    return d <= 1.0F ? fmaf(fmaf(1.25F, d, -2.25F) * d, d, 1.0F) : -0.75F * (d - 1.0F) * (d - 2.0F) * (d - 2.0F);
}

struct ls_weighted {
    float sum, weights;
};

/* An element without weight is left out, whatever it holds. */
LS_FN void ls_add_weighted(struct ls_weighted *total, float weight, float value) {
    total->sum = weight != 0.0F ? fmaf(weight, value, total->sum) : total->sum;
    total->weights += weight;
}

LS_FN float ls_filtered(int filter, struct ls_weighted total) {
    return filter == LS_ANTIALIASED && total.weights > 0.0F ? total.sum / total.weights : total.sum;
}

LS_FN bool ls_interpolate_item(const struct ls_interpolate_args *args, int64_t item) {
    const struct ls_view *dst = &args->nearest.dst;
    const struct ls_view *x = &args->nearest.x;
    const struct ls_index at = ls_unravel(dst, dst->ne[0], item);
    const struct ls_footprint columns = ls_footprint_of(args, 0, at.i[0]);
    const struct ls_footprint rows = ls_footprint_of(args, 1, at.i[1]);
    struct ls_index from = ls_regrid_source(&args->nearest, at);
    struct ls_weighted total = {0.0F, 0.0F};
    for (int64_t row = rows.first; row < rows.end; row++) {
        struct ls_weighted along = {0.0F, 0.0F};
        from.i[1] = ls_min(ls_max(row, 0), x->ne[1] - 1);
        for (int64_t column = columns.first; column < columns.end; column++) {
            from.i[0] = ls_min(ls_max(column, 0), x->ne[0] - 1);
            ls_add_weighted(&along, ls_filter_weight(args->filter, &columns, column),
                            *(const float *)ls_element(x, from));
        }
        ls_add_weighted(&total, ls_filter_weight(args->filter, &rows, row), ls_filtered(args->filter, along));
    }
    ls_store_float(LS_F32, ls_element(dst, at), ls_filtered(args->filter, total));
    return true;
}

#endif
