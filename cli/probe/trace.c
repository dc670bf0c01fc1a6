/* The chain is replayed first, keeping a hash of every node for every token. Then the schedule is, and each
 * token's slice of each node is held against that hash. The earliest token that differs anywhere wins, and
 * within it the earliest node: all that follows may be mere consequence. Tokens that have no logits count. */
#include "cli/probe/trace.h"

#include "cli/common/hash.h"
#include "cli/common/util.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NODES = 1 << 16, ABSENT = -1 };

/* A node of the chain's graph. */
struct record {
    uint64_t key;
    int64_t shape[4];
    uint64_t *hashes; /* by token; 0 where there is none */
};

/* For each row of a tensor, the index in the draw of the token it belongs to, or ABSENT for a stranger's. */
struct rows {
    int count;
    int index[MAX_BATCH];
};

struct tracer {
    const struct session *session;
    struct playback playback;
    bool layers_only;
    bool recording;
    int next_index;
    struct rows inputs;
    struct rows outputs; /* the last layer drops the tokens that want no logits */

    bool in_scores;
    uint64_t anchor; /* the last name that the host gave a node */
    int key_count;
    uint64_t keys[MAX_NODES]; /* of this graph's nodes so far, before repeats are told apart */
    uint64_t key;             /* of the node being computed */

    int record_count;
    struct record records[MAX_NODES];
    int found_index;
    int found_record;
    struct node_label found;
};

static void begin_graph(struct tracer *tracer, const struct ls_llama_tensor *tokens) {
    int32_t ids[MAX_BATCH];
    tracer->inputs.count = tokens->ne[0] <= MAX_BATCH ? (int)tokens->ne[0] : 0;
    tracer->outputs.count = 0;
    ls_llama.ggml_backend_tensor_get(tokens, ids, 0, (size_t)tracer->inputs.count * sizeof ids[0]);
    for (int row = 0; row < tracer->inputs.count; row++) {
        const int index = is_stranger(ids[row]) ? ABSENT : tracer->next_index++;
        tracer->inputs.index[row] = index;
        if (index == ABSENT || schedule_wants_logits(&tracer->playback, index)) {
            tracer->outputs.index[tracer->outputs.count++] = index;
        }
    }
    tracer->in_scores = false;
    tracer->anchor = 0;
    tracer->key_count = 0;
}

/* What identifies a node in both graphs. Its place does not, for a batch may need nodes that one token does
 * not; nor does its name, which may repeat or be made from its place. */
static uint64_t key_of(struct tracer *tracer, const struct ls_llama_tensor *node) {
    if (!starts_with(node->name, "node_") && !strchr(node->name, '(')) {
        tracer->anchor = hash_bytes(0, node->name, strlen(node->name));
    }
    const uint64_t key = hash_word(tracer->anchor, (uint64_t)node->op);
    uint64_t repeats = 0;
    for (int i = 0; i < tracer->key_count; i++) {
        repeats += tracer->keys[i] == key;
    }
    tracer->keys[tracer->key_count++] = key;
    return hash_word(key, repeats);
}

/* Masks and unfused attention scores are laid out by cache cell, and so differ by right. */
static bool is_by_cell(struct tracer *tracer, const struct ls_llama_tensor *node) {
    if (node_is(node, "MUL_MAT") && starts_with(node->src[0]->name, "cache_k")) {
        tracer->in_scores = true;
    } else if (node_is(node, "SOFT_MAX")) {
        tracer->in_scores = false;
    }
    return tracer->in_scores || node_is(node, "CPY");
}

static bool wants(struct tracer *tracer, const struct ls_llama_tensor *node) {
    if (tracer->session->prefilling || !node_computes(node)) {
        return false;
    }
    if (node_embeds_tokens(node)) {
        begin_graph(tracer, node->src[1]);
    }
    if (tracer->key_count == MAX_NODES || is_by_cell(tracer, node)) {
        return false;
    }
    tracer->key = key_of(tracer, node);
    return !tracer->layers_only || starts_with(node->name, "l_out") || starts_with(node->name, "result_output");
}

/* A node's values, on the host. */
struct values {
    unsigned char *bytes;
    int64_t shape[4];
    size_t strides[4];
    size_t row_size;
    bool unordered;
};

/* The result of SET_ROWS is the whole cache. Its values are the rows just written, in the batch's order. */
static void fetch_written_rows(const struct ls_llama_tensor *node, struct values *values) {
    const int64_t count = node->src[0]->ne[1];
    int64_t cells[MAX_BATCH];
    ls_llama.ggml_backend_tensor_get(node->src[1], cells, 0, (size_t)count * sizeof cells[0]);
    values->bytes = allocate((size_t)count, values->row_size);
    values->shape[1] = count;
    values->strides[1] = values->row_size;
    for (int64_t row = 0; row < count; row++) {
        ls_llama.ggml_backend_tensor_get(node, values->bytes + row * values->row_size, cells[row] * node->nb[1],
                                         values->row_size);
    }
}

static bool fetch(const struct tracer *tracer, const struct ls_llama_tensor *node, struct values *values) {
    const size_t type_size = ls_llama.ggml_type_size(node->type);
    *values = (struct values){.row_size = node->ne[0] / ls_llama.ggml_blck_size(node->type) * type_size,
                              .unordered = node_is(node, "SOFT_MAX") && node->src[1]};
    memcpy(values->shape, node->ne, sizeof values->shape);
    memcpy(values->strides, node->nb, sizeof values->strides);
    if (node->nb[0] != type_size) {
        return false;
    }
    if (!node_is(node, "SET_ROWS")) {
        values->bytes = allocate(ls_llama.ggml_nbytes(node), 1);
        ls_llama.ggml_backend_tensor_get(node, values->bytes, 0, ls_llama.ggml_nbytes(node));
        return true;
    }
    if (node->src[0]->ne[1] != tracer->inputs.count || node->ne[2] * node->ne[3] != 1 ||
        node->src[1]->nb[0] != sizeof(int64_t)) {
        return false;
    }
    fetch_written_rows(node, values);
    return true;
}

/* Attention weights lie by cell as well, but masked cells hold zero: the rest compare as a set. */
static uint64_t hash_as_set(const unsigned char *row, size_t size) {
    uint64_t sum = 0;
    for (size_t offset = 0; offset < size; offset += sizeof(uint32_t)) {
        uint32_t bits;
        memcpy(&bits, row + offset, sizeof bits);
        sum += bits ? hash_word(hash_word(0, bits), 0) : 0;
    }
    return sum;
}

/* The batch's tensor is the chain's, repeated along one or more dimensions; rows count through the repeats,
 * the lowest dimension fastest. Never returns 0. */
static uint64_t hash_slice(const struct values *values, const int64_t slice[4], int64_t row) {
    const unsigned char *start = values->bytes;
    for (int d = 1; d < 4; d++) {
        const int64_t repeats = values->shape[d] / slice[d];
        start += row % repeats * slice[d] * values->strides[d];
        row /= repeats;
    }
    uint64_t hash = 0;
    for (int64_t i = 0; i < slice[1] * slice[2] * slice[3]; i++) {
        const unsigned char *line = start + i % slice[1] * values->strides[1] +
                                    i / slice[1] % slice[2] * values->strides[2] +
                                    i / slice[1] / slice[2] * values->strides[3];
        hash = values->unordered ? hash_word(hash, hash_as_set(line, values->row_size))
                                 : hash_bytes(hash, line, values->row_size);
    }
    return hash ? hash : 1;
}

/* How many of the chain's slices make up the values, or 0 if they do not. */
static int64_t slices_in(const struct values *values, const int64_t slice[4]) {
    int64_t count = values->unordered || values->shape[0] == slice[0];
    for (int d = 1; d < 4; d++) {
        count *= values->shape[d] % slice[d] ? 0 : values->shape[d] / slice[d];
    }
    return count;
}

static int find_record(const struct tracer *tracer) {
    int i = 0;
    while (i < tracer->record_count && tracer->records[i].key != tracer->key) {
        i++;
    }
    return i;
}

static void record(struct tracer *tracer, const struct values *values) {
    const int i = find_record(tracer);
    if (i == MAX_NODES || tracer->inputs.count != 1) {
        return;
    }
    struct record *node = &tracer->records[i];
    if (i == tracer->record_count) {
        tracer->record_count++;
        node->key = tracer->key;
        node->hashes = allocate((size_t)tracer->playback.stop_after, sizeof(uint64_t));
        memcpy(node->shape, values->shape, sizeof node->shape);
    }
    if (slices_in(values, node->shape) == 1) {
        node->hashes[tracer->inputs.index[0]] = hash_slice(values, node->shape, 0);
    }
}

static void compare(struct tracer *tracer, const struct ls_llama_tensor *node, const struct values *values) {
    const int i = find_record(tracer);
    if (i == tracer->record_count) {
        return;
    }
    const struct record *expected = &tracer->records[i];
    const int64_t count = slices_in(values, expected->shape);
    const struct rows *rows = count == tracer->inputs.count ? &tracer->inputs : &tracer->outputs;
    for (int row = 0; row < rows->count && count == rows->count; row++) {
        const int index = rows->index[row];
        const bool earlier = index < tracer->found_index || (index == tracer->found_index && i < tracer->found_record);
        if (index != ABSENT && index < tracer->playback.stop_after && earlier && expected->hashes[index] &&
            expected->hashes[index] != hash_slice(values, expected->shape, row)) {
            tracer->found_index = index;
            tracer->found_record = i;
            tracer->found = node_label_of(node);
        }
    }
}

static bool observe(struct ls_llama_tensor *node, bool ask, void *data) {
    struct tracer *tracer = data;
    struct values values;
    if (ask) {
        return wants(tracer, node);
    }
    if (fetch(tracer, node, &values)) {
        if (tracer->recording) {
            record(tracer, &values);
        } else {
            compare(tracer, node, &values);
        }
        free(values.bytes);
    }
    return true;
}

static bool replay(struct tracer *tracer, struct session *session, const struct schedule *schedule) {
    const struct schedule *const both[] = {&schedule_chain, schedule};
    tracer->found_index = INT_MAX;
    for (int i = 0; i < COUNT(both); i++) {
        tracer->recording = i == 0;
        tracer->next_index = 0;
        tracer->playback.schedule = both[i];
        schedule_play(session, &tracer->playback);
    }
    while (tracer->record_count > 0) {
        free(tracer->records[--tracer->record_count].hashes);
    }
    return tracer->found_index != INT_MAX;
}

struct divergence trace_divergence(struct session *session, const struct comparison *comparison) {
    if (!comparison->schedule) {
        return (struct divergence){TRACE_ENCODER, comparison, .position = comparison->first_differing};
    }
    struct divergence divergence = {.comparison = comparison, .is_behind_medium = session->medium != NULL};
    struct tracer *tracer = allocate(1, sizeof *tracer);
    tracer->session = session;
    tracer->playback = (struct playback){.label = "tracing the difference",
                                         .draw = comparison->draw,
                                         .stop_after = comparison->first_differing + 1,
                                         .observer = observe,
                                         .data = tracer};
    if (replay(tracer, session, comparison->schedule)) {
        divergence.result = TRACE_OP;
    } else {
        /* The host stops at every node that is observed, so no two can fuse. Look again, less closely. */
        tracer->layers_only = true;
        divergence.result = replay(tracer, session, comparison->schedule) ? TRACE_LAYER : TRACE_NOTHING;
    }
    const bool found = divergence.result != TRACE_NOTHING;
    divergence.position = schedule_start(session) + (found ? tracer->found_index : comparison->first_differing);
    divergence.node = tracer->found;
    session_close(session); /* its context points at the tracer */
    free(tracer);
    return divergence;
}
