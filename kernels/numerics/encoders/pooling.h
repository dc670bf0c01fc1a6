/* pooling: the maximum or the mean of each window of a plane. What a window has outside the plane is left out.
 * Takes   f32, f16 and bf16 with any strides, and gives f32.
 * Sums    a window's elements are numbered row by row and dealt to lanes: one lane for a window of up to 32, else 32.
 *         A lane takes its elements by rising number, and the lanes are then joined in pairs. */
#ifndef LS_NUMERICS_ENCODERS_POOLING_H
#define LS_NUMERICS_ENCODERS_POOLING_H

#include "kernels/numerics/view.h"

#include <float.h>

enum { LS_POOLING_LANES = 32 };

enum ls_pooling {
    LS_MAXIMUM,
    LS_MEAN_OF_WINDOW, /* divides by the window's size */
    LS_MEAN_INSIDE,    /* by how much of a window of one row lies inside the plane */
};

struct ls_pooling_args {
    struct ls_view dst, x;
    int size[2], stride[2], padding[2];
    int64_t pooling;
};

struct ls_pooling_window {
    char *dst;
    const char *plane;
    int64_t corner[2];
};

LS_FN int64_t ls_pooling_windows(const struct ls_pooling_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN int64_t ls_pooling_area(const struct ls_pooling_args *args) {
    return (int64_t)args->size[0] * args->size[1];
}

LS_FN int ls_pooling_lanes(const struct ls_pooling_args *args) {
    return ls_pooling_area(args) > LS_POOLING_LANES ? LS_POOLING_LANES : 1;
}

LS_FN struct ls_pooling_window ls_pooling_window_at(const struct ls_pooling_args *args, int64_t number) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], number);
    struct ls_pooling_window window;
    window.dst = ls_element(&args->dst, at);
    window.plane = ls_row_at(&args->x, 0, at.i[2], at.i[3]);
    for (int d = 0; d < 2; d++) {
        window.corner[d] = at.i[d] * args->stride[d] - args->padding[d];
    }
    return window;
}

/* Commutative, but for the sign of a zero and the bits of a NaN, which ls_pooling_finish settles. */
LS_FN float ls_pooling_join(const struct ls_pooling_args *args, float a, float b) {
    return args->pooling != LS_MAXIMUM ? a + b : a > b || ls_magnitude_bits(a) > LS_INFINITY_BITS ? a : b;
}

/* As in ggml, a maximum is never -infinity: it starts from the lowest finite value. */
LS_FN float ls_pooling_lane(const struct ls_pooling_args *args, const struct ls_pooling_window *window, int lane,
                            int lanes) {
    const struct ls_view *x = &args->x;
    float result = args->pooling == LS_MAXIMUM ? -FLT_MAX : 0.0F;
    LS_UNROLL(4)
    for (int64_t number = lane; number < ls_pooling_area(args); number += lanes) {
        int64_t row = number;
        const int64_t column = window->corner[0] + ls_peel(&row, args->size[0]);
        row += window->corner[1];
        if (column >= 0 && column < x->ne[0] && row >= 0 && row < x->ne[1]) {
            const float value = ls_load_float((int)x->type, window->plane + row * x->nb[1] + column * x->nb[0]);
            result = ls_pooling_join(args, result, value);
        }
    }
    return result;
}

LS_FN void ls_pooling_finish(const struct ls_pooling_args *args, const struct ls_pooling_window *window, float joined) {
    const int64_t inside = ls_min(window->corner[0] + args->size[0], args->x.ne[0]) - ls_max(window->corner[0], 0);
    const int64_t count = args->pooling == LS_MEAN_INSIDE ? ls_max(inside, 1) : ls_pooling_area(args);
    ls_store_float(LS_F32, window->dst, args->pooling == LS_MAXIMUM ? joined + 0.0F : joined / (float)count);
}

#endif
