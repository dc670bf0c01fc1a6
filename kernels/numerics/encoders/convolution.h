/* The convolutions of encoders, in up to three dimensions, and the two ops that let a product do one.
 * Takes   f32, f16 and bf16 with any strides. One item is an element of the result.
 * Sums    start from +0 and take the input's elements by rising channel, depth, row and column. What a window has
 *         outside the input is left out. */
#ifndef LS_NUMERICS_ENCODERS_CONVOLUTION_H
#define LS_NUMERICS_ENCODERS_CONVOLUTION_H

#include "kernels/numerics/view.h"

enum { LS_AXES = 3 };

/* A run of views of shape [width, height, depth, channels]. An axis that an op lacks has the size 1. */
struct ls_volumes {
    struct ls_view first;
    int64_t count, nb;
};

/* How a window slides along one axis. */
struct ls_slide {
    int size, stride, padding, dilation;
};

LS_FN int64_t ls_volumes_elements(const struct ls_volumes *volumes) {
    return volumes->first.ne[0] * ls_rows(&volumes->first) * volumes->count;
}

/* Leaves the volume's number in *item. */
LS_FN struct ls_index ls_volumes_unravel(const struct ls_volumes *volumes, int64_t *item) {
    struct ls_index at;
    for (int d = 0; d < 4; d++) {
        at.i[d] = ls_peel(item, volumes->first.ne[d]);
    }
    return at;
}

/* im2col: a contiguous row for each window of x, with +0 for what lies outside, and for what the row has beyond the
 * window's elements. */
struct ls_im2col_args {
    struct ls_view dst;
    struct ls_volumes x;
    struct ls_slide slides[LS_AXES];
    int64_t windows[LS_AXES];
    int64_t first_window;
    int64_t transposed; /* a window then has, for each tap, the element that the tap brings to this place */
};

LS_FN int64_t ls_im2col_items(const struct ls_im2col_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN bool ls_im2col_item(const struct ls_im2col_args *args, int64_t item) {
    const struct ls_view *x = &args->x.first;
    char *to = args->dst.data + item * args->dst.nb[0];
    int64_t column = ls_peel(&item, args->dst.ne[0]);
    item += args->first_window;
    struct ls_index at;
    bool inside = true;
    for (int d = 0; d < LS_AXES; d++) {
        const struct ls_slide *slide = &args->slides[d];
        const int64_t tap = slide->size > 1 ? ls_peel(&column, slide->size) : 0;
        const int64_t window = args->windows[d] > 1 ? ls_peel(&item, args->windows[d]) : 0;
        at.i[d] = args->transposed ? window - tap : window * slide->stride + tap * slide->dilation - slide->padding;
        inside = inside && at.i[d] >= 0 && (!args->transposed || ls_peel(&at.i[d], slide->stride) == 0) &&
                 at.i[d] < x->ne[d];
    }
    at.i[3] = column;
    inside &= column < x->ne[3];
    ls_store_float((int)args->dst.type, to,
                   inside ? ls_load_float((int)x->type, ls_element(x, at) + item * args->x.nb) : 0.0F);
    return true;
}

/* Along one axis, the elements of the input that go into a result, and the tap that each meets. */
struct ls_span {
    int64_t count;
    int64_t source, source_step;
    int64_t tap, tap_step;
};

/* The fewest steps that cover a distance, which may be negative. */
LS_FN int64_t ls_steps_over(int64_t distance, int step) {
    int64_t steps = ls_max(distance + step - 1, 0);
    ls_peel(&steps, step);
    return steps;
}

LS_FN struct ls_span ls_span_of(const struct ls_slide *slide, int64_t length, int64_t result) {
    const int64_t corner = result * slide->stride - slide->padding;
    struct ls_span span;
    span.tap = ls_steps_over(-corner, slide->dilation);
    span.tap_step = 1;
    span.source = corner + span.tap * slide->dilation;
    span.source_step = slide->dilation;
    span.count = ls_min(ls_steps_over(length - corner, slide->dilation), slide->size) - span.tap;
    return span;
}

/* Here the window slides over the result, and has no dilation. */
LS_FN struct ls_span ls_transposed_span_of(const struct ls_slide *slide, int64_t length, int64_t result) {
    const int64_t place = result + slide->padding;
    struct ls_span span;
    span.source = ls_steps_over(place + 1 - slide->size, slide->stride);
    span.source_step = 1;
    span.tap = place - span.source * slide->stride;
    span.tap_step = -slide->stride;
    span.count = ls_min(ls_steps_over(place + 1, slide->stride), length) - span.source;
    return span;
}

/* col2im: dst[t, channel] = the sum of what each window, a row of x, has for that place. */
struct ls_col2im_args {
    struct ls_view dst, x;
    struct ls_slide slide;
};

LS_FN int64_t ls_col2im_items(const struct ls_col2im_args *args) {
    return args->dst.ne[0] * args->dst.ne[1];
}

LS_FN bool ls_col2im_item(const struct ls_col2im_args *args, int64_t item) {
    const struct ls_view *x = &args->x;
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const struct ls_span span = ls_transposed_span_of(&args->slide, x->ne[1], at.i[0]);
    float sum = 0.0F;
    for (int64_t i = 0; i < span.count; i++) {
        const int64_t column = at.i[1] * args->slide.size + span.tap + i * span.tap_step;
        sum += ls_load_float((int)x->type, ls_row_at(x, span.source + i, 0, 0) + column * x->nb[0]);
    }
    ls_store_float((int)args->dst.type, ls_element(&args->dst, at), sum);
    return true;
}

/* convolution: the filters have a volume for each channel of the result. */
struct ls_convolution_args {
    struct ls_volumes dst, x, filters;
    struct ls_slide slides[LS_AXES];
    int transposed;
    int depthwise; /* a filter has one channel, and reads the input's channel of its own number */
};

LS_FN int64_t ls_convolution_items(const struct ls_convolution_args *args) {
    return ls_volumes_elements(&args->dst);
}

/* Adds the terms of one channel. */
LS_FN float ls_convolution_channel(const struct ls_convolution_args *args, const struct ls_span spans[LS_AXES],
                                   const char *x, const char *filter, float sum) {
    const struct ls_view *input = &args->x.first;
    const struct ls_view *taps = &args->filters.first;
    for (int64_t i2 = 0; i2 < spans[2].count; i2++) {
        for (int64_t i1 = 0; i1 < spans[1].count; i1++) {
            const char *row = x + (spans[2].source + i2 * spans[2].source_step) * input->nb[2] +
                              (spans[1].source + i1 * spans[1].source_step) * input->nb[1];
            const char *tap_row = filter + (spans[2].tap + i2 * spans[2].tap_step) * taps->nb[2] +
                                  (spans[1].tap + i1 * spans[1].tap_step) * taps->nb[1];
            for (int64_t i0 = 0; i0 < spans[0].count; i0++) {
                const char *value = row + (spans[0].source + i0 * spans[0].source_step) * input->nb[0];
                const char *tap = tap_row + (spans[0].tap + i0 * spans[0].tap_step) * taps->nb[0];
                sum = fmaf(ls_load_float((int)input->type, value), ls_load_float((int)taps->type, tap), sum);
            }
        }
    }
    return sum;
}

LS_FN bool ls_convolution_item(const struct ls_convolution_args *args, int64_t item) {
    const struct ls_view *input = &args->x.first;
    const struct ls_view *taps = &args->filters.first;
    const struct ls_index at = ls_volumes_unravel(&args->dst, &item);
    struct ls_span spans[LS_AXES];
    for (int d = 0; d < LS_AXES; d++) {
        spans[d] = args->transposed ? ls_transposed_span_of(&args->slides[d], input->ne[d], at.i[d])
                                    : ls_span_of(&args->slides[d], input->ne[d], at.i[d]);
    }
    const char *x = ls_row_at(input, 0, 0, args->depthwise ? at.i[3] : 0) + item * args->x.nb;
    const char *filter = taps->data + at.i[3] * args->filters.nb;
    float sum = 0.0F;
    for (int64_t channel = 0; channel < taps->ne[3]; channel++) {
        sum = ls_convolution_channel(args, spans, x + channel * input->nb[3], filter + channel * taps->nb[3], sum);
    }
    ls_store_float((int)args->dst.first.type, ls_element(&args->dst.first, at) + item * args->dst.nb, sum);
    return true;
}

#endif
