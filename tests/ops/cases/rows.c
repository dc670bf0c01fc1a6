/* Ops that reduce a row: RMS_NORM and SOFT_MAX. */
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
    X(ALIBI, "/alibi")                                                                                                 \
    X(SINKS, "/sinks")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

/* Every other row is left as drawn, to show that a bad row does not reach its neighbours. */
static void shape_rows(const struct draft *draft, const void *twist) {
    if (*(const enum twist *)twist == VARIED) {
        shape_varied_rows(draft, NULL);
    } else if (*(const enum twist *)twist == EDGES && draft->row % 2) {
        (draft->row % 4 == 1 ? shape_edges : shape_edges_and_nan)(draft, NULL);
    }
}

static tensor *finish(struct problem *p, tensor *node, enum twist twist) {
    p->bits_only = twist == EDGES;
    problem_output(p, twist == IN_PLACE ? overlay(node, node->src[0], 0) : node);
    add_alone_twins(p, node, (struct token_dims){1, {1, 1, SHARED}});
    return node;
}

struct norm {
    enum ggml_type type;
    int64_t ne[4];
    enum form form;
    enum twist twist;
};

static void build_norm(struct problem *p, const void *params) {
    const struct norm *c = params;
    tensor *x = formed_input(p, c->type, c->ne, c->form, shape_rows, &c->twist);
    finish(p, ggml_rms_norm(p->ctx, x, 1e-5F), c->twist);
}

static void add_norm(unsigned flags, struct norm c) {
    ADD_CASE("RMS_NORM", flags, build_norm, &c, "%s/%s%s%s/", ggml_type_name(c.type), shape_name(c.ne).text,
             form_names[c.form], twist_names[c.twist]);
}

/* A lane takes runs of 8 elements, a warp has 32 lanes and a row at most 1,024. */
static void add_norms(void) {
    static const int lengths[] = {1, 7, 8, 9, 64, 128, 255, 256, 257, 576, 1025, 4096, 8191, 8192, 8193, 20001};
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (int64_t i = 0; i < COUNT(lengths); i++) {
        add_norm(SMALL, (struct norm){f32, {lengths[i], 3, 1, 1}, FORM_DENSE, PLAIN});
        add_norm(SMALL, (struct norm){f32, {lengths[i], lengths[i] > 1025 ? 5 : 35, 2, 1}, FORM_PADDED, VARIED});
    }
    for (int64_t length = 128; length <= 8448; length *= 66) {
        for (enum twist twist = PLAIN; twist <= EDGES; twist++) {
            add_norm(SMALL, (struct norm){f32, {length, 4, 2, 2}, twist ? FORM_DENSE : FORM_PERMUTED, twist});
        }
    }
    add_norm(LARGE, (struct norm){f32, {16, 65792, 1, 1}, FORM_DENSE, PLAIN});
    add_norm(LARGE | PERF, (struct norm){f32, {4096, 512, 1, 1}, FORM_DENSE, PLAIN});
    add_norm(PERF, (struct norm){f32, {4096, 1, 1, 1}, FORM_DENSE, PLAIN});
    add_norm(SMALL | REFUSED, (struct norm){GGML_TYPE_F16, {64, 2, 1, 1}, FORM_DENSE, PLAIN});
    add_norm(SMALL | REFUSED, (struct norm){f32, {64, 2, 1, 1}, FORM_TRANSPOSED, PLAIN});
}

#define NO_MASK GGML_TYPE_COUNT

struct softmax {
    enum ggml_type mask;
    int64_t ne[4];
    enum twist twist;
};

/* Finite values and holes. The third row of every five sees nothing. */
static void shape_mask(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        if (draft->at.i1 % 5 == 2 || rng_below(draft->rng, 4) == 0) {
            draft->values[i] = -INFINITY;
        }
    }
}

static void add_order_twin(struct problem *p, tensor *node, int64_t padding) {
    const int64_t length = node->ne[0];
    const tensor *mask = node->src[1] ? node->src[1] : problem_input(p, GGML_TYPE_F32, length, node->ne[1], 1, 1);
    const struct arrangement cells = arrange(p, length, padding, true);
    tensor *moved = node_like(p, node, (const int64_t[]){cells.count, node->ne[1], node->ne[2], node->ne[3]});
    moved->src[0] = rearranged(p, node->src[0], 0, cells, FILL_JUNK);
    moved->src[1] = rearranged(p, mask, 0, cells, FILL_MASKED);
    struct twin *twin = add_twin(p, CHECK_ORDER, moved, node, "cells shuffled among", cells.count);
    twin->places = allocate((size_t)length * sizeof *twin->places);
    for (int64_t i = 0; i < cells.count; i++) {
        if (cells.from[i] != NO_CELL) {
            twin->places[cells.from[i]] = i;
        }
    }
    free(cells.from);
}

static void build_softmax(struct problem *p, const void *params) {
    const struct softmax *c = params;
    tensor *x = formed_input(p, GGML_TYPE_F32, c->ne, FORM_DENSE, shape_rows, &c->twist);
    const int64_t mask_ne[4] = {c->ne[0], c->ne[1], 1, c->ne[3]};
    tensor *mask = c->mask == NO_MASK ? NULL : formed_input(p, c->mask, mask_ne, FORM_DENSE, shape_mask, NULL);
    tensor *node = ggml_soft_max_ext(p->ctx, x, mask, c->twist == VARIED ? 0.01F : 1.3F, c->twist == ALIBI ? 8 : 0);
    if (c->twist == SINKS) {
        ggml_soft_max_add_sinks(node, random_input(p, GGML_TYPE_F32, c->ne[2], 1, 1, 1));
    }
    finish(p, node, c->twist);
    if (p->purpose == FOR_TEST) {
        add_order_twin(p, node, 0);
        add_order_twin(p, node, c->ne[1] > 1000 ? 3 : 1 + rng_below(&p->rng, 1500));
    }
}

static void add_softmax(unsigned flags, struct softmax c) {
    ADD_CASE("SOFT_MAX", flags, build_softmax, &c, "%s/%s-mask%s/", shape_name(c.ne).text,
             c.mask == NO_MASK ? "no" : ggml_type_name(c.mask), twist_names[c.twist]);
}

static void add_softmaxes(void) {
    static const int lengths[] = {1, 2, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 29000};
    static const enum ggml_type masks[] = {GGML_TYPE_F32, GGML_TYPE_F16, NO_MASK};
    for (int64_t i = 0; i < COUNT(masks); i++) {
        for (int64_t j = i; j < COUNT(lengths); j += i + 1) {
            add_softmax(SMALL, (struct softmax){masks[i], {lengths[j], 5, 1, 1}, PLAIN});
        }
        for (enum twist twist = PLAIN; twist <= SINKS; twist++) {
            if (twist != ALIBI || masks[i] != NO_MASK) {
                add_softmax(SMALL, (struct softmax){masks[i], {130, 7, 6, 2}, twist});
            }
        }
    }
    add_softmax(LARGE, (struct softmax){GGML_TYPE_F16, {262144, 4, 1, 1}, PLAIN});
    add_softmax(LARGE, (struct softmax){GGML_TYPE_F16, {16, 65792, 1, 1}, PLAIN});
}

void add_row_cases(void) {
    add_norms();
    add_softmaxes();
}
