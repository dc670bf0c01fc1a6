#include "tests/ops/suite/twins.h"

#include "tests/ops/suite/inputs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FEW_TOKENS = 9, SMALLEST_TILE = 8, TWIN_NODES = 64 };

tensor *node_like(struct problem *p, const tensor *node, const int64_t ne[4]) {
    tensor *copy = problem_tensor(p, node->type, ne);
    copy->op = node->op;
    memcpy(copy->op_params, node->op_params, sizeof copy->op_params);
    memcpy(copy->src, node->src, sizeof copy->src);
    return copy;
}

tensor *leaf_from(struct problem *p, const tensor *view) {
    tensor *leaf = problem_input(p, view->type, view->ne[0], view->ne[1], view->ne[2], view->ne[3]);
    uint8_t *packed = pack(view, slot_of(p, view)->initial);
    unpack(leaf, packed, host_data(p, leaf));
    free(packed);
    return leaf;
}

tensor *node_for_token(struct problem *p, tensor *node, struct token_dims dims, int64_t token) {
    tensor *alone = node_like(p, node, slice(p, node, dims.node, token, 1)->ne);
    for (int64_t i = 0; i < COUNT(dims.src); i++) {
        tensor *src = node->src[i];
        if (src && dims.src[i] != SHARED) {
            alone->src[i] = leaf_from(p, slice(p, src, dims.src[i], token % src->ne[dims.src[i]], 1));
        }
    }
    return alone;
}

struct twin *add_twin(struct problem *p, enum check check, tensor *result, tensor *expected, const char *label,
                      int64_t number) {
    GGML_ASSERT(p->n_twins < MAX_TWINS);
    struct twin *twin = &p->twins[p->n_twins++];
    *twin = (struct twin){.check = check, .result = result, .expected = expected};
    snprintf(twin->label, sizeof twin->label, "%s %" PRId64, label, number);
    twin->graph = ggml_new_graph_custom(p->ctx, TWIN_NODES, false);
    ggml_build_forward_expand(twin->graph, result);
    return twin;
}

static bool is_tile_edge(int64_t token) {
    return token >= SMALLEST_TILE && token <= 128 && (token & (token - 1)) == 0;
}

void add_alone_twins(struct problem *p, tensor *node, struct token_dims dims) {
    const int64_t n = node->ne[dims.node];
    for (int64_t i = 0; i < n && n > 1 && p->purpose == FOR_TEST; i++) {
        if (n <= FEW_TOKENS || i == 0 || i == n / 2 || i == n - 1 || is_tile_edge(i) || is_tile_edge(i + 1)) {
            add_twin(p, CHECK_ALONE, node_for_token(p, node, dims, i), slice(p, node, dims.node, i, 1), "token", i);
        }
    }
}

struct arrangement arrange(struct problem *p, int64_t count, int64_t padding, bool shuffled) {
    const struct arrangement cells = {rng_permutation(&p->rng, count + padding), count + padding};
    for (int64_t i = 0; i < cells.count; i++) {
        const int64_t from = shuffled ? cells.from[i] : i;
        cells.from[i] = from < count ? from : NO_CELL;
    }
    return cells;
}

tensor *rearranged(struct problem *p, const tensor *t, int dim, struct arrangement cells, enum filler filler) {
    tensor *leaf = problem_input(p, t->type, dim == 0 ? cells.count : t->ne[0], dim == 1 ? cells.count : t->ne[1],
                                 t->ne[2], t->ne[3]);
    const size_t size = leaf->nb[dim];
    const uint8_t *old = slot_of(p, t)->initial;
    uint8_t *to = host_data(p, leaf);
    for (int64_t row = 0; row < ggml_nrows(t); row += dim == 0 ? 1 : t->ne[1]) {
        const uint8_t *first = old + row_offset(t, row_index(t, row));
        for (int64_t i = 0; i < cells.count; i++, to += size) {
            if (cells.from[i] != NO_CELL) {
                memcpy(to, first + (size_t)cells.from[i] * t->nb[dim], size);
            } else if (filler == FILL_JUNK) {
                fill_junk(&p->rng, to, size);
            } else if (filler == FILL_MASKED) {
                encode(t->type, &(float){-INFINITY}, to, 1);
            }
        }
    }
    return leaf;
}
