/* MUL_MAT of weights by activations. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>

/* What is unusual about a case: its activations, their layout, or its weights. */
#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(OVERFLOWING, "/overflow")                                                                                        \
    X(TINY, "/tiny")                                                                                                   \
    X(HUGE_X, "/huge")                                                                                                 \
    X(MIXED_ROWS, "/mixed-rows")                                                                                       \
    X(SPARSE, "/sparse")                                                                                               \
    X(WIDE_RANGE, "/wide-range")                                                                                       \
    X(BAD_TOKENS, "/bad-tokens")                                                                                       \
    X(PADDED, "/padded")                                                                                               \
    X(UNALIGNED, "/unaligned")                                                                                         \
    X(BATCHED, "/batched")                                                                                             \
    X(PERMUTED, "/permuted")                                                                                           \
    X(BAD_WEIGHTS, "/bad-weights")                                                                                     \
    X(WILD_SCALES, "/wild-scales")                                                                                     \
    X(STACKED_WEIGHTS, "/stacked-weights") /* 2 by 2 matrices, each serving several of the batches */                  \
    X(HEAD_WEIGHTS, "/head-weights")       /* a matrix for each head, as in latent attention */                        \
    X(PADDED_WEIGHTS, "/padded-weights")                                                                               \
    X(PERMUTED_WEIGHTS, "/permuted-weights")                                                                           \
    X(SUBNORMAL_WEIGHTS, "/subnormal-weights")                                                                         \
    X(WIDE_WEIGHTS, "/wide-weights")                                                                                   \
    X(EXTREME_WEIGHTS, "/extreme-weights")                                                                             \
    X(SUBNORMAL_X, "/subnormal")                                                                                       \
    X(HALF_X, "/f16-activations")                                                                                      \
    X(UNKNOWN_PARAMETER, "/unknown-parameter")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

enum { HEADS = 5 };

struct product {
    enum ggml_type type;
    int m, k, n; /* rows of weights, their length, tokens */
    enum twist twist;
};

static void shape_activations(const struct draft *draft, const void *arg) {
    static const float row_sizes[] = {1, 0, 1e30F, 1e-30F, 7e4F};
    static const float bad_values[] = {NAN, INFINITY, -INFINITY};
    float *x = draft->values;
    switch (((const struct product *)arg)->twist) {
    case OVERFLOWING: /* a block whose sum passes f16's range, and one value that does */
        for (int i = 0; i < 32; i++) {
            x[i] = 3000;
        }
        x[draft->length - 1 - draft->row % 32] = 1e5F;
        break;
    case TINY: scale_draft(draft, 1e-30F); break;
    case HUGE_X: scale_draft(draft, 1e30F); break;
    case SUBNORMAL_X: scale_draft(draft, draft->row % 2 ? 1e-41F : 9e37F); break;
    case MIXED_ROWS: scale_draft(draft, row_sizes[draft->row % COUNT(row_sizes)]); break;
    case SPARSE:
        for (int64_t i = 0; i < draft->length; i++) {
            x[i] *= (float)(rng_below(draft->rng, 24) == 0);
        }
        break;
    case WIDE_RANGE: spread_exponents(draft, -30, 10); break;
    case BAD_TOKENS:
        if (draft->row % 2) {
            x[rng_below(draft->rng, draft->length)] = bad_values[draft->row % 3];
        }
        break;
    default: break;
    }
}

static void shape_weights(const struct draft *draft, const void *arg) {
    switch (((const struct product *)arg)->twist) {
    case SUBNORMAL_WEIGHTS: scale_draft(draft, 1e-6F); break;
    case WIDE_WEIGHTS: spread_exponents(draft, -24, 14); break;
    default: { /* rows from 1e-38 to 1e38, and some that hold the whole range */
        const int exponent = (int)(draft->row * 23 % 253) - 127;
        const bool whole = draft->row % 5 == 4;
        spread_exponents(draft, whole ? -127 : exponent, whole ? 125 : exponent);
    }
    }
}

static bool has_stacked_weights(const struct product *c) {
    return c->twist == STACKED_WEIGHTS || c->twist == PERMUTED_WEIGHTS;
}

static tensor *make_weights(struct problem *p, const struct product *c) {
    const int64_t stack = has_stacked_weights(c) ? 2 : 1;
    const enum form form = c->twist == PADDED_WEIGHTS     ? FORM_PADDED
                           : c->twist == PERMUTED_WEIGHTS ? FORM_PERMUTED
                                                          : FORM_DENSE;
    tensor *w = formed_weights(p, c->type, (int64_t[]){c->k, c->m, c->twist == HEAD_WEIGHTS ? HEADS : stack, stack},
                               form, c->twist == WILD_SCALES ? SCALES_WILD : SCALES_SANE);
    if (c->twist == SUBNORMAL_WEIGHTS || c->twist == WIDE_WEIGHTS || c->twist == EXTREME_WEIGHTS) {
        fill(p, w, shape_weights, c);
    }
    if (c->twist == BAD_WEIGHTS) {
        spoil_rows(p, w);
    }
    return w;
}

static tensor *make_activations(struct problem *p, const struct product *c) {
    switch (c->twist) {
    case PADDED: return slice(p, random_input(p, GGML_TYPE_F32, c->k + 64, c->n, 1, 1), 0, 32, c->k);
    case UNALIGNED: return slice(p, random_input(p, GGML_TYPE_F32, c->k + 3, c->n, 1, 1), 0, 1, c->k);
    case BATCHED: return random_input(p, GGML_TYPE_F32, c->k, c->n, 3, 2);
    case STACKED_WEIGHTS:
    case PERMUTED_WEIGHTS: return random_input(p, GGML_TYPE_F32, c->k, c->n, 4, c->n % 2 ? 4 : 2);
    case HEAD_WEIGHTS: return ggml_permute(p->ctx, random_input(p, GGML_TYPE_F32, c->k, HEADS, c->n, 1), 0, 2, 1, 3);
    case PERMUTED: return ggml_permute(p->ctx, random_input(p, GGML_TYPE_F32, c->k, 3, c->n, 1), 0, 2, 1, 3);
    default: break;
    }
    tensor *x = problem_input(p, c->twist == HALF_X ? GGML_TYPE_F16 : GGML_TYPE_F32, c->k, c->n, 1, 1);
    fill(p, x, shape_activations, c);
    return x;
}

static void build_product(struct problem *p, const void *params) {
    const struct product *c = params;
    tensor *w = make_weights(p, c);
    tensor *y = problem_output(p, ggml_mul_mat(p->ctx, w, make_activations(p, c)));
    if (c->twist == UNKNOWN_PARAMETER) {
        y->op_params[COUNT(y->op_params) - 1] = 1;
    }
    if (c->twist == PADDED) { /* newer hosts can allow f16 sums and 8-bit activations, which changes nothing */
        y->op_params[0] = 20;
        y->op_params[ACTIVATION_PRECISION] = 30;
    }
    p->uneven_weights = c->twist == WILD_SCALES || c->twist == WIDE_WEIGHTS;
    /* These take the results out of f32's range. */
    p->bits_only = c->twist == EXTREME_WEIGHTS || c->twist == SUBNORMAL_X ||
                   (c->twist == WILD_SCALES && c->type == GGML_TYPE_MXFP4);
    p->flops = 2.0 * c->k * (double)ggml_nelements(y);
    add_alone_twins(p, y, (struct token_dims){1, {SHARED, 1}});
    if (!has_stacked_weights(c) && c->twist != HEAD_WEIGHTS) {
        add_alone_twins(p, y, (struct token_dims){2, {SHARED, 2}});
    }
}

static void add(unsigned flags, enum ggml_type type, int m, int k, int n, enum twist twist) {
    const struct product c = {type, m, k, n, twist};
    if (k % ggml_blck_size(type) == 0) {
        ADD_CASE("MUL_MAT", flags, build_product, &c, "%s/m%d/k%d/n%d%s/", ggml_type_name(type), m, k, n,
                 twist_names[twist]);
    }
}

/* Every type meets each tile of tokens and each end of a tile of rows, with rows of an odd number of blocks. */
static void add_tiles(enum ggml_type type) {
    static const int widths[] = {31, 32, 33, 63, 64, 65, 113, 127, 128, 129, 321, 2048};
    static const int heights[] = {1, 15, 16, 17, 63, 64, 65, 127, 128, 129};
    const int block = length_step(type);
    const int odd = block == 256 ? block : 256 + block;
    for (int n = 2; n <= 17; n++) {
        add(n == 2 || n == 9 || n == 17 ? SMALL : LARGE, type, 48, 512, n, PLAIN);
    }
    for (int64_t i = 0; i < COUNT(widths); i++) {
        add(widths[i] == 65 ? SMALL : LARGE, type, 40, 512, widths[i], PLAIN);
    }
    for (int64_t i = 0; i < COUNT(heights); i++) {
        const unsigned flags = heights[i] == 15 || heights[i] == 129 ? SMALL : LARGE;
        add(flags, type, heights[i], odd, heights[i] == 1 ? 16 : 1, PLAIN);
        add(flags, type, heights[i], odd, i % 2 ? 33 : 130, PLAIN);
    }
}

/* A K block has 256 elements, and the last one can hold any number of the format's blocks. */
static void add_depths(enum ggml_type type, int n) {
    const int block = length_step(type);
    for (int k = block; k <= 256; k += block < 32 ? 3 * block : block) {
        add(k == block ? SMALL : LARGE, type, 19, k, n, PLAIN);
    }
    add(SMALL, type, 17, 2304 + block, n, PLAIN);
    add(LARGE, type, 17, 4096 - block, n, PLAIN);
}

static void add_operands(enum ggml_type type, int n) {
    const unsigned flags = n < 16 ? SMALL : LARGE;
    const int k = 3 * length_step(type);
    add(SMALL, type, 17, k, n, STACKED_WEIGHTS);
    const unsigned viewed = type == TYPE_F8 ? flags | REFUSED : flags; /* the order-free sum has no FP8 */
    add(viewed, type, 17, k, n, PADDED_WEIGHTS);
    add(viewed, type, 17, k, n, PERMUTED_WEIGHTS);
    add(flags, type, 32, 256, n, OVERFLOWING);
    if (ggml_is_quantized(type)) {
        add(flags, type, 128, 2048, n, PLAIN); /* holds each of 2,048 grid entries 16 times on average */
        add(flags, type, 256, 256, n, WILD_SCALES);
    } else {
        add(viewed, type, 17, 99, n, STACKED_WEIGHTS);
    }
    if (has_half_scale(type)) {
        add(flags, type, 36, 256, n, BAD_WEIGHTS);
    }
}

static void add_timings(enum ggml_type type) {
    static const int widths[] = {1, 5, 512};
    for (int64_t i = 0; i < COUNT(widths); i++) {
        add(PERF, type, 14336, 4096, widths[i], PLAIN);
    }
    for (int n = 1; n <= 8 && (type == TYPE_PQ2_0 || type == TYPE_PTQ1_0); n++) {
        add(PERF, type, 17408, 5120, n, PLAIN);
    }
    if (type == TYPE_PQ2_0 || type == TYPE_PTQ1_0) {
        add(PERF, type, 5120, 17408, 1, PLAIN);
        add(PERF, type, 2 * 17408, 5120, 1, PLAIN);
    }
}

/* Row tiles are 16 and 128, token tiles 8 to 128. K goes in K blocks of 256, and 16 of them make a K slice. */
static void add_edges(enum ggml_type type) {
    static const int widths[] = {31, 32, 33, 63, 64, 65, 113, 127, 128, 129, 321, 512};
    static const int heights[] = {1, 15, 16, 17, 127, 128, 129, 257};
    static const int depths[] = {32, 96, 256, 288, 576, 768, 1280, 2048, 2304, 4096, 14336};
    static const int ragged_depths[] = {1, 7, 9, 100, 255, 257, 1001, 2310};
    for (int n = 1; n <= 17; n++) {
        add(SMALL, type, 48, 512, n, PLAIN);
    }
    for (int64_t i = 0; i < COUNT(widths); i++) {
        add(SMALL, type, 40, 512, widths[i], PLAIN);
    }
    for (int64_t i = 0; i < COUNT(heights); i++) {
        add(SMALL, type, heights[i], 256, heights[i] == 1 ? 16 : 5, PLAIN);
        add(SMALL, type, heights[i], 256, 130, PLAIN);
    }
    add(SMALL, type, 20, 2304, 40, PLAIN); /* split-K with tiles of 64 tokens */
    add(SMALL, type, 129, 256, 29, PLAIN); /* one K slice, so the GEMM's smallest tile has no split-K */
    for (int64_t i = 0; i < COUNT(depths); i++) {
        add(SMALL, type, 33, depths[i], 3, PLAIN);
        add(SMALL, type, 19, depths[i], 70, PLAIN);
    }
    for (int64_t i = 0; i < COUNT(ragged_depths); i++) {
        add(SMALL, type, 33, ragged_depths[i], 3, PLAIN);
        add(SMALL, type, 19, ragged_depths[i], 70, PLAIN);
    }
}

static void add_twists(enum ggml_type type) {
    static const int overflow_widths[] = {1, 63, 64, 512};
    for (int64_t i = 0; i < COUNT(overflow_widths); i++) {
        add(SMALL, type, 32, 256, overflow_widths[i], OVERFLOWING);
    }
    for (int n = 7; n <= 70; n += 63) {
        for (enum twist twist = TINY; twist <= BAD_WEIGHTS; twist++) {
            add(SMALL, type, 36, 768, twist >= BATCHED && twist <= PERMUTED ? n / 3 : n, twist);
        }
        add(SMALL, type, 36, 256, n, SUBNORMAL_X);
        if (!ggml_is_quantized(type)) {
            add(SMALL, type, 36, 768, n, SUBNORMAL_WEIGHTS);
            add(SMALL, type, 36, 768, n, WIDE_WEIGHTS);
        }
        if (type == GGML_TYPE_F32 || type == GGML_TYPE_BF16) {
            add(SMALL, type, 64, 768, n, EXTREME_WEIGHTS);
        }
    }
}

/* The cuts of K depend on the shape of the weights, so real shapes reach code that small ones do not. */
static void add_model_shapes(enum ggml_type type) {
    static const int shapes[][2] = {{14336, 4096}, {4096, 14336}, {1024, 4096}, {4096, 4096}, {128256, 4096}};
    static const int widths[] = {1, 5, 16, 32, 512};
    /* Each is timed on the first shape; the two of Q4_K_M on the shapes that they have there. */
    const int64_t timed = type == GGML_TYPE_Q6_K ? 5 : type == GGML_TYPE_Q4_K ? 4 : 1;
    for (int64_t i = 0; i < timed; i++) {
        for (int64_t j = 0; j < COUNT(widths); j++) {
            add(PERF, type, shapes[i][0], shapes[i][1], widths[j], PLAIN);
        }
    }
    add(SMALL, type, 1536, 576, 5, PLAIN);
    for (int n = 1; n <= 9; n += 4) { /* the GEMV's last pass leaves several consumers idle */
        add(SMALL, type, 33, 5120, n, PLAIN);
    }
    add(SMALL, type, 40, 128, 1, HEAD_WEIGHTS);
    add(SMALL, type, 24, 512, 2, HEAD_WEIGHTS);
    add(SMALL, type, 576, 1536, 20, PLAIN);
    add(LARGE, type, 4096, 4096, 5, PLAIN);
    add(LARGE, type, 1024, 4096, 321, PLAIN);
    add(LARGE, type, 2049, 2304, 33, PLAIN);
    add(LARGE, type, 20001, 512, 129, PLAIN);
    if (type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q6_K) {
        add(LARGE, type, 4096, 4096, 512, PLAIN);
        add(LARGE, type, 14336, 4096, 64, PLAIN);
        add(LARGE, type, 4096, 14336, 16, PLAIN);
        add(LARGE, type, 128256, 512, 8, PLAIN);
        for (int n = 1; n <= 9; n += 4) { /* each block of the GEMV has many tiles, and for long rows several runs */
            add(LARGE, type, 70001, 2304, n, PLAIN);
            add(LARGE, type, 70001, 4352, n, PLAIN);
        }
    }
}

void add_matmul_cases(void) {
    static const enum ggml_type common[] = {GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16,
                                            GGML_TYPE_Q4_0, GGML_TYPE_Q5_0, GGML_TYPE_Q8_0,
                                            GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K};
    for (int64_t i = 0; i < COUNT(common); i++) {
        add_edges(common[i]);
        add_twists(common[i]);
        add_model_shapes(common[i]);
    }
    for (int i = 0; i < weight_type_count(); i++) {
        const enum ggml_type type = weight_type(i);
        add_tiles(type);
        for (int n = 3; n <= 18; n += 15) {
            add_depths(type, n);
            add_operands(type, n);
        }
        add(LARGE, type, 20001, 256, 2, PLAIN); /* several tiles for each SM */
        add_timings(type);
    }
    /* More tiles than a grid's second dimension can count, of rows and then of tokens. */
    add(LARGE, GGML_TYPE_Q8_0, 16 * 65537, 32, 2, PLAIN);
    add(LARGE, GGML_TYPE_F16, 16, 32, 65792, PLAIN);
    add(LARGE, GGML_TYPE_F32, 16, 32, 65792, PLAIN);
    add(SMALL, GGML_TYPE_F32, MOST_ROUTER_ROWS, 264, 2, PLAIN);
    add(SMALL, GGML_TYPE_F32, MOST_ROUTER_ROWS + 1, 264, 2, PLAIN);
    /* F32 arithmetic goes by tiles once there are enough results: for one column, a few, some and many. */
    add(SMALL, GGML_TYPE_F32, 4301, 132, 1, PLAIN);
    add(SMALL, GGML_TYPE_F32, 901, 644, 5, PLAIN);
    add(SMALL, GGML_TYPE_F32, 131, 644, 37, PLAIN);
    add(SMALL, GGML_TYPE_F32, 4301, 132, 21, PLAIN);
    add(SMALL, GGML_TYPE_F32, 1100, 140, 1030, PLAIN);
    add(LARGE, GGML_TYPE_F32, 1100, 2052, 1030, PLAIN);
    add(PERF, GGML_TYPE_F32, 128, 2048, 512, PLAIN); /* the 30B shape's router */
    add(SMALL, GGML_TYPE_Q8_0, 16, 256, 3, HALF_X);
    add(SMALL, GGML_TYPE_F16, 16, 256, 3, HALF_X);
    add(SMALL | REFUSED, GGML_TYPE_F16, 16, 256, 1, UNKNOWN_PARAMETER);
}
