/* The less common elementwise functions and gated units. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

#define UNARY(name)                                                                                                    \
    { #name, GGML_OP_UNARY, GGML_UNARY_OP_##name }
#define GATED(name)                                                                                                    \
    { #name, GGML_OP_GLU, GGML_GLU_OP_##name }
#define OWN(name)                                                                                                      \
    { #name, GGML_OP_##name, 0 }

enum { NOT_IN_EVERY_HOST = -1 };

static const struct function {
    const char *name;
    enum ggml_op op;
    int code;
} functions[] = {
    UNARY(SIGMOID),
    UNARY(SOFTPLUS),
    UNARY(ABS),
    UNARY(SGN),
    UNARY(NEG),
    UNARY(STEP),
    UNARY(ELU),
    UNARY(GELU_ERF),
    UNARY(GELU_QUICK),
    UNARY(HARDSWISH),
    UNARY(EXP),
    UNARY(HARDSIGMOID),
    UNARY(EXPM1),
    UNARY(FLOOR),
    UNARY(CEIL),
    UNARY(ROUND),
    UNARY(TRUNC),
    UNARY(XIELU),
    OWN(SQR),
    OWN(SQRT),
    OWN(LOG),
    OWN(SIN),
    OWN(COS),
    OWN(CLAMP),
    OWN(LEAKY_RELU),
    GATED(GEGLU_ERF),
    GATED(GEGLU_QUICK),
    GATED(SWIGLU_OAI),
    {"SWIGLU_CLAMP", GGML_OP_GLU, NOT_IN_EVERY_HOST},
};

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(IN_PLACE, "/in-place")                                                                                           \
    X(SIZES, "/sizes")   /* each row has one sign and one size, so none hides behind larger values */                  \
    X(HALVES, "/halves") /* ties for the roundings */                                                                  \
    X(EDGES, "/edges")                                                                                                 \
    X(PACKED, "/packed")                                                                                               \
    X(SWAPPED, "/swapped")                                                                                             \
    X(UNKNOWN_PARAMETER, "/unknown-parameter")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct application {
    const struct function *function;
    enum ggml_type type;
    int64_t ne[4];
    enum form form;
    enum twist twist;
};

static void shape_arguments(const struct draft *draft, const void *arg) {
    const struct application *c = arg;
    const enum ggml_op op = c->function->op;
    const bool unlimited = op == GGML_OP_LOG || op == GGML_OP_SQRT;
    const bool periodic = op == GGML_OP_SIN || op == GGML_OP_COS;
    const int exponent = (int)(draft->row / 2);
    if (c->twist == EDGES) {
        shape_edges_and_nan(draft, NULL);
        return;
    }
    for (float *x = draft->values; x < draft->values + draft->length; x++) {
        if (c->twist == SIZES) {
            *x = ldexpf(draft->row % 2 ? *x / 8 - 1 : *x / 8 + 1, unlimited  ? exponent * 16 - 144
                                                                  : periodic ? exponent * 2 - 14
                                                                             : exponent - 14);
        } else {
            *x = c->twist == HALVES ? floorf(*x * 6) / 2 : *x * (c->type == GGML_TYPE_F32 ? 3 : 2);
        }
        *x = unlimited && draft->row % 4 != 3 ? fabsf(*x) : *x;
    }
}

static tensor *make_node(struct problem *p, const struct application *c) {
    const struct function *f = c->function;
    const bool packed = c->twist == PACKED || c->twist == SWAPPED;
    const int64_t ne[4] = {c->ne[0] * (packed ? 2 : 1), c->ne[1], c->ne[2], c->ne[3]};
    tensor *x = formed_input(p, c->type, ne, c->form, shape_arguments, c);
    if (f->op == GGML_OP_GLU) {
        tensor *up = packed ? NULL : formed_input(p, c->type, ne, c->form, shape_arguments, c);
        tensor *node = f->code == GGML_GLU_OP_SWIGLU_OAI ? ggml_swiglu_oai(p->ctx, x, up, 1.702F, 4)
                       : f->code == NOT_IN_EVERY_HOST    ? ggml_swiglu_clamp(p->ctx, x, up, 4)
                                                         : ggml_glu_split(p->ctx, x, up, f->code);
        node->op_params[1] = c->twist == SWAPPED;
        return node;
    }
    if (f->op == GGML_OP_UNARY && f->code == GGML_UNARY_OP_XIELU) {
        /* Above 20 the constructor's softplus is exact, so the parameters are the same on every machine. */
        return ggml_xielu(p->ctx, x, 21, 23, 50, -1e-6F);
    }
    switch (f->op) {
    case GGML_OP_UNARY: return ggml_unary(p->ctx, x, f->code);
    case GGML_OP_LEAKY_RELU: return ggml_leaky_relu(p->ctx, x, 0.1F, false);
    case GGML_OP_CLAMP: return node_like(p, ggml_clamp(p->ctx, x, -0.5F, 2), x->ne);
    default: break;
    }
    tensor *node = ggml_sqr(p->ctx, x);
    node->op = f->op; /* the rest have one form */
    return node;
}

static void build_application(struct problem *p, const void *params) {
    const struct application *c = params;
    tensor *node = make_node(p, c);
    if (c->twist == IN_PLACE) {
        overlay(node, node->src[0], 0);
    }
    node->op_params[5] = c->twist == UNKNOWN_PARAMETER;
    p->bits_only = c->twist == EDGES;
    add_alone_twins(p, problem_output(p, node), (struct token_dims){1, {1, 1}});
}

static void add(unsigned flags, struct application c) {
    ADD_CASE(c.function->name, flags, build_application, &c, "%s/%s%s%s/", ggml_type_name(c.type),
             shape_name(c.ne).text, form_names[c.form], twist_names[c.twist]);
}

/* The products' fusion knows no limit, so it must leave this unit alone. */
static void build_clamped_products(struct problem *p, const void *tokens) {
    tensor *x = random_input(p, GGML_TYPE_F32, 256, *(const int *)tokens, 1, 1);
    tensor *gate = ggml_mul_mat(p->ctx, random_weights(p, GGML_TYPE_Q8_0, 256, 40), x);
    tensor *up = ggml_mul_mat(p->ctx, random_weights(p, GGML_TYPE_Q8_0, 256, 40), x);
    problem_output(p, ggml_swiglu_clamp(p->ctx, gate, up, 0x1p-6F));
}

void add_function_cases(void) {
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (const struct function *f = functions; f < functions + COUNT(functions); f++) {
        for (enum twist twist = PLAIN; twist <= (f->op == GGML_OP_GLU ? SWAPPED : EDGES); twist++) {
            add(SMALL, (struct application){f, f32, {67, twist == SIZES ? 34 : 4, 1, 1}, FORM_DENSE, twist});
        }
        add(SMALL, (struct application){f, GGML_TYPE_F16, {33, 3, 3, 2}, FORM_PADDED, PLAIN});
        add(SMALL, (struct application){f, GGML_TYPE_BF16, {257, 2, 1, 1}, FORM_DENSE, EDGES});
        add(LARGE, (struct application){f, f32, {4096, 64, 1, 1}, FORM_DENSE, EDGES});
        if (f->op == GGML_OP_CLAMP || (f->op == GGML_OP_UNARY && f->code == GGML_UNARY_OP_GELU_ERF)) {
            add(PERF, (struct application){f, f32, {5120, 1500, 1, 1}, FORM_DENSE, PLAIN});
        }
        add(SMALL | REFUSED, (struct application){f, f32, {32, 1, 1, 1}, FORM_DENSE, UNKNOWN_PARAMETER});
    }
    add(SMALL | REFUSED, (struct application){functions, GGML_TYPE_I32, {32, 1, 1, 1}, FORM_DENSE, PLAIN});
    ADD_CASE(FUSED, ggml_swiglu_clamp ? SMALL : SMALL | ABSENT, build_clamped_products, &(int){3},
             "clamped-swiglu/n3/");
    add(LARGE, (struct application){functions, f32, {16, 65792, 1, 1}, FORM_DENSE, PLAIN});
}
