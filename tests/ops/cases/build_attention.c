#include "tests/ops/cases/build_attention.h"

#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SRC_Q, SRC_K, SRC_V, SRC_MASK, SRC_SINKS, SRC_LISTS };
enum { SPARE_CELLS = 3, WINDOW = 100, F16_MINUS_INFINITY = 0xfc00 };

/* A query's first channel is this, so a key's first channel can set its score. */
#define STEERING 8.0F

static const struct token_dims token_dims = {2, {1, SHARED, SHARED, 1, SHARED}};

static bool is_steered(const struct attention *c) {
    return c->scores >= SCORES_SINK;
}

static int64_t key_of(const struct attention *c, const struct draft *draft) {
    return c->layout == LAYOUT_DENSE ? draft->at.i1 : draft->at.i2;
}

/* The formats with a minimum store it as an f16, so their outlier is positive. */
static float beyond_f16(enum ggml_type type) {
    return type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_1 ? 70000 : -70000;
}

/* Gives every row the same direction in its first 128 elements, and this norm there. */
static void make_parallel(const struct draft *draft, float norm) {
    struct rng same = {0};
    float squares = 0;
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = i < 128 ? rng_normal(&same) + draft->values[i] / 64 : 0;
        squares += draft->values[i] * draft->values[i];
    }
    scale_draft(draft, norm / sqrtf(squares));
}

/* In each part, one element lies just under a power of two. Its integer is then about the largest that a key can have,
 * and on either side of the largest that two signed bytes hold. */
static void add_spikes(const struct draft *draft) {
    scale_draft(draft, 0.02F);
    for (int64_t first = 0; first < draft->length; first += 128) {
        const float spike = 16 - (float)(1 + rng_below(draft->rng, 12)) / 128;
        draft->values[first + rng_below(draft->rng, min64(draft->length - first, 128))] =
            rng_below(draft->rng, 2) ? spike : -spike;
    }
}

static void shape_query(const struct draft *draft, const void *arg) {
    const struct attention *c = arg;
    scale_draft(draft, c->scores == SCORES_FLAT ? 0.1F : c->scores == SCORES_PEAKED ? 4 : 1);
    draft->values[0] = is_steered(c) ? STEERING : draft->values[0];
    if (c->scores == SCORES_PARALLEL) {
        make_parallel(draft, 1);
    } else if (c->scores == SCORES_OUTLIER) {
        /* The outlier's score is known only to about 1, so it must lie far above the others or far below them. */
        draft->values[3] += copysignf(0.01F, draft->values[3]);
    }
    scale_draft(draft, ldexpf(1, -c->key_exponent));
}

static float steered_score(const struct attention *c, int64_t key) {
    const float along = (float)key / (float)c->keys;
    switch (c->scores) {
    case SCORES_SINK: return key == 0 ? 0.7F * (float)ilogbf((float)c->keys) + 3 : 0; /* 7 times the rest */
    case SCORES_RISING: return 120 * along;
    case SCORES_FALLING: return -120 * along;
    default: return -200;
    }
}

static void shape_key(const struct draft *draft, const void *arg) {
    const struct attention *c = arg;
    if (is_steered(c)) {
        const float lift = (float)c->lift * (float)M_LN2;
        draft->values[0] = (steered_score(c, key_of(c, draft)) + lift) * sqrtf((float)c->k_size) / STEERING;
    } else if (c->scores == SCORES_PARALLEL) {
        make_parallel(draft, rng_below(draft->rng, 2) ? 15.99F : -15.99F);
    } else if (c->scores == SCORES_OUTLIER && key_of(c, draft) == 1) {
        draft->values[3] = beyond_f16(c->k_type);
    } else if (c->scores == SCORES_SPIKED) {
        add_spikes(draft);
    }
    scale_draft(draft, ldexpf(1, c->key_exponent));
}

static void shape_value(const struct draft *draft, const void *arg) {
    const struct attention *c = arg;
    const int64_t key = key_of(c, draft);
    switch (c->values) {
    case VALUES_SMALL_SINK: scale_draft(draft, key == 0 ? 0.1F : 1); break;
    case VALUES_OUTLIERS:
        for (int64_t i = 5; i < draft->length; i += 61) {
            draft->values[i] *= 100;
        }
        break;
    case VALUES_OFFSET:
        for (int64_t i = 0; i < draft->length; i++) {
            draft->values[i] += (float)(i % 5 - 1);
        }
        break;
    case VALUES_VARIED: scale_draft(draft, ldexpf(1, (int)rng_below(draft->rng, 11) - 5)); break;
    case VALUES_TINY: scale_draft(draft, 1e-5F); break;
    case VALUES_HUGE: scale_draft(draft, 18000); break;
    case VALUES_ZERO: scale_draft(draft, 0); break;
    case VALUES_BEYOND_F16: draft->values[3] = key == 1 ? beyond_f16(c->v_type) : draft->values[3]; break;
    case VALUES_BAD_LAST: scale_draft(draft, key == c->keys - 1 ? NAN : 1); break;
    default: break;
    }
    scale_draft(draft, ldexpf(1, c->value_exponent));
}

static bool is_visible(const struct attention *c, const struct draft *draft, int64_t key) {
    const int64_t query = draft->at.i1;
    /* Queries are the newest keys. Streams differ in length. */
    const int64_t own = key - (c->keys - c->queries + query - draft->at.i3 * 3);
    const int64_t deep = c->keys - c->queries + 1;
    switch (c->mask) {
    case MASK_CAUSAL: return own <= 0;
    case MASK_WINDOW: return own <= 0 && own > -WINDOW;
    case MASK_SEQUENCES: return key % 11 != 10 && key / 7 % 3 == query % 4;
    case MASK_NEIGHBOUR: return query == 0 ? key < deep : key >= deep && own <= 0;
    case MASK_ALL: return false;
    default: return key / 128 % 4 != 2 && rng_below(draft->rng, 4) != 0;
    }
}

static void shape_mask(const struct draft *draft, const void *arg) {
    const struct attention *c = arg;
    for (int64_t key = 0; key < draft->length; key++) {
        const float distance = (float)(key - (c->keys - c->queries + draft->at.i1));
        const float noise = c->mask == MASK_RANDOM || c->mask == MASK_PER_HEAD ? draft->values[key] : 0;
        draft->values[key] = !is_visible(c, draft, key) ? -INFINITY : c->alibi ? noise - fabsf(distance) : noise;
    }
}

/* [size, rows, heads, streams], laid out as the case asks. */
static tensor *make_operand(struct problem *p, const struct attention *c, enum ggml_type type, int size, int rows,
                            int heads, shaper *shape) {
    const bool dense = c->layout == LAYOUT_DENSE;
    const int spare = shape == shape_query ? 0 : SPARE_CELLS;
    tensor *leaf = problem_input(p, type, size, dense ? rows : heads, dense ? heads : rows + spare, c->streams);
    fill(p, leaf, shape, c);
    return dense ? leaf : ggml_permute(p->ctx, slice(p, leaf, 2, 0, rows), 0, 2, 1, 3);
}

static bool is_seen(const struct problem *p, const tensor *mask, int64_t key) {
    const ggml_fp16_t *values = host_data(p, mask);
    for (int64_t row = ggml_nrows(mask) - 1; row >= 0; row--) {
        if (values[row * mask->ne[0] + key] != F16_MINUS_INFINITY) {
            return true;
        }
    }
    return false;
}

/* Cells that no query sees, and those past the end of the view, hold NaN, infinity and huge values. */
static void spoil_unseen(struct problem *p, const tensor *node, const struct attention *c) {
    const int64_t cells = c->keys + (c->layout == LAYOUT_DENSE ? 0 : SPARE_CELLS);
    for (int64_t key = 0; key < cells; key++) {
        if (key < c->keys && (!node->src[SRC_MASK] || is_seen(p, node->src[SRC_MASK], key))) {
            continue;
        }
        for (int src = SRC_K; src <= SRC_V; src++) {
            const tensor *t = node->src[src];
            for (int64_t i = 0; i < t->ne[2] * t->ne[3]; i++) {
                const size_t first = row_offset(t, (struct row_index){0, i % t->ne[2], i / t->ne[2]});
                fill_junk(&p->rng, slot_of(p, t)->initial + first + (size_t)key * t->nb[1],
                          ggml_row_size(t->type, t->ne[0]));
            }
        }
    }
}

static tensor *with_cells(struct problem *p, tensor *node, struct arrangement cells) {
    const tensor *mask = node->src[SRC_MASK];
    if (!mask) {
        mask = problem_input(p, GGML_TYPE_F16, node->src[SRC_K]->ne[1], node->ne[2], 1, 1);
    }
    node->src[SRC_K] = rearranged(p, node->src[SRC_K], 1, cells, FILL_JUNK);
    node->src[SRC_V] = rearranged(p, node->src[SRC_V], 1, cells, FILL_JUNK);
    node->src[SRC_MASK] = rearranged(p, mask, 0, cells, FILL_MASKED);
    free(cells.from);
    return node;
}

/* One query with no cell but those it sees, so nothing that its neighbours see can have played a part. */
static void add_bare_twin(struct problem *p, tensor *node, int64_t query) {
    tensor *alone = node_for_token(p, node, token_dims, query);
    struct arrangement cells = arrange(p, node->src[SRC_K]->ne[1], 0, false);
    const int64_t keys = cells.count;
    cells.count = 0;
    for (int64_t key = keys - 1; key >= 0; key--) {
        if (is_seen(p, alone->src[SRC_MASK], key)) {
            cells.from[cells.count++] = key;
        }
    }
    if (cells.count == 0) {
        cells.from[cells.count++] = NO_CELL;
    }
    add_twin(p, CHECK_ORDER, with_cells(p, alone, cells), slice(p, node, 2, query, 1), "only the visible keys of token",
             query);
}

static void add_twins(struct problem *p, tensor *node, const struct attention *c) {
    add_alone_twins(p, node, token_dims);
    const int64_t scatter = rng_below(&p->rng, min64(3 * (int64_t)c->keys, 3000) + 40);
    add_twin(p, CHECK_ORDER, with_cells(p, node_like(p, node, node->ne), arrange(p, c->keys, scatter, true)), node,
             "keys scattered among", c->keys + scatter);
    /* Each further copy of a deep cache costs more than it could show. */
    if (c->keys > 8192) {
        return;
    }
    const int64_t padding = 256 - c->keys % 256 + 256 * rng_below(&p->rng, 8);
    add_twin(p, CHECK_ORDER, with_cells(p, node_like(p, node, node->ne), arrange(p, c->keys, padding, false)), node,
             "keys padded to", c->keys + padding);
    if (node->src[SRC_MASK]) {
        add_bare_twin(p, node, rng_below(&p->rng, c->queries));
    }
}

/* One cache, laid out as llama.cpp's, in which key i of stream s lies in cell places[s * keys + i]. */
static tensor *shared_cache(struct problem *p, const tensor *t, const int64_t *places, int64_t cells) {
    tensor *leaf = problem_input(p, t->type, t->ne[0], t->ne[2], cells, 1);
    uint8_t *bytes = host_data(p, leaf);
    for (int64_t row = 0; row < ggml_nrows(t) && p->purpose == FOR_TEST; row++) {
        if (row == 0) {
            fill_junk(&p->rng, bytes, ggml_nbytes(leaf));
        }
        const struct row_index at = row_index(t, row);
        memcpy(bytes + row_offset(leaf, (struct row_index){at.i2, places[at.i3 * t->ne[1] + at.i1], 0}),
               slot_of(p, t)->initial + row_offset(t, at), leaf->nb[1]);
    }
    return permuted(p, leaf);
}

static tensor *with_lists(struct problem *p, const tensor *plain, const struct attention *c) {
    const int64_t entries = (int64_t)c->keys * c->streams;
    const bool shuffled = c->list == LIST_SHUFFLED;
    int64_t *places = rng_permutation(&p->rng, entries + SPARE_CELLS);
    tensor *node = node_like(p, plain, plain->ne);
    for (int src = SRC_K; shuffled && src <= SRC_V; src++) {
        node->src[src] = shared_cache(p, plain->src[src], places, entries + SPARE_CELLS);
    }
    node->src[SRC_LISTS] = problem_input(p, GGML_TYPE_I32, c->keys, c->streams, 1, 1);
    int32_t *lists = host_data(p, node->src[SRC_LISTS]);
    for (int64_t i = 0; i < entries && p->purpose != FOR_SUPPORT; i++) {
        lists[i] = (int32_t)(!shuffled ? i : is_seen(p, plain->src[SRC_MASK], i % c->keys) ? places[i] : -1);
    }
    if (c->list == LIST_BAD) {
        lists[0] = c->keys;
        p->bad_ids = p->bits_only = true;
    }
    free(places);
    return node;
}

void build_attention(struct problem *p, const void *params) {
    const struct attention *c = params;
    tensor *k = make_operand(p, c, c->k_type, c->k_size, c->keys, c->kv_heads, shape_key);
    tensor *v = c->layout == LAYOUT_V_IN_K
                    ? slice(p, k, 0, 0, c->v_size)
                    : make_operand(p, c, c->v_type, c->v_size, c->keys, c->kv_heads, shape_value);
    tensor *q = make_operand(p, c, GGML_TYPE_F32, c->k_size, c->queries, c->heads, shape_query);
    tensor *mask = NULL;
    if (c->mask != MASK_NONE) {
        mask = problem_input(p, GGML_TYPE_F16, c->keys, c->queries, c->mask == MASK_PER_HEAD ? c->heads : 1,
                             c->mask == MASK_RANDOM ? 1 : c->streams);
        fill_whole(p, mask, shape_mask, c);
    }
    tensor *node =
        ggml_flash_attn_ext(p->ctx, q, k, v, mask, 1 / sqrtf((float)c->k_size), c->alibi ? 8 : 0, c->softcap ? 3 : 0);
    node->op_params[3] = GGML_PREC_F32; /* the call for this differs between hosts */
    if (c->sinks) {
        node->op_params[4] = c->keys; /* newer hosts' bound on the visible cells, which changes nothing */
        ggml_flash_attn_ext_add_sinks(node, random_input(p, GGML_TYPE_F32, c->heads, 1, 1, 1));
        float *sinks = host_data(p, node->src[SRC_SINKS]);
        for (int i = 0; i < c->heads; i++) {
            sinks[i] = 4 * sinks[i] + 2; /* some above every score, some below */
        }
    }
    if (c->unknown_source) {
        node->src[SRC_LISTS + 1] = q;
    }
    p->flops = 2.0 * (c->k_size + c->v_size) * c->heads * c->queries * c->keys * c->streams;
    if (p->purpose == FOR_TEST) {
        spoil_unseen(p, node, c);
    }
    tensor *result = problem_output(p, c->list ? with_lists(p, node, c) : node);
    if (p->purpose == FOR_TEST && !c->list) {
        add_twins(p, node, c);
    } else if (p->purpose == FOR_TEST && c->list != LIST_BAD) {
        add_twin(p, CHECK_ORDER, node, result, "with no list, keys", c->keys);
    }
}
