/* What the probe knows about the nodes of llama.cpp's graphs. Ops go by name: their numbers shift. */
#ifndef LS_CLI_GRAPH_H
#define LS_CLI_GRAPH_H

#include "compat/llama/abi.h"

/* A node as a report names it. */
struct node_label {
    char op[32];
    char name[64];
    int64_t shape[4];
};

struct node_label node_label_of(const struct ls_llama_tensor *node);

/* Whether the node's op is one of the space-separated names. */
bool node_is(const struct ls_llama_tensor *node, const char *ops);

/* False for views, empty tensors and branches not taken. */
bool node_computes(const struct ls_llama_tensor *node);

/* The look-up of the batch's tokens in the embedding table, with which every graph begins. */
bool node_embeds_tokens(const struct ls_llama_tensor *node);

/* That, a look-up in one of the further tables that some models have, or Gemma 3n's one multiplication of the rows. */
bool node_looks_up_input(const struct ls_llama_tensor *node);

/* A store into a cache of f32 or f16, a fetch from one or its clearing. Every device gives these the same bits. */
bool node_moves_cache(const struct ls_llama_tensor *node);

/* A node that repeats, gathers, scatters or fills without rounding, or casts the mask. That is the same on every device too. */
bool node_moves_values(const struct ls_llama_tensor *node);

#endif
