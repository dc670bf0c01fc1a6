/* Whole routed layers, their nodes in a host's order: the router, the choice of experts, their weights, the
 * experts and the sum. A token alone goes through the same layer. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <string.h>

enum { WIDTH = 256 };
enum part { GATE, UP, DOWN, PARTS };

#define STYLES(X)                                                                                                      \
    X(QWEN3, "qwen3")     /* a softmax over all experts, and the chosen weights scaled to add up to 1 */               \
    X(GPT_OSS, "gpt-oss") /* a softmax over the chosen ones, biases, and a clamped unit */
enum style { STYLES(ENUM_ITEM) };
static const char *const style_names[] = {STYLES(NAME_ITEM)};

struct routed {
    enum style style;
    enum ggml_type type;
    int experts, used, hidden, n;
};

struct layer {
    struct problem *p;
    const struct routed *c;
    tensor *router, *weights[PARTS], *biases[PARTS];
};

static tensor *project(const struct layer *l, enum part part, tensor *x, tensor *ids) {
    tensor *y = ggml_mul_mat_id(l->p->ctx, l->weights[part], x, ids);
    return l->biases[part] ? ggml_add_id(l->p->ctx, y, l->biases[part], ids) : y;
}

/* One for each slot of each token. */
static tensor *shares_of(const struct layer *l, tensor *scores, tensor *ids) {
    struct ggml_context *ctx = l->p->ctx;
    const int64_t n = scores->ne[1];
    tensor *shares = ggml_get_rows(ctx, ggml_reshape_3d(ctx, scores, 1, l->c->experts, n), ids);
    shares = ggml_reshape_2d(ctx, shares, l->c->used, n);
    shares = l->c->style == GPT_OSS
                 ? ggml_soft_max(ctx, shares)
                 : ggml_div(ctx, shares, ggml_clamp(ctx, ggml_sum_rows(ctx, shares), 0x1p-14F, INFINITY));
    return ggml_reshape_3d(ctx, shares, 1, l->c->used, n);
}

static tensor *route(const struct layer *l, tensor *x) {
    struct ggml_context *ctx = l->p->ctx;
    const bool oss = l->c->style == GPT_OSS;
    const int64_t n = x->ne[1];
    tensor *scores = ggml_mul_mat(ctx, l->router, x);
    scores = oss ? scores : ggml_soft_max(ctx, scores);
    tensor *ids = ggml_argsort_top_k(ctx, scores, l->c->used);
    tensor *shares = shares_of(l, scores, ids);
    tensor *rows = ggml_reshape_3d(ctx, x, WIDTH, 1, n);
    tensor *gate = project(l, GATE, rows, ids);
    tensor *up = project(l, UP, rows, ids);
    tensor *hidden = oss ? ggml_swiglu_oai(ctx, gate, up, 1.702F, 7) : ggml_swiglu_split(ctx, gate, up);
    tensor *slots = ggml_mul(ctx, project(l, DOWN, hidden, ids), shares);
    tensor *sum = NULL;
    for (int i = 0; i < l->c->used; i++) {
        tensor *slot = ggml_view_2d(ctx, slots, WIDTH, n, slots->nb[2], i * slots->nb[1]);
        sum = sum ? ggml_add(ctx, sum, slot) : slot;
    }
    return ggml_add(ctx, sum, x);
}

static void build_routed(struct problem *p, const void *params) {
    const struct routed *c = params;
    struct layer l = {.p = p, .c = c, .router = random_weights(p, GGML_TYPE_F32, WIDTH, c->experts)};
    for (enum part part = GATE; part < PARTS; part++) {
        const int64_t ne[4] = {part == DOWN ? c->hidden : WIDTH, part == DOWN ? WIDTH : c->hidden, c->experts, 1};
        l.weights[part] = formed_weights(p, c->type, ne, FORM_DENSE, SCALES_SANE);
        l.biases[part] = c->style == GPT_OSS ? random_weights(p, GGML_TYPE_F32, ne[1], c->experts) : NULL;
    }
    tensor *x = random_input(p, GGML_TYPE_F32, WIDTH, c->n, 1, 1);
    tensor *y = problem_output(p, route(&l, x));
    for (int token = 0; token < c->n && c->n > 1 && p->purpose == FOR_TEST; token += c->n / 2) {
        tensor *alone = problem_input(p, GGML_TYPE_F32, WIDTH, 1, 1, 1);
        memcpy(host_data(p, alone), (char *)host_data(p, x) + token * x->nb[1], x->nb[1]);
        add_twin(p, CHECK_ALONE, route(&l, alone), slice(p, y, 1, token, 1), "token", token);
    }
}

static void add(unsigned flags, struct routed c) {
    ADD_CASE(FUSED, flags, build_routed, &c, "routed/%s/%s/e%d/u%d/h%d/n%d/", style_names[c.style],
             ggml_type_name(c.type), c.experts, c.used, c.hidden, c.n);
}

void add_routed_cases(void) {
    static const int widths[] = {1, 5, 41};
    for (int64_t i = 0; i < COUNT(widths); i++) {
        add(SMALL, (struct routed){QWEN3, GGML_TYPE_Q4_0, 128, 8, 32, widths[i]});
        add(SMALL, (struct routed){GPT_OSS, GGML_TYPE_MXFP4, 32, 4, 96, widths[i]});
    }
    add(LARGE, (struct routed){QWEN3, GGML_TYPE_Q4_K, 128, 8, 256, 101});
    add(LARGE, (struct routed){GPT_OSS, GGML_TYPE_BF16, 256, 4, 64, 129});
}
