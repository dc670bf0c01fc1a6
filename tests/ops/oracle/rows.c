/* The definition of each arithmetic op in float64, a row at a time, and how near the plugin must come. */
#include "tests/ops/oracle/parts.h"
#include "tests/ops/suite/formats.h"
#include "tests/ops/suite/releases.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BOUND_F32_SUM 1e-11
#define BOUND_F16 5e-7
#define BOUND_BF16 1e-5
#define BOUND_ATTENTION 3e-5
#define BOUND_DEEP_ATTENTION 1e-4
enum { DEEP_KEYS = 32768 };

static double dot(const float *a, const float *b, int64_t count) {
    double sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
        for (int lane = 0; lane < 4; lane++) {
            sums[lane] += (double)a[i + lane] * b[i + lane];
        }
    }
    for (; i < count; i++) {
        sums[0] += (double)a[i] * b[i];
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

static bool is_weight(const tensor *t) {
    return t->op == GGML_OP_NONE;
}

static bool takes_integer_sums(const tensor *node) {
    const tensor *w = node->src[0];
    const bool is_given = node->op == GGML_OP_MUL_MAT_ID ? ggml_is_contiguous(w) : is_weight(w);
    const bool is_hadamard = node->op_params[1];
    const bool keeps_f32 = w->type == GGML_TYPE_F32 && (w->ne[1] <= MOST_ROUTER_ROWS || is_hadamard);
    return is_given && !keeps_f32 && node->src[1]->type == GGML_TYPE_F32 && w->ne[0] % length_step(w->type) == 0;
}

/* Row i1 of the matrix of t that serves a group of the batches of `wide`. */
static struct row_index grouped(const tensor *t, const tensor *wide, int64_t i1, int64_t i2, int64_t i3) {
    return (struct row_index){i1, i2 / (wide->ne[2] / t->ne[2]), i3 / (wide->ne[3] / t->ne[3])};
}

/* The row of activations by one matrix of the first operand. */
static void product(const struct row_query *q, struct row_index matrix) {
    const tensor *w = q->node->src[0];
    read_row(q->p, q->node->src[1], q->at, q->b);
    const bool bad_token = !isfinite(dot(q->b, q->b, w->ne[0])) && takes_integer_sums(q->node);
    for (matrix.i1 = 0; matrix.i1 < w->ne[1]; matrix.i1++) {
        read_row(q->p, w, matrix, q->a);
        /* In an order-free sum a term with a zero factor is absent. */
        for (int64_t j = 0; !is_weight(w) && j < w->ne[0]; j++) {
            q->a[j] = q->b[j] == 0 ? 0 : q->a[j];
        }
        const double sum = dot(q->a, q->b, w->ne[0]);
        q->out[matrix.i1] = bad_token ? NAN : isfinite(sum) ? sum : INFINITY;
    }
}

static void mul_mat(const struct row_query *q) {
    product(q, grouped(q->node->src[0], q->node, 0, q->at.i2, q->at.i3));
}

static void mul_mat_id(const struct row_query *q) {
    const int32_t expert = expert_at(q->p, q->node->src[2], q->at.i1, q->at.i2);
    if (expert >= 0 && expert < q->node->src[0]->ne[2]) {
        product(q, (struct row_index){0, expert, 0});
        return;
    }
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = expert == -1 && host_skips_experts() ? 0 : NAN;
    }
}

static double alibi_slope(double max_bias, int64_t head, int64_t heads) {
    int64_t whole = 1;
    while (whole * 2 <= heads) {
        whole *= 2;
    }
    const double step = head < whole ? (double)head + 1 : (double)(head - whole) + 0.5;
    return exp2(-max_bias * step / (double)whole);
}

/* Scores to probabilities, in place. A sink takes its share and gives nothing. No score gives zeros. */
static void normalise(const struct problem *p, double *scores, int64_t count, const tensor *sinks, int64_t head) {
    const double sink = sinks ? ((const float *)host_data(p, sinks))[head] : -INFINITY;
    double top = sink;
    for (int64_t i = 0; i < count; i++) {
        top = fmax(top, scores[i]);
    }
    top = top == -INFINITY ? 0 : top;
    double sum = exp(sink - top);
    for (int64_t i = 0; i < count; i++) {
        scores[i] = exp(scores[i] - top);
        sum += scores[i];
    }
    for (int64_t i = 0; i < count && sum != 0; i++) {
        scores[i] /= sum;
    }
}

static void soft_max(const struct row_query *q) {
    const tensor *node = q->node;
    const double slope = alibi_slope(float_parameter(node, 1), q->at.i2, node->ne[2]);
    read_row(q->p, node->src[0], q->at, q->a);
    if (node->src[1]) {
        read_row(q->p, node->src[1], q->at, q->b);
    }
    for (int64_t i = 0; i < node->ne[0]; i++) {
        const double bias = node->src[1] ? slope * q->b[i] : 0;
        q->out[i] = bias == -INFINITY ? bias : q->a[i] * float_parameter(node, 0) + bias;
    }
    normalise(q->p, q->out, node->ne[0], node->src[2], q->at.i2);
}

static void attention(const struct row_query *q) {
    const tensor *node = q->node;
    const tensor *query = node->src[0];
    const tensor *k = node->src[1];
    const tensor *v = node->src[2];
    const struct row_index at = {q->at.i2, q->at.i1, q->at.i3}; /* the result has heads before tokens */
    const double slope = alibi_slope(float_parameter(node, 1), at.i2, query->ne[2]);
    const double cap = float_parameter(node, 2);
    const tensor *lists = node->src[5];
    const int64_t keys = lists ? lists->ne[0] : k->ne[1];
    const int32_t *cells = lists ? element_of(q->p, lists, 0, at.i3, 0, 0) : NULL;
    double *weights = allocate((size_t)keys * sizeof *weights);
    float *mask = allocate((size_t)keys * sizeof *mask);
    if (node->src[3]) {
        read_row(q->p, node->src[3], at, mask);
    }
    read_row(q->p, query, at, q->a);
    for (int64_t i = 0; i < keys; i++) {
        weights[i] = slope * mask[i];
        if (mask[i] != -INFINITY) {
            read_row(q->p, k, grouped(k, query, cells ? cells[i] : i, at.i2, at.i3), q->b);
            const double score = dot(q->a, q->b, k->ne[0]) * float_parameter(node, 0);
            weights[i] += cap != 0 ? cap * tanh(score / cap) : score;
        }
    }
    normalise(q->p, weights, keys, node->src[4], at.i2);
    memset(q->out, 0, (size_t)v->ne[0] * sizeof *q->out);
    for (int64_t i = 0; i < keys; i++) {
        if (mask[i] != -INFINITY) {
            read_row(q->p, v, grouped(v, query, cells ? cells[i] : i, at.i2, at.i3), q->b);
            for (int64_t j = 0; j < v->ne[0]; j++) {
                q->out[j] += weights[i] * q->b[j];
            }
        }
    }
    for (int64_t j = 0; j < v->ne[0]; j++) {
        q->out[j] = isfinite(q->out[j]) ? q->out[j] : INFINITY;
    }
    free(mask);
    free(weights);
}

static void rms_norm(const struct row_query *q) {
    const int64_t n = q->node->ne[0];
    read_row(q->p, q->node->src[0], q->at, q->a);
    const double root = sqrt(dot(q->a, q->a, n) / (double)n + float_parameter(q->node, 0));
    for (int64_t i = 0; i < n; i++) {
        q->out[i] = q->a[i] / root;
    }
}

/* The pair that makes `turns` turns over the original context. */
static double yarn_pair(const tensor *node, double turns) {
    return node->op_params[ROPE_DIMS] * log(node->op_params[ROPE_CONTEXT] / (turns * 2 * M_PI)) /
           (2 * log(float_parameter(node, ROPE_BASE)));
}

static void rope(const struct row_query *q) {
    const tensor *node = q->node;
    const int64_t pairs = node->op_params[ROPE_DIMS] / 2;
    const bool neox = node->op_params[ROPE_MODE] == GGML_ROPE_TYPE_NEOX;
    const double position = ((const int32_t *)host_data(q->p, node->src[1]))[q->at.i2];
    const float *factors = node->src[2] ? host_data(q->p, node->src[2]) : NULL;
    const double scale = float_parameter(node, ROPE_SCALE);
    const double ext = float_parameter(node, ROPE_EXT);
    const double gain = float_parameter(node, ROPE_GAIN) * (ext != 0 ? 1 - 0.1 * log(scale) : 1);
    const double fast = yarn_pair(node, float_parameter(node, ROPE_FAST));
    const double slow = yarn_pair(node, float_parameter(node, ROPE_SLOW));
    const double low = fmax(0, node->op_params[ROPE_UNROUNDED] ? fast : floor(fast));
    const double high = fmin(2.0 * pairs - 1, node->op_params[ROPE_UNROUNDED] ? slow : ceil(slow));
    const double signed_position = node->op == GGML_OP_ROPE_BACK ? -position : position;
    read_row(q->p, node->src[0], q->at, q->a);
    for (int64_t i = 0; i < node->ne[0]; i++) {
        q->out[i] = q->a[i];
    }
    for (int64_t i = 0; i < pairs; i++) {
        const double unscaled = ext * (1 - fmin(1, fmax(0, ((double)i - low) / fmax(0.001, high - low))));
        const double angle = signed_position * pow(float_parameter(node, ROPE_BASE), -(double)i / (double)pairs) /
                             (factors ? factors[i] : 1) * (scale * (1 - unscaled) + unscaled);
        const int64_t x = node->op_params[ROPE_OFFSET] + (neox ? i : 2 * i);
        const int64_t y = x + (neox ? pairs : 1);
        q->out[x] = gain * (q->a[x] * cos(angle) - q->a[y] * sin(angle));
        q->out[y] = gain * (q->a[x] * sin(angle) + q->a[y] * cos(angle));
    }
}

/* YaRN blends two frequencies by an f32 weight, whose error grows with the position. */
static double rope_bound(const struct problem *p, const tensor *node) {
    const int32_t *positions = host_data(p, node->src[1]);
    int64_t farthest = 0;
    for (int64_t i = 0; i < node->ne[2]; i++) {
        farthest = max64(farthest, llabs(positions[i]));
    }
    const double angle_error = float_parameter(node, ROPE_EXT) != 0 ? (double)farthest * 0x1p-28 : 0;
    return BOUND_F32 + angle_error * angle_error;
}

static void binary(const struct row_query *q) {
    const enum ggml_op op = q->node->op;
    read_row(q->p, q->node->src[0], q->at, q->a);
    read_row(q->p, q->node->src[1], q->at, q->b);
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        const double a = q->a[i];
        const double b = q->b[i % q->node->src[1]->ne[0]];
        q->out[i] = op == GGML_OP_ADD ? a + b : op == GGML_OP_SUB ? a - b : op == GGML_OP_MUL ? a * b : a / b;
    }
}

static void scale(const struct row_query *q) {
    read_row(q->p, q->node->src[0], q->at, q->a);
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = q->a[i] * float_parameter(q->node, 0) + float_parameter(q->node, 1);
    }
}

static double activate(enum ggml_unary_op op, double x) {
    switch (op) {
    case GGML_UNARY_OP_SILU: return x / (1 + exp(-x));
    case GGML_UNARY_OP_GELU: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case GGML_UNARY_OP_TANH: return tanh(x);
    case GGML_UNARY_OP_RELU: return fmax(x, 0);
    default: die("no oracle for %s", ggml_unary_op_name(op));
    }
}

static void unary(const struct row_query *q) {
    read_row(q->p, q->node->src[0], q->at, q->a);
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = activate(ggml_get_unary_op(q->node), q->a[i]);
    }
}

static void glu(const struct row_query *q) {
    const enum ggml_glu_op op = ggml_get_glu_op(q->node);
    const enum ggml_unary_op activation = op == GGML_GLU_OP_SWIGLU  ? GGML_UNARY_OP_SILU
                                          : op == GGML_GLU_OP_GEGLU ? GGML_UNARY_OP_GELU
                                                                    : GGML_UNARY_OP_RELU;
    const int64_t n = q->node->ne[0];
    const float *gate = q->a;
    const float *up = q->b;
    read_row(q->p, q->node->src[0], q->at, q->a);
    if (q->node->src[1]) {
        read_row(q->p, q->node->src[1], q->at, q->b);
    } else {
        const bool swapped = q->node->op_params[1];
        gate = swapped ? q->a + n : q->a;
        up = swapped ? q->a : q->a + n;
    }
    for (int64_t i = 0; i < n; i++) {
        q->out[i] = activate(activation, gate[i]) * up[i];
    }
}

/* Whether a block format's weights are integers on their K block's grid already. */
static bool is_never_rounded(enum ggml_type type) {
    return type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q3_K || type == GGML_TYPE_IQ3_S || type == GGML_TYPE_IQ1_S ||
           type == GGML_TYPE_IQ1_M || type == GGML_TYPE_TQ1_0 || type == GGML_TYPE_TQ2_0;
}

/* Rounding to integers whose root mean square is r costs an NMSE of 1 / (12 r^2). */
static double rounding_cost(double r) {
    return 1 / (12 * r * r);
}

/* Bell-shaped activations have an r of 150. Weights have one of 120 or more, and of 32 if one outweighs the rest of its
 * K block. A low limb makes r 64 times as large, or 40 times where the sums of groups are rounded too. The bound is twice
 * the cost of both, and more where there are few results to average over. */
static double integer_sum_bound(const struct problem *p, const tensor *node) {
    const enum ggml_type type = node->src[0]->type;
    const double limb = node->op_params[ACTIVATION_PRECISION] == GGML_PREC_F32 ? 40 : 1;
    const double weights = p->uneven_weights        ? rounding_cost(32)
                           : is_never_rounded(type) ? 0
                                                    : rounding_cost(ggml_is_quantized(type) ? 120 : 120 * limb);
    return (rounding_cost(150 * limb) + weights) * (2 + 64 / (double)ggml_nelements(node));
}

static double mul_mat_bound(const struct problem *p, const tensor *node) {
    const tensor *w = node->src[0];
    if (takes_integer_sums(node)) {
        return integer_sum_bound(p, node);
    }
    if (w->view_src && w->view_src->op == GGML_OP_IM2COL && w->ne[0] >= FEWEST_INTEGER_TERMS) {
        return BOUND_REFINED;
    }
    if (w->type == GGML_TYPE_F32 && is_weight(w)) {
        return BOUND_F32_SUM;
    }
    return w->type == GGML_TYPE_BF16 ? BOUND_BF16 : BOUND_F16;
}

static struct row_oracle oracle_in_f32(const struct problem *p, const tensor *node) {
    const int64_t n = node->ne[0];
    switch (node->op) {
    case GGML_OP_MUL_MAT: return costing(mul_mat, mul_mat_bound(p, node), n * node->src[0]->ne[0]);
    case GGML_OP_MUL_MAT_ID: return costing(mul_mat_id, mul_mat_bound(p, node), n * node->src[0]->ne[0]);
    case GGML_OP_FLASH_ATTN_EXT: {
        const tensor *k = node->src[1];
        return costing(attention, k->ne[1] > DEEP_KEYS ? BOUND_DEEP_ATTENTION : BOUND_ATTENTION,
                       k->ne[1] * (k->ne[0] + n));
    }
    case GGML_OP_SOFT_MAX: return costing(soft_max, BOUND_F32_SUM, n);
    case GGML_OP_RMS_NORM: return costing(rms_norm, BOUND_F32, n);
    case GGML_OP_ROPE:
    case GGML_OP_ROPE_BACK: return costing(rope, rope_bound(p, node), n);
    case GGML_OP_ADD:
    case GGML_OP_SUB:
    case GGML_OP_MUL:
    case GGML_OP_DIV: return costing(binary, BOUND_ONE_ROUNDING, n);
    case GGML_OP_SCALE: return costing(scale, BOUND_ONE_ROUNDING, n);
    case GGML_OP_UNARY: return costing(unary, BOUND_F32, n);
    case GGML_OP_GLU: return costing(glu, BOUND_F32, n);
    default: return costing(NULL, 0, 0);
    }
}

struct row_oracle row_oracle_for(const struct problem *p, const tensor *node) {
    struct row_oracle oracle = encoder_oracle_for(node);
    oracle = oracle.evaluate ? oracle : model_oracle_for(p, node);
    oracle = oracle.evaluate ? oracle : indexer_oracle_for(node);
    oracle = oracle.evaluate ? oracle : oracle_in_f32(p, node);
    oracle.bound += node->type == GGML_TYPE_F16 ? BOUND_F16 : node->type == GGML_TYPE_BF16 ? BOUND_BF16 : 0;
    /* A sink can take all but 1e-30 of a row's weight, and what is left lies under the grid of the sum. */
    oracle.faint = node->op == GGML_OP_FLASH_ATTN_EXT && node->src[4] ? 1e-4 : oracle.faint;
    return oracle;
}
