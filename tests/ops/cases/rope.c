/* ROPE and ROPE_BACK: both pairings, partial rotation, frequency factors, YaRN, and a position for each section. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(IN_PLACE, "/in-place") /* as a context shift does it */                                                          \
    X(PARTIAL, "/partial")                                                                                             \
    X(FACTORS, "/factors")                                                                                             \
    X(SCALED, "/scaled")                                                                                               \
    X(YARN, "/yarn")                                                                                                   \
    X(EDGES, "/edges")                                                                                                 \
    X(OFFSET, "/offset")                                                                                               \
    X(OFFSET_IN_PLACE, "/offset-in-place") /* up to the head's end */                                                  \
    X(UNROUNDED, "/unrounded")             /* YaRN's bounds */                                                         \
    X(SECTIONS, "/sections")                                                                                           \
    X(ODD_OFFSET, "/odd-offset")                                                                                       \
    X(PAST_THE_END, "/past-the-end")                                                                                   \
    X(UNKNOWN_YARN, "/unknown-yarn")                                                                                   \
    X(UNKNOWN_PARAMETER, "/unknown-parameter")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

struct rope {
    enum ggml_type type;
    int64_t ne[4]; /* head size, heads, tokens, streams */
    int mode;
    int position; /* of the first token */
    enum form form;
    enum twist twist;
    bool back;
};

static void shape_factors(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = 1 + 2 * fabsf(draft->values[i]);
    }
}

/* Older hosts have no call for these parameters. */
static void twist_parameters(tensor *node, enum twist twist) {
    enum { FIRST, ROTATED, MODE, YARN_FORM, START = 15 };
    int32_t *params = node->op_params;
    const int32_t spare = (int32_t)node->ne[0] - params[ROTATED];
    switch (twist) {
    case OFFSET: params[START] = 6; break;
    case OFFSET_IN_PLACE: params[START] = spare; break;
    case UNROUNDED: params[YARN_FORM] = 1; break;
    case SECTIONS: params[MODE] = GGML_ROPE_TYPE_MROPE; break;
    case ODD_OFFSET: params[START] = 3; break;
    case PAST_THE_END: params[START] = spare + 2; break;
    case UNKNOWN_YARN: params[YARN_FORM] = 2; break;
    case UNKNOWN_PARAMETER: params[FIRST] = 1; break;
    default: break;
    }
}

static void build_rope(struct problem *p, const void *params) {
    const struct rope *c = params;
    const bool partial =
        c->twist == PARTIAL || c->twist == OFFSET || c->twist == OFFSET_IN_PLACE || c->twist == ODD_OFFSET;
    const int rotated = (int)(partial ? c->ne[0] / 8 * 2 : c->ne[0]);
    tensor *x = formed_input(p, c->type, c->ne, c->form, c->twist == EDGES ? shape_edges_and_nan : NULL, NULL);
    tensor *factors = NULL;
    if (c->twist == FACTORS) {
        factors =
            formed_input(p, GGML_TYPE_F32, (const int64_t[]){rotated / 2, 1, 1, 1}, FORM_DENSE, shape_factors, NULL);
    }
    const bool yarn = c->twist == YARN || c->twist == UNROUNDED;
    const bool scaled = c->twist == SCALED || yarn;
    tensor *node = (c->back ? ggml_rope_ext_back : ggml_rope_ext)(
        p->ctx, x, positions_from(p, c->position, c->ne[2]), factors, rotated, c->mode, 4096, c->mode ? 1e6F : 1e4F,
        scaled ? 0.3F : 1, yarn ? 0.75F : 0, scaled ? 1.1F : 1, 32, 1);
    twist_parameters(node, c->twist);
    p->bits_only = c->twist == EDGES;
    problem_output(p, c->twist == IN_PLACE || c->twist == OFFSET_IN_PLACE ? overlay(node, x, 0) : node);
    add_alone_twins(p, node, (struct token_dims){2, {2, 0, SHARED}});
}

static void add(unsigned flags, struct rope c) {
    ADD_CASE(c.back ? "ROPE_BACK" : "ROPE", flags, build_rope, &c, "%s/%s/%s/at%d%s%s/", ggml_type_name(c.type),
             shape_name(c.ne).text, c.mode ? "halves" : "adjacent", c.position, form_names[c.form],
             twist_names[c.twist]);
}

struct sectioned {
    enum ggml_type type;
    int mode, size, rotated;
    int sections[GGML_MROPE_SECTIONS];
    int back_from; /* if not 0, the op is ROPE_BACK with this offset */
};

static tensor *rotate(struct problem *p, struct sectioned c, tensor *x, tensor *positions) {
    tensor *node = (c.back_from ? ggml_rope_multi_back : ggml_rope_multi)(
        p->ctx, x, positions, NULL, c.rotated, c.sections, c.mode, 4096, 1e7F, 1, 0, 1, 32, 1);
    node->op_params[15] = c.back_from;
    return node;
}

static void build_sectioned(struct problem *p, const void *params) {
    enum { TOKENS = 5 };
    const struct sectioned *c = params;
    tensor *x = random_input(p, c->type, c->size, 6, TOKENS, 1);
    tensor *positions = random_indices(p, GGML_TYPE_I32, 30000, (int64_t)TOKENS * GGML_MROPE_SECTIONS, 1, 1);
    tensor *node = problem_output(p, rotate(p, *c, x, positions));
    for (int token = 0; p->purpose == FOR_TEST && token < TOKENS; token++) {
        tensor *own = problem_input(p, GGML_TYPE_I32, GGML_MROPE_SECTIONS, 1, 1, 1);
        for (int i = 0; i < GGML_MROPE_SECTIONS; i++) {
            ((int32_t *)host_data(p, own))[i] = ((int32_t *)host_data(p, positions))[i * TOKENS + token];
        }
        add_twin(p, CHECK_ALONE, rotate(p, *c, slice(p, x, 2, token, 1), own), slice(p, node, 2, token, 1), "token",
                 token);
    }
}

static void add_sectioned(unsigned flags, struct sectioned c) {
    ADD_CASE(c.back_from ? "ROPE_BACK" : "ROPE", flags, build_sectioned, &c, "sections/%s/mode%d/%dof%d/%d.%d.%d.%d/",
             ggml_type_name(c.type), c.mode, c.rotated, c.size, c.sections[0], c.sections[1], c.sections[2],
             c.sections[3]);
}

static void add_sections(void) {
    for (int i = 0; i < 2; i++) {
        const int mode = i ? GGML_ROPE_TYPE_IMROPE : GGML_ROPE_TYPE_MROPE;
        add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F32, mode, 256, 64, {11, 11, 10, 0}, 0});
        add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F32, mode, 256, 64, {11, 11, 10, 0}, 30});
        add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F32, mode, 128, 128, {7, 2, 0, 3}, 0});
        add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F16, mode, 128, 128, {24, 20, 20, 0}, 0});
        add_sectioned(SMALL | REFUSED, (struct sectioned){GGML_TYPE_F32, mode, 64, 64, {9, -1, 8, 0}, 0});
    }
    const int vision = GGML_ROPE_TYPE_VISION;
    add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F32, vision, 64, 32, {16, 16}, 0});
    add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F32, vision, 72, 36, {18, 18, 18, 18}, 0});
    add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F16, vision, 80, 40, {10, 10}, 0});
    add_sectioned(SMALL, (struct sectioned){GGML_TYPE_F32, vision, 128, 64, {9, 3, 20, 7}, 0});
    add_sectioned(SMALL | REFUSED, (struct sectioned){GGML_TYPE_F32, vision, 64, 64, {16, 16}, 0});
    add_sectioned(SMALL | REFUSED, (struct sectioned){GGML_TYPE_F32, vision, 64, 32, {16, 0, 16}, 0});
}

/* What llama.cpp asks about to choose a place for the frequency factors. It rotates nothing. */
static void build_placeholder(struct problem *p, const void *params) {
    const int64_t size = *(const int64_t *)params;
    tensor *x = random_input(p, GGML_TYPE_F32, size, 2, 3, 1);
    tensor *factors = random_input(p, GGML_TYPE_F32, size / 2, 1, 1, 1);
    problem_output(p, ggml_rope_ext(p->ctx, x, positions_from(p, 5, 3), factors, 0, 0, 0, 0, 0, 0, 0, 0, 0));
}

void add_rope_cases(void) {
    /* One thread turns a pair in up to four heads. */
    static const int heads[][2] = {{2, 1}, {64, 3}, {64, 9}, {80, 4}, {128, 5}, {128, 32}, {256, 1}, {576, 2}};
    static const int positions[] = {-700, 0, 29000, 262140, 4000000};
    const enum ggml_type f32 = GGML_TYPE_F32;
    for (int mode = GGML_ROPE_TYPE_NORMAL; mode <= GGML_ROPE_TYPE_NEOX; mode += GGML_ROPE_TYPE_NEOX) {
        for (int64_t i = 0; i < COUNT(heads); i++) {
            add(SMALL, (struct rope){f32, {heads[i][0], heads[i][1], i % 2 ? 17 : 3, 1}, mode, .position = 1056});
        }
        for (int64_t i = 0; i < COUNT(positions); i++) {
            add(SMALL, (struct rope){f32, {128, 2, 5, 1}, mode, .position = positions[i]});
            add(SMALL, (struct rope){f32, {128, 2, 5, 1}, mode, positions[i], .twist = YARN});
        }
        for (enum twist twist = PLAIN; twist <= UNROUNDED; twist++) {
            add(SMALL, (struct rope){f32, {80, 3, 5, 2}, mode, 77, .twist = twist, .back = true});
            add(SMALL, (struct rope){f32, {80, 3, 5, 2}, mode, 77, .twist = twist});
            add(SMALL, (struct rope){GGML_TYPE_F16, {64, 5, 3, 1}, mode, 77, .twist = twist});
        }
        add(SMALL, (struct rope){GGML_TYPE_BF16, {64, 5, 3, 1}, mode, .position = 77});
        add(SMALL, (struct rope){f32, {64, 5, 3, 2}, mode, 77, .form = FORM_PADDED});
        add(SMALL, (struct rope){f32, {64, 5, 3, 2}, mode, 77, .form = FORM_PERMUTED});
    }
    add(LARGE, (struct rope){f32, {16, 1, 65792, 1}, .position = 0});
    add(LARGE | PERF, (struct rope){f32, {128, 32, 512, 1}, .position = 0});
    add(PERF, (struct rope){f32, {128, 32, 1, 1}, .position = 512});
    for (enum twist twist = SECTIONS; twist <= UNKNOWN_PARAMETER; twist++) {
        add(SMALL | REFUSED, (struct rope){f32, {64, 2, 2, 1}, .twist = twist});
    }
    add(SMALL | REFUSED, (struct rope){f32, {4096, 2, 2, 1}, .twist = PLAIN});
    ADD_CASE("ROPE", SMALL, build_placeholder, &(int64_t){64}, "placeholder/");
    add_sections();
}
