/* layer_norm: a row is one task's, and is taken in rounds in which each lane has one element. */
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 8192 };

/* Sums the elements, or their squares. */
LS_FN float sum_of(const float *x, int length, bool squares) {
    const int count = ls_lanes_for(length);
    float lanes[LS_REDUCE_MANY_LANES];
    memset(lanes, 0, (size_t)count * sizeof *lanes);
    for (int first = 0; first < length; first += count) {
        const int64_t round = ls_min(length - first, count);
#pragma omp simd
        for (int64_t i = 0; i < round; i++) {
            lanes[i] = squares ? fmaf(x[first + i], x[first + i], lanes[i]) : lanes[i] + x[first + i];
        }
    }
    return ls_sum_in_pairs(lanes, count);
}

static int layer_norm_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_layer_norm_args args = *(const struct ls_layer_norm_args *)opaque;
    for (int64_t at = first * args.length; at < end * args.length; at += args.length) {
        if (args.addend) {
#pragma omp simd
            for (int i = 0; i < args.length; i++) {
                args.sum[at + i] = ls_canonical(args.x[at + i] + args.addend[at + i]);
            }
        }
        const float *x = args.sum + at;
        float *dst = args.dst + at;
        const float mean = sum_of(x, args.length, false) / (float)args.length;
#pragma omp simd
        for (int i = 0; i < args.length; i++) {
            dst[i] = x[i] - mean;
        }
        const float factor = ls_norm_factor(sum_of(dst, args.length, true), args.length, args.eps);
#pragma omp simd
        for (int i = 0; i < args.length; i++) {
            dst[i] = ls_canonical(dst[i] * factor * args.gain[i] + args.bias[i]);
        }
    }
    return 0;
}

int LS_VARIANT(layer_norm)(const struct ls_layer_norm_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(layer_norm_task, args, how, args->rows, GRAIN_ELEMENTS / args->length);
}
