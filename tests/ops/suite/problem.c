#include "tests/ops/suite/problem.h"

#include "tests/common/host.h"
#include "tests/ops/suite/formats.h"

#include <stdlib.h>
#include <string.h>

struct problem *problem_new(uint64_t seed, enum purpose purpose) {
    struct problem *p = allocate(sizeof *p);
    p->ctx = host_context((size_t)2 * MAX_SLOTS);
    p->graph = ggml_new_graph_custom(p->ctx, MAX_NODES, false);
    p->rng.state = seed;
    p->purpose = purpose;
    return p;
}

void problem_free(struct problem *p) {
    for (struct slot *slot = p->slots; slot < p->slots + p->n_slots; slot++) {
        if (slot->now != slot->initial) {
            free(slot->now);
        }
        free(slot->initial);
    }
    for (int i = 0; i < p->n_twins; i++) {
        free(p->twins[i].places);
    }
    ggml_free(p->ctx);
    free(p);
}

struct slot *problem_add_slot(struct problem *p, tensor *t) {
    GGML_ASSERT(p->n_slots < MAX_SLOTS);
    p->slots[p->n_slots] = (struct slot){.tensor = t, .period = ggml_nbytes(t)};
    return &p->slots[p->n_slots++];
}

struct slot *slot_of(const struct problem *p, const tensor *t) {
    const tensor *owner = t->view_src ? t->view_src : t;
    for (int i = 0; i < p->n_slots; i++) {
        if (p->slots[i].tensor == owner) {
            return (struct slot *)&p->slots[i];
        }
    }
    die("tensor %s has no slot", t->name);
}

tensor *problem_tensor(struct problem *p, enum ggml_type type, const int64_t ne[4]) {
    if (!is_added_type(type)) {
        return ggml_new_tensor(p->ctx, type, GGML_MAX_DIMS, ne);
    }
    GGML_ASSERT(ne[0] % ggml_blck_size(type) == 0);
    const int64_t row_size = (int64_t)ggml_row_size(type, ne[0]);
    tensor *t = ggml_new_tensor_4d(p->ctx, GGML_TYPE_I8, row_size, ne[1], ne[2], ne[3]);
    t->type = type;
    t->ne[0] = ne[0];
    t->nb[0] = ggml_type_size(type);
    return t;
}

tensor *problem_input(struct problem *p, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    struct slot *slot = problem_add_slot(p, problem_tensor(p, type, (int64_t[]){ne0, ne1, ne2, ne3}));
    slot->now = slot->initial = allocate(slot->period);
    return slot->tensor;
}

tensor *problem_expand(struct problem *p, tensor *node) {
    ggml_build_forward_expand(p->graph, node);
    return node;
}

tensor *problem_output(struct problem *p, tensor *node) {
    GGML_ASSERT(p->n_outputs < MAX_OUTPUTS);
    ggml_set_output(node);
    ggml_set_output(node->view_src ? node->view_src : node);
    return p->outputs[p->n_outputs++] = problem_expand(p, node);
}

bool computes(const tensor *node) {
    return node->op != GGML_OP_NONE && node->op != GGML_OP_VIEW && node->op != GGML_OP_RESHAPE &&
           node->op != GGML_OP_PERMUTE && node->op != GGML_OP_TRANSPOSE;
}

void problem_finish(struct problem *p) {
    for (tensor *t = ggml_get_first_tensor(p->ctx); t; t = ggml_get_next_tensor(p->ctx, t)) {
        if (computes(t) && !t->view_src) {
            problem_add_slot(p, t);
        }
    }
    for (int i = 0; i < ggml_graph_n_nodes(p->graph); i++) {
        const tensor *node = ggml_graph_node(p->graph, i);
        slot_of(p, node)->written |= computes(node);
        slot_of(p, node)->used = true;
        for (int j = 0; j < GGML_MAX_SRC; j++) {
            if (node->src[j]) {
                slot_of(p, node->src[j])->used = true;
            }
        }
    }
}

/* As ggml would make it, were it not for the added types. */
static tensor *whole_view(struct problem *p, tensor *t, enum ggml_op op) {
    tensor *view = problem_tensor(p, t->type, t->ne);
    memcpy(view->nb, t->nb, sizeof view->nb);
    view->op = op;
    view->src[0] = t;
    view->view_src = t->view_src ? t->view_src : t;
    view->view_offs = t->view_offs;
    return view;
}

tensor *slice(struct problem *p, tensor *t, int dim, int64_t first, int64_t count) {
    GGML_ASSERT(first + count <= t->ne[dim]);
    const size_t offset = (size_t)(dim ? first : first / ggml_blck_size(t->type)) * t->nb[dim];
    tensor *view = whole_view(p, t, GGML_OP_VIEW);
    view->ne[dim] = count;
    view->view_offs += offset;
    memcpy(view->op_params, &offset, sizeof offset);
    return view;
}

tensor *permuted(struct problem *p, tensor *t) {
    tensor *view = whole_view(p, t, GGML_OP_PERMUTE);
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) {
        const int from = view->op_params[dim] = dim == 1 || dim == 2 ? 3 - dim : dim;
        view->ne[dim] = t->ne[from];
        view->nb[dim] = t->nb[from];
    }
    return view;
}

tensor *overlay(tensor *node, tensor *leaf, size_t offset) {
    GGML_ASSERT(!leaf->view_src && offset + ggml_nbytes(node) <= ggml_nbytes(leaf));
    node->view_src = leaf;
    node->view_offs = offset;
    return node;
}

struct row_index row_index(const tensor *t, int64_t row) {
    return (struct row_index){row % t->ne[1], row / t->ne[1] % t->ne[2], row / t->ne[1] / t->ne[2]};
}

size_t row_offset(const tensor *t, struct row_index at) {
    return t->view_offs + (size_t)(at.i1 % t->ne[1]) * t->nb[1] + (size_t)(at.i2 % t->ne[2]) * t->nb[2] +
           (size_t)(at.i3 % t->ne[3]) * t->nb[3];
}

void *host_data(const struct problem *p, const tensor *t) {
    return slot_of(p, t)->now + t->view_offs;
}

void decode_row(const tensor *t, const uint8_t *slot_bytes, struct row_index at, float *values) {
    const uint8_t *row = slot_bytes + row_offset(t, at);
    if (t->nb[0] == ggml_type_size(t->type)) {
        decode(t->type, row, values, t->ne[0]);
        return;
    }
    for (int64_t i = 0; i < t->ne[0]; i++) {
        decode(t->type, row + (size_t)i * t->nb[0], values + i, 1);
    }
}

void read_row(const struct problem *p, const tensor *t, struct row_index at, float *values) {
    decode_row(t, slot_of(p, t)->now, at, values);
}

int32_t expert_at(const struct problem *p, const tensor *ids, int64_t slot, int64_t token) {
    const uint8_t *row = slot_of(p, ids)->now + row_offset(ids, (struct row_index){token, 0, 0});
    return *(const int32_t *)(row + (size_t)slot * ids->nb[0]);
}

static void transfer(const tensor *t, uint8_t *to, const uint8_t *from, bool packing) {
    const size_t row_size = ggml_row_size(t->type, t->ne[0]);
    const size_t run = t->nb[0] == ggml_type_size(t->type) ? row_size : ggml_type_size(t->type);
    size_t packed = 0;
    for (int64_t row = 0; row < ggml_nrows(t); row++) {
        size_t strided = row_offset(t, row_index(t, row));
        for (size_t done = 0; done < row_size; done += run, packed += run, strided += t->nb[0]) {
            memcpy(to + (packing ? packed : strided), from + (packing ? strided : packed), run);
        }
    }
}

uint8_t *pack(const tensor *t, const uint8_t *slot_bytes) {
    uint8_t *packed = allocate(ggml_row_size(t->type, ggml_nelements(t)));
    transfer(t, packed, slot_bytes, true);
    return packed;
}

void unpack(const tensor *t, const uint8_t *packed, uint8_t *slot_bytes) {
    transfer(t, slot_bytes, packed, false);
}
