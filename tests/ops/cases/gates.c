/* Elementwise gates, and the biases and addends around the experts' products. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(EDGES, "/edges")                                                                                                 \
    X(KEPT, "/kept")             /* a node on the way is an output */                                                  \
    X(OVER_INPUT, "/over-input") /* the result lies at an offset in an operand */                                      \
    X(BAD_ID, "/bad-id")                                                                                               \
    X(NO_EXPERT, "/no-expert")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

enum { EXPERTS = 9 };

struct gate {
    int length, parts, tokens; /* the parts are heads, or the experts used */
    enum twist twist;
};

static tensor *operand(struct problem *p, const struct gate *c, int64_t length) {
    tensor *leaf = problem_input(p, GGML_TYPE_F32, length, c->parts, c->tokens + 1, 1);
    fill(p, leaf, c->twist == EDGES ? shape_edges_and_nan : NULL, NULL);
    return slice(p, leaf, 2, 0, c->tokens);
}

static void finish(struct problem *p, const struct gate *c, tensor *result, tensor *input, tensor *on_the_way) {
    p->bits_only = c->twist == EDGES || c->twist == BAD_ID;
    problem_output(p, c->twist == OVER_INPUT ? overlay(result, input->view_src, 4 * sizeof(float)) : result);
    if (c->twist == KEPT) {
        problem_output(p, on_the_way);
    }
}

/* Each head's gate lies after its query. */
static void build_attention_gate(struct problem *p, const void *params) {
    const struct gate *c = params;
    const int64_t width = (int64_t)c->length * c->parts;
    tensor *both = operand(p, c, 2 * (int64_t)c->length);
    tensor *gate =
        ggml_sigmoid(p->ctx, ggml_cont_2d(p->ctx, slice(p, both, 0, c->length, c->length), width, c->tokens));
    tensor *outputs = ggml_reshape_2d(p->ctx, operand(p, c, c->length), width, c->tokens);
    finish(p, c, ggml_mul(p->ctx, outputs, gate), both, gate);
}

/* Gemma bounds its logits. */
static void build_softcap(struct problem *p, const void *params) {
    const struct gate *c = params;
    tensor *logits = ggml_reshape_2d(p->ctx, operand(p, c, c->length), c->length, c->tokens);
    tensor *bounded = ggml_tanh(p->ctx, ggml_scale_bias(p->ctx, logits, 0.7F, 0.125F));
    finish(p, c, ggml_scale_bias(p->ctx, bounded, 30, -2), logits, bounded);
}

static tensor *ids_for(struct problem *p, const struct gate *c) {
    tensor *ids = random_indices(p, GGML_TYPE_I32, EXPERTS, EXPERTS, c->tokens, 1);
    if (c->twist >= BAD_ID) {
        ((int32_t *)host_data(p, ids))[1] = c->twist == BAD_ID ? EXPERTS : -1;
    }
    p->bad_ids = c->twist == BAD_ID;
    return slice(p, ids, 0, 0, c->parts);
}

static tensor *biased(struct problem *p, const struct gate *c, tensor *ids) {
    return ggml_add_id(p->ctx, operand(p, c, c->length), random_input(p, GGML_TYPE_F32, c->length, EXPERTS, 1, 1), ids);
}

static void build_biased_unit(struct problem *p, const void *params) {
    const struct gate *c = params;
    tensor *ids = ids_for(p, c);
    tensor *gate = biased(p, c, ids);
    tensor *up = biased(p, c, ids);
    finish(p, c, ggml_swiglu_oai(p->ctx, gate, up, 1.702F, 1.5F), up->src[0], gate);
}

static tensor *weighted_sum(struct problem *p, const struct gate *c, tensor *outputs) {
    tensor *weighted = ggml_mul(p->ctx, outputs, operand(p, c, 1));
    tensor *sum = NULL;
    for (int i = 0; i < c->parts; i++) {
        tensor *part = ggml_view_2d(p->ctx, weighted, c->length, c->tokens, weighted->nb[2], i * weighted->nb[1]);
        sum = sum ? ggml_add(p->ctx, sum, part) : part;
    }
    return sum;
}

static void build_biased_sum(struct problem *p, const void *params) {
    const struct gate *c = params;
    tensor *outputs = biased(p, c, ids_for(p, c));
    tensor *sum = weighted_sum(p, c, outputs);
    for (int i = 0; i < 2; i++) {
        sum = ggml_add(p->ctx, sum, random_input(p, GGML_TYPE_F32, c->length, c->tokens, 1, 1));
    }
    finish(p, c, sum, outputs->src[0], outputs);
}

/* The shared expert's product comes after the weighted sum, until a scheduler has it moved. */
static void build_shared_expert(struct problem *p, const void *params) {
    const struct gate *c = params;
    tensor *x = random_input(p, GGML_TYPE_F32, c->length, c->tokens, 1, 1);
    tensor *experts =
        formed_weights(p, GGML_TYPE_Q8_0, (int64_t[]){c->length, c->length, EXPERTS, 1}, FORM_DENSE, SCALES_SANE);
    tensor *routed = weighted_sum(p, c, ggml_mul_mat_id(p->ctx, experts, operand(p, c, c->length), ids_for(p, c)));
    tensor *shared = ggml_mul_mat(p->ctx, random_weights(p, GGML_TYPE_Q8_0, c->length, c->length), x);
    problem_output(p, ggml_add(p->ctx, ggml_add(p->ctx, routed, shared), x));
}

static void add(const char *name, builder *build, struct gate c) {
    ADD_CASE(FUSED, SMALL | (c.twist == NO_EXPERT && !host_skips_experts() ? ABSENT : 0), build, &c,
             "gated/%s/l%d/k%d/n%d%s/", name, c.length, c.parts, c.tokens, twist_names[c.twist]);
}

void add_gate_cases(void) {
    for (enum twist twist = PLAIN; twist <= NO_EXPERT; twist++) {
        if (twist < BAD_ID) {
            add("attention", build_attention_gate, (struct gate){256, 3, 5, twist});
            add("softcap", build_softcap, (struct gate){1001, 1, 3, twist});
        }
        add("biased-unit", build_biased_unit, (struct gate){164, 4, 3, twist});
        add("biased-sum", build_biased_sum, (struct gate){165, 6, 3, twist});
    }
    add("softcap", build_softcap, (struct gate){1 << 15, 1, 3, EDGES});
    add("attention", build_attention_gate, (struct gate){256, 24, 70, PLAIN});
    add("biased-unit", build_biased_unit, (struct gate){2880, 4, 13, PLAIN});
    add("biased-unit", build_biased_unit, (struct gate){33, 4, 1, PLAIN});
    add("biased-sum", build_biased_sum, (struct gate){2880, 4, 13, PLAIN});
    add("shared-expert", build_shared_expert, (struct gate){64, 3, 2, PLAIN});
}
