/* Sparse attention's choice of cells: LIGHTNING_INDEXER, the TOP_K of its scores, and TOP_K_MASK. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>

struct indexer {
    enum ggml_type type;
    int size, heads, cells, tokens, streams;
    int picks;
    bool over_keys; /* the picks lie where the keys do */
};

/* The last cell, and every seventh, is hidden from all tokens. The first token sees only two. */
static void shape_mask(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t cell = 0; cell < draft->length; cell++) {
        const bool hidden = cell % 7 == 6 || cell == draft->length - 1 || (draft->at.i1 == 0 && cell > 1);
        draft->values[cell] = hidden || rng_below(draft->rng, 5) == 0 ? -INFINITY : 0;
    }
}

/* Half the tokens weigh every head negatively, so that their best scores are the zeros. */
static void shape_weights(const struct draft *draft, const void *unused) {
    (void)unused;
    for (int64_t head = 0; head < draft->length && draft->at.i1 % 2; head++) {
        draft->values[head] = -fabsf(draft->values[head]);
    }
}

static tensor *make_scores(struct problem *p, const struct indexer *c) {
    tensor *q = random_input(p, GGML_TYPE_F32, c->size, c->heads, c->tokens, c->streams);
    tensor *cache = random_input(p, c->type, c->size, c->cells, 1, c->streams);
    tensor *weights = problem_input(p, GGML_TYPE_F32, c->heads, c->tokens, 1, c->streams);
    tensor *mask = problem_input(p, GGML_TYPE_F16, c->cells, c->tokens, 1, c->streams == 4 ? 2 : c->streams);
    fill(p, weights, shape_weights, NULL);
    if (p->purpose == FOR_TEST) { /* a timed result must be finite */
        fill_whole(p, mask, shape_mask, NULL);
        fill_junk(&p->rng, (uint8_t *)host_data(p, cache) + (size_t)(c->cells - 1) * cache->nb[1], cache->nb[1]);
    }
    p->flops = 2.0 * c->size * c->heads * c->cells * c->tokens * c->streams;
    return ggml_lightning_indexer(p->ctx, q, permuted(p, cache), weights, mask);
}

static void build_scores(struct problem *p, const void *params) {
    add_alone_twins(p, problem_output(p, make_scores(p, params)), (struct token_dims){1, {2, SHARED, 1, 1}});
}

static tensor *mask_of_top(struct problem *p, tensor *scores, const struct indexer *c) {
    tensor *picks = ggml_top_k(p->ctx, scores, c->picks);
    if (c->over_keys) {
        overlay(picks, scores->src[1]->view_src, 0);
    }
    return ggml_top_k_mask(p->ctx, scores->src[3], picks, NULL, NULL, NULL);
}

/* With the cells shuffled, the same keys must be kept. */
static void build_choice(struct problem *p, const void *params) {
    const struct indexer *c = params;
    tensor *scores = make_scores(p, c);
    tensor *kept = problem_output(p, mask_of_top(p, scores, c));
    if (p->purpose != FOR_TEST || c->over_keys) {
        return;
    }
    const struct arrangement cells = arrange(p, c->cells, 37, true);
    tensor *keys = permuted(p, rearranged(p, scores->src[1]->view_src, 1, cells, FILL_JUNK));
    tensor *mask = rearranged(p, scores->src[3], 0, cells, FILL_MASKED);
    tensor *shuffled = ggml_lightning_indexer(p->ctx, scores->src[0], keys, scores->src[2], mask);
    struct twin *twin = add_twin(p, CHECK_ORDER, mask_of_top(p, shuffled, c), kept, "shuffled among", cells.count);
    twin->places = allocate((size_t)c->cells * sizeof *twin->places);
    for (int64_t i = 0; i < cells.count; i++) {
        if (cells.from[i] != NO_CELL) {
            twin->places[cells.from[i]] = i;
        }
    }
    free(cells.from);
}

static void add(unsigned flags, struct indexer c) {
    char name[80];
    snprintf(name, sizeof name, "%s/d%d/h%d/kv%d/n%d/s%d", ggml_type_name(c.type), c.size, c.heads, c.cells, c.tokens,
             c.streams);
    if (c.picks) {
        ADD_CASE(FUSED, ggml_top_k_mask ? flags : flags | ABSENT, build_choice, &c, "top-cells/%s/k%d%s/", name,
                 c.picks, c.over_keys ? "/over-keys" : "");
    } else {
        ADD_CASE("LIGHTNING_INDEXER", flags, build_scores, &c, "%s/", name);
    }
}

enum { WITH_SCORES = 1, WITH_MEMBERS = 2, WITH_EXTRA = 4, WITH_ALL = 7 };

struct top_k_mask {
    enum ggml_type type;
    int cells, tokens, sources;
};

/* From -1 to `limit`, so some are out of range. */
static tensor *indices(struct problem *p, int64_t limit, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    tensor *leaf = problem_input(p, GGML_TYPE_I32, ne0, ne1, ne2, ne3);
    for (int64_t i = 0; i < ggml_nelements(leaf); i++) {
        ((int32_t *)host_data(p, leaf))[i] = (int32_t)rng_below(&p->rng, limit + 2) - 1;
    }
    return leaf;
}

static void build_mask(struct problem *p, const void *params) {
    const struct top_k_mask *c = params;
    const int64_t choices = c->sources & WITH_MEMBERS ? 11 : c->cells;
    tensor *mask = random_input(p, c->type, c->cells, c->sources & WITH_EXTRA ? 1 : c->tokens, 1, 2);
    tensor *picks = indices(p, choices, 6, c->tokens, 3, 2);
    const int64_t ne[4] = {choices, c->tokens, 3, 2};
    tensor *scores = c->sources & WITH_SCORES ? formed_input(p, GGML_TYPE_F32, ne, FORM_DENSE, shape_mask, NULL) : NULL;
    tensor *members = c->sources & WITH_MEMBERS ? indices(p, c->cells, 4, choices, 1, 1) : NULL;
    tensor *extra = c->sources & WITH_EXTRA ? indices(p, c->cells, 3, c->tokens, 3, 2) : NULL;
    problem_output(p, ggml_top_k_mask(p->ctx, mask, picks, scores, members, extra));
}

static void add_masks(enum ggml_type type, int cells, int tokens) {
    for (int sources = 0; sources <= WITH_ALL; sources++) {
        const struct top_k_mask c = {type, cells, tokens, sources};
        ADD_CASE("TOP_K_MASK", SMALL, build_mask, &c, "%s/kv%d/n%d%s%s%s/", ggml_type_name(type), cells, tokens,
                 sources & WITH_SCORES ? "/scores" : "", sources & WITH_MEMBERS ? "/blocks" : "",
                 sources & WITH_EXTRA ? "/extra" : "");
    }
}

void add_indexer_cases(void) {
    static const enum ggml_type types[] = {GGML_TYPE_F16,  GGML_TYPE_F32,  GGML_TYPE_BF16, GGML_TYPE_Q8_0,
                                           GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_Q5_1};
    for (int64_t i = 0; i < COUNT(types); i++) {
        add(SMALL, (struct indexer){types[i], 128, 4, 70, 3, .streams = 1});
        add(SMALL, (struct indexer){types[i], 64, 2, 200, 6, .streams = 2, .picks = 8});
    }
    add(SMALL, (struct indexer){GGML_TYPE_F16, 40, 33, 129, 2, .streams = 4});
    add(SMALL, (struct indexer){GGML_TYPE_F32, 7, 16, 33, 34, .streams = 1});
    add(SMALL | REFUSED, (struct indexer){GGML_TYPE_IQ4_NL, 128, 4, 70, 3, .streams = 1});
    for (int picks = 1; picks <= 64; picks += 21) {
        add(SMALL, (struct indexer){GGML_TYPE_F16, 32, 1, 64, 5, .streams = 1, .picks = picks});
    }
    add(SMALL, (struct indexer){GGML_TYPE_F16, 32, 1, 9000, 4, .streams = 1, .picks = 2048});
    add(SMALL, (struct indexer){GGML_TYPE_F32, 32, 1, 64, 40, .streams = 1, .picks = 9, .over_keys = true});
    add(LARGE | PERF, (struct indexer){GGML_TYPE_F16, 128, 64, 32768, 1, .streams = 1});
    add(PERF, (struct indexer){GGML_TYPE_F16, 128, 64, 4096, 512, .streams = 1});
    add_masks(GGML_TYPE_F16, 20, 5);
    add_masks(GGML_TYPE_F32, 1100, 2);
}
