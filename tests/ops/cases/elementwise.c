/* Elementwise ops: arithmetic, SCALE, activations and gated units. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

enum kind { BINARY, SCALING, UNARY, GATED };

static const struct map_op {
    const char *name;
    enum kind kind;
    int code; /* ggml's, within the kind */
} map_ops[] = {
    {"ADD", BINARY, GGML_OP_ADD},
    {"SUB", BINARY, GGML_OP_SUB},
    {"MUL", BINARY, GGML_OP_MUL},
    {"DIV", BINARY, GGML_OP_DIV},
    {"SCALE", SCALING, 0},
    {"SILU", UNARY, GGML_UNARY_OP_SILU},
    {"GELU", UNARY, GGML_UNARY_OP_GELU},
    {"RELU", UNARY, GGML_UNARY_OP_RELU},
    {"TANH", UNARY, GGML_UNARY_OP_TANH},
    {"SWIGLU", GATED, GGML_GLU_OP_SWIGLU},
    {"GEGLU", GATED, GGML_GLU_OP_GEGLU},
    {"REGLU", GATED, GGML_GLU_OP_REGLU},
};

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(IN_PLACE, "/in-place")                                                                                           \
    X(WIDE, "/wide-range")                                                                                             \
    X(EDGES, "/edges")                                                                                                 \
    X(VECTOR, "/vector") /* the second operand is one row */                                                           \
    X(COLUMN, "/column") /* one value for each row */                                                                  \
    X(TILED, "/tiled")   /* half the size in every dimension */                                                        \
    X(HALF_SECOND, "/f16-second")                                                                                      \
    X(PACKED, "/packed") /* gate and up are the halves of one row */                                                   \
    X(SWAPPED, "/swapped")                                                                                             \
    X(BIASED, "/bias")                                                                                                 \
    X(UNKNOWN_PARAMETER, "/unknown-parameter")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct map {
    const struct map_op *op;
    enum ggml_type type;
    int64_t ne[4];
    enum form form;
    enum twist twist;
};

static void shape_first(const struct draft *draft, const void *arg) {
    const struct map *c = arg;
    if (c->twist == EDGES) {
        shape_edges_and_nan(draft, NULL);
    } else if (c->twist == WIDE) {
        shape_varied_rows(draft, NULL);
    } else {
        scale_draft(draft, 3);
    }
}

/* Away from zero, so that a quotient stays within f16. */
static void shape_second(const struct draft *draft, const void *arg) {
    if (((const struct map *)arg)->twist == EDGES) {
        shape_edges_and_nan(draft, NULL);
        return;
    }
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] += copysignf(0.25F, draft->values[i]);
    }
}

static tensor *make_second(struct problem *p, const struct map *c) {
    int64_t ne[4];
    for (int d = 0; d < 4; d++) {
        const bool single = (c->twist == VECTOR && d > 0) || (c->twist == COLUMN && d == 0);
        ne[d] = single ? 1 : c->twist == TILED ? c->ne[d] / 2 : c->ne[d];
    }
    return formed_input(p, c->twist == HALF_SECOND ? GGML_TYPE_F16 : c->type, ne, c->form, shape_second, c);
}

static tensor *make_node(struct problem *p, const struct map *c) {
    const bool packed = c->twist == PACKED || c->twist == SWAPPED;
    const int64_t ne[4] = {c->ne[0] * (packed ? 2 : 1), c->ne[1], c->ne[2], c->ne[3]};
    tensor *a = formed_input(p, c->type, ne, c->form, shape_first, c);
    if (c->op->kind == SCALING) {
        return ggml_scale_bias(p->ctx, a, -0.3F, c->twist == BIASED ? 1.7F : 0);
    }
    if (c->op->kind == UNARY) {
        return ggml_unary(p->ctx, a, c->op->code);
    }
    if (c->op->kind == GATED) {
        return packed ? ggml_glu(p->ctx, a, c->op->code, c->twist == SWAPPED)
                      : ggml_glu_split(p->ctx, a, make_second(p, c), c->op->code);
    }
    tensor *node = ggml_add(p->ctx, a, make_second(p, c));
    node->op = c->op->code; /* the four have one form */
    return node;
}

static void build_map(struct problem *p, const void *params) {
    const struct map *c = params;
    tensor *node = make_node(p, c);
    if (c->twist == IN_PLACE) {
        overlay(node, node->src[0], 0);
    }
    if (c->twist == UNKNOWN_PARAMETER) {
        node->op_params[COUNT(node->op_params) - 1] = 1;
    }
    p->bits_only = c->twist == EDGES;
    add_alone_twins(p, problem_output(p, node), (struct token_dims){1, {1, 1}});
}

static void add(unsigned flags, struct map c) {
    ADD_CASE(c.op->name, flags, build_map, &c, "%s/%s%s%s/", ggml_type_name(c.type), shape_name(c.ne).text,
             form_names[c.form], twist_names[c.twist]);
}

static bool suits(enum kind kind, enum twist twist) {
    if (twist >= VECTOR && twist <= HALF_SECOND) {
        return kind == BINARY;
    }
    if (twist == PACKED || twist == SWAPPED) {
        return kind == GATED;
    }
    return twist != BIASED || kind == SCALING;
}

static void add_op(const struct map_op *op) {
    static const int64_t shapes[][2] = {{1, 1}, {31, 3}, {256, 1}, {257, 17}, {4096, 5}};
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (int64_t i = 0; i < COUNT(shapes); i++) {
        add(SMALL, (struct map){op, f32, {shapes[i][0], shapes[i][1], 1, 1}, FORM_DENSE, PLAIN});
    }
    for (enum twist twist = PLAIN; twist < UNKNOWN_PARAMETER; twist++) {
        if (suits(op->kind, twist)) {
            add(SMALL, (struct map){op, f32, {70, 6, 4, 2}, FORM_DENSE, twist});
        }
    }
    /* ggml's constructors admit gaps for all but SCALE, and any order of dimensions for the arithmetic. */
    const enum form last = op->kind == BINARY ? FORM_TRANSPOSED : op->kind == SCALING ? FORM_DENSE : FORM_PADDED;
    for (enum form form = FORM_DENSE; form <= last; form++) {
        add(SMALL, (struct map){op, f32, {33, 5, 3, 2}, form, PLAIN});
        add(SMALL, (struct map){op, GGML_TYPE_F16, {33, 5, 3, 2}, form, PLAIN});
    }
    add(SMALL, (struct map){op, GGML_TYPE_F16, {257, 4, 1, 1}, FORM_DENSE, EDGES});
    add(SMALL, (struct map){op, GGML_TYPE_BF16, {257, 4, 1, 1}, FORM_DENSE, PLAIN});
    /* From 65,536 elements on, a GPU takes runs of four where it can. */
    for (enum twist twist = IN_PLACE; twist < UNKNOWN_PARAMETER; twist++) {
        if (suits(op->kind, twist)) {
            add(LARGE, (struct map){op, f32, {132, 26, 10, 2}, FORM_DENSE, twist});
        }
    }
    for (enum form form = FORM_DENSE; form <= last; form++) {
        add(LARGE, (struct map){op, form % 2 ? GGML_TYPE_BF16 : GGML_TYPE_F16, {132, 26, 10, 2}, form, EDGES});
    }
    add(LARGE, (struct map){op, f32, {16, 65792, 1, 1}, FORM_DENSE, PLAIN});
    add(SMALL | REFUSED, (struct map){op, GGML_TYPE_I32, {32, 1, 1, 1}, FORM_DENSE, PLAIN});
    add(SMALL | REFUSED, (struct map){op, f32, {32, 1, 1, 1}, FORM_DENSE, UNKNOWN_PARAMETER});
}

void add_elementwise_cases(void) {
    static const struct map_op unknown = {"SILU_BACK", BINARY, GGML_OP_SILU_BACK};
    for (const struct map_op *op = map_ops; op < map_ops + COUNT(map_ops); op++) {
        add_op(op);
        const bool residual = op->kind == BINARY && op->code == GGML_OP_ADD;
        const bool unit = op->kind == GATED && op->code == GGML_GLU_OP_SWIGLU;
        if (op->kind == UNARY && op->code == GGML_UNARY_OP_GELU) {
            add(PERF, (struct map){op, GGML_TYPE_F32, {4304, 4096, 1, 1}, FORM_DENSE, PLAIN});
        }
        for (int64_t n = 1; n <= 512 && (residual || unit); n *= 512) {
            add(PERF, (struct map){op, GGML_TYPE_F32, {unit ? 14336 : 4096, n, 1, 1}, FORM_DENSE, PLAIN});
        }
    }
    add(SMALL | REFUSED, (struct map){&unknown, GGML_TYPE_F32, {32, 1, 1, 1}, FORM_DENSE, PLAIN});
}
