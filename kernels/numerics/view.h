/* A strided array of up to four dimensions: all that a kernel knows of a tensor. */
#ifndef LS_NUMERICS_VIEW_H
#define LS_NUMERICS_VIEW_H

#include "kernels/numerics/formats.h"

struct ls_view {
    char *data;    /* NULL for an absent operand */
    int64_t ne[4]; /* elements, innermost first */
    int64_t nb[4]; /* bytes between neighbours; nb[0] is per block */
    int64_t type;  /* enum ls_type */
};

struct ls_index {
    int64_t i[4];
};

LS_FN int64_t ls_rows(const struct ls_view *view) {
    return view->ne[1] * view->ne[2] * view->ne[3];
}

/* Divides *value in place and returns the remainder. A GPU divides 64 bits ten times slower than 32. */
LS_FN int64_t ls_peel(int64_t *value, int64_t size) {
    const int64_t whole = *value;
    if (whole < size) {
        *value = 0;
        return whole;
    }
    *value = whole >> 32 ? whole / size : (int64_t)((uint32_t)whole / (uint32_t)size);
    return whole - *value * size;
}

/* The index within a dimension that is repeated to cover a longer one. */
LS_FN int64_t ls_wrap(int64_t index, int64_t size) {
    return ls_peel(&index, size);
}

/* The place of item number `item` when each row of the view has `per_row` items. */
LS_FN struct ls_index ls_unravel(const struct ls_view *view, int64_t per_row, int64_t item) {
    struct ls_index at;
    at.i[0] = ls_peel(&item, per_row);
    at.i[1] = ls_peel(&item, view->ne[1]);
    at.i[2] = ls_peel(&item, view->ne[2]);
    at.i[3] = item;
    return at;
}

LS_FN char *ls_row_at(const struct ls_view *view, int64_t i1, int64_t i2, int64_t i3) {
    return view->data + i1 * view->nb[1] + i2 * view->nb[2] + i3 * view->nb[3];
}

LS_FN char *ls_row(const struct ls_view *view, int64_t row) {
    const struct ls_index at = ls_unravel(view, 1, row);
    return ls_row_at(view, at.i[1], at.i[2], at.i[3]);
}

LS_FN char *ls_element(const struct ls_view *view, struct ls_index at) {
    return ls_row_at(view, at.i[1], at.i[2], at.i[3]) + at.i[0] * view->nb[0];
}

#endif
