/* ARGSORT, TOP_K and ARGMAX. Their oracle is exact, so they need no twins. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#include <math.h>

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(TIES, "/ties") /* few values, with zeros and NaNs of both signs */                                               \
    X(EDGES, "/edges")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct sorting {
    enum ggml_op op;
    int64_t ne[4];
    int number; /* the order, or k */
    enum form form;
    enum twist twist;
};

static void shape_ties(const struct draft *draft, const void *unused) {
    (void)unused;
    for (float *x = draft->values; x < draft->values + draft->length; x++) {
        *x = draft->row == 2 || rng_below(draft->rng, 9) == 0 ? copysignf(NAN, *x) : truncf(*x);
    }
}

static void build_sorting(struct problem *p, const void *params) {
    static shaper *const shapers[] = {NULL, shape_ties, shape_edges_and_nan};
    const struct sorting *c = params;
    tensor *x = formed_input(p, GGML_TYPE_F32, c->ne, c->form, shapers[c->twist], NULL);
    problem_output(p, c->op == GGML_OP_ARGSORT ? ggml_argsort(p->ctx, x, c->number)
                      : c->op == GGML_OP_TOP_K ? ggml_top_k(p->ctx, x, c->number)
                                               : ggml_argmax(p->ctx, x));
}

static void add(unsigned flags, struct sorting c) {
    const char *const label = c.op == GGML_OP_ARGSORT ? "order" : "k";
    ADD_CASE(ggml_op_name(c.op), flags, build_sorting, &c, "%s/%s%d%s%s/", shape_name(c.ne).text, label, c.number,
             form_names[c.form], twist_names[c.twist]);
}

static void add_each(unsigned flags, int64_t length, int64_t rows, enum form form, enum twist twist) {
    const int64_t planes = form == FORM_DENSE ? 1 : 2;
    add(flags, (struct sorting){GGML_OP_ARGSORT, {length, rows, planes, planes}, GGML_SORT_ORDER_DESC, form, twist});
    add(flags, (struct sorting){GGML_OP_TOP_K, {length, rows, planes, planes}, (int)min64(length, 40), form, twist});
    add(flags, (struct sorting){GGML_OP_ARGMAX, {length, rows, 1, 1}, 1, form, twist});
}

void add_sort_cases(void) {
    /* A tile has 2,048 keys, and a pass merges four runs. */
    static const int lengths[] = {1, 2, 3, 8, 60, 64, 128, 257, 512, 2047, 2048, 2049, 6150, 8192, 8193, 33000};
    for (int64_t i = 0; i < COUNT(lengths); i++) {
        add_each(SMALL, lengths[i], lengths[i] > 8192 ? 1 : 3, FORM_DENSE, i % 2 ? PLAIN : TIES);
    }
    for (int64_t length = 33; length <= 2310; length *= 70) {
        for (enum form form = FORM_PADDED; form <= FORM_TRANSPOSED; form++) {
            add_each(SMALL, length, 2, form, form == FORM_PADDED ? EDGES : TIES);
        }
        for (enum twist twist = PLAIN; twist <= EDGES; twist++) {
            add(SMALL, (struct sorting){GGML_OP_ARGSORT, {length, 3, 1, 1}, GGML_SORT_ORDER_ASC, FORM_DENSE, twist});
        }
    }
    add(SMALL, (struct sorting){GGML_OP_TOP_K, {8200, 2, 1, 1}, 3000, FORM_DENSE, TIES});
    add(SMALL, (struct sorting){GGML_OP_ARGMAX, {2049, 257, 1, 1}, 1, FORM_DENSE, PLAIN}); /* two batches */
    add_each(LARGE, 262144, 9, FORM_DENSE, PLAIN);
    add_each(LARGE, 8, 65792, FORM_DENSE, TIES);
    add_each(PERF, 128, 1, FORM_DENSE, PLAIN);
    add_each(PERF, 512, 512, FORM_DENSE, PLAIN);
    add_each(PERF, 151936, 1, FORM_DENSE, PLAIN);
    add(SMALL | REFUSED, (struct sorting){GGML_OP_ARGSORT, {8, 1, 1, 1}, 2, FORM_DENSE, PLAIN});
}
