/* Ops that move or convert data. Their results are the bytes of ggml's reference conversions. */
#include "tests/ops/oracle/oracle.h"
#include "tests/ops/suite/inputs.h"

#include <stdlib.h>
#include <string.h>

static int64_t index_at(const struct problem *p, const tensor *indices, struct row_index at) {
    const uint8_t *address = slot_of(p, indices)->now + row_offset(indices, (struct row_index){at.i2, at.i3, 0}) +
                             (size_t)at.i1 * indices->nb[0];
    return indices->type == GGML_TYPE_I64 ? *(const int64_t *)address : *(const int32_t *)address;
}

/* GET_ROWS looks up where a row comes from, SET_ROWS where it goes. */
static void move_rows(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    const bool gather = node->op == GGML_OP_GET_ROWS;
    const tensor *dense = gather ? node : node->src[0];
    float *values = allocate((size_t)node->ne[0] * sizeof *values);
    for (int64_t row = 0; row < ggml_nrows(dense); row++) {
        const struct row_index at = row_index(dense, row);
        const struct row_index indexed = {index_at(p, node->src[1], at), at.i2, at.i3};
        if (gather && (indexed.i1 < 0 || indexed.i1 >= node->src[0]->ne[1])) {
            for (int64_t i = 0; i < node->ne[0]; i++) { /* the plugin's NaN has every bit but the sign */
                memcpy(values + i, &(uint32_t){INT32_MAX}, sizeof *values);
            }
        } else {
            read_row(p, node->src[0], gather ? indexed : at, values);
        }
        encode(node->type, values, slot_bytes + row_offset(node, gather ? at : indexed), node->ne[0]);
    }
    free(values);
}

static void copy(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    const tensor *from = node->src[0];
    const int64_t count = ggml_nelements(from);
    uint8_t *packed = NULL;
    if (from->type == node->type) {
        packed = pack(from, slot_of(p, from)->now);
    } else {
        float *values = allocate((size_t)count * sizeof *values);
        for (int64_t row = 0; row < ggml_nrows(from); row++) {
            read_row(p, from, row_index(from, row), values + row * from->ne[0]);
        }
        packed = allocate(ggml_row_size(node->type, count));
        encode(node->type, values, packed, count);
        free(values);
    }
    unpack(node, packed, slot_bytes);
    free(packed);
}

void oracle_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    switch (node->op) {
    case GGML_OP_GET_ROWS:
    case GGML_OP_SET_ROWS: move_rows(p, node, slot_bytes); break;
    case GGML_OP_CPY:
    case GGML_OP_CONT:
    case GGML_OP_DUP: copy(p, node, slot_bytes); break;
    default: die("no oracle for %s", ggml_op_desc(node));
    }
}
