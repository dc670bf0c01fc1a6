/* The steps of conv_gemm, which are the same on both devices. */
#ifndef LS_CONV_GEMM_H
#define LS_CONV_GEMM_H

#include "kernels/kernels.h"

struct ls_conv_gemm_steps {
    int (*im2col)(const struct ls_im2col_args *, const struct ls_launch_config *);
    int (*matmul)(const struct ls_matmul_args *, const struct ls_launch_config *);
    int (*copy)(const struct ls_copy_args *, const struct ls_launch_config *);
};

/* Each filter is its own only window. */
static inline struct ls_im2col_args ls_filter_rows(const struct ls_conv_gemm_args *args, char *scratch) {
    struct ls_im2col_args rows;
    memset(&rows, 0, sizeof rows);
    rows.x = args->convolution.filters;
    rows.dst = ls_matrix_view(scratch + args->filters_at, (int)rows.x.first.type, args->product.k, rows.x.count);
    for (int d = 0; d < LS_AXES; d++) {
        rows.slides[d].size = (int)rows.x.first.ne[d];
        rows.slides[d].dilation = 1;
        rows.windows[d] = 1;
    }
    return rows;
}

static inline int ls_run_slab(const struct ls_conv_gemm_steps *steps, const struct ls_conv_gemm_args *args,
                              int64_t volume, int64_t place, struct ls_launch_config *how) {
    const struct ls_convolution_args *whole = &args->convolution;
    struct ls_matmul_args product = args->product;
    product.activations.x.data = how->scratch + args->windows_at;
    product.parts[0].weights = args->filters_at ? how->scratch + args->filters_at : whole->filters.first.data;
    product.parts[0].dst = (float *)(how->scratch + args->results_at);

    struct ls_im2col_args windows;
    windows.dst = product.activations.x;
    windows.x = whole->x;
    memcpy(windows.slides, whole->slides, sizeof windows.slides);
    memcpy(windows.windows, whole->dst.first.ne, sizeof windows.windows);
    windows.first_window = volume * ls_volume_places(&whole->dst) + place;
    windows.transposed = whole->transposed;

    const struct ls_view *dst = &whole->dst.first;
    const int64_t size = ls_block_bytes((int)dst->type);
    const int64_t column = whole->filters.count * (int64_t)sizeof(float);
    const struct ls_copy_args transposition = {{dst->data + volume * whole->dst.nb + place * size,
                                                {args->places, dst->ne[3], args->volumes, 1},
                                                {size, dst->nb[3], whole->dst.nb, 0},
                                                dst->type},
                                               {how->scratch + args->results_at,
                                                {args->places, dst->ne[3], args->volumes, 1},
                                                {column, sizeof(float), args->places * column, 0},
                                                LS_F32},
                                               {NULL, {0}, {0}, 0},
                                               NULL,
                                               LS_COPY_IN_ORDER};

    int code = steps->im2col(&windows, how);
    how->opens_graph = false;
    code = code ? code : steps->matmul(&product, how);
    return code ? code : steps->copy(&transposition, how);
}

/* All slabs have one size, so the last may start early and compute some results again. */
static inline int ls_run_conv_gemm(const struct ls_conv_gemm_steps *steps, const struct ls_conv_gemm_args *args,
                                   const struct ls_launch_config *how) {
    const int64_t volumes = args->convolution.dst.count;
    const int64_t places = ls_volume_places(&args->convolution.dst);
    struct ls_launch_config next = *how;
    int code = 0;
    if (args->filters_at) {
        const struct ls_im2col_args rows = ls_filter_rows(args, how->scratch);
        code = steps->im2col(&rows, how);
        next.opens_graph = false;
    }
    for (int64_t volume = 0; !code && volume < volumes; volume += args->volumes) {
        for (int64_t place = 0; !code && place < places; place += args->places) {
            code = ls_run_slab(steps, args, ls_min(volume, volumes - args->volumes),
                               ls_min(place, places - args->places), &next);
        }
    }
    return code;
}

#endif
