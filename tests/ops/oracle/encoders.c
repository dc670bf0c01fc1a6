/* The ops of image and audio encoders in float64, an element at a time. */
#include "tests/ops/oracle/parts.h"
#include "tests/ops/suite/releases.h"

#include <math.h>

typedef double definition(const struct problem *p, const tensor *node, const int64_t at[4]);

/* 0 outside the tensor. */
static double value_at(const struct problem *p, const tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    if (i0 < 0 || i0 >= t->ne[0] || i1 < 0 || i1 >= t->ne[1] || i2 < 0 || i2 >= t->ne[2] || i3 >= t->ne[3]) {
        return 0;
    }
    const void *at = element_of(p, t, i0, i1, i2, i3);
    return t->type == GGML_TYPE_F32   ? *(const float *)at
           : t->type == GGML_TYPE_F16 ? ggml_fp16_to_fp32(*(const ggml_fp16_t *)at)
                                      : ggml_bf16_to_fp32(*(const ggml_bf16_t *)at);
}

/* Where a tap of a window falls, for a node whose parameters are `axes` strides, paddings and dilations. */
static int64_t under(const tensor *node, int axes, int axis, int64_t window, int64_t tap) {
    return window * node->op_params[axis] - node->op_params[axes + axis] + tap * node->op_params[2 * axes + axis];
}

static double im2col(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t *size = node->src[0]->ne;
    const int64_t x = under(node, 2, 0, at[1], at[0] % size[0]);
    const int64_t rest = at[0] / size[0];
    return node->op_params[6]
               ? value_at(p, node->src[1], x, under(node, 2, 1, at[2], rest % size[1]), rest / size[1], at[3])
               : value_at(p, node->src[1], x, rest, at[2], 0);
}

static double im2col_3d(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t *size = node->src[0]->ne;
    const int64_t channels = node->op_params[9];
    const int64_t depth = node->ne[3] / (node->src[1]->ne[3] / channels);
    return value_at(p, node->src[1], under(node, 3, 0, at[1], at[0] % size[0]),
                    under(node, 3, 1, at[2], at[0] / size[0] % size[1]),
                    under(node, 3, 2, at[3] % depth, at[0] / (size[0] * size[1]) % size[2]),
                    at[3] / depth * channels + at[0] / (size[0] * size[1] * size[2]));
}

static double col2im(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t size = node->src[0]->ne[0] / node->ne[1];
    double sum = 0;
    for (int64_t tap = 0; tap < size; tap++) {
        const int64_t start = at[0] + node->op_params[2] - tap;
        if (start % node->op_params[0] == 0) {
            sum += value_at(p, node->src[0], at[1] * size + tap, start / node->op_params[0], 0, 0);
        }
    }
    return sum;
}

static double conv_2d(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t *size = node->src[0]->ne;
    double sum = 0;
    for (int64_t i = 0; i < size[0] * size[1] * size[2]; i++) {
        const int64_t x = i % size[0];
        const int64_t y = i / size[0] % size[1];
        const int64_t channel = i / (size[0] * size[1]);
        sum += value_at(p, node->src[0], x, y, channel, at[2]) *
               value_at(p, node->src[1], under(node, 2, 0, at[0], x), under(node, 2, 1, at[1], y),
                        node->op == GGML_OP_CONV_2D_DW ? at[2] : channel, at[3]);
    }
    return sum;
}

static double conv_3d(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t *size = node->src[0]->ne;
    const int64_t channels = node->op_params[9];
    const int64_t filters = node->op_params[11];
    double sum = 0;
    for (int64_t i = 0; i < size[0] * size[1] * size[2] * channels; i++) {
        const int64_t x = i % size[0];
        const int64_t y = i / size[0] % size[1];
        const int64_t z = i / (size[0] * size[1]) % size[2];
        const int64_t channel = i / (size[0] * size[1] * size[2]);
        sum += value_at(p, node->src[0], x, y, z, at[3] % filters * channels + channel) *
               value_at(p, node->src[1], under(node, 3, 0, at[0], x), under(node, 3, 1, at[1], y),
                        under(node, 3, 2, at[2], z), at[3] / filters * channels + channel);
    }
    return sum;
}

static double transposed_1d(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t *size = node->src[0]->ne;
    const int stride = node->op_params[0];
    double sum = 0;
    for (int64_t i = 0; i < size[0] * size[2]; i++) {
        const int64_t x = i % size[0];
        if ((at[0] - x) % stride == 0) {
            sum += value_at(p, node->src[0], x, at[1], i / size[0], 0) *
                   value_at(p, node->src[1], (at[0] - x) / stride, i / size[0], 0, 0);
        }
    }
    return sum;
}

static double transposed_2d(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t *size = node->src[0]->ne;
    const int stride = node->op_params[0];
    double sum = 0;
    for (int64_t i = 0; i < size[0] * size[1] * size[3]; i++) {
        const int64_t x = i % size[0];
        const int64_t y = i / size[0] % size[1];
        const int64_t channel = i / (size[0] * size[1]);
        if ((at[0] - x) % stride == 0 && (at[1] - y) % stride == 0) {
            sum += value_at(p, node->src[0], x, y, at[2], channel) *
                   value_at(p, node->src[1], (at[0] - x) / stride, (at[1] - y) / stride, channel, at[3]);
        }
    }
    return sum;
}

static double reflect(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t last = node->src[0]->ne[0] - 1;
    const int64_t i = at[0] - node->op_params[0];
    return value_at(p, node->src[0], i < 0 ? -i : i > last ? last - (i - last) : i, at[1], at[2], at[3]);
}

static double to_windows(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int across = node->op_params[0];
    const int side = node->op_params[2];
    return value_at(p, node->src[0], at[0], at[3] % across * side + at[1], at[3] / across * side + at[2], 0);
}

static double from_windows(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int side = node->op_params[0];
    const int64_t across = (node->ne[1] + side - 1) / side;
    return value_at(p, node->src[0], at[0], at[1] % side, at[2] % side, at[2] / side * across + at[1] / side);
}

static double timesteps(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int64_t half = node->ne[0] / 2;
    const double angle =
        value_at(p, node->src[0], at[1], 0, 0, 0) * pow(node->op_params[1], -(double)(at[0] % half) / (double)half);
    return at[0] < half ? cos(angle) : at[0] < 2 * half ? sin(angle) : 0;
}

/* Scales and positions are f32 by definition, because they choose the elements. */
static float scale_along(const tensor *node, int axis) {
    const int64_t to = node->ne[axis];
    const int64_t from = node->src[0]->ne[axis];
    const bool aligns = node->op_params[0] & GGML_SCALE_FLAG_ALIGN_CORNERS && axis < 2 && to > 1 && from > 1;
    return aligns ? (float)(to - 1) / (float)(from - 1) : (float)to / (float)from;
}

static double cubic(double d) {
    const double a = -0.75;
    return d < 1 ? (a + 2) * d * d * d - (a + 3) * d * d + 1 : d < 2 ? a * (d * d * d - 5 * d * d + 8 * d - 4) : 0;
}

enum { LONGEST_AXIS = 128, PAST_THE_EDGE = 3 };

/* The share that each of the source's elements along an axis has in a result. */
static void find_shares(const tensor *node, int axis, int64_t result, double shares[LONGEST_AXIS]) {
    const int flags = node->op_params[0];
    const int64_t length = node->src[0]->ne[axis];
    const float scale = scale_along(node, axis);
    const float centre = flags & GGML_SCALE_FLAG_ALIGN_CORNERS ? 0 : 0.5F;
    const double position = ((float)result + centre) / scale - centre;
    const bool antialiases = flags & GGML_SCALE_FLAG_ANTIALIAS;
    const int64_t beyond = antialiases ? 0 : PAST_THE_EDGE;
    GGML_ASSERT(length <= LONGEST_AXIS);
    double total = 0;
    for (int64_t i = -beyond; i < length + beyond; i++) {
        const double d = fabs((double)i - position) * (antialiases ? fmin(1, scale) : 1);
        const double weight = (flags & 0xFF) == GGML_SCALE_MODE_BICUBIC ? cubic(d) : fmax(0, 1 - d);
        shares[min64(max64(i, 0), length - 1)] += weight;
        total += weight;
    }
    for (int64_t i = 0; i < length; i++) {
        shares[i] /= total;
    }
}

static double upscale(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const tensor *x = node->src[0];
    int64_t nearest[4];
    for (int d = 0; d < 4; d++) {
        nearest[d] = (int64_t)((float)at[d] / scale_along(node, d));
    }
    if ((node->op_params[0] & 0xFF) == GGML_SCALE_MODE_NEAREST) {
        return value_at(p, x, nearest[0], nearest[1], nearest[2], nearest[3]);
    }
    double shares[2][LONGEST_AXIS] = {{0}};
    find_shares(node, 0, at[0], shares[0]);
    find_shares(node, 1, at[1], shares[1]);
    double sum = 0;
    for (int64_t row = 0; row < x->ne[1]; row++) {
        for (int64_t column = 0; shares[1][row] != 0 && column < x->ne[0]; column++) {
            sum += shares[1][row] * shares[0][column] * value_at(p, x, column, row, nearest[2], nearest[3]);
        }
    }
    return sum;
}

/* The first half of the head pairs with the second, and each section counts its frequencies from the highest. */
static double vision_rope(const struct problem *p, const tensor *node, const int64_t at[4]) {
    const int32_t *sections = &node->op_params[ROPE_SECTIONS];
    const int64_t pairs = node->ne[0] / 2;
    const int64_t pair = at[0] % pairs;
    int64_t rank = pair % (sections[0] + sections[1] + sections[2] + sections[3]);
    int section = 0;
    while (rank >= sections[section]) {
        rank -= sections[section++];
    }
    const int32_t position = *(const int32_t *)element_of(p, node->src[1], section * node->ne[2] + at[2], 0, 0, 0);
    const double angle = (node->op == GGML_OP_ROPE_BACK ? -position : position) *
                         pow(float_parameter(node, ROPE_BASE), -2.0 * (double)rank / (double)pairs);
    const double a = value_at(p, node->src[0], pair, at[1], at[2], at[3]);
    const double b = value_at(p, node->src[0], pair + pairs, at[1], at[2], at[3]);
    return at[0] < pairs ? a * cos(angle) - b * sin(angle) : a * sin(angle) + b * cos(angle);
}

static const struct row {
    const char *op;
    definition *element;
    double bound;
} rows[] = {
    {"IM2COL", im2col, 0},
    {"IM2COL_3D", im2col_3d, 0},
    {"COL2IM_1D", col2im, BOUND_F32},
    {"CONV_2D", conv_2d, BOUND_SUM},
    {"CONV_2D_DW", conv_2d, BOUND_SUM},
    {"CONV_3D", conv_3d, BOUND_SUM},
    {"CONV_TRANSPOSE_1D", transposed_1d, BOUND_SUM},
    {"CONV_TRANSPOSE_2D", transposed_2d, BOUND_SUM},
    {"PAD_REFLECT_1D", reflect, 0},
    {"WIN_PART", to_windows, 0},
    {"WIN_UNPART", from_windows, 0},
    {"TIMESTEP_EMBEDDING", timesteps, BOUND_F32},
    {"UPSCALE", upscale, BOUND_F32},
    {"ROPE", vision_rope, BOUND_F32},
    {"ROPE_BACK", vision_rope, BOUND_F32},
};

static const struct row *row_for(const tensor *node) {
    for (const struct row *row = rows; row < rows + COUNT(rows); row++) {
        if (is_op(node, row->op)) {
            return row->element != vision_rope || node->op_params[ROPE_MODE] == GGML_ROPE_TYPE_VISION ? row : NULL;
        }
    }
    return NULL;
}

static void evaluate(const struct row_query *q) {
    definition *element = row_for(q->node)->element;
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = element(q->p, q->node, (const int64_t[]){i, q->at.i1, q->at.i2, q->at.i3});
    }
}

/* Of one result of a convolution across channels; 0 for any other op. */
static int64_t terms_of(const tensor *node) {
    switch (node->op) {
    case GGML_OP_CONV_TRANSPOSE_1D: return ggml_nelements(node->src[0]) / node->ne[1];
    case GGML_OP_CONV_2D:
    case GGML_OP_CONV_TRANSPOSE_2D: return ggml_nelements(node->src[0]) / node->ne[2];
    case GGML_OP_CONV_3D: return ggml_nelements(node->src[0]) / node->op_params[11];
    default: return 0;
    }
}

struct row_oracle encoder_oracle_for(const tensor *node) {
    const struct row *row = row_for(node);
    if (!row) {
        return costing(NULL, 0, 0);
    }
    if (terms_of(node) >= FEWEST_INTEGER_TERMS) {
        return costing(evaluate, BOUND_REFINED, node->ne[0] * terms_of(node) * 32);
    }
    return costing(evaluate, row->bound, node->ne[0] * (row->bound ? 256 : 8));
}
