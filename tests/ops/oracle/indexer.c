/* The indexer's scores in float64, and the mask of the cells that are picked. */
#include "tests/ops/oracle/parts.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/releases.h"

#include <math.h>

static void scores(const struct row_query *q) {
    tensor *const *src = q->node->src;
    const int64_t token = q->at.i1;
    const int64_t stream = q->at.i3;
    for (int64_t cell = 0; cell < q->node->ne[0]; cell++) {
        q->out[cell] = ggml_fp16_to_fp32(*(const ggml_fp16_t *)element_of(q->p, src[3], cell, token, 0, stream));
        read_row(q->p, src[1], (struct row_index){0, cell, stream}, q->a);
        for (int64_t head = 0; head < src[0]->ne[1] && q->out[cell] != -INFINITY; head++) {
            double product = 0;
            for (int64_t i = 0; i < src[0]->ne[0]; i++) {
                product += f32_at(q->p, src[0], i, head, token, stream) * q->a[i];
            }
            q->out[cell] += fmax(product, 0) * f32_at(q->p, src[2], head, token, 0, stream);
        }
    }
}

struct row_oracle indexer_oracle_for(const tensor *node) {
    if (!is_op(node, "LIGHTNING_INDEXER")) {
        return costing(NULL, 0, 0);
    }
    struct row_oracle oracle = costing(scores, BOUND_SUM, node->ne[0] * node->src[0]->ne[0] * node->src[0]->ne[1]);
    oracle.faint = 1; /* a row may have one visible cell, whose heads cancel */
    return oracle;
}

static bool row_holds(const struct problem *p, const tensor *t, struct row_index at, int64_t value) {
    bool found = false;
    for (int64_t i = 0; t && i < t->ne[0]; i++) {
        found |= *(const int32_t *)element_of(p, t, i, at.i1, at.i2, at.i3) == value;
    }
    return found;
}

static bool is_kept(const struct problem *p, const tensor *node, struct row_index at, int64_t cell) {
    const tensor *picks = node->src[1];
    const tensor *score = node->src[2];
    const tensor *members = node->src[3];
    bool kept = row_holds(p, node->src[4], at, cell);
    for (int64_t i = 0; i < picks->ne[0]; i++) {
        const int64_t pick = *(const int32_t *)element_of(p, picks, i, at.i1, at.i2, at.i3);
        const bool exists = pick >= 0 && (!score || pick < score->ne[0]) && (!members || pick < members->ne[1]);
        if (exists && (!score || f32_at(p, score, pick, at.i1, at.i2, at.i3) > -INFINITY)) {
            kept |= members ? row_holds(p, members, (struct row_index){pick, 0, 0}, cell) : pick == cell;
        }
    }
    return kept;
}

void top_k_mask_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        const struct row_index at = row_index(node, row);
        for (int64_t cell = 0; cell < node->ne[0]; cell++) {
            uint8_t *to = slot_bytes + row_offset(node, at) + (size_t)cell * node->nb[0];
            encode(node->type, &(float){-INFINITY}, to, 1);
            if (is_kept(p, node, at, cell)) {
                memcpy(to, element_of(p, node->src[0], cell, at.i1, at.i2, at.i3), node->nb[0]);
            }
        }
    }
}
