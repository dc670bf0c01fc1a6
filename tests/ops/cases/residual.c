/* The end of a layer's branch, with the norm and the product that read it next, which the plugin may launch as one. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#include <math.h>

/* Bits that choose the nodes before the sum and after it. */
enum { GATHERED = 1, NORMED = 2, GAINED = 4, SCALED = 8 };

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(OVER_BRANCH, "/over-branch")                                                                                     \
    X(OVER_STREAM, "/over-stream")                                                                                     \
    X(ASKEW, "/over-stream-askew")                                                                                     \
    X(OVER_NEXT_GAIN, "/over-next-gain")                                                                               \
    X(NORM_KEPT, "/norm-kept")                                                                                         \
    X(NORM_OVER_STREAM, "/norm-over-stream")                                                                           \
    X(NORM_ASKEW, "/norm-over-stream-askew")                                                                           \
    X(BRANCH_KEPT, "/branch-kept")                                                                                     \
    X(SUM_KEPT, "/sum-kept")                                                                                           \
    X(OTHER_ROWS, "/other-rows")                                                                                       \
    X(BAD_ROW, "/bad-row")                                                                                             \
    X(BAD_TOKENS, "/bad-tokens")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct residual {
    int nodes;
    enum ggml_type type;
    int k, n;
    enum twist twist;
};

enum { SPARE_ROWS = 3, PRODUCT_ROWS = 24 };

static void shape_branch(const struct draft *draft, const void *arg) {
    if (((const struct residual *)arg)->twist == BAD_TOKENS && draft->row % 2) {
        scale_draft(draft, draft->row % 4 == 1 ? 0 : INFINITY);
    }
}

static tensor *row_numbers(struct problem *p, const struct residual *c) {
    tensor *rows = random_indices(p, GGML_TYPE_I32, c->n + SPARE_ROWS, c->n, 1, 1);
    if (c->twist == BAD_ROW) {
        ((int32_t *)slot_of(p, rows)->initial)[c->n / 2] = c->n % 2 ? c->n + SPARE_ROWS : -1;
    }
    return rows;
}

static tensor *taken(struct problem *p, const struct residual *c, tensor *leaf, tensor *rows) {
    return rows ? ggml_get_rows(p->ctx, leaf, rows) : slice(p, leaf, 1, 0, c->n);
}

static void build_residual(struct problem *p, const void *params) {
    const struct residual *c = params;
    struct ggml_context *ctx = p->ctx;
    tensor *branch = problem_input(p, GGML_TYPE_F32, c->k, c->n + SPARE_ROWS, 1, 1);
    fill(p, branch, shape_branch, c);
    tensor *stream = random_input(p, GGML_TYPE_F32, c->k, c->n + SPARE_ROWS, 1, 1);
    tensor *next_gain = random_input(p, GGML_TYPE_F32, c->k, c->n, 1, 1);
    tensor *rows = c->nodes & GATHERED ? row_numbers(p, c) : NULL;
    tensor *x = taken(p, c, branch, rows);
    x = c->nodes & NORMED ? ggml_rms_norm(ctx, x, 1e-6F) : x;
    x = c->nodes & GAINED ? ggml_mul(ctx, x, random_input(p, GGML_TYPE_F32, c->k, 1, 1, 1)) : x;
    tensor *sum = ggml_add(ctx, x, taken(p, c, stream, c->twist == OTHER_ROWS ? row_numbers(p, c) : rows));
    tensor *y = c->nodes & SCALED ? ggml_mul(ctx, sum, random_input(p, GGML_TYPE_F32, 1, 1, 1, 1)) : sum;
    tensor *normed = ggml_mul(ctx, ggml_rms_norm(ctx, y, 1e-5F), slice(p, next_gain, 1, 0, 1));
    switch (c->twist) {
    case OVER_BRANCH: overlay(y, branch, 0); break;
    case OVER_STREAM: overlay(y, stream, 0); break;
    case ASKEW: overlay(y, stream, stream->nb[1]); break;
    case OVER_NEXT_GAIN: overlay(y, next_gain, 0); break;
    case NORM_OVER_STREAM: overlay(normed, stream, 0); break;
    case NORM_ASKEW: overlay(normed, stream, stream->nb[1]); break;
    default: break;
    }
    problem_output(p, ggml_mul_mat(ctx, random_weights(p, c->type, c->k, PRODUCT_ROWS), normed));
    problem_output(p, y);
    if (c->twist >= NORM_KEPT && c->twist <= SUM_KEPT) {
        problem_output(p, c->twist == BRANCH_KEPT ? x : c->twist == SUM_KEPT ? sum : normed);
    }
    p->bad_ids = c->twist == BAD_ROW;
    p->bits_only = c->twist == BAD_ROW || c->twist == BAD_TOKENS;
}

static void add(struct residual c) {
    ADD_CASE(FUSED, SMALL, build_residual, &c, "residual/%s%s%sadd%s/%s/k%d/n%d%s/",
             c.nodes & GATHERED ? "gather-" : "", c.nodes & NORMED ? "norm-" : "", c.nodes & GAINED ? "gain-" : "",
             c.nodes & SCALED ? "-scale" : "", ggml_type_name(c.type), c.k, c.n, twist_names[c.twist]);
}

void add_residual_cases(void) {
    static const int chains[] = {NORMED, NORMED | GAINED, NORMED | GAINED | SCALED, GATHERED,
                                 GATHERED | NORMED | GAINED};
    static const int widths[] = {1, 6, 40};
    static const struct {
        enum ggml_type type;
        int k;
    } weights[] = {{GGML_TYPE_Q4_K, 3840},
                   {GGML_TYPE_Q8_0, 2880},
                   {GGML_TYPE_F16, 8192},
                   {GGML_TYPE_F16, 104},
                   {GGML_TYPE_Q6_K, 8448}};
    for (int64_t i = 0; i < COUNT(widths); i++) {
        const int n = widths[i];
        for (int64_t j = 0; j < COUNT(chains); j++) {
            const int64_t which = (i + j) % COUNT(weights);
            add((struct residual){chains[j], weights[which].type, weights[which].k, n, PLAIN});
        }
        for (enum twist twist = OVER_BRANCH; twist <= BAD_TOKENS; twist++) {
            if (twist != OTHER_ROWS && twist != BAD_ROW) {
                add((struct residual){NORMED | GAINED | SCALED, GGML_TYPE_Q8_0, 2592, n, twist});
            }
            add((struct residual){n == 6 ? GATHERED : GATHERED | NORMED, GGML_TYPE_Q8_0, 288, n, twist});
        }
    }
}
