/* reduce: the sum or the mean of each row, or the row scaled to length 1, or to mean 0 and variance 1.
 * Takes   f32 with any strides.
 * Sums    over 32 lanes for rows of up to 512 elements, else over 512. Element i goes to lane i % lanes, which
 *         starts from +0 and takes its terms by rising index. Neighbouring lanes then add in pairs. */
#ifndef LS_NUMERICS_REDUCE_H
#define LS_NUMERICS_REDUCE_H

#include "kernels/numerics/norm.h"

enum ls_reduction { LS_ROW_SUM, LS_ROW_MEAN, LS_UNIT_LENGTH, LS_UNIT_VARIANCE };
enum { LS_REDUCE_FEW_LANES = 32, LS_REDUCE_MANY_LANES = 512 };

struct ls_reduce_args {
    struct ls_view dst, x;
    int64_t last_length; /* of the last row along dimension 1: a group norm's last group may be short */
    int reduction;
    float eps;
};

/* layer_norm: dst = (the rows scaled to mean 0 and variance 1) * gain + bias, with the bits of the separate steps.
 * Those rows are in `sum`, to which x + addend is first stored if there is an addend. If not, x is `sum`.
 * Takes   contiguous matrices of f32, whose rows are whole runs of 4, at multiples of 16 bytes. */
enum { LS_LAYER_NORM_RUN = 4, LS_LAYER_NORM_MAX_LENGTH = 4 * LS_REDUCE_MANY_LANES };

struct ls_layer_norm_args {
    float *dst, *sum;
    const float *x, *addend; /* the addend may be NULL */
    const float *gain, *bias;
    int64_t rows;
    int length;
    float eps;
};

struct ls_reduce_row {
    char *dst;
    const char *x;
    int64_t length;
    int lanes;
};

LS_FN int ls_lanes_for(int64_t length) {
    return length <= LS_REDUCE_MANY_LANES ? LS_REDUCE_FEW_LANES : LS_REDUCE_MANY_LANES;
}

LS_FN struct ls_reduce_row ls_reduce_row_at(const struct ls_reduce_args *args, int64_t number) {
    const struct ls_index at = ls_unravel(&args->x, 1, number);
    struct ls_reduce_row row;
    row.dst = ls_element(&args->dst, at);
    row.x = ls_element(&args->x, at);
    row.length = at.i[1] == args->x.ne[1] - 1 ? args->last_length : args->x.ne[0];
    row.lanes = ls_lanes_for(args->x.ne[0]);
    return row;
}

LS_FN bool ls_reduce_needs_sum(const struct ls_reduce_args *args) {
    return args->reduction != LS_UNIT_LENGTH;
}

LS_FN bool ls_reduce_needs_squares(const struct ls_reduce_args *args) {
    return args->reduction >= LS_UNIT_LENGTH;
}

LS_FN float ls_reduce_element(const struct ls_reduce_args *args, const struct ls_reduce_row *row, int64_t i) {
    return *(const float *)(row->x + i * args->x.nb[0]);
}

LS_FN float ls_lane_sum(const struct ls_reduce_args *args, const struct ls_reduce_row *row, int lane) {
    float sum = 0.0F;
    LS_UNROLL(4)
    for (int64_t i = lane; i < row->length; i += row->lanes) {
        sum += ls_reduce_element(args, row, i);
    }
    return sum;
}

/* `sum` is 0 for a reduction that needs none. */
LS_FN float ls_reduce_mean(const struct ls_reduce_row *row, float sum) {
    return sum / (float)row->length;
}

LS_FN float ls_lane_squares(const struct ls_reduce_args *args, const struct ls_reduce_row *row, int lane, float sum) {
    const float mean = ls_reduce_mean(row, sum);
    float squares = 0.0F;
    LS_UNROLL(4)
    for (int64_t i = lane; i < row->length; i += row->lanes) {
        const float deviation = ls_reduce_element(args, row, i) - mean;
        squares = fmaf(deviation, deviation, squares);
    }
    return squares;
}

/* Writes the lane's share of the result. */
LS_FN void ls_lane_finish(const struct ls_reduce_args *args, const struct ls_reduce_row *row, int lane, float sum,
                          float squares) {
    const float mean = ls_reduce_mean(row, sum);
    if (!ls_reduce_needs_squares(args)) {
        if (lane == 0) {
            ls_store_float(LS_F32, row->dst, args->reduction == LS_ROW_SUM ? sum : mean);
        }
        return;
    }
    const float root = sqrtf(squares);
    const float factor = args->reduction == LS_UNIT_LENGTH ? 1.0F / (root < args->eps ? args->eps : root)
                                                           : ls_norm_factor(squares, row->length, args->eps);
    LS_UNROLL(4)
    for (int64_t i = lane; i < row->length; i += row->lanes) {
        ls_store_float(LS_F32, row->dst + i * args->dst.nb[0], (ls_reduce_element(args, row, i) - mean) * factor);
    }
}

#endif
