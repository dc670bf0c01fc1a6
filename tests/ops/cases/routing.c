/* A layer of experts and its two ends, as llama.cpp builds them, and runs like them that must stay apart. */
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
    GROUPED = 512,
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
static const struct router grouped = {"grouped", SIGMOID | PREFERENCES | GROUPED | NORMALISED | CLAMPED | SCALED};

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

/* Keeps three of eight groups of experts, by the sum of the two highest in each. */
static tensor *keep_groups(struct problem *p, const struct routing *c, tensor *ranked) {
    enum { GROUPS = 8, USED_GROUPS = 3 };
    struct ggml_context *ctx = p->ctx;
    tensor *groups = ggml_reshape_3d(ctx, ranked, c->size / GROUPS, GROUPS, c->tokens);
    const int summed = c->twist == WHOLE_ORDER ? c->size / GROUPS : 2;
    tensor *best = ggml_get_rows(ctx, ggml_reshape_4d(ctx, groups, 1, c->size / GROUPS, GROUPS, c->tokens),
                                 ggml_argsort_top_k(ctx, groups, summed));
    tensor *sums = ggml_sum_rows(ctx, ggml_reshape_3d(ctx, best, summed, GROUPS, c->tokens));
    tensor *kept = ggml_argsort_top_k(ctx, ggml_reshape_2d(ctx, sums, GROUPS, c->tokens), USED_GROUPS);
    tensor *masked = ggml_set_rows(ctx, ggml_fill(ctx, groups, -INFINITY), ggml_get_rows(ctx, groups, kept), kept);
    return ggml_reshape_2d(ctx, masked, c->size, c->tokens);
}

struct choice {
    tensor *scores, *by_expert, *order, *ids, *weights;
};

static struct choice route(struct problem *p, const struct routing *c, tensor *logits) {
    const int features = c->router->features;
    struct ggml_context *ctx = p->ctx;
    tensor *scores = logits;
    scores = features & OFFSETS ? ggml_add(ctx, scores, random_input(p, GGML_TYPE_F32, c->size, 1, 1, 1)) : scores;
    scores = features & SOFTMAX ? ggml_soft_max(ctx, scores) : features & SIGMOID ? ggml_sigmoid(ctx, scores) : scores;
    tensor *ranked =
        features & PREFERENCES ? ggml_add(ctx, scores, random_input(p, GGML_TYPE_F32, c->size, 1, 1, 1)) : scores;
    ranked = features & GROUPED ? keep_groups(p, c, ranked) : ranked;
    tensor *order = features & TOP_K
                        ? ggml_top_k(ctx, ranked, c->used)
                        : ggml_argsort(ctx, ranked, c->twist == ASCENDING ? GGML_SORT_ORDER_ASC : GGML_SORT_ORDER_DESC);
    tensor *ids = features & TOP_K ? order : slice(p, order, 0, 0, c->used);
    tensor *by_expert = ggml_reshape_3d(ctx, scores, 1, c->size, c->tokens);
    return (struct choice){scores, by_expert, order, ids, weigh(p, c, ggml_get_rows(ctx, by_expert, ids))};
}

static void build_route(struct problem *p, const void *params) {
    const struct routing *c = params;
    tensor *logits = c->length ? project(p, c) : operand(p, c, c->size, c->tokens, 1);
    const struct choice made = route(p, c, logits);
    p->bits_only = c->twist == EDGES;
    problem_output(p, c->twist == OVER_INPUT ? overlay(made.weights, logits->view_src, logits->nb[1]) : made.weights);
    problem_output(p, ggml_cont(p->ctx, c->twist == WHOLE_ORDER ? made.order : made.ids));
    if (!c->length) {
        keep_or_read(p, c, c->twist == KEPT ? made.scores : made.by_expert);
    }
}

#define BLOCK_TWISTS(X)                                                                                                \
    X(USUAL, "")                                                                                                       \
    X(OUTLIERS, "/outliers")         /* in the gain and the biases, which refine K blocks */                           \
    X(CLOSE_LOGITS, "/close-logits") /* which differ, though their softmax does not */                                 \
    X(BAD_TOKEN, "/bad-token")       /* one is not finite */                                                           \
    X(ALL_READ, "/all-read")         /* later nodes read the ids and the normed rows */                                \
    X(HIDDEN_KEPT, "/hidden-kept")   /* and these three may not be fused */                                            \
    X(LOGITS_READ, "/logits-read")                                                                                     \
    X(OVER_GATE, "/over-gate") /* the outputs lie over the gate's weights */
enum block_twist { BLOCK_TWISTS(ENUM_ITEM) };
static const char *const block_twist_names[] = {BLOCK_TWISTS(NAME_ITEM)};

/* A whole layer of experts. With gpt-oss's router it has that model's residual, biases and unit. */
struct block {
    struct routing routing;
    enum ggml_type up_type, down_type;
    int hidden, shared_hidden;
    enum block_twist twist;
};

static void shape_outliers(const struct draft *draft, const void *arg) {
    for (int64_t i = draft->row; *(const enum block_twist *)arg == OUTLIERS && i < draft->length; i += 400) {
        draft->values[i] *= 1000;
    }
}

static tensor *vectors(struct problem *p, const struct block *c, int64_t length, int64_t count) {
    tensor *leaf = problem_input(p, GGML_TYPE_F32, length, count, 1, 1);
    fill(p, leaf, shape_outliers, &c->twist);
    return leaf;
}

static tensor *multiply(struct problem *p, const struct block *c, enum ggml_type type, int rows, tensor *x,
                        tensor *ids) {
    const int64_t ne[4] = {x->ne[0], rows, ids ? c->routing.size : 1, 1};
    tensor *weights = formed_weights(p, type, ne, FORM_DENSE, SCALES_SANE);
    return problem_expand(p, ids ? ggml_mul_mat_id(p->ctx, weights, x, ids) : ggml_mul_mat(p->ctx, weights, x));
}

/* Without ids it is the shared expert. */
static tensor *run_expert(struct problem *p, const struct block *c, tensor *x, tensor *ids) {
    const bool has_biases = ids && c->routing.router->features & OFFSETS;
    tensor *parts[2];
    for (int i = 0; i < 2; i++) {
        parts[i] = multiply(p, c, c->up_type, ids ? c->hidden : c->shared_hidden, x, ids);
    }
    tensor *gate_weights = parts[0]->src[0];
    for (int i = 0; i < 2 && has_biases; i++) {
        parts[i] = ggml_add_id(p->ctx, parts[i], vectors(p, c, c->hidden, c->routing.size), ids);
    }
    tensor *hidden = has_biases ? ggml_swiglu_oai(p->ctx, parts[0], parts[1], 1.702F, 70.0F)
                                : ggml_swiglu_split(p->ctx, parts[1], parts[0]);
    if (c->twist == HIDDEN_KEPT) {
        problem_output(p, hidden);
    }
    tensor *outputs = multiply(p, c, ids ? c->down_type : c->up_type, c->routing.length, hidden, ids);
    return c->twist == OVER_GATE ? overlay(outputs, gate_weights, 0) : outputs;
}

static void build_block(struct problem *p, const void *params) {
    const struct block *c = params;
    const struct routing *r = &c->routing;
    tensor *x = random_input(p, GGML_TYPE_F32, r->length, r->tokens, 1, 1);
    if (c->twist == BAD_TOKEN) {
        *(float *)host_data(p, x) = INFINITY;
    }
    if (r->router->features & OFFSETS) { /* the residual takes the place of a term */
        x = problem_output(
            p, overlay(ggml_add(p->ctx, x, random_input(p, GGML_TYPE_F32, r->length, r->tokens, 1, 1)), x, 0));
    }
    tensor *normed = ggml_mul(p->ctx, ggml_rms_norm(p->ctx, x, 1e-6F), vectors(p, c, r->length, 1));
    tensor *matrix = random_weights(p, GGML_TYPE_F32, r->length, r->size);
    for (int64_t i = 0; c->twist == CLOSE_LOGITS && i < ggml_nelements(matrix); i++) {
        ((float *)host_data(p, matrix))[i] *= 0x1p-40F;
    }
    tensor *logits = ggml_mul_mat(p->ctx, matrix, normed);
    const struct choice made = route(p, r, logits);
    p->bits_only = c->twist == BAD_TOKEN;
    problem_output(p, made.weights);
    problem_output(p, run_expert(p, c, ggml_reshape_3d(p->ctx, normed, r->length, 1, r->tokens), made.ids));
    if (c->shared_hidden) {
        problem_output(p, run_expert(p, c, normed, NULL));
    }
    if (c->twist == ALL_READ) {
        problem_output(p, ggml_cont(p->ctx, made.ids));
    }
    if (c->twist == ALL_READ || c->twist == LOGITS_READ) {
        problem_output(p, ggml_scale(p->ctx, c->twist == ALL_READ ? normed : logits, 2));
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

static void add_block(unsigned flags, struct block c) {
    const struct routing *r = &c.routing;
    ADD_CASE(FUSED, flags, build_block, &c, "expert-block/%s/%s-%s/l%d/h%d+%d/e%d/k%d/n%d%s/", r->router->name,
             ggml_type_name(c.up_type), ggml_type_name(c.down_type), r->length, c.hidden, c.shared_hidden, r->size,
             r->used, r->tokens, block_twist_names[c.twist]);
}

static void add_block_cases(void) {
    const struct router *qwen = routers;
    const struct router *deepseek = routers + 1;
    const struct router *gpt_oss = routers + 2;
    const enum ggml_type q4 = GGML_TYPE_Q4_K;
    const enum ggml_type q8 = GGML_TYPE_Q8_0;
    const enum ggml_type fp4 = GGML_TYPE_MXFP4;
    for (int n = 1; n <= 9; n += n == 5 ? 3 : n == 8 ? 1 : 4) {
        add_block(SMALL, (struct block){{qwen, 6, 4, n, PLAIN, 256}, q4, GGML_TYPE_Q6_K, 256, 0, USUAL});
        add_block(SMALL, (struct block){{deepseek, 8, 3, n, PLAIN, 512}, q4, GGML_TYPE_Q5_0, 128, 256, OUTLIERS});
        add_block(SMALL, (struct block){{gpt_oss, 5, 2, n, PLAIN, 320}, fp4, fp4, 320, 0, OUTLIERS});
        if (n <= 8) { /* the models' rows, with fewer experts */
            add_block(LARGE, (struct block){{qwen, 24, 8, n, PLAIN, 2048}, q4, q4, 768, 0, USUAL});
            add_block(LARGE, (struct block){{deepseek, 12, 6, n, PLAIN, 2048}, q4, q8, 1408, 2816, USUAL});
            add_block(LARGE, (struct block){{gpt_oss, 6, 4, n, PLAIN, 2880}, fp4, fp4, 2880, 0, OUTLIERS});
        }
    }
    for (enum block_twist twist = BAD_TOKEN; twist <= OVER_GATE; twist++) {
        add_block(SMALL, (struct block){{deepseek, 4, 2, 3, PLAIN, 128}, q8, q8, 64, 192, twist});
    }
    for (enum block_twist twist = CLOSE_LOGITS; twist <= BAD_TOKEN; twist++) {
        add_block(SMALL, (struct block){{qwen, 40, 3, 2, PLAIN, 64}, q8, q8, 64, 64, twist});
    }
    add_block(SMALL, (struct block){{qwen, 200, 10, 1, PLAIN, 64}, q8, q8, 64, 64, USUAL});
    add_block(SMALL, (struct block){{&grouped, 160, 6, 2, PLAIN, 64}, q8, q8, 64, 64, USUAL});
    add_block(SMALL, (struct block){{routers + 3, 300, 12, 8, PLAIN, 64}, GGML_TYPE_Q4_0, q8, 64, 64, USUAL});
    add_block(SMALL, (struct block){{routers + 4, 3, 2, 2, PLAIN, 2304}, GGML_TYPE_Q5_K, GGML_TYPE_Q4_0, 64, 0, USUAL});
}

void add_routing_cases(void) {
    add_block_cases();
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
    add(SMALL, (struct routing){&grouped, 256, 8, 33, PLAIN, 0});
    add(SMALL, (struct routing){&grouped, 16, 8, 1, PLAIN, 0}); /* more are used than the groups have */
    for (enum twist twist = EDGES; twist <= WHOLE_ORDER; twist++) {
        add(SMALL, (struct routing){&grouped, 72, 6, 9, twist, 0});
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
