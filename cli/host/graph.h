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

/* Returns false for views, empty tensors and branches not taken. */
bool node_computes(const struct ls_llama_tensor *node);

/* Whether the node looks the batch's tokens up in the embedding table, with which every graph begins. */
bool node_embeds_tokens(const struct ls_llama_tensor *node);

/* Whether the node looks the tokens up in the embedding table or in one of the further tables that some models have.
 * Gemma 3n's one multiplication of those rows counts too. */
bool node_looks_up_input(const struct ls_llama_tensor *node);

/* Whether the node writes, reads or clears a cache of f32 or f16. Every device gives these the same bits. */
bool node_moves_cache(const struct ls_llama_tensor *node);

/* Whether the node repeats, gathers, scatters or fills without rounding, or casts the mask. These too are the same on
 * every device. */
bool node_moves_values(const struct ls_llama_tensor *node);

#endif
