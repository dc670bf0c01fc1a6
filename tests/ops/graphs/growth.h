/* A random graph while it grows: the values that later nodes may read, and ways to draw operands. */
#ifndef LS_TESTS_GRAPHS_GROWTH_H
#define LS_TESTS_GRAPHS_GROWTH_H

#include "tests/ops/suite/inputs.h"

#include <ggml-backend.h>

enum { MOST_VALUES = 64 };

struct growth {
    struct problem *p;
    struct ggml_context *ctx;
    ggml_backend_t backend;
    int count;
    tensor *values[MOST_VALUES]; /* the first input, then the accepted nodes */
};

/* Builds a graph of nodes that the backend accepts. It is a `builder`, whose parameter is a ggml_backend_t. */
void grow_graph(struct problem *p, const void *backend);

/* Adds some nodes that read x, unless ggml's constructors would refuse it. */
void apply_some_recipe(struct growth *g, tensor *x);

int64_t below(struct growth *g, int64_t limit);
bool one_in(struct growth *g, int64_t odds);
#define ONE_OF(g, ...) ((const int64_t[]){__VA_ARGS__}[below(g, COUNT(((const int64_t[]){__VA_ARGS__})))])

/* Mostly f32. */
enum ggml_type some_float_type(struct growth *g);

/* A new input, laid out in one of several ways. */
tensor *some_input(struct growth *g, enum ggml_type type, const int64_t ne[4]);

/* An earlier value of this type and shape, or else a new input. It never shares memory with `written`. */
tensor *some_operand(struct growth *g, enum ggml_type type, const int64_t ne[4], const tensor *written);

/* Adds the node to the graph and returns it, or returns NULL if it is declined or too large. */
tensor *offer(struct growth *g, tensor *node);

#endif
