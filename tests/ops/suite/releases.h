/* What only some releases of ggml have. The suite is built against each host, and names such ops by their text. */
#ifndef LS_TESTS_RELEASES_H
#define LS_TESTS_RELEASES_H

#include "tests/ops/suite/problem.h"

#include <stdlib.h>
#include <string.h>

/* Each is NULL in a host that lacks it. */
#define IF_IN_HOST __attribute__((weak))
// NOLINTBEGIN(readability-redundant-declaration)
IF_IN_HOST tensor *ggml_dsv4_hc_pre(struct ggml_context *, tensor *x, tensor *weights);
IF_IN_HOST tensor *ggml_dsv4_hc_pre_gated(struct ggml_context *, tensor *x, tensor *gate, float scale);
IF_IN_HOST tensor *ggml_dsv4_hc_comb(struct ggml_context *, tensor *mixes, tensor *scale, tensor *base, float eps,
                                     int32_t n_iter);
IF_IN_HOST tensor *ggml_dsv4_hc_post(struct ggml_context *, tensor *x, tensor *residual, tensor *post, tensor *comb);
IF_IN_HOST tensor *ggml_col2im_1d(struct ggml_context *, tensor *a, int s0, int oc, int p0);
IF_IN_HOST tensor *ggml_swiglu_clamp(struct ggml_context *, tensor *a, tensor *b, float limit);
IF_IN_HOST tensor *ggml_lightning_indexer(struct ggml_context *, tensor *q, tensor *k, tensor *weights, tensor *mask);
IF_IN_HOST tensor *ggml_top_k_mask(struct ggml_context *, tensor *mask, tensor *top_k, tensor *score, tensor *blocks,
                                   tensor *extra);
// NOLINTEND(readability-redundant-declaration)

static inline bool is_op(const tensor *node, const char *name) {
    return strcmp(ggml_op_desc(node), name) == 0;
}

/* GGML_OP_COUNT if the host has none of that name. */
static inline enum ggml_op op_named(const char *name) {
    enum ggml_op op = GGML_OP_NONE;
    while (op < GGML_OP_COUNT && strcmp(ggml_op_name(op), name) != 0) {
        op++;
    }
    return op;
}

/* Unary ops and gated units count under their own names. */
static inline bool host_has_op(const char *name) {
    bool found = op_named(name) != GGML_OP_COUNT;
    for (int op = 0; op < GGML_UNARY_OP_COUNT; op++) {
        found |= strcmp(ggml_unary_op_name(op), name) == 0;
    }
    for (int op = 0; op < GGML_GLU_OP_COUNT; op++) {
        found |= strcmp(ggml_glu_op_name(op), name) == 0;
    }
    return found;
}

/* The parameter of a product that names the least precision of its activations, from ggml 1.0 on. */
enum { ACTIVATION_PRECISION = 3 };

/* Whether an expert id of -1 stands for none. Before ggml 1.0 it is out of range. */
static inline bool host_skips_experts(void) {
    return strtol(ggml_version(), NULL, 10) >= 1;
}

#endif
