/* Runs of nodes that the plugin may launch as one, and runs that look like them but must stay apart.
 * A name with "over" has a result in the memory of an operand that an earlier node reads. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#include <math.h>

#define STARTS(X)                                                                                                      \
    X(GIVEN, "")                                                                                                       \
    X(NORMED, "norm-")                                                                                                 \
    X(GAINED, "norm-gain-")
enum start { STARTS(ENUM_ITEM) };
static const char *const start_names[] = {STARTS(NAME_ITEM)};

#define BODIES(X)                                                                                                      \
    X(NOTHING, "alone")                                                                                                \
    X(PRODUCT, "product")                                                                                              \
    X(BIASED, "product-bias")                                                                                          \
    X(RESIDUAL, "product-residual")                                                                                    \
    X(THREE, "qkv")                                                                                                    \
    X(THREE_BIASED, "qkv-bias")                                                                                        \
    X(FOUR, "four-products")                                                                                           \
    X(SWIGLU, "swiglu")                                                                                                \
    X(GEGLU, "geglu")                                                                                                  \
    X(REGLU, "reglu")                                                                                                  \
    X(SUM, "residual") /* with no product */
enum body { BODIES(ENUM_ITEM) };
static const char *const body_names[] = {BODIES(NAME_ITEM)};

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(OVER_INPUT, "/over-input")                                                                                       \
    X(OFFSET_INPUT, "/over-input-askew")                                                                               \
    X(OVER_ADDEND, "/over-addend")                                                                                     \
    X(OVER_WEIGHTS, "/over-weights")                                                                                   \
    X(FIRST_OVER_INPUT, "/first-over-input") /* and the later products read what it wrote */                           \
    X(KEPT_INPUT, "/activations-kept")                                                                                 \
    X(KEPT_PRODUCT, "/product-kept")                                                                                   \
    X(READ_AGAIN, "/read-again")                                                                                       \
    X(UP_FIRST, "/up-first")                                                                                           \
    X(NEW_WEIGHTS, "/weights-just-written")                                                                            \
    X(BAD_TOKENS, "/bad-tokens")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct run {
    enum start start;
    enum body body;
    enum ggml_type type, last_type; /* of the weights, and of the last product's */
    int m, k, n;
    enum twist twist;
};

/* What a run's nodes share while it is built. */
struct parts {
    struct problem *p;
    const struct run *c;
    tensor *input, *x; /* the leaf, and the activations that come of it */
    tensor *first_product, *first_addend;
};

static void shape_input(const struct draft *draft, const void *arg) {
    if (((const struct run *)arg)->twist == BAD_TOKENS && draft->row % 2) {
        scale_draft(draft, draft->row % 4 == 1 ? 0 : INFINITY);
    }
}

static void make_activations(struct parts *parts) {
    struct problem *p = parts->p;
    const struct run *c = parts->c;
    const bool overlaid = c->twist == OVER_INPUT || c->twist == OFFSET_INPUT || c->twist == FIRST_OVER_INPUT;
    parts->input = problem_input(p, GGML_TYPE_F32, c->k, c->n + (overlaid ? 2 : 0), 1, 1);
    fill(p, parts->input, shape_input, c);
    parts->x = slice(p, parts->input, 1, 0, c->n);
    if (c->start >= NORMED) {
        parts->x = ggml_rms_norm(p->ctx, parts->x, 1e-6F);
    }
    if (c->start == GAINED) {
        parts->x = ggml_mul(p->ctx, parts->x, random_input(p, GGML_TYPE_F32, c->k, 1, 1, 1));
    }
}

static tensor *make_product(struct parts *parts, enum ggml_type type, int rows) {
    struct problem *p = parts->p;
    tensor *w = random_weights(p, type, parts->c->k, rows);
    if (parts->c->twist == NEW_WEIGHTS) {
        problem_expand(p, ggml_cpy(p->ctx, random_input(p, GGML_TYPE_F32, w->ne[0], rows, 1, 1), w));
    }
    tensor *y = ggml_mul_mat(p->ctx, w, parts->x);
    p->flops += 2.0 * parts->c->k * (double)ggml_nelements(y);
    parts->first_product = parts->first_product ? parts->first_product : y;
    return y;
}

static tensor *with_addend(struct parts *parts, tensor *y) {
    const struct run *c = parts->c;
    if (c->body != BIASED && c->body != RESIDUAL && c->body != THREE_BIASED && c->body != SUM) {
        return y;
    }
    const bool whole = c->body == RESIDUAL || c->body == SUM || c->twist == OVER_ADDEND;
    tensor *addend = random_input(parts->p, GGML_TYPE_F32, y->ne[0], whole ? c->n : 1, 1, 1);
    parts->first_addend = parts->first_addend ? parts->first_addend : addend;
    return whole && c->n % 2 ? ggml_add(parts->p->ctx, addend, y) : ggml_add(parts->p->ctx, y, addend);
}

/* Returns the last result. The earlier ones are outputs already. */
static tensor *make_body(struct parts *parts) {
    static const enum ggml_glu_op units[] = {GGML_GLU_OP_SWIGLU, GGML_GLU_OP_GEGLU, GGML_GLU_OP_REGLU};
    struct problem *p = parts->p;
    const struct run *c = parts->c;
    if (c->body == NOTHING || c->body == SUM) {
        return with_addend(parts, parts->x);
    }
    if (c->body >= SWIGLU) {
        tensor *gate = make_product(parts, c->type, c->m);
        tensor *up = make_product(parts, c->last_type, c->m);
        problem_expand(p, c->twist == UP_FIRST ? up : gate);
        return ggml_glu_split(p->ctx, gate, up, units[c->body - SWIGLU]);
    }
    const int count = c->body < THREE ? 1 : c->body == FOUR ? 4 : 3;
    for (int i = 0; i < count - 1; i++) {
        tensor *y = with_addend(parts, make_product(parts, c->type, i == 0 ? c->m : c->m / 4));
        problem_output(p, i == 0 && c->twist == FIRST_OVER_INPUT ? overlay(y, parts->input, 0) : y);
    }
    return with_addend(parts, make_product(parts, c->last_type, count == 1 ? c->m : c->m / 4));
}

static void build_run(struct problem *p, const void *params) {
    struct parts parts = {.p = p, .c = params};
    make_activations(&parts);
    tensor *last = make_body(&parts);
    GGML_ASSERT(parts.first_product || parts.c->twist != OVER_WEIGHTS);
    switch (parts.c->twist) {
    case OVER_INPUT: overlay(last, parts.input, 0); break;
    case OFFSET_INPUT: overlay(last, parts.input, parts.input->nb[1] / 2); break;
    case OVER_ADDEND: overlay(last, parts.first_addend, 0); break;
    case OVER_WEIGHTS: overlay(last, parts.first_product->src[0], 0); break;
    default: break;
    }
    problem_output(p, last);
    switch (parts.c->twist) {
    case KEPT_INPUT: problem_output(p, parts.c->body == NOTHING ? parts.x->src[0] : parts.x); break;
    case KEPT_PRODUCT: problem_output(p, parts.first_product); break;
    case READ_AGAIN:
        problem_output(p, ggml_scale(p->ctx, parts.x, 2));
        problem_output(p, ggml_scale(p->ctx, parts.first_product, 2));
        break;
    default: p->bits_only = parts.c->twist == BAD_TOKENS;
    }
}

static void add(unsigned flags, struct run c) {
    ADD_CASE(FUSED, flags, build_run, &c, "%s%s/%s-%s/m%d/k%d/n%d%s/", start_names[c.start], body_names[c.body],
             ggml_type_name(c.type), ggml_type_name(c.last_type), c.m, c.k, c.n, twist_names[c.twist]);
}

/* One width for each tile of tokens. */
static const int widths[] = {1, 13, 29, 50, 131};

static void add_plain_runs(void) {
    static const enum ggml_type types[] = {GGML_TYPE_F16,  GGML_TYPE_BF16, GGML_TYPE_Q4_0, GGML_TYPE_Q5_0,
                                           GGML_TYPE_Q8_0, GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K};
    const enum ggml_type q4 = GGML_TYPE_Q4_K;
    for (int64_t i = 0; i < COUNT(widths); i++) {
        const int n = widths[i];
        for (enum body body = PRODUCT; body <= REGLU; body++) {
            const enum ggml_type type = types[(body + i) % COUNT(types)];
            add(SMALL, (struct run){(body + i) % 3, body, type, type, 70, 768, n, PLAIN});
        }
        for (int64_t j = 0; j < COUNT(types); j++) {
            add(SMALL, (struct run){GAINED, SWIGLU, types[j], types[j], 73, 256, n, PLAIN});
            add(SMALL,
                (struct run){GAINED, THREE_BIASED, types[(j + 1 + i) % COUNT(types)], types[j], 132, 256, n, PLAIN});
        }
        add(SMALL, (struct run){GAINED, SWIGLU, q4, GGML_TYPE_Q6_K, 40, 256, n, PLAIN});
        add(SMALL, (struct run){GAINED, RESIDUAL, GGML_TYPE_F32, GGML_TYPE_F32, 40, 256, n, PLAIN});
        add(SMALL, (struct run){GAINED, THREE, GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, 24, 96 << i, n, PLAIN});
        add(SMALL, (struct run){GAINED, PRODUCT, GGML_TYPE_F16, GGML_TYPE_F16, 5, i % 2 ? 8200 : 4096, n, PLAIN});
        add(SMALL, (struct run){GAINED, NOTHING, q4, q4, 0, i % 2 ? 127 : 8200 >> i, n, PLAIN});
        add(SMALL, (struct run){i % 3 ? GAINED : NORMED, SUM, q4, q4, 0, i % 2 ? 127 : 16400 >> i, n, PLAIN});
    }
}

/* Each type's products share a launch with their own kind and with another, as in a mixed file. */
static void add_mixed_runs(unsigned flags, int n) {
    const int count = weight_type_count();
    for (int i = 0; i < count; i++) {
        const enum ggml_type type = weight_type(i);
        const enum ggml_type other = weight_type((i + n) % count);
        add(flags, (struct run){GAINED, THREE_BIASED, type, other, 68, 256, n, PLAIN});
        add(flags, (struct run){GAINED, SWIGLU, type, type, 73, 256, n, PLAIN});
        add(LARGE, (struct run){GAINED, SWIGLU, type, other, 73, 256, n, PLAIN});
    }
}

static void add_twisted_runs(int n) {
    static const struct {
        enum start start;
        enum body body;
        enum twist twist;
    } runs[] = {{GAINED, NOTHING, OVER_INPUT},     {GAINED, NOTHING, OFFSET_INPUT},
                {GAINED, NOTHING, KEPT_INPUT},     {GAINED, PRODUCT, OVER_INPUT},
                {NORMED, PRODUCT, OFFSET_INPUT},   {GIVEN, RESIDUAL, OVER_INPUT},
                {GIVEN, BIASED, OFFSET_INPUT},     {GIVEN, SWIGLU, OVER_INPUT},
                {GAINED, SWIGLU, OFFSET_INPUT},    {GAINED, THREE, OVER_INPUT},
                {GIVEN, RESIDUAL, OVER_ADDEND},    {GAINED, THREE_BIASED, OVER_ADDEND},
                {GIVEN, BIASED, OVER_WEIGHTS},     {GAINED, SWIGLU, OVER_WEIGHTS},
                {GAINED, THREE, OVER_WEIGHTS},     {GIVEN, THREE_BIASED, FIRST_OVER_INPUT},
                {GAINED, THREE, FIRST_OVER_INPUT}, {GAINED, THREE, KEPT_INPUT},
                {GAINED, SWIGLU, KEPT_INPUT},      {GIVEN, RESIDUAL, KEPT_PRODUCT},
                {GAINED, SWIGLU, KEPT_PRODUCT},    {GAINED, RESIDUAL, READ_AGAIN},
                {GAINED, GEGLU, READ_AGAIN},       {GAINED, SWIGLU, UP_FIRST},
                {GIVEN, PRODUCT, NEW_WEIGHTS},     {GAINED, SWIGLU, NEW_WEIGHTS},
                {GAINED, SWIGLU, BAD_TOKENS},      {GAINED, THREE_BIASED, BAD_TOKENS},
                {GAINED, SUM, OVER_INPUT},         {GAINED, SUM, OFFSET_INPUT},
                {GAINED, SUM, OVER_ADDEND},        {GAINED, SUM, KEPT_INPUT},
                {GAINED, SUM, BAD_TOKENS}};
    for (int64_t i = 0; i < COUNT(runs); i++) {
        add(SMALL,
            (struct run){runs[i].start, runs[i].body, GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, 136, 512, n, runs[i].twist});
    }
}

/* The four launches with weights in a layer of the 8B Q4_K_M shape. */
static void add_model_runs(unsigned flags, int n) {
    const enum ggml_type q4 = GGML_TYPE_Q4_K;
    const enum ggml_type q6 = GGML_TYPE_Q6_K;
    add(flags, (struct run){GAINED, THREE, q4, q6, 4096, 4096, n, PLAIN});
    add(flags, (struct run){GIVEN, RESIDUAL, q4, q4, 4096, 4096, n, PLAIN});
    add(flags, (struct run){GAINED, SWIGLU, q4, q4, 14336, 4096, n, PLAIN});
    add(flags, (struct run){GIVEN, RESIDUAL, q6, q6, 4096, 14336, n, PLAIN});
}

/* For one token, these types take up to 20 K blocks in a pass, and convert up to 32 themselves. */
static void add_ternary_runs(enum ggml_type type) {
    static const int k_blocks[] = {17, 20, 21, 32, 33};
    for (int64_t i = 0; i < COUNT(k_blocks); i++) {
        add(SMALL, (struct run){GAINED, i % 2 ? SWIGLU : THREE, type, type, 68, 256 * k_blocks[i], 1, PLAIN});
    }
    add(LARGE, (struct run){GAINED, SWIGLU, type, type, 17408, 5120, 1, PLAIN});
    add(LARGE, (struct run){GIVEN, RESIDUAL, type, type, 5120, 17408, 1, PLAIN});
}

void add_fusion_cases(void) {
    static const int timed_widths[] = {1, 5, 16, 32, 512};
    add_plain_runs();
    add_mixed_runs(SMALL, 2);
    add_mixed_runs(LARGE, 37);
    add_ternary_runs(TYPE_PQ2_0);
    add_ternary_runs(TYPE_PTQ1_0);
    add_twisted_runs(1);
    add_twisted_runs(5);
    add_twisted_runs(70);
    add_model_runs(LARGE, 1);
    add_model_runs(LARGE, 5);
    add_model_runs(LARGE, 32);
    for (int64_t i = 0; i < COUNT(timed_widths); i++) {
        add_model_runs(PERF, timed_widths[i]);
    }
}
