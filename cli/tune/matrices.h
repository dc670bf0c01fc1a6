/* The types and shapes of the weights that are tuned for. */
#ifndef LS_CLI_TUNE_MATRICES_H
#define LS_CLI_TUNE_MATRICES_H

#include "compat/ggml/abi.h"

struct matrix {
    int type; /* the host's number */
    int layer;
    int group; /* above 0, it shares its activations with the others of this group and layer, and lies beside them */
    int64_t k, rows, experts;
};

struct matrices {
    struct matrix *list;
    int count;
};

/* Those of a model's layers. With NULL, those of an 8B model in each of the usual types. The caller frees the list. */
struct matrices matrices_of(const char *model);

/* The host's number for one of the types that every host has. */
int type_named(const char *name);

#endif
