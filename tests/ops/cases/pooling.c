/* POOL_1D and POOL_2D. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

struct window {
    int size, stride, padding;
};

struct pooling {
    enum ggml_op_pool kind;
    enum ggml_type type;
    int64_t ne[4];
    struct window along[2]; /* POOL_1D has an empty second one */
    enum form form;
    bool edges;
};

/* Some rows are masked whole, as an indexer's scores can be. */
static void shape_masked_edges(const struct draft *draft, const void *unused) {
    (draft->row % 5 == 4 ? shape_edges_and_nan : shape_edges)(draft, unused);
    for (int64_t i = 0; draft->row % 5 < 2 && i < draft->length; i++) {
        draft->values[i] = -INFINITY;
    }
}

static void build_pooling(struct problem *p, const void *params) {
    const struct pooling *c = params;
    const struct window *w = c->along;
    tensor *x = formed_input(p, c->type, c->ne, c->form, c->edges ? shape_masked_edges : NULL, NULL);
    tensor *node = w[1].size ? ggml_pool_2d(p->ctx, x, c->kind, w[0].size, w[1].size, w[0].stride, w[1].stride,
                                            (float)w[0].padding, (float)w[1].padding)
                             : ggml_pool_1d(p->ctx, x, c->kind, w[0].size, w[0].stride, w[0].padding);
    p->bits_only = c->edges && c->kind == GGML_OP_POOL_AVG;
    add_alone_twins(p, problem_output(p, node), (struct token_dims){2, {2}});
}

static void add(unsigned flags, struct pooling c) {
    const struct window *w = c.along;
    ADD_CASE(w[1].size ? "POOL_2D" : "POOL_1D", flags, build_pooling, &c, "%s/%s/%s/%d.%d.%d/%d.%d.%d%s%s/",
             c.kind == GGML_OP_POOL_MAX ? "max" : "mean", ggml_type_name(c.type), shape_name(c.ne).text, w[0].size,
             w[0].stride, w[0].padding, w[1].size, w[1].stride, w[1].padding, form_names[c.form],
             c.edges ? "/edges" : "");
}

void add_pooling_cases(void) {
    /* Up to 32 elements a window is one lane's. Some windows here lie wholly in the padding. */
    static const struct window windows[][2] = {{{2, 2, 0}},
                                               {{3, 2, 4}},
                                               {{32, 7, 5}},
                                               {{33, 7, 5}},
                                               {{200, 200, 0}},
                                               {{2, 2, 0}, {2, 2, 0}},
                                               {{3, 1, 4}, {2, 3, 1}},
                                               {{8, 8, 0}, {4, 2, 1}},
                                               {{11, 5, 2}, {3, 4, 1}},
                                               {{128, 64, 0}, {1, 1, 0}}};
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (enum ggml_op_pool kind = GGML_OP_POOL_MAX; kind <= GGML_OP_POOL_AVG; kind++) {
        for (int64_t i = 0; i < COUNT(windows); i++) {
            const struct pooling c = {kind, f32, {200, 9, 3, 2}, .along = {windows[i][0], windows[i][1]}};
            struct pooling twisted = c;
            twisted.type = i % 3 == 0 ? f32 : i % 3 == 1 ? GGML_TYPE_F16 : GGML_TYPE_BF16;
            twisted.form = i % 4;
            twisted.edges = true;
            add(SMALL, c);
            add(SMALL, twisted);
        }
    }
    add(LARGE | PERF, (struct pooling){GGML_OP_POOL_MAX, f32, {2048, 4, 512, 1}, .along = {{2048, 2048, 0}}});
    add(SMALL | REFUSED, (struct pooling){GGML_OP_POOL_COUNT, f32, {8, 1, 1, 1}, .along = {{2, 2, 0}}});
    add(SMALL | REFUSED, (struct pooling){GGML_OP_POOL_MAX, f32, {8, 1, 1, 1}, .along = {{0, 2, 0}}});
}
