/* The recurrences in float64. Each result is the outputs of every token, and then the states. */
#include "tests/ops/oracle/parts.h"

#include <math.h>
#include <stdlib.h>

/* One row of one head's state, at one token. */
struct moment {
    const struct problem *p;
    const tensor *node;
    int64_t length, size, heads, tokens, sequences;
    int64_t row, head, token, sequence;
    double *s;
};

/* A token's part of a source. Fewer heads repeat, and fewer sequences each serve several. */
static const float *operand(const struct moment *at, int source) {
    const tensor *t = at->node->src[source];
    if (t->ne[2] != at->tokens) { /* the sequences lie end to end */
        return element_of(at->p, t, 0, at->head, at->sequence * at->tokens + at->token, 0);
    }
    return element_of(at->p, t, 0, at->head, at->token, at->sequence / (at->sequences / t->ne[3]));
}

static double dot(const struct moment *at, const float *x) {
    double sum = 0;
    for (int64_t i = 0; i < at->length; i++) {
        sum += at->s[i] * x[i];
    }
    return sum;
}

static double delta_net(const struct moment *at) {
    const float *k = operand(at, 1);
    const float *gate = operand(at, 3);
    const double decay = exp((double)gate[0]);
    for (int64_t i = 0; i < at->length; i++) {
        at->s[i] *= at->node->src[3]->ne[0] == 1 ? decay : exp((double)gate[i]);
    }
    const double delta = (operand(at, 2)[at->row] - dot(at, k)) * *operand(at, 4);
    for (int64_t i = 0; i < at->length; i++) {
        at->s[i] += k[i] * delta;
    }
    return dot(at, operand(at, 0)) / sqrt((double)at->length);
}

static double scan(const struct moment *at) {
    tensor *const *src = at->node->src;
    struct moment group = *at;
    group.head = at->head / (at->heads / src[4]->ne[1]);
    const double step = log1p(exp(f32_at(at->p, src[2], at->head, at->token, at->sequence, 0)));
    const double x = operand(at, 1)[at->row];
    const float *a = element_of(at->p, src[3], 0, at->head, 0, 0);
    const float *b = operand(&group, 4);
    const double decay = exp(step * a[0]);
    for (int64_t i = 0; i < at->length; i++) {
        at->s[i] = at->s[i] * (src[3]->ne[0] == 1 ? decay : exp(step * a[i])) + b[i] * x * step;
    }
    return dot(at, operand(&group, 5));
}

/* Gated linear attention, and RWKV 6, which reads the state before the update and adds a bonus. */
static double linear(const struct moment *at) {
    const bool rwkv = at->node->op == GGML_OP_RWKV_WKV6;
    const float *k = operand(at, 0);
    const double v = operand(at, 1)[at->row];
    const float *q = operand(at, 2);
    const float *decay = operand(at, rwkv ? 4 : 3);
    const float *bonus = rwkv ? element_of(at->p, at->node->src[3], 0, at->head, 0, 0) : NULL;
    double before = dot(at, q);
    for (int64_t i = 0; i < at->length; i++) {
        before += rwkv ? k[i] * v * bonus[i] * q[i] : 0;
        at->s[i] = at->s[i] * decay[i] + k[i] * v;
    }
    return rwkv ? before : dot(at, q) * float_parameter(at->node, 0);
}

static double rwkv7(const struct moment *at) {
    const float *w = operand(at, 1);
    const float *k = operand(at, 2);
    const double v = operand(at, 3)[at->row];
    const double recalled = dot(at, operand(at, 4));
    const float *b = operand(at, 5);
    for (int64_t i = 0; i < at->length; i++) {
        at->s[i] = at->s[i] * w[i] + k[i] * v + b[i] * recalled;
    }
    return dot(at, operand(at, 0));
}

static const struct definition {
    enum ggml_op op;
    double (*step)(const struct moment *);
    int values, state; /* sources */
} definitions[] = {{GGML_OP_GATED_DELTA_NET, delta_net, 2, 5},
                   {GGML_OP_SSM_SCAN, scan, 1, 0},
                   {GGML_OP_GATED_LINEAR_ATTN, linear, 1, 4},
                   {GGML_OP_RWKV_WKV6, linear, 1, 5},
                   {GGML_OP_RWKV_WKV7, rwkv7, 3, 6}};

static void walk_row(const struct definition *how, struct moment *at, double *result) {
    const tensor *state = at->node->src[how->state];
    /* Newer hosts count the snapshots in a parameter, and put the newest first. */
    const int64_t counted = how->step == delta_net || how->step == scan ? at->node->op_params[0] : 0;
    const int64_t slots = how->step == delta_net && !counted ? state->ne[1] : 1;
    const int64_t kept = counted ? counted : slots;
    const int64_t whole = at->length * at->size * at->heads;
    const int64_t stride = how->step == linear ? at->size : 1;
    const int64_t first = at->head * at->length * at->size + at->row * (how->step == linear ? 1 : at->length);
    const int64_t index =
        how->step == scan ? *(const int32_t *)element_of(at->p, at->node->src[6], at->sequence, 0, 0, 0) : at->sequence;
    const bool valid = index >= 0 && index < ggml_nelements(state) / (slots * whole);
    const float *initial = (const float *)host_data(at->p, state) + (valid ? index : 0) * slots * whole + first;
    double *snapshots = result + at->size * at->heads * at->tokens * at->sequences;
    for (int64_t i = 0; i < at->length; i++) {
        at->s[i] = valid ? initial[i * stride] : NAN;
    }
    for (at->token = min64(at->tokens - kept, 0); at->token < at->tokens; at->token++) {
        if (at->token >= 0) {
            result[((at->sequence * at->tokens + at->token) * at->heads + at->head) * at->size + at->row] =
                how->step(at);
        }
        const int64_t age = at->tokens - 1 - at->token;
        const int64_t slot = counted ? age : kept - 1 - age;
        for (int64_t i = 0; age < kept && i < at->length; i++) {
            snapshots[(slot * at->sequences + at->sequence) * whole + first + i * stride] = at->s[i];
        }
    }
}

static double *latest;

static void serve_row(const struct row_query *q) {
    memcpy(q->out, latest + q->at.i1 * q->node->ne[0], (size_t)q->node->ne[0] * sizeof *latest);
}

struct row_oracle recurrence_oracle(const struct problem *p, const tensor *node, double bound) {
    const struct definition *how = definitions;
    while (how->op != node->op) {
        how++;
    }
    const int64_t *ne = node->src[how->values]->ne;
    const bool end_to_end = how->step != delta_net && how->step != scan;
    struct moment at = {.p = p, .node = node, .size = ne[0], .heads = ne[1]};
    at.length = how->step == scan ? node->src[0]->ne[0] : ne[0];
    at.sequences = end_to_end ? node->src[how->state]->ne[1] : ne[3];
    at.tokens = ne[2] * ne[3] / at.sequences;
    at.s = allocate((size_t)at.length * sizeof *at.s);
    free(latest);
    latest = allocate((size_t)ggml_nelements(node) * sizeof *latest);
    for (int64_t i = 0; i < at.size * at.heads * at.sequences; i++) {
        at.row = i % at.size;
        at.head = i / at.size % at.heads;
        at.sequence = i / at.size / at.heads;
        walk_row(how, &at, latest);
    }
    free(at.s);
    return costing(serve_row, bound, node->ne[0]);
}
