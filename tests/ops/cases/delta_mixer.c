/* The mixer of a gated delta net, as llama.cpp builds it for Qwen3.5, and runs like it that must stay apart. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#include <math.h>
#include <string.h>

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(L2, "/l2")               /* older hosts' norm of queries and keys, and their flat state */                       \
    X(ROTATED, "/rotated")     /* each sequence starts from the row that the next one writes */                        \
    X(PROJECTED, "/projected") /* the projections lie among the nodes, until a scheduler has them moved */             \
    X(EDGES, "/edges")                                                                                                 \
    X(BAD_INDEX, "/bad-index")                                                                                         \
    X(OVER_X, "/over-x") /* the result lies in the convolution's operand */                                            \
    X(IN_Z, "/in-z")     /* the gate is the first factor, and the result takes the place of z */                       \
    X(OVER_Z, "/over-z") /* from here on, it is not fused */                                                           \
    X(KEPT, "/kept")                                                                                                   \
    X(READ_AGAIN, "/read-again")                                                                                       \
    X(SWAPPED, "/swapped")           /* keys come before queries */                                                    \
    X(OTHER_SCALE, "/other-scale")   /* for the queries than for the keys */                                           \
    X(OLDEST_FIRST, "/oldest-first") /* among the windows' slots */                                                    \
    X(OLDER_WINDOW, "/older-window") /* the one before the last is saved */
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

enum { HEAD = 128, TAPS = 4, WINDOW = TAPS - 1, WIDTH = 256 };

struct mixer {
    int key_heads, heads, tokens, sequences;
    int snapshots; /* 0 for a host that keeps none */
    enum twist twist;
};

struct layer {
    struct problem *p;
    const struct mixer *c;
    tensor *activations, *indices;
    int64_t cells, slots, saved; /* a cache has cells x slots rows */
};

static tensor *operand(const struct layer *l, int64_t length) {
    const int64_t columns = (int64_t)l->c->tokens * l->c->sequences;
    if (l->activations) {
        return ggml_mul_mat(l->p->ctx, random_weights(l->p, GGML_TYPE_Q8_0, WIDTH, length), l->activations);
    }
    tensor *leaf = problem_input(l->p, GGML_TYPE_F32, length, columns + 1, 1, 1);
    fill(l->p, leaf, l->c->twist == EDGES && length > (int64_t)HEAD * l->c->heads ? shape_varied_rows : NULL, NULL);
    if (l->c->twist == EDGES) {
        float *last = (float *)host_data(l->p, leaf) + length * columns - 1;
        last[0] = NAN;
        last[-1] = -INFINITY;
    }
    return slice(l->p, leaf, 1, 0, columns);
}

static void shape_negative(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = -fabsf(draft->values[i]) / 4;
    }
}

/* With the empty copy that the host makes of the rows that no sequence of the batch uses. */
static tensor *gather(const struct layer *l, tensor *cache) {
    struct ggml_context *ctx = l->p->ctx;
    tensor *rows = problem_expand(l->p, ggml_get_rows(ctx, cache, l->indices));
    if (l->c->twist == PROJECTED) {
        problem_expand(l->p, ggml_cpy(ctx, slice(l->p, rows, 1, 0, 0), slice(l->p, cache, 1, 0, 0)));
    }
    return rows;
}

/* The sequences' cells are the last of each slot. */
static size_t first_cell(const struct layer *l, const tensor *cache) {
    return (size_t)(l->cells - l->c->sequences) * cache->nb[1];
}

static tensor *convolve(const struct layer *l, tensor *x, tensor **joined) {
    const struct mixer *c = l->c;
    struct ggml_context *ctx = l->p->ctx;
    const int64_t channels = x->ne[0];
    tensor *cache = random_input(l->p, GGML_TYPE_F32, WINDOW * channels, l->cells * l->slots, 1, 1);
    tensor *window = ggml_reshape_3d(ctx, gather(l, cache), WINDOW, channels, c->sequences);
    x = ggml_transpose(ctx, ggml_reshape_3d(ctx, x, channels, c->tokens, c->sequences));
    tensor *all = *joined = ggml_concat(ctx, window, x, 0);
    const size_t first = sizeof(float) * (size_t)(c->tokens - (l->saved - 1) - (c->twist == OLDER_WINDOW));
    if (c->snapshots) {
        tensor *from =
            ggml_view_4d(ctx, all, WINDOW, 1, channels, c->sequences, sizeof(float), all->nb[1], all->nb[2], first);
        from->ne[1] = l->saved; /* older hosts refuse to make a view whose rows overlap */
        tensor *to = ggml_view_4d(ctx, cache, WINDOW, l->slots, channels, c->sequences, (size_t)l->cells * cache->nb[1],
                                  WINDOW * sizeof(float), cache->nb[1], first_cell(l, cache));
        tensor *slots = ggml_arange(ctx, 0, (float)l->slots, 1);
        slots =
            c->twist == OLDEST_FIRST ? ggml_scale(ctx, slots, 1) : ggml_scale_bias(ctx, slots, -1, (float)l->slots - 1);
        slots = slice(l->p, ggml_cast(ctx, slots, GGML_TYPE_I32), 0, l->slots - l->saved, l->saved);
        problem_output(l->p, ggml_set_rows(ctx, to, from, slots));
    } else {
        tensor *from = ggml_view_3d(ctx, all, WINDOW, channels, c->sequences, all->nb[1], all->nb[2], first);
        problem_output(l->p, ggml_cpy(ctx, from, slice(l->p, cache, 1, l->cells - c->sequences, c->sequences)));
    }
    return ggml_silu(ctx, ggml_ssm_conv(ctx, all, random_input(l->p, GGML_TYPE_F32, TAPS, channels, 1, 1)));
}

static tensor *heads_of(const struct layer *l, tensor *convolved, int64_t first, int64_t count) {
    return ggml_view_4d(l->p->ctx, convolved, HEAD, count, l->c->tokens, l->c->sequences, HEAD * sizeof(float),
                        convolved->nb[1], convolved->nb[2], (size_t)first * HEAD * sizeof(float));
}

static tensor *keys_of(const struct layer *l, tensor *convolved, bool queries) {
    const struct mixer *c = l->c;
    tensor *heads = heads_of(l, convolved, queries == (c->twist == SWAPPED) ? c->key_heads : 0, c->key_heads);
    return c->twist == L2 ? ggml_l2_norm(l->p->ctx, heads, 1e-6F)
                          : ggml_scale(l->p->ctx, ggml_rms_norm(l->p->ctx, heads, 1e-8F),
                                       queries && c->twist == OTHER_SCALE ? 0.1F : 0.0883883F);
}

/* It is made by hand, since the hosts' constructors differ. */
static tensor *delta_net(const struct layer *l, tensor *convolved, tensor *alpha, tensor *beta) {
    const struct mixer *c = l->c;
    struct ggml_context *ctx = l->p->ctx;
    const int64_t floats = (int64_t)HEAD * HEAD * c->heads;
    tensor *cache = random_input(l->p, GGML_TYPE_F32, floats, l->cells * l->slots, 1, 1);
    tensor *factor = problem_input(l->p, GGML_TYPE_F32, c->heads, 1, 1, 1);
    fill(l->p, factor, shape_negative, NULL);
    alpha = ggml_softplus(ctx, ggml_add(ctx, alpha, random_input(l->p, GGML_TYPE_F32, c->heads, 1, 1, 1)));
    tensor *node =
        ggml_new_tensor_2d(ctx, GGML_TYPE_F32, (int64_t)HEAD * c->heads, (c->tokens + l->slots * HEAD) * c->sequences);
    node->op = GGML_OP_GATED_DELTA_NET;
    node->op_params[0] = c->twist == L2 ? 0 : (int32_t)l->slots;
    node->src[0] = keys_of(l, convolved, true);
    node->src[1] = keys_of(l, convolved, false);
    node->src[2] = heads_of(l, convolved, 2 * (int64_t)c->key_heads, c->heads);
    node->src[3] = ggml_reshape_4d(ctx, ggml_mul(ctx, alpha, factor), 1, c->heads, c->tokens, c->sequences);
    node->src[4] = ggml_sigmoid(ctx, ggml_reshape(ctx, beta, node->src[3]));
    node->src[5] = c->twist == L2 ? ggml_reshape_3d(ctx, gather(l, cache), floats, 1, c->sequences)
                                  : ggml_reshape_4d(ctx, gather(l, cache), HEAD, HEAD, c->heads, c->sequences);
    tensor *from = ggml_view_3d(ctx, node, floats, c->sequences, l->saved, cache->nb[1],
                                (size_t)c->sequences * cache->nb[1], (size_t)(c->tokens * c->sequences) * node->nb[1]);
    tensor *to = ggml_view_3d(ctx, cache, floats, c->sequences, l->saved, cache->nb[1], (size_t)l->cells * cache->nb[1],
                              first_cell(l, cache));
    problem_output(l->p, ggml_cpy(ctx, from, to));
    return ggml_view_4d(ctx, node, HEAD, c->heads, c->tokens, c->sequences, HEAD * sizeof(float), node->nb[1],
                        (size_t)c->tokens * node->nb[1], 0);
}

static void build_mixer(struct problem *p, const void *params) {
    const struct mixer *c = params;
    struct ggml_context *ctx = p->ctx;
    struct layer l = {p, c, .cells = c->sequences + (p->purpose != FOR_TIMING),
                      .slots = c->snapshots ? c->snapshots : 1};
    l.saved = min64(l.slots, c->tokens);
    l.indices = positions_from(p, (int32_t)l.cells - c->sequences, c->sequences);
    for (int64_t i = 0; c->twist == ROTATED && i < c->sequences; i++) { /* from the oldest slot that is written */
        ((int32_t *)host_data(p, l.indices))[i] = (int32_t)(l.saved * l.cells - 1 - (i + 1) % c->sequences);
    }
    p->bad_ids = c->twist == BAD_INDEX;
    if (p->bad_ids) {
        *(int32_t *)host_data(p, l.indices) = (int32_t)(l.cells * l.slots);
    }
    if (c->twist == PROJECTED) {
        l.activations = random_input(p, GGML_TYPE_F32, WIDTH, (int64_t)c->tokens * c->sequences, 1, 1);
    }
    tensor *x = operand(&l, (int64_t)HEAD * (2 * c->key_heads + c->heads));
    tensor *z = operand(&l, (int64_t)HEAD * c->heads);
    tensor *alpha = operand(&l, c->heads);
    tensor *beta = operand(&l, c->heads);
    tensor *joined = NULL;
    tensor *convolved = convolve(&l, x, &joined);
    tensor *outputs = delta_net(&l, convolved, alpha, beta);
    tensor *normed = ggml_mul(ctx, ggml_rms_norm(ctx, outputs, 1e-6F), random_input(p, GGML_TYPE_F32, HEAD, 1, 1, 1));
    tensor *gate = ggml_silu(ctx, ggml_reshape(ctx, z, normed));
    tensor *result = ggml_mul(ctx, normed, gate);
    if (c->twist == IN_Z) {
        problem_expand(p, normed);
        result = overlay(ggml_mul(ctx, gate, normed), z->view_src, 0);
    }
    if (c->twist == OVER_X || c->twist == OVER_Z) {
        overlay(result, (c->twist == OVER_X ? x : z)->view_src, HEAD * sizeof(float));
    }
    p->bits_only = c->twist == EDGES || p->bad_ids;
    problem_output(p, result);
    if (c->twist == KEPT || c->twist == READ_AGAIN) {
        problem_output(p, c->twist == KEPT ? convolved : ggml_cont(ctx, joined));
    }
}

static void add(unsigned flags, struct mixer c) {
    ADD_CASE(FUSED, flags, build_mixer, &c, "delta-mixer/h%d-%d/n%d/s%d/k%d%s/", c.heads, c.key_heads, c.tokens,
             c.sequences, c.snapshots, twist_names[c.twist]);
}

void add_delta_mixer_cases(void) {
    static const int widths[] = {1, 2, 8, 9, 27}; /* a window has 3 tokens, and a chunk 8 */
    for (int64_t i = 0; i < COUNT(widths); i++) {
        add(SMALL, (struct mixer){2, 4, widths[i], 1, 0, i % 2 ? L2 : PLAIN});
        add(SMALL, (struct mixer){1, 2, widths[i], 1 + (int)i % 2, 5, ROTATED});
    }
    add(SMALL, (struct mixer){1, 1, 1, 3, 0, ROTATED});
    add(SMALL, (struct mixer){1, 1, 1, 2, 0, BAD_INDEX});
    add(SMALL, (struct mixer){1, 1, 9, 2, 2, BAD_INDEX});
    add(SMALL, (struct mixer){1, 1, 20, 2, 11, PLAIN});
    add(SMALL, (struct mixer){2, 6, 3, 1, 2, IN_Z});
    add(SMALL, (struct mixer){1, 4, 7, 2, 0, IN_Z});
    add(SMALL, (struct mixer){1, 5, 4, 1, 0, PLAIN}); /* too many heads for a cluster */
    add(SMALL, (struct mixer){1, 1, 261, 1, 3, IN_Z});
    for (enum twist twist = PROJECTED; twist <= OLDER_WINDOW; twist++) {
        add(SMALL, (struct mixer){1, 2, 5, 1, twist == OLDEST_FIRST ? 3 : 0, twist});
    }
    add(LARGE, (struct mixer){16, 48, 5, 2, 5, ROTATED});
    add(LARGE, (struct mixer){16, 48, 67, 1, 0, OVER_X});
    add(LARGE, (struct mixer){16, 48, 1, 8, 0, ROTATED});
    add(PERF, (struct mixer){16, 48, 1, 1, 0, PLAIN});
    add(PERF, (struct mixer){16, 48, 5, 1, 0, PLAIN});
    add(PERF, (struct mixer){16, 48, 5, 1, 5, PLAIN});
    add(PERF, (struct mixer){16, 48, 512, 1, 0, PLAIN});
}
