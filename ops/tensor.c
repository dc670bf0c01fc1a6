/* Questions about a host tensor's shape and place, and its description in messages. */
#include "ops/planner.h"

#include <inttypes.h>
#include <stdio.h>

struct ls_view ls_view_of(const struct gg_tensor *tensor) {
    struct ls_view view = {0};
    if (tensor) {
        view.data = tensor->data;
        view.type = ls_host_type(tensor);
        for (int d = 0; d < 4; d++) {
            view.ne[d] = tensor->ne[d];
            view.nb[d] = (int64_t)tensor->nb[d];
        }
    }
    return view;
}

float ls_float_param(const struct gg_tensor *node, int index) {
    return ls_from_bits((uint32_t)node->op_params[index]);
}

int64_t ls_row_bytes(const struct ls_view *view) {
    return view->ne[0] / ls_block_elements((int)view->type) * ls_block_bytes((int)view->type);
}

int64_t ls_row_offsets(const struct ls_view *view) {
    return (int64_t)(uintptr_t)view->data | ls_row_bytes(view) | view->nb[1] | view->nb[2] | view->nb[3];
}

bool ls_is_f32(const struct gg_tensor *tensor) {
    return ls_host_type(tensor) == LS_F32;
}

bool ls_is_contiguous(const struct gg_tensor *tensor) {
    const enum ls_type type = ls_host_type(tensor);
    size_t expected = (size_t)ls_block_bytes(type);
    for (int d = 0; d < 4; d++) {
        const int64_t count = d == 0 ? tensor->ne[0] / ls_block_elements(type) : tensor->ne[d];
        if (count != 1 && tensor->nb[d] != expected) {
            return false;
        }
        expected *= (size_t)count;
    }
    return true;
}

bool ls_has_rows_of(const struct gg_tensor *tensor, enum ls_type type) {
    return type != LS_TYPE_UNKNOWN && ls_host_type(tensor) == type &&
           (tensor->nb[0] == (size_t)ls_block_bytes(type) || tensor->ne[0] == 1);
}

bool ls_is_f32_vector(const struct gg_tensor *tensor, int64_t length) {
    return ls_has_rows_of(tensor, LS_F32) && tensor->ne[0] == length &&
           tensor->ne[1] * tensor->ne[2] * tensor->ne[3] == 1;
}

bool ls_is_dense_f32(const struct gg_tensor *tensor) {
    return ls_is_f32(tensor) && ls_is_contiguous(tensor);
}

bool ls_has_shape(const struct gg_tensor *tensor, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    return tensor->ne[0] == ne0 && tensor->ne[1] == ne1 && tensor->ne[2] == ne2 && tensor->ne[3] == ne3;
}

bool ls_same_shape(const struct gg_tensor *a, const struct gg_tensor *b) {
    return memcmp(a->ne, b->ne, sizeof a->ne) == 0;
}

bool ls_overlap(const struct gg_tensor *a, const struct gg_tensor *b) {
    return a && b && (uintptr_t)a->data < (uintptr_t)b->data + ls_host.tensor_bytes(b) &&
           (uintptr_t)b->data < (uintptr_t)a->data + ls_host.tensor_bytes(a);
}

bool ls_overlap_partly(const struct gg_tensor *a, const struct gg_tensor *b) {
    return ls_overlap(a, b) && !(a->data == b->data && ls_same_shape(a, b) && memcmp(a->nb, b->nb, sizeof a->nb) == 0);
}

struct ls_subject ls_subject_of(const struct gg_tensor *node) {
    struct ls_subject subject = {.op = ls_host.op_name(node)};
    memcpy(subject.name, node->name, strnlen(node->name, sizeof subject.name - 1));
    for (int i = 0; i < LS_SUBJECT_TENSORS; i++) {
        const struct gg_tensor *tensor = i == 0 ? node : node->src[i - 1];
        if (tensor) {
            subject.types[i] = ls_host.type_name(tensor->type);
            memcpy(subject.ne[i], tensor->ne, sizeof tensor->ne);
        }
    }
    return subject;
}

const char *ls_describe(const struct ls_subject *subject, char *text, size_t size) {
    size_t used = (size_t)snprintf(text, size, "%s \"%s\"", subject->op, subject->name);
    for (int i = 0; i < LS_SUBJECT_TENSORS && subject->types[i] && used < size; i++) {
        const int64_t *ne = subject->ne[i];
        const int dimensions = ne[3] != 1 ? 4 : ne[2] != 1 ? 3 : 2;
        used += (size_t)snprintf(text + used, size - used, "%s %s ",
                                 i == 0   ? ""
                                 : i == 1 ? " from"
                                          : ",",
                                 subject->types[i]);
        for (int d = 0; d < dimensions && used < size; d++) {
            used += (size_t)snprintf(text + used, size - used, "%s%" PRId64, d ? "x" : "", ne[d]);
        }
    }
    return text;
}
