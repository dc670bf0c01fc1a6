/* total: the sum of a whole tensor. cumsum: the sums of each row's first 1, 2, 3, ... elements.
 * Takes   f32 with any strides.
 * Sums    as integers, on a grid 2^-40 of the power of two above the largest finite term. So order and zero
 *         padding play no part, and the cumulative sums of terms that are not negative never fall.
 * Gives   what IEEE addition gives from the first infinity or NaN on. */
#ifndef LS_NUMERICS_TOTAL_H
#define LS_NUMERICS_TOTAL_H

#include "kernels/numerics/view.h"

/* A cumulative sum is one 64-bit integer. A total has two: one for its terms' bits from LS_TOTAL_CUT up, and one for
 * those below. */
enum { LS_CUMSUM_MAX_LENGTH = 1 << 22, LS_TOTAL_CUT = 20 };

struct ls_total_args {
    struct ls_view dst, x;
};

/* What must be known of all terms before any is added. */
struct ls_term_scan {
    int64_t largest;               /* the bits of the largest finite magnitude */
    int64_t first_high, first_low; /* the first +infinity and the first -infinity. NaN counts as both. */
};

LS_FN struct ls_term_scan ls_empty_scan(void) {
    const struct ls_term_scan scan = {0, INT64_MAX, INT64_MAX};
    return scan;
}

LS_FN void ls_scan_term(struct ls_term_scan *scan, int64_t i, float x) {
    if (ls_magnitude_bits(x) < LS_INFINITY_BITS) {
        scan->largest = ls_max(scan->largest, ls_magnitude_bits(x));
    } else {
        scan->first_high = x < 0.0F ? scan->first_high : ls_min(scan->first_high, i);
        scan->first_low = x > 0.0F ? scan->first_low : ls_min(scan->first_low, i);
    }
}

/* 2^n for n in -252..254. */
LS_FN double ls_wide_pow2(int n) {
    return (double)ls_pow2(n >> 1) * (double)ls_pow2(n - (n >> 1));
}

LS_FN int ls_grid_exponent(const struct ls_term_scan *scan) {
    return (int)(scan->largest >> 23) - 126 - 40;
}

LS_FN int64_t ls_grid_units(const struct ls_term_scan *scan, float x) {
    return ls_magnitude_bits(x) < LS_INFINITY_BITS ? (int64_t)rint(x * ls_wide_pow2(-ls_grid_exponent(scan))) : 0;
}

/* The sum of terms 0..last, given that of their units. */
LS_FN float ls_grid_sum(const struct ls_term_scan *scan, int64_t last, double units) {
    if (last >= scan->first_high) {
        return last >= scan->first_low ? ls_nan() : INFINITY;
    }
    return last >= scan->first_low ? -INFINITY : (float)(units * ls_wide_pow2(ls_grid_exponent(scan)));
}

LS_FN int64_t ls_total_terms(const struct ls_total_args *args) {
    return args->x.ne[0] * ls_rows(&args->x);
}

LS_FN float ls_total_term(const struct ls_total_args *args, int64_t i) {
    return *(const float *)ls_element(&args->x, ls_unravel(&args->x, args->x.ne[0], i));
}

LS_FN void ls_total_add(int64_t units, int64_t *high, int64_t *low) {
    *high += units >> LS_TOTAL_CUT;
    *low += units & ((1 << LS_TOTAL_CUT) - 1);
}

LS_FN void ls_total_finish(const struct ls_total_args *args, const struct ls_term_scan *scan, int64_t high,
                           int64_t low) {
    const double units = (double)high * (1 << LS_TOTAL_CUT) + (double)low;
    *(float *)args->dst.data = ls_grid_sum(scan, ls_total_terms(args) - 1, units);
}

/* Adds neighbours in pairs until one sum is left. `count` is a power of two. */
LS_FN float ls_sum_in_pairs(float *lanes, int count) {
    for (count /= 2; count; count /= 2) {
#ifdef LS_VECTOR_BYTES
#pragma omp simd
#endif
        for (int64_t i = 0; i < count; i++) {
            lanes[i] = lanes[2 * i] + lanes[2 * i + 1];
        }
    }
    return lanes[0];
}

#endif
