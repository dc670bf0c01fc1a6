/* Sums, and the norms other than RMS. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(IN_PLACE, "/in-place")                                                                                           \
    X(VARIED, "/varied-rows")                                                                                          \
    X(EDGES, "/edges")                                                                                                 \
    X(INFINITE, "/infinite") /* one kind of infinity, the other, and both */
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct reduction {
    enum ggml_op op;
    int64_t ne[4];
    enum form form;
    enum twist twist;
};

enum { GROUPS = 3 };

/* Off centre, so that sums do not cancel and a norm has a mean to take away. */
static void shape_terms(const struct draft *draft, const void *arg) {
    const enum twist twist = *(const enum twist *)arg;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] += 0.75F;
    }
    if (twist == VARIED) {
        shape_varied_rows(draft, NULL);
    } else if (twist == EDGES && draft->row % 2) {
        (draft->row % 4 == 1 ? shape_edges : shape_edges_and_nan)(draft, NULL);
    }
    for (int bit = 0; twist == INFINITE && bit < 2; bit++) {
        if (draft->row >> bit & 1) {
            draft->values[rng_below(draft->rng, draft->length)] = bit ? -INFINITY : INFINITY;
        }
    }
}

static void build_reduction(struct problem *p, const void *params) {
    const struct reduction *c = params;
    tensor *x = formed_input(p, GGML_TYPE_F32, c->ne, c->form, shape_terms, &c->twist);
    tensor *node = NULL;
    switch (c->op) {
    case GGML_OP_SUM: node = ggml_sum(p->ctx, x); break;
    case GGML_OP_SUM_ROWS: node = ggml_sum_rows(p->ctx, x); break;
    case GGML_OP_CUMSUM: node = ggml_cumsum(p->ctx, x); break;
    case GGML_OP_MEAN: node = ggml_mean(p->ctx, x); break;
    case GGML_OP_NORM: node = ggml_norm(p->ctx, x, 1e-5F); break;
    case GGML_OP_L2_NORM: node = ggml_l2_norm(p->ctx, x, 1e-2F); break;
    default: node = ggml_group_norm(p->ctx, x, GROUPS, 1e-5F); break;
    }
    p->bits_only = c->twist == EDGES;
    problem_output(p, c->twist == IN_PLACE ? overlay(node, x, 0) : node);
    if (c->op != GGML_OP_SUM) {
        const int tokens = c->op == GGML_OP_GROUP_NORM ? 3 : 1;
        add_alone_twins(p, node, (struct token_dims){tokens, {tokens}});
    } else if (p->purpose == FOR_TEST) {
        const struct arrangement cells = arrange(p, x->ne[0], x->ne[1] > 1000 ? 3 : 700, true);
        add_twin(p, CHECK_ORDER, ggml_sum(p->ctx, rearranged(p, x, 0, cells, FILL_ZERO)), node, "terms shuffled among",
                 cells.count);
        free(cells.from);
    }
}

static void add(unsigned flags, struct reduction c) {
    ADD_CASE(ggml_op_name(c.op), flags, build_reduction, &c, "%s%s%s/", shape_name(c.ne).text, form_names[c.form],
             twist_names[c.twist]);
}

static void add_op(enum ggml_op op) {
    /* A warp has rows of up to 512. CUMSUM gives each of 32 warps a multiple of 128 terms. */
    static const int lengths[] = {1, 8, 31, 33, 128, 384, 512, 513, 1025, 4096, 4097, 20001};
    const bool keeps_shape = op != GGML_OP_SUM && op != GGML_OP_SUM_ROWS && op != GGML_OP_MEAN;
    for (int64_t i = 0; i < COUNT(lengths); i++) {
        add(SMALL, (struct reduction){op, {lengths[i], lengths[i] > 1025 ? 2 : 7, 1, 1}, FORM_DENSE, PLAIN});
    }
    for (int64_t length = 70; length <= 700; length *= 10) {
        for (enum form form = FORM_PADDED; form <= FORM_TRANSPOSED; form++) {
            add(SMALL, (struct reduction){op, {length, 3, 3, 2}, form, VARIED});
        }
        add(SMALL, (struct reduction){op, {length, 4, 2, 1}, FORM_DENSE, EDGES});
        add(SMALL, (struct reduction){op, {length, 5, 1, 1}, FORM_DENSE, keeps_shape ? IN_PLACE : INFINITE});
    }
    add(LARGE, (struct reduction){op, {262144, 3, 1, 1}, FORM_DENSE, PLAIN});
    add(LARGE, (struct reduction){op, {16, 65792, 1, 1}, FORM_DENSE, PLAIN});
}

void add_reduce_cases(void) {
    static const enum ggml_op ops[] = {GGML_OP_SUM_ROWS, GGML_OP_MEAN, GGML_OP_L2_NORM,
                                       GGML_OP_NORM,     GGML_OP_SUM,  GGML_OP_CUMSUM};
    for (int64_t i = 0; i < COUNT(ops); i++) {
        add_op(ops[i]);
    }
    for (int64_t channels = 2; channels <= 7; channels++) { /* groups that are whole, short and empty */
        add(SMALL, (struct reduction){GGML_OP_GROUP_NORM, {channels * 9, 5, channels, 2}, FORM_DENSE, PLAIN});
    }
    add(SMALL, (struct reduction){GGML_OP_GROUP_NORM, {16, 5, 5, 2}, FORM_DENSE, IN_PLACE});
    add(SMALL, (struct reduction){GGML_OP_SUM, {70, 2, 1, 1}, FORM_DENSE, INFINITE});
    add(SMALL, (struct reduction){GGML_OP_CUMSUM, {700, 4, 1, 1}, FORM_DENSE, INFINITE});
    add(SMALL | REFUSED, (struct reduction){GGML_OP_GROUP_NORM, {16, 5, 6, 2}, FORM_PADDED, PLAIN});
    add(SMALL | REFUSED, (struct reduction){GGML_OP_CUMSUM, {(1 << 22) + 1, 1, 1, 1}, FORM_DENSE, PLAIN});
    add(PERF, (struct reduction){GGML_OP_L2_NORM, {128, 16, 512, 1}, FORM_DENSE, PLAIN});
    add(PERF, (struct reduction){GGML_OP_NORM, {768, 512, 1, 1}, FORM_DENSE, PLAIN});
    add(PERF, (struct reduction){GGML_OP_CUMSUM, {151936, 1, 1, 1}, FORM_DENSE, PLAIN});
}
