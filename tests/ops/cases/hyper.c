/* Hyper-connections: DSV4_HC_PRE, DSV4_HC_COMB and DSV4_HC_POST, made by the host's own functions. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(EDGES, "/edges")                                                                                                 \
    X(PEAKED, "/peaked") /* logits that would overflow without their peak taken away */                                \
    X(MISSHAPEN, "/misshapen")                                                                                         \
    X(UNKNOWN_PARAMETER, "/unknown-parameter")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

#define GATED_SCALE 0.3F

struct hyper {
    int64_t size, streams, tokens;
    bool other_form; /* gates for the weights, or no mixing matrix */
    enum form form;
    enum twist twist;
    int rounds;
};

static tensor *operand(struct problem *p, const struct hyper *c, int64_t ne0, int64_t ne1, int64_t ne2) {
    return formed_input(p, GGML_TYPE_F32, (const int64_t[]){ne0, ne1, ne2, 1}, c->form,
                        c->twist == EDGES ? shape_edges_and_nan : NULL, NULL);
}

static void finish(struct problem *p, const struct hyper *c, tensor *node, struct token_dims dims) {
    if (c->twist == MISSHAPEN) {
        node->src[1] = slice(p, node->src[1], 0, 0, 1);
    }
    node->op_params[2] = c->twist == UNKNOWN_PARAMETER;
    p->bits_only = c->twist == EDGES;
    add_alone_twins(p, problem_output(p, node), dims);
}

/* What llama.cpp builds in the node's place when the layers are split among devices. */
static tensor *pre_from_products(struct problem *p, const struct hyper *c, const tensor *node) {
    tensor *weights = c->other_form ? ggml_sigmoid(p->ctx, node->src[1])
                                    : ggml_reshape_3d(p->ctx, node->src[1], 1, c->streams, c->tokens);
    tensor *products = ggml_mul(p->ctx, node->src[0], weights);
    tensor *sum = slice(p, products, 1, 0, 1);
    for (int64_t s = 1; s < c->streams; s++) {
        sum = ggml_add(p->ctx, sum, slice(p, products, 1, s, 1));
    }
    return ggml_scale_bias(p->ctx, ggml_cont_2d(p->ctx, sum, c->size, c->tokens), c->other_form ? GATED_SCALE : 1,
                           -0.0F);
}

static void build_pre(struct problem *p, const void *params) {
    const struct hyper *c = params;
    tensor *x = operand(p, c, c->size, c->streams, c->tokens);
    tensor *node = c->other_form
                       ? ggml_dsv4_hc_pre_gated(p->ctx, x, operand(p, c, c->size, c->streams, c->tokens), GATED_SCALE)
                       : ggml_dsv4_hc_pre(p->ctx, x, operand(p, c, c->streams, c->tokens, 1));
    finish(p, c, node, (struct token_dims){1, {2, c->other_form ? 2 : 1}});
    if (p->purpose == FOR_TEST && c->form == FORM_DENSE) {
        add_twin(p, CHECK_FUSION, pre_from_products(p, c, node), node, "from products of streams", c->streams);
    }
}

static void build_post(struct problem *p, const void *params) {
    const struct hyper *c = params;
    tensor *x = operand(p, c, c->size, c->tokens, 1);
    tensor *streams = operand(p, c, c->size, c->streams, c->tokens);
    tensor *weights = operand(p, c, c->streams, c->tokens, 1);
    tensor *mixing = c->other_form ? NULL : operand(p, c, c->streams, c->streams, c->tokens);
    finish(p, c, ggml_dsv4_hc_post(p->ctx, x, streams, weights, mixing), (struct token_dims){2, {1, 2, 1, 2}});
}

static void shape_scales(const struct draft *draft, const void *params) {
    scale_draft(draft, 0.125F);
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] += ((const struct hyper *)params)->twist == PEAKED ? 64 : 1;
    }
}

/* The larger eps of the fewer rounds shows where it is added. */
static void build_comb(struct problem *p, const void *params) {
    const struct hyper *c = params;
    tensor *logits = operand(p, c, c->size, c->tokens, 1);
    tensor *scales = formed_input(p, GGML_TYPE_F32, (const int64_t[]){3, 1, 1, 1}, c->form, shape_scales, c);
    tensor *bias = random_input(p, GGML_TYPE_F32, c->size, 1, 1, 1);
    tensor *node = ggml_dsv4_hc_comb(p->ctx, logits, scales, bias, c->rounds < 20 ? 0.03F : 1e-6F, c->rounds);
    finish(p, c, node, (struct token_dims){2, {1, SHARED, SHARED}});
}

static void add_sums(unsigned flags, struct hyper c) {
    const struct shape_name shape = shape_name((const int64_t[]){c.size, c.streams, c.tokens, 1});
    flags |= c.other_form && !ggml_dsv4_hc_pre_gated ? ABSENT : 0;
    ADD_CASE("DSV4_HC_PRE", flags, build_pre, &c, "%s/%s%s%s/", c.other_form ? "gated" : "weighted", shape.text,
             form_names[c.form], twist_names[c.twist]);
    ADD_CASE("DSV4_HC_POST", flags, build_post, &c, "%s/%s%s%s/", c.other_form ? "unmixed" : "mixed", shape.text,
             form_names[c.form], twist_names[c.twist]);
}

static void add_comb(unsigned flags, int tokens, int rounds, enum form form, enum twist twist) {
    const struct hyper c = {24, 4, tokens, false, form, twist, rounds};
    ADD_CASE("DSV4_HC_COMB", flags, build_comb, &c, "n%d/rounds%d%s%s/", tokens, rounds, form_names[form],
             twist_names[twist]);
}

void add_hyper_cases(void) {
    for (int other = 0; other <= 1; other++) {
        for (enum form form = FORM_DENSE; form <= FORM_TRANSPOSED; form++) {
            add_sums(SMALL, (struct hyper){67, 4, 5, other, .form = form});
        }
        add_sums(SMALL, (struct hyper){256, 1, 1, .other_form = other});
        add_sums(SMALL, (struct hyper){33, 13, 34, .other_form = other});
        add_sums(SMALL, (struct hyper){67, 4, 5, other, .twist = EDGES});
        add_sums(SMALL | REFUSED, (struct hyper){67, 4, 5, other, .twist = MISSHAPEN});
        add_sums(SMALL | REFUSED, (struct hyper){67, 4, 5, other, .twist = UNKNOWN_PARAMETER});
        add_sums(LARGE | PERF, (struct hyper){4096, 4, 512, .other_form = other});
        add_sums(PERF, (struct hyper){4096, 4, 1, .other_form = other});
    }
    for (enum form form = FORM_DENSE; form <= FORM_TRANSPOSED; form++) {
        add_comb(SMALL, 7, form + 1, form, PLAIN);
    }
    for (enum twist twist = PLAIN; twist <= UNKNOWN_PARAMETER; twist++) {
        add_comb(twist < MISSHAPEN ? SMALL : SMALL | REFUSED, 130, 20, FORM_DENSE, twist);
    }
    add_comb(SMALL | PERF, 1, 20, FORM_DENSE, PLAIN);
}
