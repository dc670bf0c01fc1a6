#include "tests/ops/graphs/growth.h"

#include <string.h>

enum { MOST_RECIPES = 10, MOST_ELEMENTS = 30000 };

int64_t below(struct growth *g, int64_t limit) {
    return rng_below(&g->p->rng, limit);
}

bool one_in(struct growth *g, int64_t odds) {
    return below(g, odds) == 0;
}

enum ggml_type some_float_type(struct growth *g) {
    return one_in(g, 5) ? (enum ggml_type)ONE_OF(g, GGML_TYPE_F16, GGML_TYPE_BF16) : GGML_TYPE_F32;
}

static const tensor *owner_of(const tensor *t) {
    return t->view_src ? t->view_src : t;
}

tensor *some_input(struct growth *g, enum ggml_type type, const int64_t ne[4]) {
    const int64_t forms = ggml_is_quantized(type) ? FORM_TRANSPOSED : FORM_TRANSPOSED + 1;
    return formed_input(g->p, type, ne, one_in(g, 2) ? FORM_DENSE : (enum form)below(g, forms), NULL, NULL);
}

tensor *some_operand(struct growth *g, enum ggml_type type, const int64_t ne[4], const tensor *written) {
    for (int i = g->count; i-- > 0;) {
        tensor *t = g->values[i];
        const bool apart = !written || owner_of(t) != owner_of(written);
        if (t->type == type && memcmp(t->ne, ne, sizeof t->ne) == 0 && apart && one_in(g, 2)) {
            return t;
        }
    }
    return some_input(g, type, ne);
}

tensor *offer(struct growth *g, tensor *node) {
    if (g->count == MOST_VALUES || ggml_nelements(node) > MOST_ELEMENTS ||
        !ggml_backend_supports_op(g->backend, node)) {
        node->op = GGML_OP_NONE; /* the checks look at every node of the context */
        return NULL;
    }
    return g->values[g->count++] = problem_expand(g->p, node);
}

static tensor *sliced(struct growth *g, tensor *t) {
    const int dim = (int)below(g, GGML_MAX_DIMS);
    const int64_t first = t->ne[dim] && one_in(g, 2) ? below(g, t->ne[dim]) : 0;
    const int64_t rest = t->ne[dim] - first;
    tensor *view = slice(g->p, t, dim, first, rest == 0 || one_in(g, 8) ? 0 : 1 + below(g, rest));
    if (one_in(g, 4)) { /* every other entry */
        view->ne[dim] = (view->ne[dim] + 1) / 2;
        view->nb[dim] *= 2;
    }
    return view;
}

static tensor *reshaped(struct growth *g, tensor *t) {
    int64_t ne[GGML_MAX_DIMS];
    memcpy(ne, t->ne, sizeof ne);
    const int64_t from = below(g, GGML_MAX_DIMS);
    const int64_t factor = ne[from] % 2 ? max64(ne[from], 1) : 2;
    ne[from] /= factor;
    ne[below(g, GGML_MAX_DIMS)] *= factor;
    return ggml_is_contiguous(t) ? ggml_reshape_4d(g->ctx, t, ne[0], ne[1], ne[2], ne[3]) : t;
}

static tensor *some_view(struct growth *g, tensor *t) {
    int axes[GGML_MAX_DIMS] = {0, 1, 2, 3};
    switch (below(g, 4)) {
    case 0: return reshaped(g, t);
    case 1:
        for (int i = (int)below(g, 2), lowest = i; i < GGML_MAX_DIMS; i++) {
            const int64_t j = lowest + below(g, i - lowest + 1);
            axes[i] = axes[j];
            axes[j] = i;
        }
        return ggml_permute(g->ctx, t, axes[0], axes[1], axes[2], axes[3]);
    default: return sliced(g, t);
    }
}

/* Mostly the latest, so that chains form. Integers and blocks are read only by the recipes that make them. */
static tensor *some_value(struct growth *g) {
    int i = one_in(g, 3) ? (int)below(g, g->count) : g->count - 1;
    while (g->values[i]->type == GGML_TYPE_I32 || ggml_is_quantized(g->values[i]->type)) {
        i--;
    }
    tensor *t = g->values[i];
    while (one_in(g, 3)) {
        t = some_view(g, t);
    }
    return t;
}

/* Other nodes are outputs at random, since that keeps a fusion from dropping their results. */
static void mark_outputs(struct growth *g) {
    for (int i = g->count; --i > 0 && g->p->n_outputs < MAX_OUTPUTS - 1;) {
        bool is_read = false;
        for (int later = i + 1; later < g->count; later++) {
            for (tensor *const *src = g->values[later]->src; *src; src++) {
                is_read |= owner_of(*src) == owner_of(g->values[i]) && !ggml_is_empty(g->values[later]);
            }
        }
        if (!ggml_is_empty(g->values[i]) && (!is_read || one_in(g, 8))) {
            problem_output(g->p, g->values[i]);
        }
    }
}

void grow_graph(struct problem *p, const void *backend) {
    struct growth g = {.p = p, .ctx = p->ctx, .backend = *(const ggml_backend_t *)backend};
    int64_t ne[GGML_MAX_DIMS];
    ne[0] = ONE_OF(&g, 1, 2, 3, 7, 8, 32, 33, 64, 64, 96, 256);
    ne[1] = ONE_OF(&g, 1, 1, 2, 5, 8, 17);
    ne[2] = ONE_OF(&g, 1, 1, 1, 2, 3);
    ne[3] = ONE_OF(&g, 1, 1, 1, 2);
    g.values[g.count++] = some_input(&g, some_float_type(&g), ne);
    for (int64_t recipes = 2 + below(&g, MOST_RECIPES - 1); recipes > 0; recipes--) {
        apply_some_recipe(&g, some_value(&g));
    }
    mark_outputs(&g);
    /* ggml's allocator aborts on a graph that needs no memory. */
    if (!p->n_outputs || p->outputs[0]->view_src) {
        problem_output(p, ggml_cont(g.ctx, g.values[0]));
    }
    p->bits_only = true; /* the op suite's bounds are for chosen inputs; judge.c has others */
}
