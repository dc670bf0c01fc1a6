/* The recurrences. Their twins cut the tokens in two, take each sequence alone, and stop at each snapshot. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <string.h>

#define TWISTS(X)                                                                                                      \
    X(PLAIN, "")                                                                                                       \
    X(FINE, "/fine")               /* a gate for each element of a row */                                              \
    X(GAPS, "/gaps")               /* operands are views of wider tensors, as in a model */                            \
    X(SHARED_KEYS, "/shared-keys") /* all sequences have the same queries and keys */                                  \
    X(EDGES, "/edges")                                                                                                 \
    X(NEGATIVE_ID, "/negative-id")                                                                                     \
    X(COUNT_AS_ID, "/count-as-id")                                                                                     \
    X(COUNTED_SLOTS, "/counted-slots") /* a flat state and a count, which no host gives together */                    \
    X(UNKNOWN_SOURCE, "/unknown-source")                                                                               \
    X(UNKNOWN_PARAMETER, "/unknown-parameter")
enum twist { TWISTS(ENUM_ITEM) };
static const char *const twist_names[] = {TWISTS(NAME_ITEM)};

enum { MOST_OPERANDS = 6, SPARE_STATES = 2 };

struct recurrence {
    enum ggml_op op;
    int length, size; /* a head's state is `size` rows of `length` */
    int heads, groups, tokens, sequences, snapshots;
    enum twist twist;
};

/* Each token's operands are elements x heads x tokens x sequences. A state is elements x slots x sequences. */
struct operands {
    tensor *of_tokens[MOST_OPERANDS];
    tensor *weight, *state, *ids;
};

enum role { ANY, UNIT, FRACTION, NEGATIVE };

struct drawing {
    enum role role;
    bool edges;
};

static void shape_operand(const struct draft *draft, const void *arg) {
    const struct drawing *how = arg;
    if (how->edges && draft->row % 5 == 1) {
        shape_edges_and_nan(draft, NULL);
        return;
    }
    for (float *x = draft->values; x < draft->values + draft->length; x++) {
        *x = how->role == UNIT       ? *x / sqrtf((float)draft->length + 9)
             : how->role == FRACTION ? 0.7F + *x / 12
             : how->role == NEGATIVE ? -fabsf(*x) / 4
                                     : *x;
    }
}

static tensor *draw(struct problem *p, const struct recurrence *c, enum role role, int64_t elements, int64_t heads,
                    bool may_have_gaps) {
    const bool shared = c->twist == SHARED_KEYS && role == UNIT;
    const int64_t extra = c->twist == GAPS && may_have_gaps;
    tensor *leaf = problem_input(p, GGML_TYPE_F32, elements, heads + extra, c->tokens, shared ? 1 : c->sequences);
    fill(p, leaf, shape_operand, &(struct drawing){role, c->twist == EDGES});
    return extra ? slice(p, leaf, 1, 1, heads) : leaf;
}

static int64_t state_size(const struct recurrence *c) {
    return (int64_t)c->length * c->size * c->heads;
}

static struct operands draw_operands(struct problem *p, const struct recurrence *c) {
    /* In the order of the constructors' arguments. */
    static const enum role linear[] = {UNIT, ANY, UNIT, FRACTION};
    static const enum role rwkv7[] = {UNIT, FRACTION, UNIT, ANY, UNIT, UNIT};
    const int64_t gate = c->twist == FINE ? c->length : 1;
    const int64_t states = c->sequences + (c->op == GGML_OP_SSM_SCAN ? SPARE_STATES : 0);
    struct operands all = {.state = random_input(p, GGML_TYPE_F32, state_size(c), c->snapshots, states, 1)};
    tensor **next = all.of_tokens;
    if (c->op == GGML_OP_GATED_DELTA_NET) {
        *next++ = draw(p, c, UNIT, c->length, c->groups, true);
        *next++ = draw(p, c, UNIT, c->length, c->groups, true);
        *next++ = draw(p, c, ANY, c->size, c->heads, true);
        *next++ = draw(p, c, NEGATIVE, gate, c->heads, false);
        *next = draw(p, c, FRACTION, 1, c->heads, false);
    } else if (c->op == GGML_OP_SSM_SCAN) {
        *next++ = draw(p, c, ANY, c->size, c->heads, true);
        *next++ = draw(p, c, ANY, 1, c->heads, false);
        *next++ = draw(p, c, UNIT, c->length, c->groups, true);
        *next = draw(p, c, UNIT, c->length, c->groups, true);
        all.weight = problem_input(p, GGML_TYPE_F32, gate, c->heads, 1, 1);
        fill(p, all.weight, shape_operand, &(struct drawing){NEGATIVE, false});
        all.ids = random_indices(p, GGML_TYPE_I32, states, c->sequences, 1, 1);
    } else {
        const bool seventh = c->op == GGML_OP_RWKV_WKV7;
        for (int64_t i = 0; i < (seventh ? COUNT(rwkv7) : COUNT(linear)); i++) {
            next[i] = draw(p, c, seventh ? rwkv7[i] : linear[i], c->length, c->heads, false);
        }
        all.weight = random_input(p, GGML_TYPE_F32, c->length, c->heads, 1, 1);
    }
    return all;
}

/* The host's constructors of these two ops differ between releases. The plugin takes every form in any host. */
static tensor *node_by_hand(struct problem *p, enum ggml_op op, int64_t ne0, int64_t ne1, tensor *const sources[7]) {
    tensor *node = ggml_new_tensor_2d(p->ctx, GGML_TYPE_F32, ne0, ne1);
    node->op = op;
    memcpy((void *)node->src, (const void *)sources, sizeof(tensor *[7]));
    return node;
}

static tensor *make_node(struct problem *p, const struct recurrence *c, struct operands all) {
    struct ggml_context *ctx = p->ctx;
    tensor **x = all.of_tokens;
    if (c->op == GGML_OP_GATED_DELTA_NET) {
        const int64_t rows = (x[2]->ne[2] + all.state->ne[1] * c->size) * x[2]->ne[3];
        return node_by_hand(p, c->op, (int64_t)c->size * c->heads, rows,
                            (tensor *[7]){x[0], x[1], x[2], x[3], x[4], all.state});
    }
    if (all.ids) { /* only SSM_SCAN has them */
        tensor *states = ggml_reshape_4d(ctx, all.state, c->length, c->size, c->heads, all.state->ne[2]);
        tensor *steps = ggml_reshape_3d(ctx, x[1], c->heads, x[1]->ne[2], x[1]->ne[3]);
        return node_by_hand(p, c->op, ggml_nelements(x[0]) + state_size(c) * all.ids->ne[0], 1,
                            (tensor *[7]){states, x[0], steps, all.weight, x[2], x[3], all.ids});
    }
    for (int i = 0; i < MOST_OPERANDS && x[i]; i++) {
        x[i] = ggml_reshape_3d(ctx, x[i], c->length, c->heads, x[i]->ne[2] * x[i]->ne[3]);
    }
    tensor *state = ggml_reshape_2d(ctx, all.state, state_size(c), all.state->ne[2]);
    return c->op == GGML_OP_RWKV_WKV7   ? ggml_rwkv_wkv7(ctx, x[0], x[1], x[2], x[3], x[4], x[5], state)
           : c->op == GGML_OP_RWKV_WKV6 ? ggml_rwkv_wkv6(ctx, x[0], x[1], x[2], all.weight, x[3], state)
                                        : ggml_gated_linear_attn(ctx, x[0], x[1], x[2], x[3], state, 0.3F);
}

/* Some tokens of some sequences. */
struct part {
    int64_t token, tokens, sequence, sequences;
};

/* The node for a part, with one snapshot. It starts from `state`, or if that is NULL from the case's own. */
static tensor *node_for_part(struct problem *p, const struct recurrence *c, struct operands all, struct part part,
                             tensor *state) {
    for (int i = 0; i < MOST_OPERANDS && all.of_tokens[i]; i++) {
        tensor *x = slice(p, all.of_tokens[i], 2, part.token, part.tokens);
        all.of_tokens[i] = leaf_from(p, x->ne[3] == 1 ? x : slice(p, x, 3, part.sequence, part.sequences));
    }
    if (state) {
        all.state = state;
        all.ids = all.ids ? positions_from(p, 0, part.sequences) : NULL;
    } else if (all.ids) {
        all.ids = slice(p, all.ids, 0, part.sequence, part.sequences);
    } else {
        all.state = leaf_from(p, slice(p, slice(p, all.state, 1, 0, 1), 2, part.sequence, part.sequences));
    }
    return make_node(p, c, all);
}

static tensor *outputs_of(struct problem *p, const struct recurrence *c, tensor *node, struct part whole) {
    const size_t token = sizeof(float) * (size_t)c->size * (size_t)c->heads;
    return ggml_view_3d(p->ctx, node, (int64_t)c->size * c->heads, whole.tokens, whole.sequences, token,
                        token * (size_t)whole.tokens, 0);
}

static tensor *snapshot_of(struct problem *p, const struct recurrence *c, tensor *node, struct part whole,
                           int64_t snapshot) {
    const size_t size = sizeof(float) * (size_t)state_size(c);
    const size_t outputs = ggml_nbytes(outputs_of(p, c, node, whole));
    return ggml_view_3d(p->ctx, node, state_size(c), 1, whole.sequences, size, size,
                        outputs + size * (size_t)(snapshot * whole.sequences));
}

/* The part's outputs are the main node's, and so is the state after it if the main node keeps that. */
static void add_part_twins(struct problem *p, const struct recurrence *c, tensor *main, tensor *node, struct part part,
                           const char *label, int64_t number) {
    const struct part whole = {0, c->tokens, 0, c->sequences};
    tensor *outputs = slice(p, outputs_of(p, c, main, whole), 1, part.token, part.tokens);
    add_twin(p, CHECK_ALONE, ggml_cont(p->ctx, outputs_of(p, c, node, part)),
             slice(p, outputs, 2, part.sequence, part.sequences), label, number);
    const int64_t snapshot = c->snapshots - 1 - (c->tokens - part.token - part.tokens);
    if (snapshot >= 0) {
        add_twin(p, CHECK_ALONE, ggml_cont(p->ctx, snapshot_of(p, c, node, part, 0)),
                 slice(p, snapshot_of(p, c, main, whole, snapshot), 2, part.sequence, part.sequences), label, number);
    }
}

static void add_twins(struct problem *p, const struct recurrence *c, struct operands all, tensor *main) {
    for (int64_t cut = 1; cut < c->tokens; cut++) {
        if (cut != 1 && cut != c->tokens / 2 && c->tokens - cut >= c->snapshots) {
            continue;
        }
        const struct part head = {0, cut, 0, c->sequences};
        const struct part tail = {cut, c->tokens - cut, 0, c->sequences};
        tensor *first = node_for_part(p, c, all, head, NULL);
        tensor *second = node_for_part(p, c, all, tail, snapshot_of(p, c, first, head, 0));
        add_part_twins(p, c, main, first, head, "tokens before", cut);
        add_part_twins(p, c, main, second, tail, "tokens from", cut);
    }
    for (int64_t i = 0; i < c->sequences && c->sequences > 1; i += c->sequences / 4 + 1) {
        const struct part alone = {0, c->tokens, i, 1};
        add_part_twins(p, c, main, node_for_part(p, c, all, alone, NULL), alone, "sequence", i);
    }
}

/* The same node as newer hosts make it: a parameter counts the snapshots, and the delta net's state is square. */
static tensor *counted_node(struct problem *p, const struct recurrence *c, const tensor *main, int count) {
    const int64_t more = (count - c->snapshots) * state_size(c) * c->sequences;
    tensor *node = node_by_hand(p, c->op, ggml_nelements(main) + more, 1, main->src);
    node->op_params[0] = count;
    if (c->op == GGML_OP_GATED_DELTA_NET) {
        tensor *state = leaf_from(p, slice(p, main->src[5], 1, 0, 1));
        node->src[5] = ggml_reshape_4d(p->ctx, state, c->length, c->size, c->heads, c->sequences);
    }
    return node;
}

/* It keeps the main node's snapshots, newest first. From one more, the last tokens can be taken again. */
static void add_counted_twins(struct problem *p, const struct recurrence *c, struct operands all, tensor *main) {
    const struct part whole = {0, c->tokens, 0, c->sequences};
    const int last = c->snapshots - 1;
    const int first_twin = p->n_twins;
    if (c->snapshots == 1) {
        add_twin(p, CHECK_ALONE, ggml_reshape(p->ctx, counted_node(p, c, main, 1), main), main, "counted snapshots", 1);
    }
    tensor *node = counted_node(p, c, main, c->snapshots + 1);
    add_twin(p, CHECK_ALONE, ggml_cont(p->ctx, outputs_of(p, c, node, whole)), outputs_of(p, c, main, whole),
             "counted snapshots", c->snapshots + 1);
    for (int age = 0; age <= last; age++) {
        add_twin(p, CHECK_ALONE, ggml_cont(p->ctx, snapshot_of(p, c, node, whole, age)),
                 snapshot_of(p, c, main, whole, last - age), "counted snapshot", age);
    }
    if (c->tokens >= c->snapshots) {
        const struct part tail = {c->tokens - c->snapshots, c->snapshots, 0, c->sequences};
        tensor *again = node_for_part(p, c, all, tail, snapshot_of(p, c, node, whole, c->snapshots));
        add_part_twins(p, c, main, again, tail, "rolled back to", tail.token);
    }
    for (int i = first_twin; i < p->n_twins; i++) {
        p->twins[i].is_newer = true;
    }
}

static void build_recurrence(struct problem *p, const void *params) {
    const struct recurrence *c = params;
    const struct operands all = draw_operands(p, c);
    tensor *node = make_node(p, c, all);
    if (c->twist == COUNTED_SLOTS) {
        node->op_params[0] = c->snapshots;
    }
    node->op_params[1] = c->twist == UNKNOWN_PARAMETER;
    node->src[7] = c->twist == UNKNOWN_SOURCE ? node->src[0] : NULL;
    p->bits_only = c->twist == EDGES;
    problem_output(p, node);
    p->bad_ids = c->twist == NEGATIVE_ID || c->twist == COUNT_AS_ID;
    if (p->bad_ids) {
        ((int32_t *)host_data(p, all.ids))[1] = c->twist == NEGATIVE_ID ? -1 : c->sequences + SPARE_STATES;
    } else if (p->purpose == FOR_TEST) {
        add_twins(p, c, all, node);
        if (c->op == GGML_OP_GATED_DELTA_NET || c->op == GGML_OP_SSM_SCAN) {
            add_counted_twins(p, c, all, node);
        }
    }
}

static void add(unsigned flags, struct recurrence c) {
    ADD_CASE(ggml_op_name(c.op), flags, build_recurrence, &c, "%dx%d/h%d-%d/n%d/s%d/k%d%s/", c.length, c.size, c.heads,
             c.groups, c.tokens, c.sequences, c.snapshots, twist_names[c.twist]);
}

/* A newer host's node by itself, which that host's CPU backend can run too. */
static void build_counted(struct problem *p, const void *params) {
    struct recurrence c = *(const struct recurrence *)params;
    const int count = c.snapshots;
    c.snapshots = 1;
    tensor *older = make_node(p, &c, draw_operands(p, &c));
    problem_output(p, counted_node(p, &c, older, count));
    older->op = GGML_OP_NONE; /* so that no backend is asked about it */
}

static void add_counted(struct recurrence c) {
    ADD_CASE(ggml_op_name(c.op), SMALL, build_counted, &c, "counted/n%d/k%d%s/", c.tokens, c.snapshots,
             twist_names[c.twist]);
}

/* Rows are padded to 32, 64, 128 or 256 elements, a tile has 16 of them, and a chunk has 8 tokens. */
static void add_lengths(enum ggml_op op, enum twist twist) {
    static const int shapes[][2] = {{5, 17}, {32, 1}, {33, 8}, {64, 9}, {128, 3}, {129, 2}, {256, 1}};
    for (int64_t i = 0; i < COUNT(shapes); i++) {
        const int length = shapes[i][0];
        const int size = op != GGML_OP_SSM_SCAN ? length : twist == FINE ? 1 : 13;
        const int heads = op == GGML_OP_SSM_SCAN ? 6 * (size == 1 ? 7 : 1) : length > 64 ? 2 : 4;
        add(SMALL, (struct recurrence){op, length, size, heads, 2, shapes[i][1], length > 64 ? 1 : 2, 1, twist});
    }
    add(SMALL, (struct recurrence){op, 20, 20, 4, 2, 3, 3, 1, EDGES});
    add(SMALL | REFUSED, (struct recurrence){op, 257, 257, 2, 2, 1, 1, 1, PLAIN});
    add(SMALL | REFUSED, (struct recurrence){op, 16, 16, 2, 2, 1, 1, 1, UNKNOWN_SOURCE});
    add(SMALL | REFUSED, (struct recurrence){op, 16, 16, 2, 2, 1, 1, 1, UNKNOWN_PARAMETER});
    add(LARGE, (struct recurrence){op, 4, 4, 2, 2, 2, 32896, 1, twist});
}

void add_recurrence_cases(void) {
    const enum ggml_op delta = GGML_OP_GATED_DELTA_NET;
    const enum ggml_op scan = GGML_OP_SSM_SCAN;
    for (enum twist twist = PLAIN; twist <= FINE; twist++) {
        add_lengths(delta, twist);
        add_lengths(scan, twist);
        for (int snapshots = 1; snapshots <= 7; snapshots += 3) {
            add_counted((struct recurrence){delta, 32, 32, 6, 2, 7, 2, snapshots, twist});
            /* ggml keeps one snapshot of a scan that has a gate for each element. */
            add_counted(
                (struct recurrence){scan, 16, twist == FINE ? 1 : 8, 6, 2, 7, 2, twist == FINE ? 1 : snapshots, twist});
        }
        for (int tokens = 1; tokens <= 16; tokens += 3) { /* fewer than the snapshots, as many, and more */
            add(SMALL, (struct recurrence){delta, 24, 24, 3, 1, tokens, 2, 4, twist});
        }
    }
    add_lengths(GGML_OP_GATED_LINEAR_ATTN, PLAIN);
    add_lengths(GGML_OP_RWKV_WKV6, PLAIN);
    add_lengths(GGML_OP_RWKV_WKV7, PLAIN);
    add(SMALL, (struct recurrence){delta, 32, 32, 6, 2, 5, 3, 2, GAPS});
    add(SMALL, (struct recurrence){delta, 32, 32, 6, 2, 5, 3, 1, SHARED_KEYS});
    add(SMALL | REFUSED, (struct recurrence){delta, 16, 16, 2, 2, 3, 1, 2, COUNTED_SLOTS});
    add(SMALL, (struct recurrence){delta, 16, 16, 1, 1, 300, 1, 1, PLAIN});
    add(SMALL, (struct recurrence){scan, 16, 8, 6, 2, 5, 3, 1, GAPS});
    add(SMALL, (struct recurrence){scan, 16, 8, 6, 2, 5, 3, 1, NEGATIVE_ID});
    add(SMALL, (struct recurrence){scan, 16, 8, 6, 2, 5, 3, 1, COUNT_AS_ID});
    for (int tokens = 1; tokens <= 512; tokens *= 512) {
        add(PERF, (struct recurrence){delta, 128, 128, 48, 16, tokens, 1, 1, PLAIN});
        add(PERF, (struct recurrence){scan, 128, 64, 48, 1, tokens, 1, 1, PLAIN});
        add(PERF, (struct recurrence){scan, 16, 1, 5120, 1, tokens, 1, 1, FINE});
        add(PERF, (struct recurrence){GGML_OP_RWKV_WKV7, 64, 64, 40, 40, tokens, 1, 1, PLAIN});
    }
    add(LARGE, (struct recurrence){delta, 128, 128, 48, 16, 67, 2, 5, GAPS});
    add(LARGE, (struct recurrence){scan, 128, 64, 48, 1, 67, 2, 1, GAPS});
}
