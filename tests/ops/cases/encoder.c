/* The parts of image and audio encoders, their nodes in llama.cpp's order: the first convolution, LayerNorm, and a whole
 * layer. The timed ones have the true geometry. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

static tensor *vector(struct problem *p, int64_t length) {
    return random_input(p, GGML_TYPE_F32, length, 1, 1, 1);
}

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(EDGES, "/edges")                                                                                                 \
    X(OVER_INPUT, "/over-input")                                                                                       \
    X(OFFSET_INPUT, "/over-input-askew")                                                                               \
    X(OVER_GAIN, "/over-gain")                                                                                         \
    X(KEPT, "/kept")                                                                                                   \
    X(UNALIGNED, "/unaligned")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct layer_norm {
    int length, rows;
    bool adds;
    enum twist twist;
};

static void build_layer_norm(struct problem *p, const void *params) {
    const struct layer_norm *c = params;
    const int64_t elements = (int64_t)c->length * c->rows;
    tensor *input = problem_input(p, GGML_TYPE_F32, c->length, c->rows + 1, 1, 1);
    tensor *gains = random_input(p, GGML_TYPE_F32, c->twist == OVER_GAIN ? elements : c->length, 1, 1, 1);
    fill(p, input, c->twist == EDGES ? shape_edges : shape_varied_rows, NULL);
    tensor *x = ggml_view_2d(p->ctx, input, c->length, c->rows, input->nb[1], c->twist == UNALIGNED ? 4 : 0);
    if (c->adds) {
        x = ggml_add(p->ctx, random_input(p, GGML_TYPE_F32, c->length, c->rows, 1, 1), x);
    }
    tensor *norm = ggml_norm(p->ctx, x, 1e-6F);
    tensor *result = ggml_add(p->ctx, ggml_mul(p->ctx, norm, slice(p, gains, 0, 0, c->length)), vector(p, c->length));
    if (c->twist >= OVER_INPUT && c->twist <= OVER_GAIN) {
        overlay(result, c->twist == OVER_GAIN ? gains : input, c->twist == OFFSET_INPUT ? input->nb[1] : 0);
    }
    p->bits_only = c->twist == EDGES;
    problem_output(p, result);
    if (c->adds) {
        problem_output(p, x);
    }
    if (c->twist == KEPT) {
        problem_output(p, norm);
    }
}

static void add_layer_norm(unsigned flags, struct layer_norm c) {
    ADD_CASE(FUSED, flags, build_layer_norm, &c, "%slayer-norm/%dx%d%s/", c.adds ? "residual-" : "", c.length, c.rows,
             twist_names[c.twist]);
}

static void add_layer_norms(void) {
    /* A thread holds single elements of rows up to 512, and then runs of four, in two sizes. */
    static const int lengths[] = {4, 70, 384, 512, 516, 1152, 1280, 1284, 2048, 2052};
    for (int adds = 0; adds < 2; adds++) {
        for (int64_t i = 0; i < COUNT(lengths); i++) {
            add_layer_norm(SMALL, (struct layer_norm){lengths[i], 7, adds, PLAIN});
        }
        for (enum twist twist = EDGES; twist <= UNALIGNED; twist++) {
            add_layer_norm(SMALL, (struct layer_norm){768, 9, adds, twist});
        }
        add_layer_norm(LARGE | PERF, (struct layer_norm){1152, 4096, adds, PLAIN});
    }
}

/* A GPU gives a warp several rows if there are 1,024 of up to 256 elements. */
static void build_head_norms(struct problem *p, const void *params) {
    const int length = *(const int *)params;
    const int64_t ne[4] = {length, 5, 103, 2};
    tensor *x = formed_input(p, GGML_TYPE_F32, ne, FORM_PERMUTED, shape_varied_rows, NULL);
    problem_output(p, ggml_rms_norm(p->ctx, x, 1e-6F));
    tensor *scaled = ggml_mul(p->ctx, ggml_rms_norm(p->ctx, x, 1e-6F), vector(p, length));
    problem_output(p, ggml_add(p->ctx, scaled, formed_input(p, GGML_TYPE_F32, ne, FORM_DENSE, NULL, NULL)));
}

struct activated {
    enum ggml_unary_op function;
    enum ggml_type type;
    int n;
    enum twist twist;
};

static void build_activated(struct problem *p, const void *params) {
    enum { LENGTH = 544, ROWS = 72 };
    const struct activated *c = params;
    tensor *input = problem_input(p, GGML_TYPE_F32, LENGTH, c->n + 1, 1, 1);
    fill(p, input, c->twist == EDGES ? shape_varied_rows : NULL, NULL);
    tensor *x = ggml_view_2d(p->ctx, input, LENGTH, c->n, input->nb[1], c->twist == UNALIGNED ? 4 : 0);
    x = ggml_unary(p->ctx, x, c->function);
    tensor *result = ggml_mul_mat(p->ctx, random_weights(p, c->type, LENGTH, ROWS), x);
    result = c->n % 2 ? ggml_add(p->ctx, result, vector(p, ROWS)) : result;
    p->bits_only = true; /* what a GELU leaves is too sparse for the products' bound, and each op has its own cases */
    problem_output(p, c->twist == OVER_INPUT ? overlay(result, input, 0) : result);
    if (c->twist == KEPT) {
        problem_output(p, x);
    }
}

static void add_activated(void) {
    static const enum ggml_unary_op functions[] = {GGML_UNARY_OP_GELU, GGML_UNARY_OP_GELU_ERF,
                                                   GGML_UNARY_OP_GELU_QUICK};
    static const enum ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_Q8_0};
    static const enum twist twists[] = {PLAIN, EDGES, OVER_INPUT, KEPT, UNALIGNED};
    static const int widths[] = {131, 40, 3, 70};
    for (int64_t i = 0; i < COUNT(functions) * COUNT(types) * COUNT(twists); i++) {
        const struct activated c = {functions[i % COUNT(functions)], types[i % COUNT(types)], widths[i % COUNT(widths)],
                                    twists[i % COUNT(twists)]};
        ADD_CASE(FUSED, SMALL, build_activated, &c, "gelu-product/%s/%s/n%d%s/", ggml_unary_op_name(c.function),
                 ggml_type_name(c.type), c.n, twist_names[c.twist]);
    }
}

/* ggml_conv_2d's nodes: IM2COL, and a product whose second operand is the filters. */
struct patches {
    enum ggml_type type;
    int64_t filters[4], image[4];
    int stride[2], padding;
};

static tensor *multiply_windows(struct problem *p, const struct patches *c, tensor *filters, tensor *image) {
    tensor *windows =
        ggml_im2col(p->ctx, filters, image, c->stride[0], c->stride[1], c->padding, 0, 1, 1, true, c->type);
    return ggml_mul_mat(p->ctx, ggml_reshape_2d(p->ctx, windows, windows->ne[0], ggml_nrows(windows)),
                        ggml_reshape_2d(p->ctx, filters, windows->ne[0], filters->ne[3]));
}

static void build_patches(struct problem *p, const void *params) {
    const struct patches *c = params;
    tensor *filters = formed_weights(p, c->type, c->filters, FORM_DENSE, SCALES_SANE);
    tensor *image = formed_input(p, GGML_TYPE_F32, c->image, FORM_DENSE, NULL, NULL);
    tensor *result = problem_output(p, multiply_windows(p, c, filters, image));
    p->flops = 2.0 * (double)result->src[0]->ne[0] * (double)ggml_nelements(result);
    if (p->purpose == FOR_TEST && c->image[3] > 1) {
        const int64_t last = c->image[3] - 1;
        const int64_t windows = result->ne[0] / c->image[3];
        add_twin(p, CHECK_ALONE, multiply_windows(p, c, filters, leaf_from(p, slice(p, image, 3, last, 1))),
                 slice(p, result, 0, last * windows, windows), "image", last);
    }
}

static void add_patches(unsigned flags, struct patches c) {
    ADD_CASE(FUSED, flags, build_patches, &c, "im2col-product/%s/%s/%s/", ggml_type_name(c.type),
             shape_name(c.filters).text, shape_name(c.image).text);
}

static void add_convolutions(void) {
    for (enum ggml_type type = GGML_TYPE_F32; type <= GGML_TYPE_F16; type++) {
        add_patches(SMALL, (struct patches){type, {14, 14, 3, 40}, {56, 42, 3, 3}, {14, 14}, 0});
        add_patches(SMALL, (struct patches){type, {3, 1, 80, 33}, {150, 1, 80, 2}, {2, 1}, 1});
        add_patches(SMALL, (struct patches){type, {3, 3, 7, 5}, {12, 9, 7, 2}, {1, 1}, 1}); /* too few terms */
        add_patches(LARGE | PERF, (struct patches){type, {14, 14, 3, 1152}, {896, 896, 3, 1}, {14, 14}, 0});
    }
    add_patches(LARGE | PERF, (struct patches){GGML_TYPE_F16, {3, 1, 1280, 1280}, {3000, 1, 1280, 1}, {2, 1}, 1});
}

#define STYLES(X)                                                                                                      \
    X(GEMMA3, "gemma3")                                                                                                \
    X(GEMMA4, "gemma4") /* RMS norms, clamped products, a gated unit, and half of each head rotated for each axis */   \
    X(QWEN3_VL, "qwen3vl")                                                                                             \
    X(WHISPER, "whisper")
enum style { STYLES(ENUM_ITEM) };
static const char *const style_names[] = {STYLES(NAME_ITEM)};

struct encoder {
    enum style style;
    int head_size, heads, hidden, n, layers;
};

struct batch {
    struct problem *p;
    const struct encoder *c;
    tensor *positions;
};

/* Small enough that scores stay moderate, as in a trained model. */
static void shape_small(const struct draft *draft, const void *mean) {
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = *(const float *)mean + draft->values[i] / 16;
    }
}

static tensor *parameters(const struct batch *b, const tensor *x, float mean) {
    tensor *leaf = problem_input(b->p, GGML_TYPE_F32, x->ne[0], 1, 1, 1);
    fill(b->p, leaf, shape_small, &mean);
    return leaf;
}

static tensor *normed(const struct batch *b, tensor *x) {
    struct ggml_context *ctx = b->p->ctx;
    if (b->c->style == GEMMA4) {
        return ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-6F), parameters(b, x, 0.5F));
    }
    tensor *scaled = ggml_mul(ctx, ggml_norm(ctx, x, 1e-6F), parameters(b, x, 0.5F));
    return ggml_add(ctx, scaled, parameters(b, x, 0));
}

static tensor *project(const struct batch *b, tensor *x, int64_t rows) {
    struct ggml_context *ctx = b->p->ctx;
    tensor *weights = random_weights(b->p, GGML_TYPE_F16, x->ne[0], rows);
    b->p->flops += 2.0 * (double)ggml_nelements(weights) * b->c->n;
    if (b->c->style == GEMMA4) {
        return ggml_clamp(ctx, ggml_mul_mat(ctx, weights, ggml_clamp(ctx, x, -9, 9)), -9, 9);
    }
    tensor *product = ggml_mul_mat(ctx, weights, x);
    return ggml_add(ctx, product, parameters(b, product, 0));
}

static tensor *rotated(const struct batch *b, tensor *x) {
    struct ggml_context *ctx = b->p->ctx;
    const int half = b->c->head_size / 2;
    if (b->c->style == QWEN3_VL) {
        int sections[] = {half / 2, half / 2, half / 2, half / 2};
        return ggml_rope_multi(ctx, x, b->positions, NULL, half, sections, GGML_ROPE_TYPE_VISION, 0, 1e4F, 1, 0, 1, 32,
                               1);
    }
    if (b->c->style != GEMMA4) {
        return x;
    }
    x = normed(b, x);
    tensor *halves[2];
    for (int64_t i = 0; i < 2; i++) {
        halves[i] = ggml_rope(ctx, slice(b->p, x, 0, i * half, half),
                              slice(b->p, b->positions, 0, i * b->c->n, b->c->n), half, GGML_ROPE_TYPE_NEOX);
    }
    return ggml_concat(ctx, halves[0], halves[1], 0);
}

static tensor *attend(const struct batch *b, tensor *x) {
    struct ggml_context *ctx = b->p->ctx;
    const struct encoder *c = b->c;
    tensor *together = c->style == QWEN3_VL ? project(b, x, 3 * x->ne[0]) : NULL;
    tensor *parts[3];
    for (int i = 0; i < 3; i++) {
        tensor *rows = together ? together : project(b, x, x->ne[0]);
        tensor *heads = ggml_view_3d(ctx, rows, c->head_size, c->heads, c->n, c->head_size * sizeof(float), rows->nb[1],
                                     together ? i * x->nb[1] : 0);
        heads = i < 2 ? rotated(b, heads) : c->style == GEMMA4 ? ggml_rms_norm(ctx, heads, 1e-6F) : heads;
        parts[i] = permuted(b->p, problem_expand(b->p, heads));
    }
    tensor *keys = ggml_cast(ctx, parts[1], GGML_TYPE_F16);
    tensor *values = ggml_cast(ctx, parts[2], GGML_TYPE_F16);
    tensor *result = ggml_flash_attn_ext(ctx, parts[0], keys, values, NULL, 1 / sqrtf((float)c->head_size), 0, 0);
    return ggml_reshape_2d(ctx, result, x->ne[0], c->n);
}

static tensor *feed_forward(const struct batch *b, tensor *x) {
    struct ggml_context *ctx = b->p->ctx;
    tensor *up = project(b, x, b->c->hidden);
    if (b->c->style == GEMMA4) {
        return ggml_geglu_split(ctx, project(b, x, b->c->hidden), up);
    }
    return b->c->style == WHISPER ? ggml_gelu_erf(ctx, up) : ggml_gelu(ctx, up);
}

static tensor *with_residual(const struct batch *b, tensor *y, tensor *x) {
    y = project(b, y, x->ne[0]);
    return ggml_add(b->p->ctx, b->c->style == GEMMA4 ? normed(b, y) : y, x);
}

static void build_encoder(struct problem *p, const void *params) {
    const struct encoder *c = params;
    const struct batch b = {p, c, random_indices(p, GGML_TYPE_I32, 64, 4 * (int64_t)c->n, 1, 1)};
    tensor *x = random_input(p, GGML_TYPE_F32, (int64_t)c->head_size * c->heads, c->n, 1, 1);
    for (int i = 0; i < c->layers; i++) {
        x = with_residual(&b, attend(&b, normed(&b, x)), x);
        x = with_residual(&b, feed_forward(&b, normed(&b, x)), x);
    }
    problem_output(p, x);
}

static void add_encoder(unsigned flags, struct encoder c) {
    ADD_CASE(FUSED, flags, build_encoder, &c, "encoder-layers%d/%s/d%d/h%d/n%d/", c.layers, style_names[c.style],
             c.head_size, c.heads, c.n);
}

void add_encoder_cases(void) {
    static const struct encoder true_layers[] = {{GEMMA3, 72, 16, 4304, 4096, 1},
                                                 {GEMMA4, 72, 16, 4304, 2520, 1},
                                                 {QWEN3_VL, 72, 16, 4304, 2304, 1},
                                                 {WHISPER, 64, 20, 5120, 1500, 1}};
    add_layer_norms();
    for (const int *length = (const int[]){8, 64, 72, 256, 0}; *length; length++) {
        ADD_CASE(FUSED, LARGE, build_head_norms, length, "head-norms/d%d/", *length);
    }
    add_activated();
    add_convolutions();
    for (const struct encoder *c = true_layers; c < true_layers + COUNT(true_layers); c++) {
        add_encoder(SMALL, (struct encoder){c->style, c->head_size, 2, 208, 21, 2});
        add_encoder(LARGE, (struct encoder){c->style, c->head_size, 8, 1040, 300, 2});
        add_encoder(PERF, *c);
    }
}
