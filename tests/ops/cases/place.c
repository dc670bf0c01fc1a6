/* Ops that put elements in other places or make them from nothing, and copies between f32 and i32.
 * Their oracle is exact, so they need no twins. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"

#include <math.h>

struct placing {
    enum ggml_op op;
    enum ggml_type type;
    int64_t ne[4];
    enum form form;
    int n[5]; /* the op's own numbers, as make_node reads them */
};

/* The window starts n[0] elements in and takes every n[1]th row. n[2] asks for the op in place, and n[3] for the
 * window's planes to lie between its rows. */
static tensor *make_patch(struct problem *p, const struct placing *c, tensor *b) {
    tensor *a = random_input(p, c->type, c->ne[0] + 3, c->ne[1] * 2, c->ne[2], c->ne[3]);
    const size_t rows = c->n[3] ? a->nb[1] * (size_t)c->ne[2] : a->nb[1] * (size_t)c->n[1];
    tensor *node = (c->n[2] ? ggml_set_inplace : ggml_set)(p->ctx, a, b, rows, c->n[3] ? a->nb[1] : a->nb[2], a->nb[3],
                                                           (size_t)c->n[0] * a->nb[0]);
    node->op = c->op; /* the two have one form */
    return node;
}

static void shape_for_integers(const struct draft *draft, const void *unused) {
    if (draft->row % 2) {
        shape_edges_and_nan(draft, unused);
        draft->values[0] = draft->row % 4 == 1 ? 0x1p31F : -0x1.fffffep30F;
    } else {
        scale_draft(draft, 100);
    }
}

static tensor *make_node(struct problem *p, const struct placing *c) {
    const int64_t *ne = c->ne;
    const int *n = c->n;
    shaper *shape = c->op == GGML_OP_CPY ? shape_for_integers : c->op == GGML_OP_ACC ? NULL : shape_edges_and_nan;
    tensor *x = formed_input(p, c->type, ne, c->form, shape, NULL);
    switch (c->op) {
    case GGML_OP_CONCAT: {
        int64_t first[4] = {ne[0], ne[1], ne[2], ne[3]};
        first[n[0]] = n[1];
        return ggml_concat(p->ctx, formed_input(p, c->type, first, FORM_DENSE, NULL, NULL), x, n[0]);
    }
    case GGML_OP_REPEAT: return ggml_repeat_4d(p->ctx, x, ne[0] * n[0], ne[1] * n[1], ne[2] * n[2], ne[3] * n[3]);
    case GGML_OP_ROLL: return ggml_roll(p->ctx, x, n[0], n[1], n[2], n[3]);
    case GGML_OP_PAD:
        return (n[4] ? ggml_pad_ext_circular : ggml_pad_ext)(p->ctx, x, n[0], n[1], n[2], n[3], n[1], n[2], 1, n[3]);
    case GGML_OP_FILL: return (n[0] ? ggml_fill_inplace : ggml_fill)(p->ctx, x, n[1] ? -INFINITY : 0.3F);
    case GGML_OP_TRI: return ggml_tri(p->ctx, x, n[0]);
    case GGML_OP_DIAG: return ggml_diag(p->ctx, x);
    case GGML_OP_ARANGE: return ggml_arange(p->ctx, (float)n[0], (float)n[1], (float)n[2] / 10);
    case GGML_OP_CPY: {
        const enum ggml_type other = c->type == GGML_TYPE_F32 ? GGML_TYPE_I32 : GGML_TYPE_F32;
        return n[0] ? ggml_cpy(p->ctx, x, problem_input(p, other, ne[1], ne[0], ne[3], ne[2]))
                    : ggml_cast(p->ctx, x, other);
    }
    default: return make_patch(p, c, x);
    }
}

static void build_placing(struct problem *p, const void *params) {
    problem_output(p, make_node(p, params));
}

static void add(unsigned flags, struct placing c) {
    ADD_CASE(ggml_op_name(c.op), flags, build_placing, &c, "%s%s/%s%s/%d.%d.%d.%d.%d/",
             c.op == GGML_OP_CPY ? "integers/" : "", ggml_type_name(c.type), shape_name(c.ne).text, form_names[c.form],
             c.n[0], c.n[1], c.n[2], c.n[3], c.n[4]);
}

/* ggml 1.0 has neither op. */
struct causal_mask {
    const char *op;
    int past;
    bool in_place;
};

static void build_causal_mask(struct problem *p, const void *params) {
    const struct causal_mask *c = params;
    tensor *x = formed_input(p, GGML_TYPE_F32, (const int64_t[]){13, 5, 3, 2}, FORM_DENSE, shape_edges_and_nan, NULL);
    tensor *node = (c->in_place ? ggml_sqr_inplace : ggml_sqr)(p->ctx, x);
    node->op = op_named(c->op);
    node->op_params[0] = c->past;
    problem_output(p, node);
}

static void add_causal_mask(struct causal_mask c) {
    ADD_CASE(c.op, SMALL, build_causal_mask, &c, "f32/13x5x3x2/%d.%d.0.0.0/", c.past, c.in_place);
}

struct join {
    enum ggml_type type;
    int dimension;
    enum form form;
};

static void build_join(struct problem *p, const void *params) {
    const struct join *c = params;
    const int64_t block = ggml_blck_size(c->type);
    int64_t ne[4] = {8 * block, 5, 3, 2};
    tensor *first = formed_weights(p, c->type, ne, FORM_DENSE, SCALES_SANE);
    ne[c->dimension] = c->dimension ? 4 : 16 * block;
    problem_output(p, ggml_concat(p->ctx, first, formed_weights(p, c->type, ne, c->form, SCALES_SANE), c->dimension));
}

static void build_join_of_integers(struct problem *p, const void *params) {
    const struct join *c = params;
    tensor *parts[2];
    for (int i = 0; i < 2; i++) {
        parts[i] = problem_input(p, c->type, 7, 7, 3, 2);
        uint8_t *bytes = host_data(p, parts[i]);
        for (size_t at = 0; at < ggml_nbytes(parts[i]); at++) {
            bytes[at] = (uint8_t)rng_next(&p->rng);
        }
    }
    problem_output(p, ggml_concat(p->ctx, parts[0], ggml_transpose(p->ctx, parts[1]), c->dimension));
}

static void build_copy_of_blocks(struct problem *p, const void *params) {
    const struct join *c = params;
    const bool is_cont = c->form == FORM_PERMUTED;
    const int64_t length = ggml_blck_size(c->type) * (is_cont ? 64 : 3);
    tensor *from = formed_weights(p, c->type, (const int64_t[]){length, 10, 12, 2}, c->form, SCALES_WILD);
    tensor *to = formed_weights(p, c->type, (const int64_t[]){2 * length, 20, 3, 2}, FORM_PADDED, SCALES_SANE);
    problem_output(p, is_cont ? ggml_cont(p->ctx, from) : ggml_cpy(p->ctx, from, to));
}

/* Rows of whole blocks are moved 1, 2, 4 or 16 bytes at a time, by how they are aligned. */
static void add_joins_of_blocks(void) {
    static const enum ggml_type types[] = {GGML_TYPE_Q8_0, GGML_TYPE_Q4_1, GGML_TYPE_MXFP4, GGML_TYPE_Q4_K};
    for (int64_t i = 0; i < COUNT(types); i++) {
        for (int d = 0; d < 4; d++) {
            const struct join c = {types[i], d, (i + d) % FORM_TRANSPOSED};
            ADD_CASE("CONCAT", SMALL, build_join, &c, "blocks/%s/along%d%s/", ggml_type_name(c.type), d,
                     form_names[c.form]);
        }
        for (enum form form = FORM_DENSE; form < FORM_TRANSPOSED; form++) {
            const struct join c = {.type = types[i], .form = form};
            ADD_CASE(form == FORM_PERMUTED ? "CONT" : "CPY", SMALL, build_copy_of_blocks, &c, "blocks/%s%s/",
                     ggml_type_name(c.type), form_names[form]);
        }
    }
    for (int d = 0; d < 4; d++) {
        const struct join c = {d % 2 ? GGML_TYPE_I16 : GGML_TYPE_I8, d, FORM_TRANSPOSED};
        ADD_CASE("CONCAT", SMALL, build_join_of_integers, &c, "%s/along%d/", ggml_type_name(c.type), d);
    }
}

static void add_moves(enum ggml_type type, enum form form) {
    for (int d = 0; d < 4; d++) {
        add(SMALL, (struct placing){GGML_OP_CONCAT, type, {13, 5, 3, 2}, form, {d, 3}});
    }
    add(SMALL, (struct placing){GGML_OP_REPEAT, type, {13, 5, 3, 2}, form, {2, 3, 1, 2}});
    add(SMALL, (struct placing){GGML_OP_REPEAT, type, {1, 5, 1, 2}, form, {33, 1, 4, 1}});
    if (form != FORM_TRANSPOSED) {
        add(SMALL, (struct placing){GGML_OP_ROLL, type, {13, 5, 3, 2}, form, {3, -4, 2, -1}});
    }
    add(SMALL, (struct placing){GGML_OP_PAD, type, {13, 5, 3, 2}, form, {15, 2, 0, 1, true}});
    add(SMALL, (struct placing){GGML_OP_PAD, type, {13, 5, 3, 2}, form, {3, 2, 0, 1}});
}

static void add_patches(enum ggml_op op) {
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (int in_place = 0; in_place <= 1; in_place++) {
        add(SMALL, (struct placing){op, f32, {13, 5, 3, 2}, FORM_DENSE, {0, 1, in_place}});
        add(SMALL, (struct placing){op, f32, {13, 5, 3, 2}, FORM_PADDED, {19, 2, in_place}});
        add(SMALL, (struct placing){op, f32, {13, 5, 3, 2}, FORM_PERMUTED, {2, 1, in_place, true}});
    }
    add(op == GGML_OP_SET ? SMALL : SMALL | REFUSED,
        (struct placing){op, GGML_TYPE_I32, {13, 5, 1, 1}, FORM_DENSE, {2, 2}});
    add(SMALL | REFUSED, (struct placing){op, f32, {13, 5, 3, 2}, FORM_DENSE, {20, 2}}); /* one too far */
    add(SMALL | REFUSED, (struct placing){op, f32, {13, 5, 3, 2}, FORM_DENSE, {0, 0}});  /* rows on rows */
}

void add_place_cases(void) {
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (enum form form = FORM_DENSE; form <= FORM_TRANSPOSED; form++) {
        add_moves(f32, form);
        add(SMALL, (struct placing){GGML_OP_CPY, f32, {33, 5, 3, 2}, form, {form % 2}});
        add(SMALL, (struct placing){GGML_OP_CPY, GGML_TYPE_I32, {33, 5, 3, 2}, form, {form / 2}});
        add(SMALL, (struct placing){GGML_OP_TRI, f32, {13, 13, 3, 2}, FORM_DENSE, {form}});
        add(SMALL, (struct placing){GGML_OP_FILL, f32, {33, 5, 3, 2}, FORM_DENSE, {form % 2, form / 2}});
        add(SMALL, (struct placing){GGML_OP_DIAG, f32, {13, 1, 3, 2}, form, {0}});
        add_causal_mask((struct causal_mask){"DIAG_MASK_INF", (int)form * 3, form % 2});
    }
    add_moves(GGML_TYPE_F16, FORM_PADDED);
    add_moves(GGML_TYPE_BF16, FORM_DENSE);
    add_moves(GGML_TYPE_I32, FORM_DENSE);
    add_patches(GGML_OP_SET);
    add_patches(GGML_OP_ACC);
    add_joins_of_blocks();
    add_causal_mask((struct causal_mask){"DIAG_MASK_ZERO", 4, false});
    add(SMALL, (struct placing){GGML_OP_ARANGE, f32, {1, 1, 1, 1}, FORM_DENSE, {0, 1, 10}});
    add(SMALL, (struct placing){GGML_OP_ARANGE, f32, {1, 1, 1, 1}, FORM_DENSE, {-7, 100, 3}});
    add(LARGE, (struct placing){GGML_OP_CONCAT, f32, {16, 65792, 1, 1}, FORM_TRANSPOSED, {0, 3}});
    add(PERF, (struct placing){GGML_OP_CONCAT, f32, {512, 10240, 1, 1}, FORM_TRANSPOSED, {0, 3}});
    add(SMALL | REFUSED, (struct placing){GGML_OP_TRI, f32, {4, 4, 1, 1}, FORM_DENSE, {4}});
}
