/* A graph long enough to be recorded and replayed: y = w (c * (x * scale + b)). Its values are small
 * integers, so its result can be worked out from whatever the tensors say at that moment. */
#ifndef LS_TESTS_CHAIN_H
#define LS_TESTS_CHAIN_H

#include "tests/backend/scenarios/scenario.h"

enum { CHAIN_WIDTH = 256, CHAIN_ROWS = 48 };

struct chain {
    struct ggml_context *ctx;
    struct ggml_cgraph *graph;
    ggml_backend_buffer_t buffer;
    tensor *x, *b, *c, *w;
    tensor *scaled, *sum, *product, *y;
    tensor *spare_x, *spare_w, *spare_y; /* in no graph */
    struct rng rng;
};

struct chain chain_new(ggml_backend_dev_t device, int64_t tokens, uint64_t seed);
void chain_free(struct chain *chain);

/* New values for an input. */
void chain_draw(struct chain *chain, tensor *input);

/* What y should hold. The caller frees it. */
float *chain_expected(const struct chain *chain);

void chain_compare(const struct chain *chain, const char *what, const float *got, const float *want);

/* Compares y with that; chain_run first poisons y and computes the graph. */
void chain_check(const struct chain *chain, const char *what);
void chain_run(const struct chain *chain, ggml_backend_t backend, const char *what);

#endif
