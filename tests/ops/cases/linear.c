/* ADD_ID, SSM_CONV, SOLVE_TRI and OUT_PROD. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>

struct linear {
    enum ggml_op op;
    int64_t ne[4]; /* of the result */
    int64_t size;  /* experts, or taps */
    enum form form;
};

static void build_add_id(struct problem *p, const void *params) {
    const struct linear *c = params;
    tensor *a = formed_input(p, GGML_TYPE_F32, c->ne, c->form, NULL, NULL);
    tensor *table = formed_input(p, GGML_TYPE_F32, (const int64_t[]){c->ne[0], c->size, 1, 1}, c->form, NULL, NULL);
    tensor *order = random_indices(p, GGML_TYPE_I32, c->size, c->ne[1] + 2, c->ne[2], 1);
    tensor *node = ggml_add_id(p->ctx, a, table, slice(p, order, 0, 1, c->ne[1]));
    problem_output(p, c->form == FORM_DENSE ? overlay(node, a, 0) : node);
    add_alone_twins(p, node, (struct token_dims){2, {2, SHARED, 1}});
}

static void build_stray_id(struct problem *p, const void *params) {
    enum { EXPERTS = 4 };
    tensor *ids = random_indices(p, GGML_TYPE_I32, EXPERTS, 2, 3, 1);
    ((int32_t *)host_data(p, ids))[3] = *(const int32_t *)params;
    p->bad_ids = *(const int32_t *)params != -1 || !host_skips_experts();
    tensor *table = random_input(p, GGML_TYPE_F32, 33, EXPERTS, 1, 1);
    problem_output(p, ggml_add_id(p->ctx, random_input(p, GGML_TYPE_F32, 33, 2, 3, 1), table, ids));
}

static void build_convolution(struct problem *p, const void *params) {
    const struct linear *c = params;
    const int64_t ne[4] = {c->ne[1] + c->size - 1, c->ne[0], c->ne[2], 1};
    tensor *x = formed_input(p, GGML_TYPE_F32, ne, c->form, NULL, NULL);
    tensor *taps = random_input(p, GGML_TYPE_F32, c->size, c->ne[0], 1, 1);
    tensor *node = problem_output(p, ggml_ssm_conv(p->ctx, x, taps));
    add_alone_twins(p, node, (struct token_dims){2, {2, SHARED}});
    for (int64_t token = 0; p->purpose == FOR_TEST && token < c->ne[1]; token += c->ne[1] / 9 + 1) {
        tensor *window = ggml_cont(p->ctx, slice(p, x, 0, token, c->size));
        add_twin(p, CHECK_ALONE, ggml_ssm_conv(p->ctx, window, taps), slice(p, node, 1, token, 1), "window", token);
    }
}

/* A heavy diagonal keeps the system well conditioned. What lies above it must not be read. */
static void shape_lower(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        const float x = draft->values[i];
        draft->values[i] = i > draft->at.i1 ? NAN : i == draft->at.i1 ? x + copysignf(1, x) : x / 16;
    }
}

static void build_solve(struct problem *p, const void *params) {
    const struct linear *c = params;
    const int64_t square[4] = {c->ne[1], c->ne[1], c->ne[2], c->ne[3]};
    tensor *lower = formed_input(p, GGML_TYPE_F32, square, FORM_DENSE, shape_lower, NULL);
    tensor *b = formed_input(p, GGML_TYPE_F32, c->ne, FORM_DENSE, NULL, NULL);
    tensor *node = problem_output(p, ggml_solve_tri(p->ctx, lower, b, true, true, false));
    add_alone_twins(p, node, (struct token_dims){0, {SHARED, 0}});
}

/* Values by weights over cells, with the weights transposed as a model has them. */
struct outer {
    enum ggml_type type;
    int64_t size, cells, tokens, stacks[2], sharers;
    enum form form;
};

static void shape_weights_of_cells(const struct draft *draft, const void *unused) {
    (void)unused;
    spread_exponents(draft, -8, 0);
    for (int64_t i = draft->row % 5; i + 1 < draft->length; i += 5) {
        draft->values[i] = 0;
    }
}

static void build_outer(struct problem *p, const void *params) {
    const struct outer *c = params;
    const int64_t ne[2][4] = {{c->size, c->cells, c->stacks[0], c->stacks[1]},
                              {c->cells, c->tokens, c->stacks[0] * c->sharers, c->stacks[1] * c->sharers}};
    tensor *values = formed_input(p, c->type, ne[0], c->form, NULL, NULL);
    tensor *weights = formed_input(p, GGML_TYPE_F32, ne[1], c->form, shape_weights_of_cells, NULL);
    tensor *node = problem_output(p, ggml_out_prod(p->ctx, values, ggml_transpose(p->ctx, weights)));
    add_alone_twins(p, node, (struct token_dims){1, {SHARED, 0}});
    if (p->purpose == FOR_TEST) {
        const struct arrangement cells = arrange(p, c->cells, 37, true);
        tensor *moved_values = rearranged(p, values, 1, cells, FILL_JUNK);
        tensor *moved_weights = ggml_transpose(p->ctx, rearranged(p, weights, 0, cells, FILL_ZERO));
        add_twin(p, CHECK_ORDER, ggml_out_prod(p->ctx, moved_values, moved_weights), node, "shuffled cells",
                 cells.count);
        free(cells.from);
    }
}

static void add_outer(unsigned flags, struct outer c) {
    ADD_CASE("OUT_PROD", flags, build_outer, &c, "%s/%s/n%d/by%d%s/", ggml_type_name(c.type),
             shape_name((const int64_t[]){c.size, c.cells, c.stacks[0], c.stacks[1]}).text, (int)c.tokens,
             (int)c.sharers, form_names[c.form]);
}

static void add_outer_products(void) {
    for (enum form form = FORM_DENSE; form <= FORM_PERMUTED; form++) {
        add_outer(SMALL, (struct outer){GGML_TYPE_F32, 33, 70, 5, {3, 2}, 1 + form % 2, form});
    }
    add_outer(SMALL, (struct outer){GGML_TYPE_F32, 67, 1, 17, {1, 1}, 1, FORM_DENSE});
    add_outer(SMALL, (struct outer){GGML_TYPE_F16, 64, 300, 3, {2, 1}, 1, FORM_PADDED});
    add_outer(SMALL, (struct outer){GGML_TYPE_BF16, 64, 31, 1, {1, 1}, 3, FORM_DENSE});
    add_outer(SMALL | REFUSED, (struct outer){GGML_TYPE_Q8_0, 64, 31, 1, {1, 1}, 1, FORM_DENSE});
}

static void add(unsigned flags, struct linear c) {
    builder *build = c.op == GGML_OP_ADD_ID ? build_add_id : c.op == GGML_OP_SSM_CONV ? build_convolution : build_solve;
    ADD_CASE(ggml_op_name(c.op), flags, build, &c, "%s/of%d%s/", shape_name(c.ne).text, (int)c.size,
             form_names[c.form]);
}

void add_linear_cases(void) {
    static const int tokens[] = {1, 7, 8, 9, 33};
    for (int64_t i = 0; i < COUNT(tokens); i++) {
        const enum form form = i % 4;
        add(SMALL, (struct linear){GGML_OP_ADD_ID, {67, 4, tokens[i], 1}, i ? 32 : 1, form});
        add(SMALL, (struct linear){GGML_OP_SSM_CONV, {67, tokens[i], 3, 1}, 4, FORM_DENSE});
        add(SMALL, (struct linear){GGML_OP_SSM_CONV, {130, tokens[i], 1, 1}, 1 + 2 * i, form});
        add(SMALL, (struct linear){GGML_OP_SOLVE_TRI, {tokens[4 - i], 2 * tokens[i] - 1, 2, 2}, 0, FORM_DENSE});
    }
    static const int32_t bad_ids[] = {-2, 4, INT32_MAX};
    for (int64_t i = 0; i < COUNT(bad_ids); i++) {
        ADD_CASE("ADD_ID", SMALL, build_stray_id, &bad_ids[i], "of4/bad-id%d/", bad_ids[i]);
    }
    const bool skips = host_skips_experts();
    ADD_CASE("ADD_ID", SMALL | (skips ? ABSENT : 0), build_stray_id, &(int32_t){-1}, "of4/bad-id-1/");
    ADD_CASE("ADD_ID", SMALL | (skips ? 0 : ABSENT), build_stray_id, &(int32_t){-1}, "of4/no-expert/");
    add_outer_products();
    add(LARGE, (struct linear){GGML_OP_ADD_ID, {16, 8, 8224, 1}, 128, FORM_PADDED});
    add(LARGE | PERF, (struct linear){GGML_OP_SSM_CONV, {10240, 512, 1, 1}, 4, FORM_DENSE});
    add(PERF, (struct linear){GGML_OP_SSM_CONV, {10240, 1, 1, 1}, 4, FORM_DENSE});
}
