/* The Hadamard rotation: alone, before ternary weights, on a head's way into a quantized cache, and in a
 * context shift. The oracle multiplies by the matrix, whatever the plugin makes of the hint. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

enum { VALUE_ORDER = 64, SPARE_CELLS = 9 };

static void shape_hadamard(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        const float sign = __builtin_parityll((uint64_t)(i & draft->row)) ? -1 : 1;
        draft->values[i] = sign / sqrtf((float)draft->length);
    }
}

static tensor *hadamard_matrix(struct problem *p, int64_t order) {
    tensor *matrix = problem_input(p, GGML_TYPE_F32, order, order, 1, 1);
    fill_whole(p, matrix, shape_hadamard, NULL);
    return matrix;
}

static tensor *hinted_product(struct problem *p, tensor *matrix, tensor *x) {
    tensor *y = ggml_mul_mat(p->ctx, matrix, x);
    y->op_params[1] = 1; /* the hint, which the oldest hosts have no call for */
    return y;
}

/* Transforms each run of the matrix's order, and keeps the shape. */
static tensor *transformed(struct problem *p, tensor *matrix, tensor *x) {
    tensor *runs = ggml_reshape_2d(p->ctx, x, matrix->ne[0], ggml_nelements(x) / matrix->ne[0]);
    return ggml_reshape(p->ctx, hinted_product(p, matrix, runs), x);
}

struct transform {
    int64_t ne[4];
    enum form form;
};

static void build_transform(struct problem *p, const void *params) {
    const struct transform *c = params;
    tensor *x = formed_input(p, GGML_TYPE_F32, c->ne, c->form, shape_varied_rows, NULL);
    tensor *y = problem_output(p, hinted_product(p, hadamard_matrix(p, c->ne[0]), x));
    add_alone_twins(p, y, (struct token_dims){1, {SHARED, 1}});
}

static void add_transform(unsigned flags, struct transform c) {
    ADD_CASE("MUL_MAT", flags, build_transform, &c, "hadamard/%s%s/", shape_name(c.ne).text, form_names[c.form]);
}

struct rotated_weights {
    enum ggml_type type;
    int order, k, n;
};

static void shape_signs(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = copysignf(1, draft->values[i]);
    }
}

/* Two ternary products share the signs and the rotation, and one in bf16 reads the activations before them. */
static void build_rotated_weights(struct problem *p, const void *params) {
    const struct rotated_weights *c = params;
    tensor *x = random_input(p, GGML_TYPE_F32, c->k, c->n, 1, 1);
    tensor *signs = formed_input(p, GGML_TYPE_F32, (int64_t[]){c->k, 1, 1, 1}, FORM_DENSE, shape_signs, NULL);
    tensor *rotated = transformed(p, hadamard_matrix(p, c->order), ggml_mul(p->ctx, x, signs));
    problem_output(p, ggml_mul_mat(p->ctx, random_weights(p, c->type, c->k, 40), rotated));
    problem_output(p, ggml_mul_mat(p->ctx, random_weights(p, c->type, c->k, 24), rotated));
    problem_output(p, ggml_mul_mat(p->ctx, random_weights(p, GGML_TYPE_BF16, c->k, 48), x));
}

static void add_rotated_weights(unsigned flags, struct rotated_weights c) {
    if (!is_added_type(c.type) || can_add_types()) {
        ADD_CASE(FUSED, flags, build_rotated_weights, &c, "hadamard/weights/%s/order%d/k%d/n%d/",
                 ggml_type_name(c.type), c.order, c.k, c.n);
    }
}

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(HALVES, "/halves")                                                                                               \
    X(PARTIAL, "/partial")     /* rope turns half of each head */                                                      \
    X(KEYS_KEPT, "/keys-kept") /* the keys are read again before and after their transform */                          \
    X(IN_PLACE, "/in-place")   /* the transformed queries take the place of the given ones */                          \
    X(OVER_VALUES, "/queries-over-values")                                                                             \
    X(SHIFT, "/shift")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct rotated_cache {
    enum ggml_type k_type, v_type;
    int size, heads, kv_heads, n;
    enum twist twist;
};

/* The largest power of two that divides the head size. */
static tensor *key_matrix(struct problem *p, const struct rotated_cache *c) {
    return hadamard_matrix(p, c->size & -c->size);
}

static tensor *turned(struct problem *p, const struct rotated_cache *c, tensor *x, tensor *positions) {
    return ggml_rope(p->ctx, x, positions, c->twist == PARTIAL ? c->size / 2 : c->size,
                     c->twist == HALVES ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL);
}

static void write_cache(struct problem *p, enum ggml_type type, tensor *x, tensor *cells) {
    const int64_t row = x->ne[0] * x->ne[1];
    tensor *cache = random_input(p, type, row, x->ne[2] + SPARE_CELLS, 1, 1);
    problem_output(p, ggml_set_rows(p->ctx, cache, ggml_reshape_2d(p->ctx, x, row, x->ne[2]), cells));
}

/* Nodes come in the host's order: queries, values, keys, and then the writes. */
static void build_writes(struct problem *p, const void *params) {
    const struct rotated_cache *c = params;
    tensor *positions = positions_from(p, 1000, c->n);
    tensor *cells = random_indices(p, GGML_TYPE_I64, c->n + SPARE_CELLS, c->n, 1, 1);
    tensor *matrix = key_matrix(p, c);
    tensor *given_q = random_input(p, GGML_TYPE_F32, c->size, c->heads, c->n, 1);
    tensor *given_k = random_input(p, GGML_TYPE_F32, c->size, c->kv_heads, c->n, 1);
    tensor *given_v = random_input(p, GGML_TYPE_F32, c->size, c->kv_heads, c->n, 1);
    tensor *q = turned(p, c, given_q, positions);
    q = hinted_product(p, matrix, ggml_reshape_2d(p->ctx, q, matrix->ne[0], ggml_nelements(q) / matrix->ne[0]));
    if (c->twist == IN_PLACE || c->twist == OVER_VALUES) {
        overlay(q, c->twist == IN_PLACE ? given_q : given_v, 0);
    }
    problem_output(p, q);
    tensor *v = given_v;
    if (ggml_is_quantized(c->v_type)) {
        v = problem_expand(p, transformed(p, hadamard_matrix(p, VALUE_ORDER), v));
    }
    tensor *turned_k = turned(p, c, given_k, positions);
    tensor *k = problem_expand(p, transformed(p, matrix, turned_k));
    write_cache(p, c->k_type, k, cells);
    write_cache(p, c->v_type, v, cells);
    if (c->twist == KEYS_KEPT) {
        problem_output(p, ggml_add(p->ctx, turned_k, k));
    }
}

/* Stored keys are decoded, transformed back, turned by their shift, transformed and stored again. */
static void build_shift(struct problem *p, const void *params) {
    const struct rotated_cache *c = params;
    tensor *matrix = key_matrix(p, c);
    tensor *cache = random_input(p, c->k_type, c->size, c->kv_heads, c->n, 1);
    tensor *k = transformed(p, matrix, ggml_cast(p->ctx, cache, GGML_TYPE_F32));
    k = transformed(p, matrix, turned(p, c, k, positions_from(p, -c->n - 50, c->n)));
    problem_output(p, ggml_cpy(p->ctx, k, cache));
}

static void add_cache(unsigned flags, struct rotated_cache c) {
    ADD_CASE(FUSED, flags, c.twist == SHIFT ? build_shift : build_writes, &c, "hadamard/%s-%s/d%d/h%d-%d/n%d%s/",
             ggml_type_name(c.k_type), ggml_type_name(c.v_type), c.size, c.heads, c.kv_heads, c.n,
             twist_names[c.twist]);
}

static void add_caches(int n) {
    static const enum ggml_type types[] = {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0,
                                           GGML_TYPE_Q5_1};
    static const int other_sizes[] = {192, 256, 512};
    const enum ggml_type q8 = GGML_TYPE_Q8_0;
    for (int i = 0; i < COUNT(types); i++) {
        add_cache(SMALL, (struct rotated_cache){types[i], types[i], 128, 6, 3, n, PLAIN});
        add_cache(SMALL, (struct rotated_cache){types[i], types[(i + 1) % COUNT(types)], 64, 5, 1, n, HALVES});
        add_cache(SMALL, (struct rotated_cache){types[i], types[i], 64 << i % 2, 2, 2, n, SHIFT});
    }
    for (enum twist twist = PARTIAL; twist <= OVER_VALUES; twist++) {
        add_cache(SMALL, (struct rotated_cache){q8, q8, 128, 3, 3, n, twist});
    }
    for (int64_t i = 0; i < COUNT(other_sizes); i++) {
        add_cache(SMALL, (struct rotated_cache){q8, q8, other_sizes[i], 2, 1, n, HALVES});
    }
    add_cache(SMALL, (struct rotated_cache){q8, GGML_TYPE_F16, 128, 4, 2, n, PLAIN});
    add_cache(SMALL, (struct rotated_cache){GGML_TYPE_BF16, q8, 128, 4, 2, n, PLAIN});
}

void add_hadamard_cases(void) {
    for (int order = 2; order <= 4096; order *= 2) {
        add_transform(SMALL, (struct transform){{order, 5, 1, 1}, FORM_DENSE});
    }
    for (enum form form = FORM_DENSE; form <= FORM_PERMUTED; form++) {
        add_transform(SMALL, (struct transform){{64, 33, 3, 2}, form});
    }
    add_transform(LARGE, (struct transform){{64, 263168, 1, 1}, FORM_DENSE});
    add_rotated_weights(SMALL, (struct rotated_weights){TYPE_PQ2_0, 512, 1024, 1});
    add_rotated_weights(SMALL, (struct rotated_weights){TYPE_PTQ1_0, 512, 1536, 18});
    add_rotated_weights(LARGE, (struct rotated_weights){TYPE_PTQ1_0, 1024, 5120, 5});
    add_caches(1);
    add_caches(34);
    for (int n = 1; n <= 512; n *= 512) {
        add_cache(LARGE | PERF, (struct rotated_cache){GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, 128, 32, 8, n, PLAIN});
    }
}
