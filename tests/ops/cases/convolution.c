/* Convolutions, direct and transposed, and the ops that turn one into a product. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#define KINDS(X)                                                                                                       \
    X(IM2COL_1D, "IM2COL")                                                                                             \
    X(IM2COL_2D, "IM2COL")                                                                                             \
    X(IM2COL_3D, "IM2COL_3D")                                                                                          \
    X(DIRECT_2D, "CONV_2D")                                                                                            \
    X(DIRECT_3D, "CONV_3D")                                                                                            \
    X(DEPTHWISE, "CONV_2D_DW")                                                                                         \
    X(CHANNELS_FIRST, "CONV_2D_DW") /* neighbours in memory are a pixel's channels, in the result too */               \
    X(TRANSPOSED_1D, "CONV_TRANSPOSE_1D")                                                                              \
    X(TRANSPOSED_2D, "CONV_TRANSPOSE_2D")                                                                              \
    X(COL2IM, "COL2IM_1D")
enum kind { KINDS(ENUM_ITEM) };
static const char *const ops[] = {KINDS(NAME_ITEM)};

struct slide {
    int stride, padding, dilation;
};

struct convolution {
    enum kind kind;
    int64_t filters[4], x[4]; /* COL2IM has only the number of its channels for filters */
    struct slide along[3];
    enum ggml_type type; /* of the filters, and of the result of IM2COL and COL2IM */
    enum form form;
    bool edges;
};

enum { CHANNELS_3D = 2 };

static tensor *apply(struct ggml_context *ctx, const struct convolution *c, tensor *w, tensor *x) {
    const struct slide a = c->along[0];
    const struct slide b = c->along[1];
    const struct slide d = c->along[2];
    switch (c->kind) {
    case IM2COL_1D: return ggml_im2col(ctx, w, x, a.stride, 0, a.padding, 0, a.dilation, 0, false, c->type);
    case IM2COL_2D:
        return ggml_im2col(ctx, w, x, a.stride, b.stride, a.padding, b.padding, a.dilation, b.dilation, true, c->type);
    case IM2COL_3D:
        return ggml_im2col_3d(ctx, w, x, CHANNELS_3D, a.stride, b.stride, d.stride, a.padding, b.padding, d.padding,
                              a.dilation, b.dilation, d.dilation, c->type);
    case DIRECT_2D:
        return ggml_conv_2d_direct(ctx, w, x, a.stride, b.stride, a.padding, b.padding, a.dilation, b.dilation);
    case DIRECT_3D:
        return ggml_conv_3d_direct(ctx, w, x, a.stride, b.stride, d.stride, a.padding, b.padding, d.padding, a.dilation,
                                   b.dilation, d.dilation, CHANNELS_3D, (int)x->ne[3] / CHANNELS_3D,
                                   (int)c->filters[3] / CHANNELS_3D);
    case TRANSPOSED_1D: return ggml_conv_transpose_1d(ctx, w, x, a.stride, 0, 1);
    case TRANSPOSED_2D: return ggml_conv_transpose_2d_p0(ctx, w, x, a.stride);
    case COL2IM: return ggml_col2im_1d(ctx, x, a.stride, (int)c->filters[0], a.padding);
    default: return ggml_conv_2d_dw_direct(ctx, w, x, a.stride, b.stride, a.padding, b.padding, a.dilation, b.dilation);
    }
}

static void build_convolution(struct problem *p, const void *params) {
    const struct convolution *c = params;
    tensor *w = NULL;
    tensor *x = NULL;
    if (c->kind == CHANNELS_FIRST) {
        w = random_input(p, c->type, c->filters[3], 1, c->filters[0], c->filters[1]);
        w = ggml_permute(p->ctx, w, 3, 2, 0, 1);
        x = ggml_permute(p->ctx, random_input(p, GGML_TYPE_F32, c->x[2], c->x[0], c->x[1], c->x[3]), 2, 0, 1, 3);
    } else {
        w = c->kind == COL2IM ? NULL : formed_input(p, c->type, c->filters, c->form, NULL, NULL);
        x = formed_input(p, w ? GGML_TYPE_F32 : c->type, c->x, c->form, c->edges ? shape_edges_and_nan : NULL, NULL);
    }
    tensor *node = problem_output(p, apply(p->ctx, c, w, x));
    p->bits_only = c->edges;
    if (c->kind == IM2COL_2D || c->kind == DIRECT_2D || c->kind == DEPTHWISE || c->kind == TRANSPOSED_2D) {
        add_alone_twins(p, node, (struct token_dims){3, {SHARED, 3}});
    }
}

static void add(unsigned flags, struct convolution c) {
    const struct slide *s = c.along;
    ADD_CASE(ops[c.kind], flags, build_convolution, &c, "%s/%s/%s/%d.%d.%d/%d.%d.%d%s%s%s/", ggml_type_name(c.type),
             shape_name(c.filters).text, shape_name(c.x).text, s[0].stride, s[0].padding, s[0].dilation, s[1].stride,
             s[1].padding, s[1].dilation, c.kind == CHANNELS_FIRST ? "/channels-first" : "", form_names[c.form],
             c.edges ? "/edges" : "");
}

/* From 64 terms on, a convolution is a product. Over 22,000 windows take several slabs. */
static void add_long_sums(const struct slide near[3], const struct slide far[3]) {
    static const struct convolution shapes[] = {{DIRECT_2D, {3, 2, 11, 4}, .x = {19, 11, 11, 3}},
                                                {DIRECT_2D, {1, 1, 64, 70}, .x = {19, 11, 64, 2}},
                                                {DIRECT_3D, {4, 3, 3, 6}, .x = {9, 7, 7, 4}},
                                                {TRANSPOSED_1D, {8, 3, 40, 1}, .x = {23, 40, 1, 1}},
                                                {TRANSPOSED_2D, {4, 3, 2, 7}, .x = {9, 6, 7, 2}}};
    static const enum ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_BF16, GGML_TYPE_F16};
    for (int64_t i = 0; i < COUNT(shapes) * COUNT(types); i++) {
        struct convolution c = shapes[i / COUNT(types)];
        c.form = (enum form)(i % COUNT(types));
        c.type = types[c.form];
        c.edges = c.form == FORM_TRANSPOSED;
        memcpy(c.along, c.form % 2 ? far : near, sizeof c.along);
        add(SMALL, c);
    }
    const enum ggml_type f16 = GGML_TYPE_F16;
    add(SMALL, (struct convolution){DIRECT_2D, {3, 3, 8, 2}, {151, 149, 8, 1}, {{1, 1, 1}, {1, 1, 1}}, .type = f16});
    add(LARGE, (struct convolution){DIRECT_2D, {3, 3, 8, 20}, {91, 90, 8, 5}, {{1, 1, 1}, {1, 1, 1}}, .type = f16});
    add(LARGE | PERF,
        (struct convolution){TRANSPOSED_2D, {2, 2, 256, 256}, {64, 64, 256, 1}, {{2, 0, 1}}, .type = f16});
}

/* A parameter that no constructor would set. */
static void build_refused(struct problem *p, const void *params) {
    tensor *x = random_input(p, GGML_TYPE_F32, 8, 8, 1, 1);
    problem_output(p, ggml_conv_2d_direct(p->ctx, x, x, 1, 1, 0, 0, 1, 1))->op_params[*(const int *)params] = 0;
}

void add_convolution_cases(void) {
    /* With the third, some windows lie wholly in the padding, and a transposed stride leaves gaps. */
    static const struct slide slides[][3] = {{{1, 0, 1}, {1, 0, 1}, {1, 0, 1}},
                                             {{2, 1, 1}, {3, 2, 2}, {1, 1, 2}},
                                             {{5, 9, 3}, {1, 4, 1}, {2, 3, 1}},
                                             {{3, 2, 2}, {2, 0, 3}, {3, 0, 1}}};
    static const struct convolution shapes[] = {
        {IM2COL_1D, {3, 5, 2, 1}, .x = {37, 5, 2, 1}},       {IM2COL_2D, {3, 2, 5, 2}, .x = {19, 11, 5, 3}},
        {IM2COL_3D, {3, 2, 2, 6}, .x = {9, 7, 5, 4}},        {DIRECT_2D, {3, 2, 5, 4}, .x = {19, 11, 5, 3}},
        {DIRECT_3D, {3, 2, 2, 6}, .x = {9, 7, 5, 4}},        {DEPTHWISE, {3, 2, 1, 5}, .x = {19, 11, 5, 3}},
        {CHANNELS_FIRST, {3, 2, 1, 5}, .x = {19, 11, 5, 3}}, {TRANSPOSED_1D, {4, 3, 7, 1}, .x = {23, 7, 1, 1}},
        {TRANSPOSED_2D, {4, 3, 2, 5}, .x = {9, 6, 5, 2}},    {COL2IM, {3, 1, 1, 1}, .x = {12, 23, 1, 1}}};
    static const enum ggml_type types[] = {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16};
    for (int64_t i = 0; i < COUNT(shapes) * COUNT(slides); i++) {
        struct convolution c = shapes[i / COUNT(slides)];
        const int64_t turn = i % COUNT(slides);
        memcpy(c.along, slides[turn], sizeof c.along);
        add(SMALL, c);
        c.type = types[(turn + 1) % COUNT(types)];
        c.form = c.kind == COL2IM || c.kind == CHANNELS_FIRST ? FORM_DENSE : (enum form)turn;
        c.edges = turn == 0 && c.kind != CHANNELS_FIRST;
        add(SMALL, c);
    }
    const enum ggml_type f16 = GGML_TYPE_F16;
    /* More windows than a grid's second dimension holds; Gemma 3's patches; Whisper's second layer. */
    add(SMALL, (struct convolution){IM2COL_1D, {3, 1, 1, 1}, {70000, 1, 1, 1}, {{1, 1, 1}}, .type = f16});
    add(LARGE | PERF,
        (struct convolution){IM2COL_2D, {14, 14, 3, 8}, {896, 896, 3, 1}, {{14, 0, 1}, {14, 0, 1}}, .type = f16});
    add(LARGE | PERF, (struct convolution){IM2COL_1D, {3, 384, 8, 1}, {3000, 384, 1, 1}, {{2, 1, 1}}, .type = f16});
    add(SMALL, (struct convolution){DIRECT_2D, {3, 3, 256, 4}, {16, 4, 256, 1}, {{1, 1, 1}, {1, 1, 1}}, .type = f16});
    add(LARGE | PERF,
        (struct convolution){DIRECT_2D, {3, 3, 128, 32}, {64, 64, 128, 1}, {{2, 1, 1}, {2, 1, 1}}, .type = f16});
    add_long_sums(slides[1], slides[2]);
    ADD_CASE("CONV_2D", SMALL | REFUSED, build_refused, &(int){1}, "no-stride/");
    ADD_CASE("CONV_2D", SMALL | REFUSED, build_refused, &(int){4}, "no-dilation/");
}
