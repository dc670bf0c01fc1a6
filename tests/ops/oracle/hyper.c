/* Hyper-connections in float64. */
#include "tests/ops/oracle/parts.h"
#include "tests/ops/suite/releases.h"

#include <math.h>

static void pre(const struct row_query *q) {
    const tensor *streams = q->node->src[0];
    const tensor *weights = q->node->src[1];
    const int64_t token = q->at.i1;
    const bool gated = q->node->op_params[1];
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = 0;
        for (int64_t s = 0; s < streams->ne[1]; s++) {
            const double weight = gated
                                      ? float_parameter(q->node, 0) / (1 + exp(-f32_at(q->p, weights, i, s, token, 0)))
                                      : f32_at(q->p, weights, s, token, 0, 0);
            q->out[i] += f32_at(q->p, streams, i, s, token, 0) * weight;
        }
    }
}

static void post(const struct row_query *q) {
    tensor *const *src = q->node->src;
    const int64_t to = q->at.i1;
    const int64_t token = q->at.i2;
    for (int64_t i = 0; i < q->node->ne[0]; i++) {
        q->out[i] = f32_at(q->p, src[0], i, token, 0, 0) * f32_at(q->p, src[2], to, token, 0, 0);
        for (int64_t from = 0; from < q->node->ne[1]; from++) {
            const double share = src[3] ? f32_at(q->p, src[3], to, from, token, 0) : from == to;
            q->out[i] += f32_at(q->p, src[1], i, from, token, 0) * share;
        }
    }
}

enum { STREAMS = 4 };

static void normalise(double matrix[STREAMS][STREAMS], bool over_sources, double eps) {
    double sums[STREAMS] = {eps, eps, eps, eps};
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        sums[over_sources ? i % STREAMS : i / STREAMS] += matrix[i / STREAMS][i % STREAMS];
    }
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        matrix[i / STREAMS][i % STREAMS] /= sums[over_sources ? i % STREAMS : i / STREAMS];
    }
}

static void comb(const struct row_query *q) {
    tensor *const *src = q->node->src;
    const double eps = float_parameter(q->node, 0);
    double matrix[STREAMS][STREAMS]; /* by source, then destination */
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        const int at = 2 * STREAMS + i;
        matrix[i / STREAMS][i % STREAMS] =
            exp(f32_at(q->p, src[0], at, q->at.i2, 0, 0) * f32_at(q->p, src[1], 2, 0, 0, 0) +
                f32_at(q->p, src[2], at, 0, 0, 0));
    }
    normalise(matrix, false, 0);
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        matrix[i / STREAMS][i % STREAMS] += eps;
    }
    for (int pass = 1; pass < 2 * q->node->op_params[1]; pass++) {
        normalise(matrix, pass % 2, eps);
    }
    memcpy(q->out, matrix[q->at.i1], sizeof matrix[0]);
}

struct row_oracle hyper_oracle_for(const tensor *node) {
    if (is_op(node, "DSV4_HC_COMB")) {
        return costing(comb, BOUND_SUM, 4096);
    }
    return costing(is_op(node, "DSV4_HC_PRE")    ? pre
                   : is_op(node, "DSV4_HC_POST") ? post
                                                 : NULL,
                   BOUND_F32, node->ne[0] * 64);
}
