/* Ops that move data. Their oracle is exact for every row, which settles a row alone as well. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

enum { FLOAT_TYPES = 3, CACHE_TYPES = 8 };
/* The floats, then the other types that a cache can hold, then those that are only read. */
static const enum ggml_type types[] = {GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16, GGML_TYPE_Q8_0,
                                       GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_Q5_1,
                                       GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K};

/* What rounds awkwardly: in a float type its edges; in a block, ties, equal extremes and a constant. */
static void shape_awkward(const struct draft *draft, const void *target) {
    if (!ggml_is_quantized(*(const enum ggml_type *)target)) {
        shape_edges(draft, NULL);
        return;
    }
    for (int64_t i = 0; i < draft->length; i++) {
        float *x = &draft->values[i];
        const float extreme = draft->row % 2 ? 127 : 8;
        switch (draft->row % 6) {
        case 0:
        case 1: *x = i % 16 == 3 ? copysignf(extreme, *x) : truncf(*x * 4) / 2; break;
        case 2: *x = -1.5F; break;
        case 3: *x = 0; break;
        default: *x = ldexpf(*x, draft->row % 2 ? 13 : -17);
        }
    }
}

struct copy {
    enum ggml_op op;
    enum ggml_type from, to;
    int64_t ne[4];
    enum form from_form, to_form;
    bool reshaped; /* the target has the elements in longer rows */
    bool awkward;
};

static void build_copy(struct problem *p, const void *params) {
    const struct copy *c = params;
    shaper *shape = !c->awkward ? NULL : c->from == c->to ? shape_edges_and_nan : shape_awkward;
    tensor *from = formed_input(p, c->from, c->ne, c->from_form, shape, &c->to);
    const int64_t merged[4] = {c->ne[0] * c->ne[1], c->ne[2], c->ne[3], 1};
    const int64_t *ne = c->reshaped ? merged : c->ne;
    if (c->op == GGML_OP_CPY) {
        problem_output(p, ggml_cpy(p->ctx, from, formed_input(p, c->to, ne, c->to_form, NULL, NULL)));
        return;
    }
    tensor *node = problem_output(p, c->op == GGML_OP_DUP ? ggml_dup(p->ctx, from)
                                                          : ggml_cont_4d(p->ctx, from, ne[0], ne[1], ne[2], ne[3]));
    if (!c->reshaped) {
        add_alone_twins(p, node, (struct token_dims){1, {1}});
    }
}

static void add_copy(unsigned flags, struct copy c) {
    ADD_CASE(ggml_op_name(c.op), flags, build_copy, &c, "%s/%s%s/to/%s%s%s%s/", ggml_type_name(c.from),
             shape_name(c.ne).text, form_names[c.from_form], ggml_type_name(c.to), form_names[c.to_form],
             c.reshaped ? "/reshaped" : "", c.awkward ? "/awkward" : "");
}

static void add_conversion(enum ggml_type from, enum ggml_type to) {
    const int64_t length = max64(ggml_blck_size(from), ggml_blck_size(to)) * 3;
    const bool blocks = length > 3;
    struct copy c = {.op = GGML_OP_CPY, .from = from, .to = to, .ne = {blocks ? length : 67, 6, 3, 2}};
    add_copy(SMALL, c);
    c.awkward = !ggml_is_quantized(from);
    add_copy(SMALL, c);
    c.awkward = false;
    c.from_form = blocks ? FORM_PERMUTED : FORM_TRANSPOSED;
    c.to_form = FORM_PADDED;
    add_copy(SMALL, c);
    c.from_form = FORM_PADDED;
    c.to_form = blocks ? FORM_PERMUTED : FORM_TRANSPOSED;
    c.reshaped = true;
    add_copy(SMALL, c);
}

static void add_copies(void) {
    static const enum ggml_type moved[] = {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_I32};
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (int64_t i = 0; i < COUNT(types); i++) {
        for (int64_t j = 0; j < CACHE_TYPES; j++) {
            if (i == 0 || j == 0 || (i < FLOAT_TYPES && j < FLOAT_TYPES)) {
                add_conversion(types[i], types[j]);
            }
        }
    }
    add_conversion(f32, GGML_TYPE_IQ4_NL);
    add_conversion(GGML_TYPE_I32, GGML_TYPE_I32);
    add_copy(LARGE, (struct copy){.op = GGML_OP_CPY, .from = f32, .to = GGML_TYPE_F16, .ne = {16, 65792, 1, 1}});
    add_copy(SMALL | REFUSED,
             (struct copy){.op = GGML_OP_CPY, .from = f32, .to = GGML_TYPE_Q4_K, .ne = {256, 1, 1, 1}});
    add_copy(SMALL | REFUSED,
             (struct copy){.op = GGML_OP_CPY, .from = GGML_TYPE_BF16, .to = GGML_TYPE_Q8_0, .ne = {32, 1, 1, 1}});
    for (int64_t i = 0; i < COUNT(moved); i++) {
        for (enum form form = FORM_DENSE; form <= FORM_TRANSPOSED; form++) {
            struct copy c = {GGML_OP_DUP, moved[i], moved[i], {33, 5, 3, 2}, .from_form = form, .awkward = true};
            add_copy(SMALL, c);
            c.op = GGML_OP_CONT;
            add_copy(SMALL, c);
            c.reshaped = true;
            add_copy(SMALL, c);
        }
    }
    add_copy(LARGE, (struct copy){GGML_OP_CONT, f32, f32, {1031, 1025, 1, 1}, .from_form = FORM_TRANSPOSED});
}

/* From 65,536 elements on, a GPU takes runs of four, or tiles if the copy transposes. */
static void add_large_copies(void) {
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (int i = 0; i < FLOAT_TYPES * FLOAT_TYPES; i++) {
        struct copy c = {GGML_OP_CPY, types[i / FLOAT_TYPES], types[i % FLOAT_TYPES], {72, 67, 5, 3}, .awkward = true};
        c.from_form = FORM_PERMUTED;
        c.reshaped = i % 2;
        add_copy(LARGE, c);
        for (int turn = 0; c.from == c.to && turn < 3; turn++) {
            c.from_form = turn ? FORM_TRANSPOSED : FORM_PADDED;
            c.to_form = turn ? FORM_DENSE : FORM_TRANSPOSED;
            c.reshaped = turn == 2;
            add_copy(LARGE, c);
        }
    }
    add_copy(PERF, (struct copy){GGML_OP_CONT, f32, f32, {1152, 4096, 1, 1}, .from_form = FORM_TRANSPOSED});
    add_copy(PERF, (struct copy){GGML_OP_CPY, f32, GGML_TYPE_F16, {72, 4096, 16, 1}, .from_form = FORM_PERMUTED});
}

/* GET_ROWS reads `count` rows of a table and SET_ROWS writes them. */
struct lookup {
    enum ggml_op op;
    enum ggml_type type, index_type;
    int64_t table[4];
    int64_t count;
    enum form form;
    bool awkward;
    bool from_f16; /* the rows that are written */
};

static void build_gather(struct problem *p, const void *params) {
    const struct lookup *c = params;
    const int64_t *ne = c->table;
    tensor *table = c->form == FORM_DENSE && ne[2] * ne[3] == 1 ? random_weights(p, c->type, ne[0], ne[1])
                                                                : formed_input(p, c->type, ne, c->form, NULL, NULL);
    tensor *indices = random_indices(p, c->index_type, ne[1], c->count + 1, ne[2], ne[3]);
    tensor *node = problem_output(p, ggml_get_rows(p->ctx, table, slice(p, indices, 0, 1, c->count)));
    add_alone_twins(p, node, (struct token_dims){1, {SHARED, 0}});
}

static void build_scatter(struct problem *p, const void *params) {
    const struct lookup *c = params;
    const int64_t ne[4] = {c->table[0], c->count, c->table[2], c->table[3]};
    tensor *table = formed_input(p, c->type, c->table, c->form, NULL, NULL);
    tensor *rows = formed_input(p, c->from_f16 ? GGML_TYPE_F16 : GGML_TYPE_F32, ne, c->form,
                                c->awkward ? shape_awkward : NULL, &c->type);
    /* One list serves every entry of the last dimension. */
    tensor *indices = random_indices(p, c->index_type, c->table[1], c->count, ne[2], 1);
    /* Older hosts make the node for f32 rows only. */
    tensor *node = ggml_set_rows(p->ctx, table, problem_tensor(p, GGML_TYPE_F32, ne), indices);
    node->src[0] = rows;
    problem_output(p, node);
}

static void add_lookup(unsigned flags, struct lookup c) {
    ADD_CASE(ggml_op_name(c.op), flags, c.op == GGML_OP_GET_ROWS ? build_gather : build_scatter, &c,
             "%s/%s/n%d/%s%s%s%s/", ggml_type_name(c.type), shape_name(c.table).text, (int)c.count,
             ggml_type_name(c.index_type), form_names[c.form], c.awkward ? "/awkward" : "",
             c.from_f16 ? "/from-f16" : "");
}

static void add_lookups(void) {
    const enum ggml_op get = GGML_OP_GET_ROWS;
    const enum ggml_op set = GGML_OP_SET_ROWS;
    const enum ggml_type i32 = GGML_TYPE_I32;
    const enum ggml_type i64 = GGML_TYPE_I64;
    for (int64_t i = 0; i <= COUNT(types); i++) {
        const enum ggml_type type = i < COUNT(types) ? types[i] : i32;
        const int64_t length = ggml_is_quantized(type) ? 3 * ggml_blck_size(type) : 67;
        add_lookup(SMALL, (struct lookup){get, type, i32, {length, 40, 1, 1}, .count = 1});
        add_lookup(SMALL, (struct lookup){get, type, i32, {length, 40, 1, 1}, .count = 70});
        for (enum form form = FORM_PADDED; form <= FORM_PERMUTED; form++) {
            add_lookup(SMALL, (struct lookup){get, type, i32, {length, 9, 3, 2}, 5, .form = form});
        }
        if (i < CACHE_TYPES) {
            add_lookup(SMALL, (struct lookup){set, type, i64, {length, 40, 1, 1}, .count = 1});
            add_lookup(SMALL, (struct lookup){set, type, i64, {1024, 40, 1, 1}, 33, .awkward = true});
            add_lookup(SMALL, (struct lookup){set, type, i32, {length, 9, 3, 2}, 5, .form = FORM_PADDED});
            add_lookup(SMALL, (struct lookup){set, type, i64, {length, 9, 3, 2}, 9, .form = FORM_PERMUTED});
            add_lookup(SMALL, (struct lookup){set, type, i64, {length, 9, 3, 2}, 5, FORM_PADDED, .from_f16 = true});
        }
    }
    /* Without flash attention the host writes its values one element to a row. */
    add_lookup(SMALL, (struct lookup){set, GGML_TYPE_F16, i64, {1, 4096, 1, 1}, .count = 640});
    add_lookup(LARGE, (struct lookup){get, GGML_TYPE_Q8_0, i32, {32, 70000, 1, 1}, .count = 65792});
    add_lookup(LARGE, (struct lookup){set, GGML_TYPE_Q8_0, i64, {32, 70000, 2, 1}, .count = 65792});
    add_lookup(SMALL, (struct lookup){set, GGML_TYPE_IQ4_NL, i64, {1024, 40, 1, 1}, 33, .awkward = true});
    add_lookup(SMALL | REFUSED, (struct lookup){set, GGML_TYPE_IQ4_XS, i64, {256, 4, 1, 1}, .count = 1});
}

/* Every multiple of half an FP8 step, and its neighbours in f32, up to where FP8 saturates. */
static void shape_around_f8(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        const float x = copysignf(ldexpf((float)(i / 3 % 32), (int)(draft->row % 17) - 11), draft->values[i]);
        draft->values[i] = i % 3 ? nextafterf(x, i % 3 == 1 ? INFINITY : -INFINITY) : x;
    }
}

enum f8_use { F8_WRITE, F8_WRITE_EDGES, F8_ROUND_TRIP, F8_LOOKUP, F8_AFTER_ROPE };

static void build_f8(struct problem *p, const void *params) {
    enum { LENGTH = 192, ROWS = 17 };
    const enum f8_use use = *(const enum f8_use *)params;
    const int64_t ne[4] = {LENGTH, ROWS, 1, 1};
    tensor *x = formed_input(p, GGML_TYPE_F32, ne, FORM_DENSE,
                             use == F8_WRITE_EDGES ? shape_edges_and_nan : shape_around_f8, NULL);
    tensor *cache = formed_input(p, TYPE_F8, ne, FORM_PADDED, shape_around_f8, NULL);
    tensor *cells = random_indices(p, GGML_TYPE_I32, ROWS, ROWS, 1, 1);
    if (use == F8_AFTER_ROPE) {
        x = ggml_rope(p->ctx, ggml_reshape_3d(p->ctx, x, LENGTH, 1, ROWS), positions_from(p, 9, ROWS), LENGTH, 0);
        x = ggml_reshape_2d(p->ctx, x, LENGTH, ROWS);
    }
    problem_output(p, use == F8_LOOKUP       ? ggml_get_rows(p->ctx, cache, cells)
                      : use == F8_ROUND_TRIP ? ggml_cast(p->ctx, ggml_cpy(p->ctx, x, cache), GGML_TYPE_F16)
                                             : ggml_set_rows(p->ctx, cache, x, cells));
}

static void add_f8(const char *op, enum f8_use use, const char *name) {
    ADD_CASE(op, host_has_f8() ? SMALL : SMALL | ABSENT, build_f8, &use, "f8_e4m3/%s/", name);
}

void add_copy_cases(void) {
    add_copies();
    add_large_copies();
    add_lookups();
    add_f8("SET_ROWS", F8_WRITE, "ties");
    add_f8("SET_ROWS", F8_WRITE_EDGES, "edges");
    add_f8("CPY", F8_ROUND_TRIP, "there-and-back");
    add_f8("GET_ROWS", F8_LOOKUP, "every-value");
    add_f8(FUSED, F8_AFTER_ROPE, "after-rope");
}
