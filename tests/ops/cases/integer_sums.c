/* Products with weights, at what is particular to their integer sums: refined K blocks, sums at their bound, K slices
 * and scales of every kind. Each kind of product meets each kernel. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <string.h>

#define KINDS(X)                                                                                                       \
    X(DENSE, "dense")                                                                                                  \
    X(NORMED, "norm")                                                                                                  \
    X(GATED, "gated")                                                                                                  \
    X(SORTED, "few-experts")    /* so few that the columns are sorted, from two tokens on */                           \
    X(UNSORTED, "many-experts") /* twice as many as columns, so that they are not */                                   \
    X(GATED_EXPERTS, "gated-experts")
enum kind { KINDS(ENUM_ITEM) KIND_COUNT };
static const char *const kind_names[] = {KINDS(NAME_ITEM)};

#define TWISTS(X)                                                                                                      \
    X(EVEN, "even")                                                                                                    \
    X(SOME_OUTLIERS, "some-outliers") /* in some K blocks of some tokens */                                            \
    X(OUTLIERS, "outliers")                                                                                            \
    X(TINY_COLUMNS, "outliers-on-tiny-weights") /* so that the result rests on both low limbs */                       \
    X(PEAKS, "peaks") /* from just under to just over the size at which one element has its block refined */           \
    X(LARGE_COLUMNS, "large-columns") /* of float weights, which meet small activations */                             \
    X(SOME_UNEVEN, "some-uneven")     /* K blocks of float weights, on either side of the ratio that makes them so */  \
    X(UNLIKE_PRECISIONS, "only-up-asks") /* for f32 activations */                                                     \
    X(FULL_SUMS, "full-sums")                                                                                          \
    X(BAD_SCALES, "bad-scales") /* negative, zero, subnormal and huge, and in some rows not finite */
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

enum { K_BLOCK = 256, OUTLIER = 1000, FEW_EXPERTS = 3, USED = 2, HEAVY_BLOCKS = 4 };

struct sums {
    enum kind kind;
    enum ggml_type type;
    int m, k, n;
    enum twist twist;
    bool asks_f32; /* for f32 activations */
};

struct operands {
    const struct sums *c;
    uint8_t heavy_bytes[HEAVY_BLOCKS][K_BLOCK * sizeof(float)];
    float heavy[HEAVY_BLOCKS][K_BLOCK];
};

/* One in each K block, at a place that moves from block to block. */
static int64_t outlier_channel(int64_t block, int64_t length) {
    return block * K_BLOCK + (5 + block * 67) % min64(K_BLOCK, length - block * K_BLOCK);
}

/* Tiles of every width get K blocks in which no token is refined, and others in which a few are. */
static bool has_outlier(const struct sums *c, int64_t token, int64_t block) {
    return c->twist != SOME_OUTLIERS ||
           (token % 11 % 3 == 0 && (block + token / 44) % 3 != 1 && (token + block) % 4 != 3);
}

/* The activations lie on the heaviest weights and have their signs, with the same sum for either sign. */
static void follow_weights(const struct draft *draft, const float *weights) {
    float top = 0;
    float sums[2] = {0};
    for (int i = 0; i < K_BLOCK; i++) {
        top = fmaxf(top, fabsf(weights[i]));
    }
    for (int64_t i = 0; i < draft->length; i++) {
        const float weight = weights[i % K_BLOCK];
        draft->values[i] = fabsf(weight) < 0.85F * top ? 0 : 4 + draft->values[i];
        sums[weight < 0] += draft->values[i];
    }
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] /= draft->values[i] == 0 ? 1 : weights[i % K_BLOCK] < 0 ? -sums[1] : sums[0];
    }
}

static void shape_activations(const struct draft *draft, const void *arg) {
    const struct operands *operands = arg;
    const struct sums *c = operands->c;
    if (c->twist == FULL_SUMS) {
        follow_weights(draft, operands->heavy[draft->row % HEAVY_BLOCKS]);
    }
    for (int64_t block = 0; c->twist == PEAKS && block * K_BLOCK < draft->length; block++) {
        draft->values[outlier_channel(block, draft->length)] = (float)(80 + rng_below(draft->rng, 50));
    }
    for (int64_t block = 0; c->twist == LARGE_COLUMNS && block * K_BLOCK < draft->length; block++) {
        draft->values[outlier_channel(block, draft->length)] /= OUTLIER;
    }
    const bool has_outliers = c->twist >= SOME_OUTLIERS && c->twist <= TINY_COLUMNS;
    for (int64_t block = 0; has_outliers && block * K_BLOCK < draft->length; block++) {
        if (has_outlier(c, draft->row, block)) {
            float *x = &draft->values[outlier_channel(block, draft->length)];
            *x = copysignf(OUTLIER, *x) + *x * OUTLIER / 8;
        }
    }
}

/* Near 1, so that outliers stay outliers and signs stay as they are. */
static void shape_gain(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = 1 + draft->values[i] / 16;
    }
}

static void shape_tiny_columns(const struct draft *draft, const void *unused) {
    (void)unused;
    scale_draft(draft, 100); /* FP8 holds both sizes */
    for (int64_t block = 0; block * K_BLOCK < draft->length; block++) {
        draft->values[outlier_channel(block, draft->length)] /= OUTLIER;
    }
}

static void shape_large_columns(const struct draft *draft, const void *unused) {
    (void)unused;
    scale_draft(draft, 0.25F); /* FP8 holds both sizes */
    for (int64_t block = 0; block * K_BLOCK < draft->length; block++) {
        float *x = &draft->values[outlier_channel(block, draft->length)];
        *x = copysignf(0.25F * OUTLIER, *x) + *x * OUTLIER / 8;
    }
}

/* In a third of the K blocks the top is 16, and one set of weights is zeros, or has a largest at, under or over 1. */
static void shape_some_uneven(const struct draft *draft, const void *unused) {
    static const float largest[] = {0, 0.125F, 0.9375F, 1, 1.125F};
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = fminf(fmaxf(4 * draft->values[i], -16), 16);
    }
    for (int64_t first = 0; first < draft->length; first += K_BLOCK) {
        const int64_t count = min64(K_BLOCK, draft->length - first);
        if (rng_below(draft->rng, 3)) {
            continue;
        }
        const float small = largest[rng_below(draft->rng, COUNT(largest))];
        const int64_t chosen = rng_below(draft->rng, count);
        draft->values[first + (chosen + 2) % count] = -16;
        for (int64_t i = 0; i < count; i++) {
            const bool is_in_set = i / 64 == chosen / 64 && i / 2 % 4 == chosen / 2 % 4;
            draft->values[first + i] = i == chosen ? -small : draft->values[first + i] * (is_in_set ? small / 32 : 1);
        }
    }
}

/* The K blocks of a row differ in size, and some are zeros. */
static void shape_varied_blocks(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        const int step = (int)((draft->row * 5 + i / K_BLOCK * 3) % 8);
        draft->values[i] *= step ? ldexpf(1, 4 * step - 22) : 0;
    }
}

static tensor *make_weights(struct problem *p, const struct operands *operands, int64_t experts) {
    const struct sums *c = operands->c;
    tensor *w = formed_weights(p, c->type, (int64_t[]){c->k, c->m, experts, 1}, FORM_DENSE,
                               c->twist == BAD_SCALES ? SCALES_WILD : SCALES_SANE);
    if (p->purpose == FOR_SUPPORT) {
        return w;
    }
    if (c->twist == TINY_COLUMNS || (c->twist == BAD_SCALES && !ggml_is_quantized(c->type))) {
        fill(p, w, c->twist == TINY_COLUMNS ? shape_tiny_columns : shape_varied_blocks, NULL);
    }
    if (c->twist == LARGE_COLUMNS || c->twist == SOME_UNEVEN) {
        fill(p, w, c->twist == LARGE_COLUMNS ? shape_large_columns : shape_some_uneven, NULL);
    }
    if (c->twist == BAD_SCALES && has_half_scale(c->type) == ggml_is_quantized(c->type)) {
        spoil_rows(p, w);
    }
    const size_t size = ggml_row_size(c->type, K_BLOCK);
    for (size_t at = 0; c->twist == FULL_SUMS && at < ggml_nbytes(w); at += size) {
        memcpy((uint8_t *)host_data(p, w) + at, operands->heavy_bytes[at / w->nb[1] % HEAVY_BLOCKS], size);
    }
    return w;
}

static tensor *make_product(struct problem *p, const struct operands *operands, tensor *x, tensor *ids, int experts) {
    tensor *w = make_weights(p, operands, experts);
    tensor *y = ids ? ggml_mul_mat_id(p->ctx, w, x, ids) : ggml_mul_mat(p->ctx, w, x);
    y->op_params[ACTIVATION_PRECISION] = operands->c->asks_f32 ? GGML_PREC_F32 : 0;
    p->flops += 2.0 * operands->c->k * (double)ggml_nelements(y);
    return y;
}

static void build_sums(struct problem *p, const void *params) {
    const struct sums *c = params;
    struct operands operands = {.c = c};
    for (int i = 0; i < HEAVY_BLOCKS && c->twist == FULL_SUMS && p->purpose != FOR_SUPPORT; i++) {
        draw_heavy_weights(c->type, &p->rng, operands.heavy_bytes[i], operands.heavy[i], K_BLOCK);
    }
    const int experts = c->kind < SORTED ? 1 : c->kind == UNSORTED ? 2 * USED * c->n : FEW_EXPERTS;
    tensor *ids = c->kind < SORTED ? NULL : random_indices(p, GGML_TYPE_I32, experts, USED, c->n, 1);
    tensor *x = problem_input(p, GGML_TYPE_F32, c->k, ids ? 1 : c->n, ids ? c->n : 1, 1);
    fill(p, x, shape_activations, &operands);
    if (c->kind == NORMED) {
        tensor *gain = problem_input(p, GGML_TYPE_F32, c->k, 1, 1, 1);
        fill(p, gain, shape_gain, NULL);
        x = ggml_mul(p->ctx, ggml_rms_norm(p->ctx, x, 1e-6F), gain);
    }
    tensor *y = make_product(p, &operands, x, ids, experts);
    if (c->kind == GATED || c->kind == GATED_EXPERTS) {
        tensor *up = make_product(p, &operands, x, ids, experts);
        up->op_params[ACTIVATION_PRECISION] |= c->twist == UNLIKE_PRECISIONS ? GGML_PREC_F32 : 0;
        y = ggml_swiglu_split(p->ctx, y, up);
    } else if (c->kind != NORMED) {
        add_alone_twins(p, y, ids ? (struct token_dims){2, {SHARED, 2, 1}} : (struct token_dims){1, {SHARED, 1}});
    }
    problem_output(p, y);
    p->uneven_weights = c->twist == BAD_SCALES;
    p->bits_only = c->twist == BAD_SCALES && (c->type == GGML_TYPE_MXFP4 || y->op == GGML_OP_GLU);
}

static void add(unsigned flags, struct sums c) {
    if (c.type == GGML_TYPE_F32) { /* with fewer rows it is taken for a router */
        c.m += MOST_ROUTER_ROWS;
        flags = c.n > 5 || c.kind != DENSE || c.k > 1024 ? LARGE : flags;
    }
    if (c.k % length_step(c.type) == 0 && (c.kind != UNSORTED || (int64_t)c.n * c.m * c.k < 1 << 23)) {
        const char *op = c.kind == DENSE ? "MUL_MAT" : c.kind == SORTED || c.kind == UNSORTED ? "MUL_MAT_ID" : FUSED;
        ADD_CASE(op, flags, build_sums, &c, "sums/%s/%s/%dx%dx%d/%s%s/", kind_names[c.kind], ggml_type_name(c.type),
                 c.m, c.k, c.n, twist_names[c.twist], c.asks_f32 ? "/f32-activations" : "");
    }
}

/* One for each tile of tokens, and for several tiles with and without a short one. */
static const int widths[] = {1, 5, 16, 32, 64, 130, 512};

/* A CPU has no tiles of tokens, so a few widths are enough there. */
static unsigned size_for(bool is_wanted) {
    return is_wanted ? SMALL : LARGE;
}

static void add_type(enum ggml_type type, int number) {
    const int k = 3 * K_BLOCK + length_step(type) % K_BLOCK;
    for (int i = 0; i < COUNT(widths); i++) {
        const int n = widths[i];
        add(size_for(n == 1 || n == 16), (struct sums){DENSE, type, 22, k, n, SOME_OUTLIERS, false});
        add(size_for(n == 5), (struct sums){DENSE, type, 22, k, n, OUTLIERS, false});
        add(size_for(n == 5), (struct sums){DENSE, type, 22, k, n, EVEN, true});
        add(size_for(n == 5), (struct sums){DENSE, type, 22, K_BLOCK, n, FULL_SUMS, false});
        add(size_for(n == 16), (struct sums){DENSE, type, 22, K_BLOCK, n, FULL_SUMS, true});
        add(size_for(n == 5), (struct sums){DENSE, type, 70, k, n, BAD_SCALES, i % 2});
        if (!ggml_is_quantized(type)) {
            add(size_for(n <= 16), (struct sums){DENSE, type, 22, 3 * K_BLOCK, n, TINY_COLUMNS, false});
            add(size_for(n <= 16), (struct sums){DENSE, type, 22, 3 * K_BLOCK, n, PEAKS, false});
            add(size_for(n <= 16), (struct sums){DENSE, type, 22, 3 * K_BLOCK, n, LARGE_COLUMNS, false});
            add(size_for(n <= 32), (struct sums){DENSE, type, 70, 4352 + 80, n, SOME_UNEVEN, i % 2});
            for (enum kind kind = NORMED; kind < KIND_COUNT; kind++) {
                add(size_for(n == 5), (struct sums){kind, type, 22, k, n, SOME_UNEVEN, false});
            }
        }
        /* Every type meets every kind, and every width in one of them. */
        const enum kind kind = NORMED + (i + number) % (KIND_COUNT - NORMED);
        add(size_for(n == 5), (struct sums){kind, type, 22, k, n, SOME_OUTLIERS, false});
        add(LARGE, (struct sums){DENSE, type, 22, 4352, n, SOME_OUTLIERS, false});
    }
}

static void add_kinds(enum ggml_type type) {
    const enum twist refined = ggml_is_quantized(type) ? OUTLIERS : TINY_COLUMNS;
    for (enum kind kind = NORMED; kind < KIND_COUNT; kind++) {
        for (int i = 0; i < COUNT(widths); i++) {
            const int n = widths[i];
            add(size_for(n <= 16), (struct sums){kind, type, 22, 3 * K_BLOCK, n, SOME_OUTLIERS, false});
            add(size_for(n == 5), (struct sums){kind, type, 22, 2 * K_BLOCK, n, refined, false});
            add(size_for(n == 5), (struct sums){kind, type, 22, 2 * K_BLOCK, n, EVEN, true});
            add(LARGE, (struct sums){kind, type, 22, K_BLOCK, n, FULL_SUMS, i % 2});
            add(LARGE, (struct sums){kind, type, 70, 2 * K_BLOCK, n, BAD_SCALES, false});
        }
    }
}

/* A K slice has 4,096 elements. Few rows leave SMs idle, so that a dense product takes split-K. */
static void add_slices(enum ggml_type type) {
    const int depths[] = {4352, 8448, 14336, 8192 + length_step(type)};
    for (int i = 0; i < COUNT(widths); i++) {
        for (int j = 0; j < COUNT(depths); j++) {
            const enum kind kind = NORMED + (i + j) % ((widths[i] > 64 ? SORTED : KIND_COUNT) - NORMED);
            add(size_for(widths[i] == 5), (struct sums){DENSE, type, 22, depths[j], widths[i], SOME_OUTLIERS, false});
            add(size_for(widths[i] == 1), (struct sums){kind, type, 22, depths[j], widths[i], SOME_OUTLIERS, false});
            add(LARGE, (struct sums){DENSE, type, 150, depths[j], widths[i], EVEN, false});
        }
    }
}

/* So many tiles that none is split. */
static void add_unsplit_slices(enum ggml_type type) {
    add(LARGE, (struct sums){DENSE, type, 17100, 4352, 32, SOME_OUTLIERS, false});
    add(LARGE, (struct sums){GATED, type, 8600, 4352, 64, SOME_OUTLIERS, false});
    add(LARGE, (struct sums){DENSE, type, 4400, 8448, 512, SOME_OUTLIERS, false});
}

/* A GPU has a kernel for long rows of 16-bit floats, if they are fewer than its SMs. Beyond that, the GEMV takes them. */
static void add_few_rows(enum ggml_type type) {
    for (enum twist twist = EVEN; twist <= BAD_SCALES; twist++) {
        const int k = twist == FULL_SUMS || twist == PEAKS ? 5 * K_BLOCK : 9 * K_BLOCK + 8;
        if (twist != UNLIKE_PRECISIONS) {
            add(SMALL, (struct sums){DENSE, type, 17, k, twist % 2 ? 16 : 3, twist, twist == EVEN});
        }
    }
    add(LARGE, (struct sums){DENSE, type, 200, 4352 + 80, 5, SOME_UNEVEN, false});
}

void add_integer_sum_cases(void) {
    static const enum ggml_type common[] = {GGML_TYPE_Q4_K, GGML_TYPE_Q6_K, GGML_TYPE_Q8_0, GGML_TYPE_F16};
    static const int timed_widths[] = {1, 5, 16, 32, 512};
    for (int i = 0; i < weight_type_count(); i++) {
        add_type(weight_type(i), i);
    }
    for (int i = 0; i < COUNT(common); i++) {
        add_kinds(common[i]);
        add_slices(common[i]);
        add(SMALL, (struct sums){GATED, common[i], 22, K_BLOCK, 5, UNLIKE_PRECISIONS, false});
    }
    add_few_rows(GGML_TYPE_F16);
    add_few_rows(GGML_TYPE_BF16);
    add_unsplit_slices(GGML_TYPE_Q4_K);
    add_unsplit_slices(GGML_TYPE_F16);
    for (int i = 0; i < COUNT(timed_widths); i++) {
        add(PERF, (struct sums){DENSE, GGML_TYPE_Q4_K, 14336, 4096, timed_widths[i], OUTLIERS, false});
        add(PERF, (struct sums){DENSE, GGML_TYPE_F16, 14336, 4096, timed_widths[i], OUTLIERS, false});
        add(PERF, (struct sums){DENSE, GGML_TYPE_F16, 14336, 4096, timed_widths[i], LARGE_COLUMNS, false});
    }
}
