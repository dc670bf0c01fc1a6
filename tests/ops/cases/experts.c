/* MUL_MAT_ID: each token's slots name the experts that multiply it. Alone, and as a gated pair. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>

/* How the ids are chosen and laid out, or what else is unusual. */
#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(DENSE_IDS, "/dense-ids")        /* the others are the first columns of a ranking, as top-k gives */              \
    X(REPEATED, "/repeated-ids")      /* a token names an expert several times */                                      \
    X(FEW_EXPERTS, "/unused-experts") /* all ids are among a few experts at either end */                              \
    X(ONE_EXPERT, "/one-expert")                                                                                       \
    X(BAD_TOKENS, "/bad-tokens")                                                                                       \
    X(VARIED_ROWS, "/varied-rows")                                                                                     \
    X(UNALIGNED, "/unaligned")                                                                                         \
    X(PERMUTED, "/permuted")                                                                                           \
    X(NEGATIVE_ID, "/bad-id-negative")                                                                                 \
    X(COUNT_AS_ID, "/bad-id-count")                                                                                    \
    X(HUGE_ID, "/bad-id-huge")                                                                                         \
    X(MINUS_TWO, "/bad-id-minus-two")                                                                                  \
    X(SKIPPED, "/skipped-ids") /* a third of the ids are -1, and the first expert, which none names, is not finite */  \
    X(CACHED, "/cached")       /* the experts are a view of more, as in the host's expert cache */                     \
    X(UP_FIRST, "/up-first")                                                                                           \
    X(OTHER_IDS, "/other-ids") /* for the second product, so that the two may not be fused */                          \
    X(GATE_KEPT, "/gate-kept")                                                                                         \
    X(OVER_INPUT, "/over-input")                                                                                       \
    X(OVER_IDS, "/over-ids")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

/* Whether a token has one row of activations for all its slots, or one for each. */
enum rows { BROADCAST, PER_SLOT };

struct mixture {
    enum ggml_type type;
    int experts, used, m, k, n;
    enum rows rows;
    enum twist twist;
};

struct gated {
    struct mixture mixture;
    enum ggml_type up_type;
    enum ggml_glu_op unit;
};

static int64_t choose_expert(struct problem *p, const struct mixture *c, const int64_t *ranking, int slot) {
    switch (c->twist) {
    case REPEATED: return ranking[rng_below(&p->rng, 2)];
    case FEW_EXPERTS: return (c->experts - 1 + (ranking[0] + slot) % (c->used + 1)) % c->experts;
    case ONE_EXPERT: return c->experts - 2;
    case SKIPPED: return ranking[slot] % 3 ? ranking[slot] : -1;
    default: return ranking[slot];
    }
}

/* The columns that the view leaves out hold ids that would fail the call. */
static tensor *make_ids(struct problem *p, const struct mixture *c) {
    const int64_t length = c->twist == DENSE_IDS ? c->used : c->twist == OVER_IDS ? c->used * c->m : c->experts;
    tensor *leaf = problem_input(p, GGML_TYPE_I32, length, c->n, 1, 1);
    int32_t *ids = host_data(p, leaf);
    for (int64_t token = 0; token < c->n && p->purpose != FOR_SUPPORT; token++) {
        int64_t *ranking = rng_permutation(&p->rng, c->experts);
        for (int slot = 0; slot < length; slot++) {
            ids[token * length + slot] = slot < c->used ? (int32_t)choose_expert(p, c, ranking, slot) : -1;
        }
        free(ranking);
    }
    if (c->twist >= NEGATIVE_ID && c->twist <= MINUS_TWO) {
        const int32_t bad[] = {-1, c->experts, INT32_MAX, -2};
        ids[c->n / 2 * length + c->used - 1] = bad[c->twist - NEGATIVE_ID];
        p->bad_ids = true;
    }
    return c->twist == DENSE_IDS ? leaf : slice(p, leaf, 0, 0, c->used);
}

static void shape_bad_tokens(const struct draft *draft, const void *unused) {
    (void)unused;
    if (draft->row % 3 == 1) {
        draft->values[rng_below(draft->rng, draft->length)] = draft->row % 2 ? NAN : INFINITY;
    }
}

static tensor *make_activations(struct problem *p, const struct mixture *c) {
    const int64_t ne[4] = {c->k, c->rows == PER_SLOT ? c->used : 1, c->n, 1};
    const enum form form = c->twist == UNALIGNED ? FORM_PADDED : c->twist == PERMUTED ? FORM_PERMUTED : FORM_DENSE;
    shaper *shape = c->twist == BAD_TOKENS ? shape_bad_tokens : c->twist == VARIED_ROWS ? shape_varied_rows : NULL;
    return formed_input(p, GGML_TYPE_F32, ne, form, shape, NULL);
}

static int64_t count_unused(const struct problem *p, const tensor *ids, int experts) {
    bool *used = allocate((size_t)experts * sizeof *used);
    int64_t unused = experts;
    for (int64_t i = 0; i < ggml_nelements(ids); i++) {
        const int32_t expert = expert_at(p, ids, i % ids->ne[0], i / ids->ne[0]);
        unused -= !used[expert];
        used[expert] = true;
    }
    free(used);
    return unused;
}

static tensor *make_product(struct problem *p, const struct mixture *c, enum ggml_type type, tensor *x, tensor *ids) {
    const int others = c->twist == CACHED ? 8 : 0;
    tensor *w = formed_weights(p, type, (int64_t[]){c->k, c->m, others + c->experts, 1}, FORM_DENSE, SCALES_SANE);
    w = others ? slice(p, w, 2, others, c->experts) : w;
    if (c->twist == SKIPPED) {
        fill_junk(&p->rng, host_data(p, w), w->nb[2]);
    }
    tensor *y = ggml_mul_mat_id(p->ctx, w, x, ids);
    p->flops += 2.0 * c->k * (double)ggml_nelements(y);
    p->idle_bytes += p->purpose == FOR_TIMING ? (size_t)count_unused(p, ids, c->experts) * w->nb[2] : 0;
    return y;
}

static void build_mixture(struct problem *p, const void *params) {
    const struct mixture *c = params;
    tensor *x = make_activations(p, c);
    tensor *y = problem_output(p, make_product(p, c, c->type, x, make_ids(p, c)));
    add_alone_twins(p, y, (struct token_dims){2, {SHARED, 2, 1}});
    if (c->twist == CACHED && p->purpose == FOR_TEST) {
        tensor *uncached = node_like(p, y, y->ne);
        uncached->src[0] = leaf_from(p, y->src[0]);
        add_twin(p, CHECK_ORDER, uncached, y, "as plain weights, experts", c->experts);
    }
}

static void build_gated(struct problem *p, const void *params) {
    const struct gated *pair = params;
    const struct mixture *c = &pair->mixture;
    tensor *x = make_activations(p, c);
    tensor *ids = make_ids(p, c);
    tensor *gate = make_product(p, c, c->type, x, ids);
    tensor *up = make_product(p, c, pair->up_type, x, c->twist == OTHER_IDS ? make_ids(p, c) : ids);
    problem_expand(p, c->twist == UP_FIRST ? up : gate);
    tensor *y = ggml_glu_split(p->ctx, gate, up, pair->unit);
    if (c->twist == OVER_INPUT || c->twist == OVER_IDS) {
        overlay(y, c->twist == OVER_INPUT ? x : ids->view_src, 0);
    }
    problem_output(p, y);
    if (c->twist == GATE_KEPT) {
        problem_output(p, gate);
    }
    p->bits_only = c->twist == BAD_TOKENS;
}

#define MIXTURE_FORMAT "e%d/u%d/m%d/k%d/n%d/%s%s/"
#define MIXTURE_FIELDS(c)                                                                                              \
    (c).experts, (c).used, (c).m, (c).k, (c).n, (c).rows == PER_SLOT ? "per-slot" : "broadcast", twist_names[(c).twist]

static void add(unsigned flags, struct mixture c) {
    ADD_CASE("MUL_MAT_ID", flags, build_mixture, &c, "%s/" MIXTURE_FORMAT, ggml_type_name(c.type), MIXTURE_FIELDS(c));
}

static void add_gated(unsigned flags, struct mixture mixture, enum ggml_type up_type, enum ggml_glu_op unit) {
    const struct gated c = {mixture, up_type, unit};
    ADD_CASE(FUSED, flags, build_gated, &c, "experts/%s/%s-%s/" MIXTURE_FORMAT, ggml_glu_op_name(unit),
             ggml_type_name(mixture.type), ggml_type_name(up_type), MIXTURE_FIELDS(mixture));
}

/* With few experts, 9, 40 and 150 tokens give an expert about 5, 20 and 75 columns. */
static void add_type(enum ggml_type type) {
    const int block = length_step(type);
    const int ragged = 256 + block;
    add(SMALL, (struct mixture){type, 8, 2, 33, ragged, 1, BROADCAST, PLAIN});
    add(SMALL, (struct mixture){type, 4, 2, 17, block, 9, PER_SLOT, PLAIN});
    add(SMALL, (struct mixture){type, 4, 2, 19, ragged, 40, BROADCAST, PLAIN});
    add(LARGE, (struct mixture){type, 4, 2, 129, ragged, 150, PER_SLOT, PLAIN});
    add(LARGE, (struct mixture){type, 5, 3, 65, 2048 + ragged, 5, PER_SLOT, PLAIN});
    add(LARGE, (struct mixture){type, 3, 2, 17, 2048 + ragged, 70, BROADCAST, PLAIN});
    add_gated(SMALL, (struct mixture){type, 4, 2, 21, ragged, 2, BROADCAST, PLAIN}, type, GGML_GLU_OP_SWIGLU);
    add_gated(LARGE, (struct mixture){type, 4, 2, 73, ragged, 70, BROADCAST, PLAIN}, type, GGML_GLU_OP_SWIGLU);
    if (!ggml_is_quantized(type) && type != TYPE_F8) {
        add(SMALL, (struct mixture){type, 8, 2, 33, 301, 1, BROADCAST, PLAIN});
        add(SMALL, (struct mixture){type, 4, 3, 18, 7, 40, PER_SLOT, PLAIN});
    }
}

static void add_routings(enum ggml_type type, int k) {
    static const int widths[] = {1, 2, 5, 8, 9, 16, 17, 32, 33, 64, 129, 512};
    static const int counts[][2] = {{1, 1}, {2, 2}, {60, 4}, {256, 8}, {257, 6}, {512, 10}, {1025, 3}};
    for (int64_t i = 0; i < COUNT(widths); i++) {
        add(SMALL, (struct mixture){type, 128, 8, 16, k, widths[i], i % 2, PLAIN});
    }
    for (int n = 3; n <= 70; n += 67) {
        for (int64_t i = 0; i < COUNT(counts); i++) {
            add(SMALL, (struct mixture){type, counts[i][0], counts[i][1], 5, k, n, i % 2, PLAIN});
        }
        for (enum twist twist = DENSE_IDS; twist <= PERMUTED; twist++) {
            add(SMALL, (struct mixture){type, 16, 4, 24, k, n, PER_SLOT, twist});
            add(LARGE, (struct mixture){type, 16, 4, 24, k, n, BROADCAST, twist});
        }
    }
}

/* With one expert and one slot, the expert's columns are the tokens, so they can end at each tile's edge. */
static void add_tile_edges(void) {
    for (int edge = 8; edge <= 256; edge *= 2) {
        for (int n = edge - 1; n <= edge + 1; n++) {
            add(SMALL, (struct mixture){GGML_TYPE_Q8_0, 3, 1, n, 32, n, BROADCAST, ONE_EXPERT});
        }
    }
}

static void add_bad_ids(int n) {
    for (enum twist twist = NEGATIVE_ID; twist <= MINUS_TWO; twist++) {
        const enum ggml_type type = twist == COUNT_AS_ID ? GGML_TYPE_F32 : GGML_TYPE_Q8_0;
        const unsigned flags = twist == NEGATIVE_ID && host_skips_experts() ? SMALL | ABSENT : SMALL;
        add(flags, (struct mixture){GGML_TYPE_Q4_K, 8, 2, 20, 256, n, PER_SLOT, twist});
        add_gated(flags, (struct mixture){type, 8, 2, 20, 64, n, BROADCAST, twist}, type, GGML_GLU_OP_SWIGLU);
    }
}

/* What the host's expert cache asks for. Past 4,096 slots the columns cannot be sorted. */
static void add_expert_cache(int n) {
    static const enum ggml_type types[] = {GGML_TYPE_Q4_K, GGML_TYPE_Q8_0, GGML_TYPE_F16, GGML_TYPE_F32};
    const unsigned skipping = host_skips_experts() ? SMALL : SMALL | ABSENT;
    for (int64_t i = 0; i < COUNT(types); i++) {
        add(skipping, (struct mixture){types[i], 8, 4, 20, 256, n, PER_SLOT, SKIPPED});
        add_gated(skipping, (struct mixture){types[i], 8, 4, 20, 256, n, BROADCAST, SKIPPED}, types[i],
                  GGML_GLU_OP_SWIGLU);
        add(SMALL, (struct mixture){types[i], 16, 4, 20, 256, n, PER_SLOT, CACHED});
    }
    add(skipping, (struct mixture){GGML_TYPE_F16, 8, 4, 20, 7, n, PER_SLOT, SKIPPED});
    const struct mixture many = {GGML_TYPE_Q8_0, 5000, 40, 6, 32, n, BROADCAST, CACHED};
    add(SMALL, many);
    add_gated(SMALL, many, many.type, GGML_GLU_OP_SWIGLU);
}

static void add_gated_twists(int n) {
    static const enum twist twists[] = {REPEATED,  ONE_EXPERT, BAD_TOKENS, UP_FIRST,
                                        OTHER_IDS, GATE_KEPT,  OVER_INPUT, OVER_IDS};
    const enum ggml_type q4 = GGML_TYPE_Q4_K;
    struct mixture c = {q4, 16, 4, 40, 256, n, BROADCAST, PLAIN};
    add_gated(SMALL, c, q4, GGML_GLU_OP_GEGLU);
    add_gated(SMALL, c, q4, GGML_GLU_OP_REGLU);
    add_gated(SMALL, c, GGML_TYPE_IQ3_S, GGML_GLU_OP_SWIGLU);
    for (int64_t i = 0; i < COUNT(twists); i++) {
        c.twist = twists[i];
        add_gated(SMALL, c, q4, GGML_GLU_OP_SWIGLU);
    }
}

/* The 30B shape's products: up and gate, then down. */
static void add_model_shapes(unsigned flags, int n) {
    const struct mixture up = {GGML_TYPE_Q4_K, 128, 8, 768, 2048, n, BROADCAST, PLAIN};
    add(flags, up);
    add(flags, (struct mixture){GGML_TYPE_Q4_K, 128, 8, 2048, 768, n, PER_SLOT, PLAIN});
    if (flags & PERF) {
        add_gated(flags, up, up.type, GGML_GLU_OP_SWIGLU);
    }
}

void add_expert_cases(void) {
    static const int timed_widths[] = {1, 5, 32, 512};
    for (int i = 0; i < weight_type_count(); i++) {
        add_type(weight_type(i));
    }
    add_routings(GGML_TYPE_Q4_K, 256);
    add_routings(GGML_TYPE_F32, 33);
    add_tile_edges();
    for (int n = 3; n <= 70; n += 67) {
        add_bad_ids(n);
        add_expert_cache(n);
        add_gated_twists(n);
    }
    add(SMALL, (struct mixture){GGML_TYPE_F16, 128, 8, 16, 129, 512, PER_SLOT, ONE_EXPERT});
    /* A workload of thousands of tokens, then f32 rows on bf16 weights, which must not find its traces. */
    add(SMALL, (struct mixture){GGML_TYPE_Q4_0, 128, 4, 32, 64, 4096, PER_SLOT, PLAIN});
    add(SMALL, (struct mixture){GGML_TYPE_BF16, 128, 4, 48, 192, 300, PER_SLOT, PLAIN});
    /* More slots than a grid's second dimension can count. */
    add(SMALL, (struct mixture){GGML_TYPE_Q8_0, 128, 8, 16, 32, 8192, BROADCAST, PLAIN});
    add(LARGE, (struct mixture){GGML_TYPE_F32, 128, 8, 16, 32, 8200, PER_SLOT, PLAIN});
    add_model_shapes(LARGE, 5);
    for (int64_t i = 0; i < COUNT(timed_widths); i++) {
        add_model_shapes(PERF, timed_widths[i]);
    }
}
