/* The two ends of a layer of experts, as llama.cpp builds them, and runs like them that must stay apart. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#include <math.h>

enum feature {
    OFFSETS = 1,
    SOFTMAX = 2,
    SIGMOID = 4,
    PREFERENCES = 8,
    TOP_K = 16,
    SOFTENED = 32,
    NORMALISED = 64,
    CLAMPED = 128,
    SCALED = 256,
};

static const struct router {
    const char *name;
    int features;
} routers[] = {
    {"qwen", SOFTMAX | NORMALISED | CLAMPED},
    {"deepseek", SIGMOID | PREFERENCES | NORMALISED | CLAMPED | SCALED},
    {"gpt-oss", OFFSETS | SOFTENED},
    {"bare", 0},
    {"all", OFFSETS | SOFTMAX | PREFERENCES | TOP_K | SOFTENED | NORMALISED | SCALED},
};

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(EDGES, "/edges")                                                                                                 \
    X(OVER_INPUT, "/over-input") /* the result lies at an offset in the logits or experts' outputs */                  \
    X(KEPT, "/kept")             /* a node on the way is an output */                                                  \
    X(READ_AGAIN, "/read-again") /* or a later node reads it */                                                        \
    X(TIES, "/ties")                                                                                                   \
    X(WHOLE_ORDER, "/whole-order")                                                                                     \
    X(ASCENDING, "/ascending")                                                                                         \
    X(OVER_WEIGHTS, "/over-weights")                                                                                   \
    X(OVER_ADDEND, "/over-addend")                                                                                     \
    X(NO_ADDEND, "/no-addend")                                                                                         \
    X(OUT_OF_ORDER, "/out-of-order")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct routing {
    const struct router *router; /* NULL for the sum of the experts' outputs */
    int size;                    /* experts to choose from, or the length of their outputs */
    int used, tokens;
    enum twist twist;
    int length; /* above 0, the logits are the product of rows this long, behind a norm */
};

static void shape_values(const struct draft *draft, const void *arg) {
    const enum twist twist = ((const struct routing *)arg)->twist;
    if (twist == EDGES && draft->row % 3) {
        (draft->row % 3 == 1 ? shape_edges : shape_edges_and_nan)(draft, NULL);
    }
    for (int64_t i = 0; i < draft->length; i++) { /* the first row's sigmoids add up to less than the clamp */
        const float x = draft->values[i];
        draft->values[i] = twist == TIES ? truncf(x) : twist == EDGES && draft->row == 0 ? x - 20 : x;
    }
}

/* The start of a leaf that has room for a result to lie at an offset in it. */
static tensor *operand(struct problem *p, const struct routing *c, int64_t ne0, int64_t ne1, int64_t ne2) {
    const int64_t spare = (int64_t)c->size * c->tokens / (ne0 * ne1) + 1;
    tensor *leaf = problem_input(p, GGML_TYPE_F32, ne0, ne1, ne2 + spare, 1);
    fill(p, leaf, shape_values, c);
    return slice(p, leaf, 2, 0, ne2);
}

static void keep_or_read(struct problem *p, const struct routing *c, tensor *node) {
    if (c->twist == KEPT || c->twist == READ_AGAIN) {
        problem_output(p, c->twist == KEPT ? node : ggml_scale(p->ctx, ggml_cont(p->ctx, node), 2));
    }
}

static tensor *weigh(struct problem *p, const struct routing *c, tensor *weights) {
    const int features = c->router->features;
    weights = features & (SOFTENED | NORMALISED) ? ggml_reshape_2d(p->ctx, weights, c->used, c->tokens) : weights;
    weights = features & SOFTENED ? ggml_soft_max(p->ctx, weights) : weights;
    if (features & NORMALISED) {
        tensor *sum = ggml_sum_rows(p->ctx, weights);
        weights = ggml_div(p->ctx, weights, features & CLAMPED ? ggml_clamp(p->ctx, sum, 0x1p-14F, INFINITY) : sum);
    }
    return features & SCALED ? ggml_scale(p->ctx, ggml_reshape_3d(p->ctx, weights, 1, c->used, c->tokens), 2.5F)
                             : weights;
}

/* OVER_WEIGHTS puts each token's norm in the next one's operand. */
static tensor *project(struct problem *p, const struct routing *c) {
    tensor *x = operand(p, &(struct routing){NULL, c->length, 1, c->tokens, c->twist, 0}, c->length, c->tokens, 1);
    tensor *norm = ggml_rms_norm(p->ctx, x, 1e-6F);
    tensor *normed = ggml_mul(p->ctx, norm, random_input(p, GGML_TYPE_F32, c->length, 1, 1, 1));
    problem_output(p, c->twist == OVER_WEIGHTS ? overlay(normed, x->view_src, x->nb[1]) : normed);
    if (c->twist == KEPT) {
        problem_output(p, norm);
    }
    return ggml_mul_mat(p->ctx, random_weights(p, GGML_TYPE_F32, c->length, c->size), normed);
}

static void build_route(struct problem *p, const void *params) {
    const struct routing *c = params;
    const int features = c->router->features;
    struct ggml_context *ctx = p->ctx;
    tensor *logits = c->length ? project(p, c) : operand(p, c, c->size, c->tokens, 1);
    tensor *scores = logits;
    scores = features & OFFSETS ? ggml_add(ctx, scores, random_input(p, GGML_TYPE_F32, c->size, 1, 1, 1)) : scores;
    scores = features & SOFTMAX ? ggml_soft_max(ctx, scores) : features & SIGMOID ? ggml_sigmoid(ctx, scores) : scores;
    tensor *ranked =
        features & PREFERENCES ? ggml_add(ctx, scores, random_input(p, GGML_TYPE_F32, c->size, 1, 1, 1)) : scores;
    tensor *order = features & TOP_K
                        ? ggml_top_k(ctx, ranked, c->used)
                        : ggml_argsort(ctx, ranked, c->twist == ASCENDING ? GGML_SORT_ORDER_ASC : GGML_SORT_ORDER_DESC);
    tensor *ids = features & TOP_K ? order : slice(p, order, 0, 0, c->used);
    tensor *by_expert = ggml_reshape_3d(ctx, scores, 1, c->size, c->tokens);
    tensor *weights = weigh(p, c, ggml_get_rows(ctx, by_expert, ids));
    p->bits_only = c->twist == EDGES;
    problem_output(p, c->twist == OVER_INPUT ? overlay(weights, logits->view_src, logits->nb[1]) : weights);
    problem_output(p, ggml_cont(ctx, c->twist == WHOLE_ORDER ? order : ids));
    if (!c->length) {
        keep_or_read(p, c, c->twist == KEPT ? scores : by_expert);
    }
}

static void build_moe_combine(struct problem *p, const void *params) {
    const struct routing *c = params;
    tensor *outputs = operand(p, c, c->size, c->used, c->tokens);
    tensor *weights = operand(p, c, 1, c->used, c->tokens);
    tensor *addend = operand(p, c, c->size, c->tokens, 1);
    tensor *weighted = ggml_mul(p->ctx, outputs, weights);
    tensor *sum = NULL;
    tensor *expert = NULL;
    for (int i = 0; i < c->used; i++) {
        const size_t place = (size_t)(c->twist == OUT_OF_ORDER ? c->used - 1 - i : i);
        expert = ggml_view_2d(p->ctx, weighted, c->size, c->tokens, weighted->nb[2], place * weighted->nb[1]);
        sum = sum ? ggml_add(p->ctx, sum, expert) : expert;
    }
    if (c->twist != NO_ADDEND) {
        sum = c->used % 2 ? ggml_add(p->ctx, addend, sum) : ggml_add(p->ctx, sum, addend);
    }
    const tensor *under = c->twist == OVER_INPUT     ? outputs
                          : c->twist == OVER_WEIGHTS ? weights
                          : c->twist == OVER_ADDEND  ? addend
                                                     : NULL;
    if (under) {
        overlay(sum, under->view_src, c->twist == OVER_ADDEND ? 0 : sizeof(float));
    }
    p->bits_only = c->twist == EDGES;
    problem_output(p, sum);
    keep_or_read(p, c, c->twist == KEPT ? weighted : expert);
}

static void add(unsigned flags, struct routing c) {
    ADD_CASE(FUSED, flags, c.router ? build_route : build_moe_combine, &c, "%s%s/e%d/k%d/n%d%s/",
             c.router ? "route/" : "mix", c.router ? c.router->name : "", c.size, c.used, c.tokens,
             twist_names[c.twist]);
}

static void add_router(unsigned flags, struct routing c) {
    ADD_CASE(FUSED, flags, build_route, &c, "router/%s/l%d/e%d/k%d/n%d%s/", c.router->name, c.length, c.size, c.used,
             c.tokens, twist_names[c.twist]);
}

/* A block takes 8 experts, and 2,048 elements at a time. */
static void add_router_cases(void) {
    add_router(SMALL | PERF, (struct routing){routers, 128, 8, 1, PLAIN, 2048});
    add_router(SMALL, (struct routing){routers + 1, 70, 6, 8, PLAIN, 264});
    add_router(SMALL | PERF, (struct routing){routers + 2, 32, 4, 5, PLAIN, 2880});
    add_router(SMALL, (struct routing){routers + 4, 5, 4, 2, PLAIN, 4096});
    add_router(SMALL, (struct routing){routers, 512, 10, 3, EDGES, 64});
    add_router(SMALL, (struct routing){routers, 16, 2, 3, OVER_WEIGHTS, 64});
    add_router(SMALL, (struct routing){routers, 8, 2, 3, KEPT, 64});
    add_router(SMALL, (struct routing){routers, 8, 2, 9, PLAIN, 64});
}

void add_routing_cases(void) {
    add_router_cases();
    /* Experts, those used, and tokens. One block has up to 32 tokens, and beyond that 4. */
    static const int shapes[][3] = {{8, 2, 1}, {8, 8, 3}, {60, 1, 32}, {128, 8, 1}, {160, 32, 33}, {512, 10, 32}};
    for (const struct router *router = routers; router < routers + COUNT(routers); router++) {
        for (int64_t i = 0; i < COUNT(shapes); i++) {
            add(SMALL, (struct routing){router, shapes[i][0], shapes[i][1], shapes[i][2], PLAIN, 0});
        }
        add(SMALL, (struct routing){router, 70, 6, 9, EDGES, 0});
        add(SMALL, (struct routing){router, 70, 6, 9, TIES, 0});
    }
    for (enum twist twist = OVER_INPUT; twist <= ASCENDING; twist++) {
        add(SMALL, (struct routing){routers, 32, 4, 5, twist, 0});
    }
    add(SMALL, (struct routing){routers, 32, 4, 70, OVER_INPUT, 0});
    add(SMALL, (struct routing){routers, 513, 4, 2, PLAIN, 0});
    add(SMALL, (struct routing){routers, 64, 33, 2, PLAIN, 0});
    for (enum twist twist = PLAIN; twist <= OUT_OF_ORDER; twist++) {
        if (twist < TIES || twist > ASCENDING) {
            add(SMALL, (struct routing){NULL, 300, 4, 5, twist, 0});
        }
    }
    for (int used = 2; used <= 17; used += 5) {
        add(SMALL, (struct routing){NULL, 129, used, used % 2 ? 1 : 3, PLAIN, 0});
    }
    add(LARGE, (struct routing){routers, 16, 8, 65792, PLAIN, 0});
    add(LARGE, (struct routing){NULL, 2048, 8, 512, OVER_WEIGHTS, 0});
    for (int tokens = 1; tokens <= 512; tokens *= 512) {
        add(PERF, (struct routing){routers, 128, 8, tokens, PLAIN, 0});
        add(PERF, (struct routing){NULL, 2048, 8, tokens, PLAIN, 0});
    }
}
