/* Hyper-connections, which keep several residual streams for each token.
 * Takes   f32 with any strides. An item has all the terms of its sums, and takes them by rising stream.
 * In some placements llama.cpp builds hyper_pre from MUL and ADD, so products are rounded, as they are there. */
#ifndef LS_NUMERICS_HYPER_H
#define LS_NUMERICS_HYPER_H

#include "kernels/numerics/linear.h"

/* hyper_pre: dst[i, token] = scale * sum over s of streams[i, s, token] * weights[i, s, token]. One item is an element.
 * With a stride of 0, a stream has one weight for all its elements. */
struct ls_hyper_pre_args {
    struct ls_view dst, streams, weights;
    float scale;
    int gated; /* the weights go through a sigmoid first */
};

LS_FN int64_t ls_hyper_pre_items(const struct ls_hyper_pre_args *args) {
    return args->dst.ne[0] * args->dst.ne[1];
}

LS_FN bool ls_hyper_pre_item(const struct ls_hyper_pre_args *args, int64_t item) {
    const int64_t i = ls_peel(&item, args->dst.ne[0]);
    float sum = -0.0F;
    LS_UNROLL(4)
    for (int64_t s = 0; s < args->streams.ne[1]; s++) {
        const float weight = *ls_float_at(&args->weights, i, s, item, 0);
        sum += *ls_float_at(&args->streams, i, s, item, 0) * (args->gated ? ls_sigmoid(weight) : weight);
    }
    *ls_float_at(&args->dst, i, item, 0, 0) = ls_canonical(sum * args->scale);
    return true;
}

/* hyper_post: dst[i, d, token] = x[i, token] * weights[d, token] + sum over s of streams[i, s, token] *
 * mixing[d, s, token]. Without a mixing matrix, stream d alone is added. One item is an element. */
struct ls_hyper_post_args {
    struct ls_view dst, x, streams, weights, mixing;
};

LS_FN int64_t ls_hyper_post_items(const struct ls_hyper_post_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN bool ls_hyper_post_item(const struct ls_hyper_post_args *args, int64_t item) {
    const int64_t i = ls_peel(&item, args->dst.ne[0]);
    const int64_t d = ls_peel(&item, args->dst.ne[1]);
    float sum = *ls_float_at(&args->x, i, item, 0, 0) * *ls_float_at(&args->weights, d, item, 0, 0);
    if (!args->mixing.data) {
        sum += *ls_float_at(&args->streams, i, d, item, 0);
    }
    LS_UNROLL(4)
    for (int64_t s = 0; s < args->mixing.ne[1]; s++) {
        sum += *ls_float_at(&args->streams, i, s, item, 0) * *ls_float_at(&args->mixing, d, s, item, 0);
    }
    *ls_float_at(&args->dst, i, d, item, 0) = ls_canonical(sum);
    return true;
}

/* sinkhorn: a token's mixing matrix dst[d, s, token], whose rows and columns each sum to nearly 1. It starts as the
 * softmax over d of logits * scale + bias. One item is a token, whose matrix stays in registers. */
enum { LS_SINKHORN_STREAMS = 4, LS_SINKHORN_ELEMENTS = LS_SINKHORN_STREAMS * LS_SINKHORN_STREAMS };

struct ls_sinkhorn_args {
    struct ls_view dst, logits, bias; /* a row of the last two holds a matrix */
    const float *scale;
    float eps;
    int rounds;
};

LS_FN int64_t ls_sinkhorn_items(const struct ls_sinkhorn_args *args) {
    return args->dst.ne[2];
}

/* Divides each row or each column by eps plus its sum. `along` is the distance between its elements. */
LS_FN void ls_sinkhorn_normalise(float matrix[LS_SINKHORN_ELEMENTS], int along, float eps) {
    LS_UNROLL(LS_SINKHORN_STREAMS)
    for (int line = 0; line < LS_SINKHORN_STREAMS; line++) {
        const int first = line * (LS_SINKHORN_STREAMS / along);
        float sum = eps;
        for (int i = 0; i < LS_SINKHORN_STREAMS; i++) {
            sum += matrix[first + i * along];
        }
        const float inverse = 1.0F / sum;
        for (int i = 0; i < LS_SINKHORN_STREAMS; i++) {
            matrix[first + i * along] *= inverse;
        }
    }
}

LS_FN bool ls_sinkhorn_item(const struct ls_sinkhorn_args *args, int64_t token) {
    float matrix[LS_SINKHORN_ELEMENTS];
    LS_UNROLL(LS_SINKHORN_STREAMS)
    for (int first = 0; first < LS_SINKHORN_ELEMENTS; first += LS_SINKHORN_STREAMS) {
        float peak = -INFINITY;
        for (int i = first; i < first + LS_SINKHORN_STREAMS; i++) {
            matrix[i] =
                fmaf(*ls_float_at(&args->logits, i, token, 0, 0), *args->scale, *ls_float_at(&args->bias, i, 0, 0, 0));
            peak = matrix[i] > peak ? matrix[i] : peak;
        }
        for (int i = first; i < first + LS_SINKHORN_STREAMS; i++) {
            matrix[i] = ls_exp(matrix[i] - peak);
        }
    }
    ls_sinkhorn_normalise(matrix, 1, 0.0F);
    for (int i = 0; i < LS_SINKHORN_ELEMENTS; i++) {
        matrix[i] += args->eps;
    }
    ls_sinkhorn_normalise(matrix, LS_SINKHORN_STREAMS, args->eps);
    for (int round = 1; round < args->rounds; round++) {
        ls_sinkhorn_normalise(matrix, 1, args->eps);
        ls_sinkhorn_normalise(matrix, LS_SINKHORN_STREAMS, args->eps);
    }
    for (int i = 0; i < LS_SINKHORN_ELEMENTS; i++) {
        *ls_float_at(&args->dst, i % LS_SINKHORN_STREAMS, i / LS_SINKHORN_STREAMS, token, 0) = ls_canonical(matrix[i]);
    }
    return true;
}

#endif
