/* MUL_MAT whose first operand is a view or a computed node, which takes the order-free sum. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>

#define OPERANDS(X)                                                                                                    \
    X(VIEWED, "view")                                                                                                  \
    X(COMPUTED, "computed")                                                                                            \
    X(STACKED, "batched")                                                                                              \
    X(KEYS, "keys")                                                                                                    \
    X(VALUES, "values")                                                                                                \
    X(CAUSAL, "causal")   /* values, of which each token sees fewer than the next */                                   \
    X(EXTREME, "extreme") /* terms from one end of f32's range to the other, and beyond */
enum operand { OPERANDS(ENUM_ITEM) };
static const char *const operand_names[] = {OPERANDS(NAME_ITEM)};

struct free_sum {
    enum ggml_type type;
    int m, k, n;
    enum operand operand;
};

/* Attention weights: positive, of many sizes, and exactly zero in the cells that are masked. */
static void shape_probabilities(const struct draft *draft, const void *unused) {
    (void)unused;
    spread_exponents(draft, -20, -2);
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = i % 7 == 3 || (i + draft->at.i1) % 5 == 4 ? 0 : fabsf(draft->values[i]);
    }
}

static void shape_values(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 3; i < draft->length; i += 7) {
        draft->values[i] = i % 2 ? NAN : INFINITY;
    }
}

static void shape_causal(const struct draft *draft, const void *params) {
    const struct free_sum *c = params;
    shape_probabilities(draft, NULL);
    for (int64_t i = draft->length * (draft->at.i1 + 1) / c->n; i < draft->length; i++) {
        draft->values[i] = 0;
    }
}

/* Each row has a size of its own. Some have all their terms near the largest and of one sign, which fills the sums;
 * some are zeros; and some hold one value that is not finite, and a zero where another row holds that. */
static void shape_extreme(const struct draft *draft, const void *unused) {
    (void)unused;
    const int64_t row = draft->row;
    if (row % 3) {
        spread_exponents(draft, -24, 0);
    } else {
        for (int64_t i = 0; i < draft->length; i++) {
            draft->values[i] = row % 2 ? 0x1.fffffep0F : -0x1.fffffep0F;
        }
    }
    scale_draft(draft, row % 17 == 16 ? 0 : ldexpf(1, (int)rng_below(draft->rng, 140) - 75));
    const float odd[] = {0, NAN, 0, INFINITY};
    draft->values[draft->length / 2] = row % 13 < COUNT(odd) ? odd[row % 13] : draft->values[0];
}

static tensor *make_first_operand(struct problem *p, const struct free_sum *c) {
    if (c->operand == STACKED) {
        return slice(p, random_input(p, c->type, c->k, c->m + 1, 2, 2), 1, 0, c->m);
    }
    if (c->operand == KEYS) {
        return ggml_permute(p->ctx, random_input(p, c->type, c->k, 2, c->m, 1), 0, 2, 1, 3);
    }
    if (c->operand == EXTREME) {
        return slice(p, formed_input(p, c->type, (int64_t[]){c->k, c->m + 1, 1, 1}, FORM_DENSE, shape_extreme, NULL), 1,
                     0, c->m);
    }
    tensor *cache = problem_input(p, c->type, c->k + 32, c->m, c->operand == VALUES || c->operand == CAUSAL ? 2 : 1, 1);
    fill(p, cache, c->operand == VALUES ? shape_values : NULL, NULL);
    return slice(p, cache, 0, 0, c->k);
}

/* A leaf gets the same sum if it is the scheduler's copy of a view. A request for f32 activations changes
 * nothing, since they are not rounded. */
static void add_same_sum_twins(struct problem *p, tensor *a, tensor *y) {
    const struct arrangement cells = arrange(p, a->ne[0], 0, false);
    tensor *copy = ggml_set_name(rearranged(p, a, 0, cells, FILL_JUNK), "LOCKSTEP0#cache_v_l0 (view)#0");
    add_twin(p, CHECK_ALONE, ggml_mul_mat(p->ctx, copy, y->src[1]), y, "a copied view, terms", cells.count);
    tensor *asking = node_like(p, y, y->ne);
    asking->op_params[ACTIVATION_PRECISION] = GGML_PREC_F32;
    add_twin(p, CHECK_ALONE, asking, y, "f32 activations, terms", cells.count);
    free(cells.from);
}

static void build_free_sum(struct problem *p, const void *params) {
    const struct free_sum *c = params;
    tensor *a = make_first_operand(p, c);
    const int64_t heads = a->ne[2] * (a->ne[2] > 1 ? 3 : 1);
    tensor *b = NULL;
    if (c->operand == KEYS) {
        b = ggml_permute(p->ctx, random_input(p, GGML_TYPE_F32, c->k, heads, c->n, 1), 0, 2, 1, 3);
    } else {
        b = problem_input(p, GGML_TYPE_F32, c->k, c->n, heads, a->ne[3] * a->ne[3]);
        static shaper *const shapes[] = {
            [VALUES] = shape_probabilities, [CAUSAL] = shape_causal, [EXTREME] = shape_extreme};
        fill(p, b, shapes[c->operand], c);
    }
    tensor *y = problem_output(p, ggml_mul_mat(p->ctx, c->operand == COMPUTED ? ggml_cont(p->ctx, a) : a, b));
    p->flops = 2.0 * c->k * (double)ggml_nelements(y);
    p->bits_only = c->operand == EXTREME;
    add_alone_twins(p, y, (struct token_dims){1, {SHARED, 1}});
    if (p->purpose != FOR_TEST || ggml_is_quantized(c->type)) {
        return;
    }
    if (c->operand == VIEWED) {
        add_same_sum_twins(p, a, y);
    }
    for (int padding = 0; padding <= 301; padding += 301) {
        const struct arrangement cells = arrange(p, c->k, padding, true);
        tensor *moved = slice(p, rearranged(p, a, 0, cells, FILL_JUNK), 0, 0, cells.count);
        add_twin(p, CHECK_ORDER, ggml_mul_mat(p->ctx, moved, rearranged(p, b, 0, cells, FILL_ZERO)), y,
                 "terms shuffled among", cells.count);
        free(cells.from);
    }
}

static void add_free_sum(unsigned flags, struct free_sum c) {
    ADD_CASE("MUL_MAT", flags, build_free_sum, &c, "order-free/%s/%s/m%d/k%d/n%d/", operand_names[c.operand],
             ggml_type_name(c.type), c.m, c.k, c.n);
}

void add_order_free_cases(void) {
    static const enum ggml_type types[] = {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16};
    static const int shapes[][3] = {{16, 1, 2}, {33, 64, 1}, {64, 129, 5}, {17, 256, 33}, {24, 1056, 3}};
    for (int64_t i = 0; i < COUNT(types); i++) {
        for (enum operand operand = VIEWED; operand <= VALUES; operand++) {
            for (int64_t j = 0; j < COUNT(shapes); j++) {
                add_free_sum(SMALL, (struct free_sum){types[i], shapes[j][0], shapes[j][1], shapes[j][2], operand});
            }
        }
    }
    add_free_sum(SMALL, (struct free_sum){GGML_TYPE_Q8_0, 100, 64, 5, KEYS});
    add_free_sum(SMALL, (struct free_sum){GGML_TYPE_Q4_0, 100, 128, 5, KEYS});
    /* With their twins of one token, these reach each tile of a GPU, with operands that are aligned and not. */
    static const int tiles[][3] = {{70, 132, 7}, {70, 131, 7}, {30, 1100, 14}, {37, 1101, 45}, {37, 260, 45}};
    for (int64_t j = 0; j < COUNT(tiles); j++) {
        add_free_sum(SMALL, (struct free_sum){GGML_TYPE_F32, tiles[j][0], tiles[j][1], tiles[j][2], EXTREME});
        add_free_sum(SMALL, (struct free_sum){GGML_TYPE_F16, tiles[j][0], tiles[j][1], tiles[j][2], CAUSAL});
    }
    add_free_sum(SMALL, (struct free_sum){GGML_TYPE_F32, 9, 9000, 5, EXTREME});
    add_free_sum(SMALL, (struct free_sum){GGML_TYPE_Q4_K, 21, 768, 7, KEYS});
    add_free_sum(LARGE, (struct free_sum){GGML_TYPE_F32, 1100, 300, 530, EXTREME});
    add_free_sum(LARGE, (struct free_sum){GGML_TYPE_BF16, 1100, 67, 90, KEYS});
    add_free_sum(LARGE, (struct free_sum){GGML_TYPE_Q8_0, 1100, 96, 90, KEYS});
    add_free_sum(LARGE, (struct free_sum){GGML_TYPE_F16, 600, 420, 150, CAUSAL});
    static const int widths[] = {1, 16, 2048};
    for (int64_t j = 0; j < COUNT(widths); j++) {
        add_free_sum(PERF, (struct free_sum){GGML_TYPE_F16, 8192, 128, widths[j], KEYS});
        add_free_sum(PERF, (struct free_sum){GGML_TYPE_F16, 512, 8192, widths[j], CAUSAL});
    }
    add_free_sum(LARGE, (struct free_sum){GGML_TYPE_F16, 128, 29000, 5, VALUES});
    add_free_sum(LARGE, (struct free_sum){GGML_TYPE_F16, 70000, 64, 2, KEYS});
}
