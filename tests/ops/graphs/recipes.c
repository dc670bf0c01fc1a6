/* The nodes of random graphs. A recipe keeps to what ggml's constructors assert, and to nothing that the plugin asks.
 * No call has two arguments that draw, since C leaves their order open and a seed must give one graph everywhere. */
#include "tests/ops/graphs/growth.h"
#include "tests/ops/suite/releases.h"

#include <math.h>
#include <string.h>

typedef void recipe(struct growth *g, tensor *x);
typedef tensor *unary_op(struct ggml_context *, tensor *);
typedef tensor *binary_op(struct ggml_context *, tensor *, tensor *);

struct shape {
    int64_t ne[GGML_MAX_DIMS];
};

/* The shape of x, with one dimension changed. */
static struct shape resized(const tensor *x, int dim, int64_t count) {
    struct shape shape;
    memcpy(shape.ne, x->ne, sizeof shape.ne);
    shape.ne[dim] = count;
    return shape;
}

/* A shape that repeats to that of x. */
static struct shape divisor_of(struct growth *g, const tensor *x) {
    struct shape shape = resized(x, 0, x->ne[0]);
    for (int d = 0; d < GGML_MAX_DIMS; d++) {
        shape.ne[d] = one_in(g, 3) ? 1 : shape.ne[d] % 2 == 0 && one_in(g, 4) ? shape.ne[d] / 2 : shape.ne[d];
    }
    return shape;
}

static int64_t some_length(struct growth *g) {
    return one_in(g, 12) ? 0 : ONE_OF(g, 1, 2, 5, 16, 17, 32, 64, 65);
}

static tensor *vector(struct growth *g, int64_t length) {
    return some_operand(g, GGML_TYPE_F32, (int64_t[]){length, 1, 1, 1}, NULL);
}

/* The type, if rows of this length are whole blocks of it, and else f16. */
static enum ggml_type fitting(int64_t type, int64_t length) {
    return length % ggml_blck_size((enum ggml_type)type) ? GGML_TYPE_F16 : (enum ggml_type)type;
}

static enum ggml_type some_cache_type(struct growth *g, int64_t length) {
    return fitting(ONE_OF(g, GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_1), length);
}

static tensor *some_weights(struct growth *g, const int64_t ne[4]) {
    const enum ggml_type type = fitting(ONE_OF(g, GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0,
                                               GGML_TYPE_Q4_0, GGML_TYPE_IQ4_NL, GGML_TYPE_Q4_K, GGML_TYPE_IQ2_XS),
                                        ne[0]);
    const enum form form = one_in(g, 4) ? (enum form)ONE_OF(g, FORM_PADDED, FORM_PERMUTED) : FORM_DENSE;
    return ne[0] && ne[1] ? formed_weights(g->p, type, ne, form, SCALES_SANE)
                          : some_input(g, some_cache_type(g, ne[0]), ne);
}

static void arithmetic(struct growth *g, tensor *x) {
    static binary_op *const ops[][2] = {{ggml_add, ggml_add_inplace},
                                        {ggml_sub, ggml_sub_inplace},
                                        {ggml_mul, ggml_mul_inplace},
                                        {ggml_div, ggml_div_inplace}};
    const bool in_place = one_in(g, 4);
    const struct shape shape = divisor_of(g, x);
    tensor *y = some_operand(g, some_float_type(g), shape.ne, in_place ? x : NULL);
    offer(g, ops[below(g, COUNT(ops))][in_place](g->ctx, x, y));
}

static void function(struct growth *g, tensor *x) {
    static unary_op *const any_layout[] = {ggml_sqr, ggml_sqr_inplace, ggml_sqrt, ggml_log, ggml_sin, ggml_cos};
    static unary_op *const of_rows[] = {ggml_silu, ggml_silu_inplace, ggml_gelu,        ggml_relu,     ggml_tanh,
                                        ggml_neg,  ggml_sigmoid,      ggml_abs_inplace, ggml_softplus, ggml_floor};
    if (one_in(g, 6)) {
        offer(g, one_in(g, 2) ? ggml_clamp(g->ctx, x, -0.5F, 1) : ggml_leaky_relu(g->ctx, x, 0.25F, false));
    } else if (ggml_is_contiguous(x) && x->nb[0] == ggml_type_size(x->type) && x->nb[2] == x->nb[1] * x->ne[1] &&
               x->nb[3] == x->nb[2] * x->ne[2] && one_in(g, 4)) {
        offer(g, ggml_scale_bias(g->ctx, x, 0.75F, (float)below(g, 2)));
    } else if (ggml_is_contiguous_rows(x) && !one_in(g, 4)) {
        offer(g, of_rows[below(g, COUNT(of_rows))](g->ctx, x));
    } else {
        offer(g, any_layout[below(g, COUNT(any_layout))](g->ctx, x));
    }
}

static void gate(struct growth *g, tensor *x) {
    const enum ggml_glu_op op = ONE_OF(g, GGML_GLU_OP_SWIGLU, GGML_GLU_OP_GEGLU, GGML_GLU_OP_GEGLU_ERF);
    tensor *up = some_operand(g, x->type, x->ne, NULL);
    if (ggml_is_contiguous_1(x) && ggml_is_contiguous_1(up)) {
        offer(g, ggml_glu_split(g->ctx, x, up, op));
    } else if (ggml_is_contiguous_1(x)) {
        offer(g, ggml_glu(g->ctx, x, op, one_in(g, 2)));
    }
}

static void copy(struct growth *g, tensor *x) {
    const enum ggml_type type = some_cache_type(g, x->ne[0]);
    const int64_t swapped[] = {x->ne[0], x->ne[2], x->ne[1], x->ne[3]};
    tensor *copied = NULL;
    switch (below(g, 3)) {
    case 0: offer(g, ggml_cont(g->ctx, x)); break;
    case 1: copied = offer(g, ggml_cast(g->ctx, x, type)); break;
    default: copied = offer(g, ggml_cpy(g->ctx, x, some_operand(g, type, one_in(g, 2) ? x->ne : swapped, x)));
    }
    if (copied && ggml_is_quantized(type)) {
        offer(g, ggml_cast(g->ctx, copied, GGML_TYPE_F32));
    }
}

/* In a host that has no such op, a square. */
static tensor *causal_mask(struct growth *g, tensor *x, int past) {
    tensor *node = ggml_sqr(g->ctx, x);
    if (host_has_op("DIAG_MASK_ZERO")) {
        node->op = op_named("DIAG_MASK_ZERO");
        node->op_params[0] = past;
    }
    return node;
}

static void place(struct growth *g, tensor *x) {
    const int dim = (int)below(g, GGML_MAX_DIMS);
    const int count = (int)below(g, 3);
    int pad[GGML_MAX_DIMS] = {0};
    pad[dim] = count;
    switch (below(g, 5)) {
    case 0: offer(g, ggml_concat(g->ctx, x, some_operand(g, x->type, resized(x, dim, count).ne, NULL), dim)); break;
    case 1:
        offer(g, ggml_repeat(g->ctx, x, problem_tensor(g->p, x->type, resized(x, dim, x->ne[dim] * count).ne)));
        break;
    case 2: offer(g, ggml_pad_ext(g->ctx, x, pad[0], pad[1], pad[1], pad[2], pad[2], pad[3], pad[3], pad[0])); break;
    case 3: offer(g, causal_mask(g, x, count)); break;
    default:
        if (x->nb[0] == ggml_type_size(x->type) && !ggml_is_empty(x) && count < x->ne[dim]) {
            offer(g, ggml_roll(g->ctx, x, pad[0], -pad[1], pad[2], -pad[3]));
        }
    }
}

static void reduce(struct growth *g, tensor *x) {
    static unary_op *const sums[] = {ggml_sum, ggml_sum_rows, ggml_mean, ggml_cumsum};
    switch (below(g, 5)) {
    case 0: offer(g, ggml_norm(g->ctx, x, 0.01F)); break;
    case 1: offer(g, one_in(g, 2) ? ggml_l2_norm(g->ctx, x, 0.01F) : ggml_group_norm(g->ctx, x, 2, 0.01F)); break;
    default: offer(g, sums[below(g, COUNT(sums) - (x->type != GGML_TYPE_F32))](g->ctx, x));
    }
}

static void shape_mask(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = rng_below(draft->rng, 3) ? draft->values[i] : -INFINITY;
    }
}

/* For scores with the rows of x, or NULL. */
static tensor *some_mask(struct growth *g, const tensor *x, int64_t cells) {
    const struct shape shape = divisor_of(g, x);
    const int64_t ne[] = {cells, x->ne[1] + below(g, 2), max64(shape.ne[2], 1), max64(shape.ne[3], 1)};
    return one_in(g, 4) ? NULL : formed_input(g->p, GGML_TYPE_F16, ne, FORM_DENSE, shape_mask, NULL);
}

static void soft_max(struct growth *g, tensor *x) {
    if (ggml_is_contiguous(x)) {
        offer(g, ggml_soft_max_ext(g->ctx, x, some_mask(g, x, x->ne[0]), 0.5F, 0));
    }
}

static void attend(struct growth *g, tensor *q) {
    const int64_t cells = some_length(g);
    const int64_t heads = max64(divisor_of(g, q).ne[2], 1);
    const int64_t size = ONE_OF(g, 8, 32, 40);
    if (q->ne[3] == 0) { /* ggml would divide by it */
        return;
    }
    tensor *k = some_operand(g, some_cache_type(g, q->ne[0]), (int64_t[]){q->ne[0], cells, heads, q->ne[3]}, NULL);
    tensor *v = some_operand(g, some_cache_type(g, size), (int64_t[]){size, cells, heads, q->ne[3]}, NULL);
    offer(g, ggml_flash_attn_ext(g->ctx, q, k, v, some_mask(g, q, cells), 0.125F, 0, 0));
}

static void look_up(struct growth *g, tensor *x) {
    const int64_t count = x->ne[1] ? below(g, 5) : 0;
    tensor *rows = random_indices(g->p, GGML_TYPE_I32, x->ne[1], count, x->ne[2], x->ne[3]);
    offer(g, ggml_get_rows(g->ctx, x, rows));
}

static void store_rows(struct growth *g, tensor *x) {
    const struct shape table = resized(x, 1, x->ne[1] + below(g, 3));
    tensor *cache = some_operand(g, some_cache_type(g, x->ne[0]), table.ne, x);
    const struct shape lists = divisor_of(g, x);
    const enum ggml_type type = ONE_OF(g, GGML_TYPE_I32, GGML_TYPE_I64);
    if (x->type == GGML_TYPE_F32 && ggml_is_contiguous_rows(x) && ggml_is_contiguous_rows(cache)) {
        tensor *rows = random_indices(g->p, type, table.ne[1], x->ne[1], max64(lists.ne[2], 1), max64(lists.ne[3], 1));
        offer(g, ggml_set_rows(g->ctx, cache, x, rows));
    }
}

static void rotate(struct growth *g, tensor *x) {
    tensor *positions = positions_from(g->p, (int32_t)below(g, 100), x->ne[2]);
    const int rotated = (int)(x->ne[0] / (1 + below(g, 2)) / 2 * 2);
    tensor *y = offer(g, ggml_rope(g->ctx, x, positions, rotated, one_in(g, 2) ? GGML_ROPE_TYPE_NEOX : 0));
    if (y && one_in(g, 2)) {
        store_rows(g, ggml_reshape_2d(g->ctx, y, y->ne[0] * y->ne[1], y->ne[2] * y->ne[3]));
    }
}

/* Weights or, at times, a computed value as the first operand; and perhaps a bias. */
static tensor *product(struct growth *g, tensor *x, int64_t rows) {
    const struct shape stacks = divisor_of(g, x);
    const bool stacked = one_in(g, 3);
    const int64_t ne[] = {x->ne[0], rows, stacked ? max64(stacks.ne[2], 1) : 1, stacked ? max64(stacks.ne[3], 1) : 1};
    tensor *w = one_in(g, 6) && x->ne[2] && x->ne[3] ? x : some_weights(g, ne);
    tensor *y = ggml_is_transposed(w) ? NULL : offer(g, ggml_mul_mat(g->ctx, w, x));
    if (y && !ggml_is_empty(y) && one_in(g, 3)) {
        return offer(g,
                     ggml_add(g->ctx, y, one_in(g, 2) ? vector(g, y->ne[0]) : some_operand(g, y->type, y->ne, NULL)));
    }
    return y;
}

/* The runs that the plugin fuses. Later recipes may read or overwrite any of their nodes. */
static void project(struct growth *g, tensor *x) {
    if (one_in(g, 2)) {
        x = offer(g, (one_in(g, 4) ? ggml_rms_norm_inplace : ggml_rms_norm)(g->ctx, x, 0.01F));
        x = x && x->ne[0] && one_in(g, 2) ? offer(g, ggml_mul(g->ctx, x, vector(g, x->ne[0]))) : x;
    }
    const int64_t rows = some_length(g);
    tensor *first = x && !one_in(g, 6) ? product(g, x, rows) : NULL;
    tensor *second = first && one_in(g, 2) ? product(g, x, rows) : NULL;
    if (second && ggml_are_same_shape(first, second) && one_in(g, 2)) {
        offer(g, ggml_swiglu_split(g->ctx, first, second));
    }
}

/* A router, its weights, and one product with the experts that it chose. */
static void route(struct growth *g, tensor *x) {
    const int64_t tokens = x->ne[1];
    const int64_t experts = ONE_OF(g, 2, 5, 8);
    const int used = (int)(1 + below(g, 2));
    if (x->ne[2] != 1 || x->ne[3] != 1) {
        return;
    }
    tensor *scores = some_operand(g, GGML_TYPE_F32, (int64_t[]){experts, tokens, 1, 1}, NULL);
    scores = offer(g, ggml_is_contiguous(scores) ? ggml_soft_max(g->ctx, scores) : ggml_cont(g->ctx, scores));
    tensor *ranks = !scores        ? NULL
                    : one_in(g, 2) ? offer(g, ggml_top_k(g->ctx, scores, used))
                                   : offer(g, ggml_argsort(g->ctx, scores, GGML_SORT_ORDER_DESC));
    if (!ranks) {
        return;
    }
    tensor *ids = slice(g->p, ranks, 0, 0, used);
    tensor *weights = offer(g, ggml_get_rows(g->ctx, ggml_reshape_3d(g->ctx, scores, 1, experts, tokens), ids));
    tensor *w = some_weights(g, (int64_t[]){x->ne[0], some_length(g), experts, 1});
    tensor *y = ggml_is_transposed(w) ? NULL : offer(g, ggml_mul_mat_id(g->ctx, w, permuted(g->p, x), ids));
    y = y && weights ? offer(g, ggml_mul(g->ctx, y, weights)) : NULL;
    if (y && used == 2) {
        offer(g, ggml_add(g->ctx, permuted(g->p, slice(g->p, y, 1, 0, 1)), permuted(g->p, slice(g->p, y, 1, 1, 1))));
    }
}

void apply_some_recipe(struct growth *g, tensor *x) {
    static recipe *const recipes[] = {arithmetic, arithmetic, function, function, gate,     copy,
                                      copy,       place,      place,    reduce,   soft_max, attend,
                                      look_up,    rotate,     project,  project,  route,    store_rows};
    recipes[below(g, COUNT(recipes))](g, x);
}
