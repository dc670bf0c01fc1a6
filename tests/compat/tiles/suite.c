/* The shapes of the op suite, read from the graphs that its cases build. */
#include "tests/compat/tiles/audit.h"
#include "tests/ops/cases/cases.h"

#include <string.h>

static enum ls_type type_of(const tensor *t) {
#define MATCH_TYPE(name, host, ...)                                                                                    \
    if (strcmp(ggml_type_name(t->type), host) == 0) {                                                                  \
        return LS_##name;                                                                                              \
    }
    LS_TYPES(MATCH_TYPE)
    die("the plugin has no type %s", ggml_type_name(t->type));
}

static struct attention_shape attention_of(const tensor *node) {
    const tensor *q = node->src[0];
    const tensor *k = node->src[1];
    const tensor *v = node->src[2];
    return (struct attention_shape){.k_type = type_of(k),
                                    .v_type = type_of(v),
                                    .k_size = (int)k->ne[0],
                                    .v_size = (int)v->ne[0],
                                    .heads = (int)q->ne[2],
                                    .kv_heads = (int)k->ne[2],
                                    .streams = (int)q->ne[3],
                                    .tokens = (int)q->ne[1],
                                    .keys = (int)k->ne[1]};
}

/* Other products may go to kernels that have no tiles, so they are not counted. */
static bool is_tiled_product(const tensor *node) {
    const tensor *weights = node->src[0];
    if (node->op != GGML_OP_MUL_MAT) {
        return false;
    }
    const bool is_aligned_f16 = weights->type == GGML_TYPE_F16 && weights->ne[0] > 0 &&
                                weights->nb[1] % LS_VEC16 == 0 && ggml_is_contiguous(weights) &&
                                !(weights->flags & GGML_TENSOR_FLAG_INPUT);
    return weights->op == GGML_OP_NONE && ggml_is_matrix(weights) &&
           (ggml_is_quantized(weights->type) || is_aligned_f16) && node->src[1]->type == GGML_TYPE_F32 &&
           ggml_is_contiguous(node->src[1]);
}

void sweep_suite(struct audit *audit, struct usage *usage, unsigned flags) {
    int count = 0;
    const struct test_case *cases = all_cases(&count);
    for (const struct test_case *c = cases; c < cases + count; c++) {
        if (!(c->flags & flags) || c->flags & REFUSED ||
            (strcmp(c->op, "FLASH_ATTN_EXT") != 0 && strcmp(c->op, "MUL_MAT") != 0)) {
            continue;
        }
        struct problem *p = build_case(c, FOR_SUPPORT);
        const tensor *node = p->outputs[0];
        if (node->op == GGML_OP_FLASH_ATTN_EXT) {
            audit_attention(audit, usage, H100_SMS, attention_of(node));
        } else if (is_tiled_product(node)) {
            const struct matmul_shape shape = {.type = type_of(node->src[0]),
                                               .k = (int)node->src[0]->ne[0],
                                               .rows = (int)node->ne[0],
                                               .tokens = (int)ggml_nrows(node),
                                               .parts = 1};
            for (int table = 0; table < LS_TABLE_COUNT; table++) {
                audit_matmul(audit, usage, (struct ls_target){.sm_count = H100_SMS, .table = table, .ptq1_mmvq_max = 8},
                             shape);
            }
        }
        problem_free(p);
    }
}
