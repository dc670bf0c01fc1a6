/* The types and shapes of the weights and the heads that are tuned for. */
#ifndef LS_CLI_TUNE_SHAPES_H
#define LS_CLI_TUNE_SHAPES_H

#include "compat/ggml/abi.h"

struct matrix {
    int type; /* the host's number */
    int layer;
    int group; /* above 0, it shares its activations with the others of this group and layer, and lies beside them */
    int64_t k, rows, experts;
};

struct heads {
    int64_t count, kv_count, k_size, v_size;
    int64_t keys; /* in a long context */
};

struct shapes {
    struct matrix *matrices;
    int count;
    struct heads heads;
};

/* Those of a model's layers. With NULL, those of an 8B model in each of the usual types. The caller frees the matrices. */
struct shapes shapes_of(const char *model);

/* The host's number for one of the types that every host has. */
int type_named(const char *name);

#endif
