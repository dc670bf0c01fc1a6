/* The ops whose results are exact: those that place elements or make them, casts with integers, and sorts. */
#include "tests/ops/oracle/parts.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"

#include <math.h>
#include <stdlib.h>

static int64_t modulo(int64_t value, int64_t size) {
    return (value % size + size) % size;
}

static bool is_causal_mask(const tensor *node) {
    return is_op(node, "DIAG_MASK_INF") || is_op(node, "DIAG_MASK_ZERO");
}

static bool is_kept(const tensor *node, int64_t column, int64_t row) {
    const int32_t kind = node->op_params[0];
    switch (node->op) {
    case GGML_OP_FILL:
    case GGML_OP_ARANGE: return false;
    case GGML_OP_DIAG: return column == row;
    case GGML_OP_TRI:
        return column == row  ? kind == GGML_TRI_TYPE_LOWER_DIAG || kind == GGML_TRI_TYPE_UPPER_DIAG
               : column < row ? kind == GGML_TRI_TYPE_LOWER_DIAG || kind == GGML_TRI_TYPE_LOWER
                              : kind == GGML_TRI_TYPE_UPPER_DIAG || kind == GGML_TRI_TYPE_UPPER;
    default: return !is_causal_mask(node) || column <= row + kind;
    }
}

/* The element that goes to place i, or NULL if none does. */
static const void *origin(const struct problem *p, const tensor *node, int64_t i[4]) {
    const tensor *from = node->src[0];
    const int32_t *params = node->op_params;
    if (!is_kept(node, i[0], i[1])) {
        return NULL;
    }
    if (node->op == GGML_OP_CONCAT && i[params[0]] >= from->ne[params[0]]) {
        i[params[0]] -= from->ne[params[0]];
        from = node->src[1];
    }
    for (int64_t d = 0; d < 4; d++) {
        i[d] -= node->op == GGML_OP_PAD ? params[2 * d] : node->op == GGML_OP_ROLL ? params[d] : 0;
        if (node->op == GGML_OP_PAD && !params[8] && (i[d] < 0 || i[d] >= from->ne[d])) {
            return NULL;
        }
        i[d] = modulo(i[d], from->ne[d]);
    }
    return element_of(p, from, i[0] / ggml_blck_size(from->type), i[1], i[2], i[3]);
}

static float made_value(const tensor *node, int64_t column) {
    switch (node->op) {
    case GGML_OP_FILL: return (float)float_parameter(node, 0);
    case GGML_OP_ARANGE: return (float)(float_parameter(node, 0) + float_parameter(node, 2) * (double)column);
    default: return is_op(node, "DIAG_MASK_INF") ? -INFINITY : 0;
    }
}

static void place(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    const int64_t block = ggml_blck_size(node->type);
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        const struct row_index at = row_index(node, row);
        for (int64_t column = 0; column < node->ne[0]; column += block) {
            uint8_t *to = slot_bytes + row_offset(node, at) + (size_t)(column / block) * node->nb[0];
            const void *from = origin(p, node, (int64_t[]){column, at.i1, at.i2, at.i3});
            if (from) {
                memcpy(to, from, ggml_type_size(node->type));
            } else {
                encode(node->type, &(float){made_value(node, column)}, to, 1);
            }
        }
    }
}

static void patch(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    const tensor *b = node->src[1];
    const int32_t *params = node->op_params;
    uint8_t *result = memcpy(slot_bytes + node->view_offs, host_data(p, node->src[0]), ggml_nbytes(node));
    for (int64_t row = 0; row < ggml_nrows(b); row++) {
        const struct row_index at = row_index(b, row);
        float *to = (float *)(result + params[3] + at.i1 * params[0] + at.i2 * params[1] + at.i3 * params[2]);
        for (int64_t i = 0; i < b->ne[0]; i++) {
            const float *from = element_of(p, b, i, at.i1, at.i2, at.i3);
            if (node->op == GGML_OP_ACC) {
                to[i] += *from;
            } else {
                memcpy(&to[i], from, sizeof *to);
            }
        }
    }
}

static void cast(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    union {
        float real;
        int32_t integer;
    } *elements = (void *)pack(node->src[0], slot_of(p, node->src[0])->now);
    for (int64_t i = 0; i < ggml_nelements(node); i++) {
        const double x = elements[i].real;
        if (node->type == GGML_TYPE_F32) {
            elements[i].real = (float)elements[i].integer;
        } else {
            elements[i].integer = isnan(x) ? 0 : (int32_t)fmax(fmin(x, INT32_MAX), INT32_MIN);
        }
    }
    unpack(node, (const uint8_t *)elements, slot_bytes);
    free(elements);
}

struct entry {
    float value;
    int32_t index;
    const void *key; /* of the cell that an indexer gave this score */
    size_t key_bytes;
};

static int compare_entries(const void *first, const void *second) {
    const struct entry *a = first;
    const struct entry *b = second;
    const int by_value = isnan(a->value) || isnan(b->value) ? !isnan(b->value) - !isnan(a->value)
                                                            : (a->value > b->value) - (a->value < b->value);
    return by_value ? by_value : a->index - b->index;
}

static int compare_keys(const void *first, const void *second) {
    const struct entry *a = first;
    const struct entry *b = second;
    return memcmp(a->key, b->key, a->key_bytes);
}

/* Of the cells that tie for an indexer's last place, those with the first keys are kept. */
static void prefer_first_keys(const struct problem *p, const tensor *scores, int64_t row, struct entry *entries,
                              int64_t kept) {
    const tensor *keys = scores->src[1];
    const float last = entries[kept - 1].value;
    struct entry *first = entries;
    while (first->value != last) {
        first++;
    }
    struct entry *end = first;
    for (; end < entries + scores->ne[0] && end->value == last; end++) {
        end->key = element_of(p, keys, 0, 0, end->index, row_index(scores, row).i3);
        end->key_bytes = ggml_row_size(keys->type, keys->ne[0]);
    }
    qsort(first, (size_t)(end - first), sizeof *first, compare_keys);
    qsort(first, (size_t)(entries + kept - first), sizeof *first, compare_entries);
}

static void sort(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    const tensor *x = node->src[0];
    const float sign = node->op == GGML_OP_ARGSORT && node->op_params[0] == GGML_SORT_ORDER_ASC ? 1 : -1;
    const int64_t kept = ggml_nelements(node) / ggml_nrows(x);
    int32_t *result = (int32_t *)(slot_bytes + node->view_offs);
    float *values = allocate((size_t)x->ne[0] * sizeof *values);
    struct entry *entries = allocate((size_t)x->ne[0] * sizeof *entries);
    for (int64_t row = 0; row < ggml_nrows(x); row++) {
        read_row(p, x, row_index(x, row), values);
        for (int32_t i = 0; i < x->ne[0]; i++) {
            entries[i] = (struct entry){.value = sign * values[i], .index = i};
        }
        qsort(entries, (size_t)x->ne[0], sizeof *entries, compare_entries);
        if (is_op(x, "LIGHTNING_INDEXER") && isfinite(entries[kept - 1].value)) {
            prefer_first_keys(p, x, row, entries, kept);
        }
        for (int64_t i = 0; i < kept; i++) {
            *result++ = entries[i].index;
        }
    }
    free(entries);
    free(values);
}

bool model_oracle_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    if (is_causal_mask(node)) {
        place(p, node, slot_bytes);
        return true;
    }
    if (is_op(node, "TOP_K_MASK")) {
        top_k_mask_bytes(p, node, slot_bytes);
        return true;
    }
    switch (node->op) {
    case GGML_OP_CONCAT:
    case GGML_OP_REPEAT:
    case GGML_OP_ROLL:
    case GGML_OP_PAD:
    case GGML_OP_FILL:
    case GGML_OP_ARANGE:
    case GGML_OP_TRI:
    case GGML_OP_DIAG: place(p, node, slot_bytes); return true;
    case GGML_OP_SET:
    case GGML_OP_ACC: patch(p, node, slot_bytes); return true;
    case GGML_OP_ARGSORT:
    case GGML_OP_TOP_K:
    case GGML_OP_ARGMAX: sort(p, node, slot_bytes); return true;
    case GGML_OP_CPY:
        if ((node->type == GGML_TYPE_I32) == (node->src[0]->type == GGML_TYPE_I32)) {
            return false;
        }
        cast(p, node, slot_bytes);
        return true;
    default: return false;
    }
}
