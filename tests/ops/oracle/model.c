/* The ops of routers, samplers and recurrent layers in float64, and how near the plugin must come. */
#include "tests/ops/oracle/parts.h"
#include "tests/ops/suite/releases.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

static double gelu(double x) {
    return x * erfc(-x / sqrt(2)) / 2;
}

static double xielu(const tensor *node, double x) {
    const double curve = x > 0 ? float_parameter(node, 2) * x * x
                               : float_parameter(node, 1) * (expm1(fmin(x, float_parameter(node, 4))) - x);
    return curve + float_parameter(node, 3) * x;
}

static double unary(const tensor *node, double x) {
    switch (ggml_get_unary_op(node)) {
    case GGML_UNARY_OP_ABS: return fabs(x);
    case GGML_UNARY_OP_SGN: return (x > 0) - (x < 0);
    case GGML_UNARY_OP_NEG: return -x;
    case GGML_UNARY_OP_STEP: return x > 0;
    case GGML_UNARY_OP_ELU: return x > 0 ? x : expm1(x);
    case GGML_UNARY_OP_SIGMOID: return logistic(x);
    case GGML_UNARY_OP_GELU_QUICK: return x * logistic(1.702 * x);
    case GGML_UNARY_OP_GELU_ERF: return gelu(x);
    case GGML_UNARY_OP_HARDSIGMOID: return fmin(1, fmax(0, x / 6 + 0.5));
    case GGML_UNARY_OP_HARDSWISH: return x * fmin(1, fmax(0, x / 6 + 0.5));
    case GGML_UNARY_OP_EXP: return exp(x);
    case GGML_UNARY_OP_EXPM1: return expm1(x);
    case GGML_UNARY_OP_SOFTPLUS: return log1p(exp(x));
    case GGML_UNARY_OP_XIELU: return xielu(node, x);
    case GGML_UNARY_OP_FLOOR: return floor(x);
    case GGML_UNARY_OP_CEIL: return ceil(x);
    case GGML_UNARY_OP_ROUND: return round(x);
    case GGML_UNARY_OP_TRUNC: return trunc(x);
    default: die("no oracle for %s", ggml_op_desc(node));
    }
}

static double apply(const tensor *node, double x) {
    switch (node->op) {
    case GGML_OP_SQR: return x * x;
    case GGML_OP_SQRT: return sqrt(x);
    case GGML_OP_LOG: return log(x);
    case GGML_OP_SIN: return sin(x);
    case GGML_OP_COS: return cos(x);
    case GGML_OP_CLAMP: return fmax(fmin(x, float_parameter(node, 1)), float_parameter(node, 0));
    case GGML_OP_LEAKY_RELU: return x > 0 ? x : x * float_parameter(node, 0);
    default: return unary(node, x);
    }
}

static void function(const struct row_query *q) {
    read_row(q->p, q->node->src[0], q->at, q->a);
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = apply(q->node, q->a[i]);
    }
}

static void gated(const struct row_query *q) {
    const tensor *node = q->node;
    const int64_t n = node->ne[0];
    const int64_t gate_at = !node->src[1] && node->op_params[1] ? n : 0;
    const int64_t up_at = node->src[1] ? 0 : n - gate_at;
    const double limit = float_parameter(node, 3);
    read_row(q->p, node->src[0], q->at, q->a);
    read_row(q->p, node->src[node->src[1] ? 1 : 0], q->at, q->b);
    for (int64_t i = 0; i < n; i++) {
        const double x = q->a[gate_at + i];
        const double up = q->b[up_at + i];
        const double capped = fmin(x, limit);
        const double clamped = fmax(fmin(up, limit), -limit);
        q->out[i] = is_op(node, "GEGLU_ERF")     ? gelu(x) * up
                    : is_op(node, "GEGLU_QUICK") ? x * logistic(1.702 * x) * up
                    : is_op(node, "SWIGLU_CLAMP")
                        ? capped * logistic(capped) * clamped
                        : capped * logistic(float_parameter(node, 2) * capped) * (clamped + 1);
    }
}

/* Over some rows of the source: the sum of (x - centre)^power. */
static double moment(const struct row_query *q, int64_t first, int64_t rows, double centre, int power) {
    const tensor *x = q->node->src[0];
    double sum = 0;
    for (int64_t row = first; row < first + rows; row++) {
        read_row(q->p, x, row_index(x, row), q->b);
        for (int64_t i = 0; i < x->ne[0]; i++) {
            sum += (q->b[i] - centre) * (power == 2 ? q->b[i] - centre : 1);
        }
    }
    return sum;
}

static int64_t row_number(const tensor *t, struct row_index at) {
    return at.i1 + t->ne[1] * (at.i2 + t->ne[2] * at.i3);
}

static void sum(const struct row_query *q) {
    const tensor *x = q->node->src[0];
    const double whole = moment(q, row_number(x, q->at), q->node->op == GGML_OP_SUM ? ggml_nrows(x) : 1, 0, 1);
    q->out[0] = q->node->op == GGML_OP_MEAN ? whole / (double)x->ne[0] : whole;
}

static void cumsum(const struct row_query *q) {
    read_row(q->p, q->node->src[0], q->at, q->a);
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = (i ? q->out[i - 1] : 0) + q->a[i];
    }
}

static void norm(const struct row_query *q) {
    const tensor *node = q->node;
    const bool grouped = node->op == GGML_OP_GROUP_NORM;
    const double eps = float_parameter(node, grouped);
    int64_t first = row_number(node, q->at);
    int64_t rows = 1;
    if (grouped) {
        const int64_t channels = (node->ne[2] + node->op_params[0] - 1) / node->op_params[0];
        const int64_t start = q->at.i2 / channels * channels;
        first = row_number(node, (struct row_index){0, start, q->at.i3});
        rows = min64(channels, node->ne[2] - start) * node->ne[1];
    }
    const double count = (double)(rows * node->ne[0]);
    const double mean = node->op == GGML_OP_L2_NORM ? 0 : moment(q, first, rows, 0, 1) / count;
    const double squares = moment(q, first, rows, mean, 2);
    const double size = node->op == GGML_OP_L2_NORM ? fmax(sqrt(squares), eps) : sqrt(squares / count + eps);
    read_row(q->p, node->src[0], q->at, q->a);
    for (int64_t i = 0; i < node->ne[0]; i++) {
        q->out[i] = (q->a[i] - mean) / size;
    }
}

static void add_id(const struct row_query *q) {
    const int32_t id = *(const int32_t *)element_of(q->p, q->node->src[2], q->at.i1, q->at.i2, 0, 0);
    read_row(q->p, q->node->src[0], q->at, q->a);
    const bool valid = id >= 0 && id < q->node->src[1]->ne[1];
    read_row(q->p, q->node->src[1], (struct row_index){valid ? id : 0, 0, 0}, q->b);
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = valid ? (double)q->a[i] + q->b[i] : id == -1 && host_skips_experts() ? q->a[i] : NAN;
    }
}

static void convolution(const struct row_query *q) {
    const tensor *taps = q->node->src[1];
    for (int64_t channel = 0; channel < q->node->ne[0]; channel++) {
        q->out[channel] = 0;
        for (int64_t i = 0; i < taps->ne[0]; i++) {
            q->out[channel] += f32_at(q->p, q->node->src[0], q->at.i1 + i, channel, q->at.i2, 0) *
                               f32_at(q->p, taps, i, channel, 0, 0);
        }
    }
}

/* Finds this row of the inverse, and multiplies the right side by it. */
static void solution(const struct row_query *q) {
    const tensor *lower = q->node->src[0];
    const int64_t row = q->at.i1;
    double *inverse = allocate((size_t)(row + 1) * sizeof *inverse);
    memset(q->out, 0, (size_t)q->node->ne[0] * sizeof *q->out);
    inverse[row] = 1;
    for (int64_t i = row; i >= 0; i--) {
        const struct row_index at = {i, q->at.i2, q->at.i3};
        read_row(q->p, lower, at, q->a);
        read_row(q->p, q->node->src[1], at, q->b);
        inverse[i] /= q->a[i];
        for (int64_t j = 0; j < i; j++) {
            inverse[j] -= inverse[i] * q->a[j];
        }
        for (int64_t j = 0; j < q->node->ne[0]; j++) {
            q->out[j] += inverse[i] * q->b[j];
        }
    }
    free(inverse);
}

/* A term whose second factor is zero is absent. */
static void outer_products(const struct row_query *q) {
    const tensor *a = q->node->src[0];
    const tensor *b = q->node->src[1];
    memset(q->out, 0, (size_t)a->ne[0] * sizeof *q->out);
    for (int64_t k = 0; k < a->ne[1]; k++) {
        read_row(q->p, a, (struct row_index){k, q->at.i2 / (b->ne[2] / a->ne[2]), q->at.i3 / (b->ne[3] / a->ne[3])},
                 q->a);
        read_row(q->p, b, (struct row_index){k, q->at.i2, q->at.i3}, q->b);
        for (int64_t i = 0; i < a->ne[0] && q->b[q->at.i1] != 0; i++) {
            q->out[i] += (double)q->a[i] * q->b[q->at.i1];
        }
    }
}

/* A mean in one dimension leaves the padding out of its count, and one in two counts it. */
static void pool(const struct row_query *q) {
    const tensor *x = q->node->src[0];
    const int32_t *n = q->node->op_params;
    const bool flat = q->node->op == GGML_OP_POOL_1D;
    const int64_t height = flat ? 1 : n[2];
    const int64_t top = flat ? q->at.i1 : q->at.i1 * n[4] - n[6];
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        const int64_t left = flat ? i * n[2] - n[3] : i * n[3] - n[5];
        double highest = -FLT_MAX;
        double total = 0;
        int64_t inside = 0;
        for (int64_t row = max64(top, 0); row < min64(top + height, x->ne[1]); row++) {
            read_row(q->p, x, (struct row_index){row, q->at.i2, q->at.i3}, q->a);
            for (int64_t j = max64(left, 0); j < min64(left + n[1], x->ne[0]); j++, inside++) {
                highest = isnan(highest) || isnan(q->a[j]) ? NAN : fmax(highest, q->a[j]);
                total += q->a[j];
            }
        }
        q->out[i] = n[0] == GGML_OP_POOL_MAX ? highest : total / (double)(flat ? max64(inside, 1) : n[1] * height);
    }
}

static int section_of(const tensor *node, int64_t pair) {
    const int32_t *sizes = node->op_params + ROPE_SECTIONS;
    int64_t place = pair % (sizes[0] + sizes[1] + sizes[2] + sizes[3]);
    if (node->op_params[ROPE_MODE] == GGML_ROPE_TYPE_IMROPE) {
        return place < (int64_t)3 * sizes[place % 3] ? (int)(place % 3) : 3;
    }
    int section = 0;
    for (; place >= sizes[section]; section++) {
        place -= sizes[section];
    }
    return section;
}

/* A pair turns as it would in a plain rotation by its section's positions. */
static void sectioned_rope(const struct row_query *q) {
    const int64_t pairs = q->node->op_params[ROPE_DIMS] / 2;
    tensor plain = *q->node;
    tensor positions = *plain.src[1];
    struct row_query query = *q;
    positions.view_src = slot_of(q->p, plain.src[1])->tensor;
    plain.src[1] = &positions;
    plain.op_params[ROPE_MODE] = GGML_ROPE_TYPE_NEOX;
    query.node = &plain;
    query.out = allocate((size_t)plain.ne[0] * sizeof *query.out);
    for (int section = 0; section < GGML_MROPE_SECTIONS; section++) {
        row_oracle_for(q->p, &plain).evaluate(&query);
        for (int64_t i = 0; i < plain.ne[0]; i++) {
            const int64_t place = i - plain.op_params[ROPE_OFFSET];
            if (place < 0 || place >= 2 * pairs || section_of(q->node, place % pairs) == section) {
                q->out[i] = query.out[i];
            }
        }
        positions.view_offs += (size_t)plain.ne[2] * sizeof(int32_t);
    }
    free(query.out);
}

static bool is_common_activation(const tensor *node) {
    if (node->op == GGML_OP_GLU) {
        const enum ggml_glu_op op = ggml_get_glu_op(node);
        return op == GGML_GLU_OP_SWIGLU || op == GGML_GLU_OP_GEGLU || op == GGML_GLU_OP_REGLU;
    }
    const enum ggml_unary_op op = ggml_get_unary_op(node);
    return op == GGML_UNARY_OP_SILU || op == GGML_UNARY_OP_GELU || op == GGML_UNARY_OP_RELU || op == GGML_UNARY_OP_TANH;
}

struct row_oracle model_oracle_for(const struct problem *p, const tensor *node) {
    const int64_t n = node->src[0] ? node->src[0]->ne[0] : 1;
    switch (node->op) {
    case GGML_OP_UNARY: return costing(is_common_activation(node) ? NULL : function, BOUND_F32, n);
    case GGML_OP_GLU: return costing(is_common_activation(node) ? NULL : gated, BOUND_F32, n);
    case GGML_OP_SQR:
    case GGML_OP_SQRT:
    case GGML_OP_CLAMP:
    case GGML_OP_LEAKY_RELU: return costing(function, BOUND_ONE_ROUNDING, n);
    case GGML_OP_LOG:
    case GGML_OP_SIN:
    case GGML_OP_COS: return costing(function, BOUND_F32, n);
    case GGML_OP_SUM:
    case GGML_OP_SUM_ROWS:
    case GGML_OP_MEAN: return costing(sum, node->op == GGML_OP_SUM ? BOUND_ONE_ROUNDING : BOUND_SUM, n);
    case GGML_OP_CUMSUM: return costing(cumsum, BOUND_ONE_ROUNDING, n);
    case GGML_OP_NORM:
    case GGML_OP_L2_NORM:
    case GGML_OP_GROUP_NORM: return costing(norm, BOUND_F32, n);
    case GGML_OP_ADD_ID: return costing(add_id, BOUND_ONE_ROUNDING, n);
    case GGML_OP_SSM_CONV: return costing(convolution, BOUND_F32, node->ne[0] * 64);
    case GGML_OP_SOLVE_TRI: return costing(solution, BOUND_SUM, n * (n + node->ne[0]));
    case GGML_OP_OUT_PROD: return costing(outer_products, BOUND_F32, node->src[1]->ne[1] * (n + node->ne[1]));
    case GGML_OP_POOL_1D:
    case GGML_OP_POOL_2D: return costing(pool, node->op_params[0] == GGML_OP_POOL_MAX ? 0 : BOUND_SUM, n * node->ne[0]);
    case GGML_OP_ROPE:
    case GGML_OP_ROPE_BACK:
        return costing(node->op_params[ROPE_MODE] & GGML_ROPE_TYPE_MROPE ? sectioned_rope : NULL, BOUND_F32, n);
    case GGML_OP_GATED_DELTA_NET:
    case GGML_OP_SSM_SCAN:
    case GGML_OP_GATED_LINEAR_ATTN:
    case GGML_OP_RWKV_WKV6:
    case GGML_OP_RWKV_WKV7: return recurrence_oracle(p, node, BOUND_SUM);
    default: return hyper_oracle_for(node);
    }
}
