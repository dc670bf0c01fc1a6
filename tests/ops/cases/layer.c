/* Whole transformer layers, their nodes in a host's order. ggml's allocators then overlap results with dead
 * operands as they do in a model, and the plugin reorders and fuses as it does there. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#include <math.h>

enum { HEAD_SIZE = 64, HEADS = 4, KV_HEADS = 2, WIDTH = HEAD_SIZE * HEADS, KV_WIDTH = HEAD_SIZE * KV_HEADS };
enum { HIDDEN = 256, VOCABULARY = 100, HISTORY = 90, CELLS = 256 };

#define STYLES(X)                                                                                                      \
    X(LLAMA, "llama")                                                                                                  \
    X(QWEN2, "qwen2")     /* biases on the projections */                                                              \
    X(QWEN3, "qwen3")     /* a norm on each head */                                                                    \
    X(ENCODER, "encoder") /* gathered position embeddings, no cache, and attention as separate nodes */                \
    X(GEMMA, "gemma")     /* Qwen 3, with scaled queries and a norm before each residual */
enum style { STYLES(ENUM_ITEM) };
static const char *const style_names[] = {STYLES(NAME_ITEM)};

struct model {
    enum style style;
    enum ggml_type type, cache_type;
    int layers, n;
};

struct batch {
    struct problem *p;
    const struct model *c;
    tensor *positions, *mask;
};

/* Small enough that scores stay moderate, as in a trained model. */
static void shape_gain(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = 0.3F + draft->values[i] / 16;
    }
}

static void shape_causal(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = i <= HISTORY + draft->row ? 0 : -INFINITY;
    }
}

static tensor *normed(const struct batch *b, tensor *x) {
    tensor *gain = problem_input(b->p, GGML_TYPE_F32, x->ne[0], 1, 1, 1);
    fill(b->p, gain, shape_gain, NULL);
    return ggml_mul(b->p->ctx, ggml_rms_norm(b->p->ctx, x, 1e-6F), gain);
}

static tensor *project(const struct batch *b, tensor *x, int64_t rows) {
    return ggml_mul_mat(b->p->ctx, random_weights(b->p, b->c->type, x->ne[0], rows), x);
}

static tensor *heads_of(const struct batch *b, tensor *x, int64_t heads, bool rotated) {
    struct ggml_context *ctx = b->p->ctx;
    const enum style style = b->c->style;
    tensor *y = project(b, x, HEAD_SIZE * heads);
    if (style == QWEN2) {
        y = ggml_add(ctx, y, random_input(b->p, GGML_TYPE_F32, y->ne[0], 1, 1, 1));
    }
    y = ggml_reshape_3d(ctx, y, HEAD_SIZE, heads, b->c->n);
    if (rotated && style != ENCODER) {
        y = ggml_rope(ctx, style == QWEN3 || style == GEMMA ? normed(b, y) : y, b->positions, HEAD_SIZE,
                      style == LLAMA ? GGML_ROPE_TYPE_NORMAL : GGML_ROPE_TYPE_NEOX);
    }
    return problem_expand(b->p, style == GEMMA && heads == HEADS ? ggml_scale(ctx, y, 0.7F) : y);
}

/* Writes the batch's rows to a new cache, and returns the whole cache by heads. */
static tensor *cached(const struct batch *b, tensor *rows) {
    struct ggml_context *ctx = b->p->ctx;
    const int64_t cells = CELLS;
    tensor *cache = random_input(b->p, b->c->cache_type, KV_WIDTH, cells, 1, 1);
    problem_expand(b->p, ggml_set_rows(ctx, cache, ggml_reshape_2d(ctx, rows, KV_WIDTH, b->c->n), b->positions));
    return ggml_permute(ctx, ggml_reshape_3d(ctx, cache, HEAD_SIZE, KV_HEADS, cells), 0, 2, 1, 3);
}

static tensor *attend(const struct batch *b, tensor *x) {
    struct ggml_context *ctx = b->p->ctx;
    const float scale = 1 / sqrtf(HEAD_SIZE);
    const bool encoder = b->c->style == ENCODER;
    tensor *q = ggml_permute(ctx, heads_of(b, x, encoder ? 1 : HEADS, true), 0, 2, 1, 3);
    tensor *v = heads_of(b, x, encoder ? 1 : KV_HEADS, false);
    tensor *k = heads_of(b, x, encoder ? 1 : KV_HEADS, true);
    if (encoder) {
        tensor *scores = ggml_mul_mat(ctx, ggml_permute(ctx, k, 0, 2, 1, 3), q);
        return ggml_mul_mat(ctx, ggml_cont(ctx, ggml_permute(ctx, v, 1, 2, 0, 3)),
                            ggml_soft_max_ext(ctx, scores, NULL, scale, 0));
    }
    k = cached(b, k);
    v = cached(b, v);
    return ggml_reshape_2d(ctx, ggml_flash_attn_ext(ctx, q, k, v, b->mask, scale, 0, 0), WIDTH, b->c->n);
}

static tensor *with_residual(const struct batch *b, tensor *y, tensor *x) {
    return ggml_add(b->p->ctx, b->c->style == GEMMA ? normed(b, y) : y, x);
}

static tensor *layer(const struct batch *b, tensor *x) {
    struct ggml_context *ctx = b->p->ctx;
    x = with_residual(b, project(b, attend(b, normed(b, x)), WIDTH), x);
    tensor *y = normed(b, x);
    tensor *gate = project(b, y, HIDDEN);
    tensor *up = project(b, y, HIDDEN);
    return with_residual(b, project(b, ggml_swiglu_split(ctx, gate, up), WIDTH), x);
}

static void build_model(struct problem *p, const void *params) {
    const struct model *c = params;
    struct batch b = {p, c, positions_from(p, HISTORY, c->n), NULL};
    tensor *table = random_weights(p, c->type, WIDTH, VOCABULARY);
    tensor *x = ggml_get_rows(p->ctx, table, random_indices(p, GGML_TYPE_I32, VOCABULARY, c->n, 1, 1));
    if (c->style == ENCODER) {
        table = random_weights(p, GGML_TYPE_F32, WIDTH, HISTORY + c->n);
        x = ggml_add(p->ctx, x, ggml_get_rows(p->ctx, table, b.positions));
    } else {
        b.mask = problem_input(p, GGML_TYPE_F16, CELLS, c->n, 1, 1);
        fill_whole(p, b.mask, shape_causal, NULL);
    }
    for (int i = 0; i < c->layers; i++) {
        x = layer(&b, x);
    }
    problem_output(p, project(&b, normed(&b, x), VOCABULARY));
}

static void add(unsigned flags, struct model c) {
    ADD_CASE(FUSED, flags, build_model, &c, "model/%s/%s/cache-%s/layers%d/n%d/", style_names[c.style],
             ggml_type_name(c.type), ggml_type_name(c.cache_type), c.layers, c.n);
}

void add_layer_cases(void) {
    static const enum ggml_type types[] = {GGML_TYPE_Q4_K, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q5_0};
    static const int widths[] = {1, 5, 40};
    for (enum style style = LLAMA; style <= GEMMA; style++) {
        for (int64_t i = 0; i < COUNT(widths); i++) {
            add(SMALL, (struct model){style, types[style % COUNT(types)], GGML_TYPE_F16, 2, widths[i]});
        }
    }
    add(SMALL, (struct model){LLAMA, GGML_TYPE_Q6_K, GGML_TYPE_Q8_0, 2, 5});
    add(LARGE, (struct model){QWEN3, GGML_TYPE_Q4_K, GGML_TYPE_F16, 8, 150});
    add(LARGE, (struct model){ENCODER, GGML_TYPE_F16, GGML_TYPE_F16, 12, 306});
}
