/* Recognizes a graph that has been planned before. A digest covers all of the nodes and of their sources but their names
 * and their data, since a program can change those under one uid. The uid vouches for the rest of what a planner
 * reads, which is the graph's surroundings.
 *
 * llama.cpp builds its graph anew, with a new uid, whenever a batch differs in shape from the last. But it builds the
 * same graph at the same addresses, so then the surroundings are compared too. */
#ifndef LS_BACKEND_DIGEST_H
#define LS_BACKEND_DIGEST_H

#include "compat/ggml/abi.h"

struct ls_digest {
    uint64_t uid; /* with 0 it fits no graph */
    uint64_t of_nodes, of_sources, of_surroundings;
    const struct gg_tensor **sources; /* owned; most that are nodes too are left out */
    size_t source_count, capacity;
};

uint64_t ls_digest_of_nodes(const struct gg_graph *graph);

/* Replaces the digest. False if memory ran out. */
bool ls_take_digest(struct ls_digest *digest, const struct gg_graph *graph, uint64_t of_nodes);

/* A digest that fits takes the graph's uid. */
bool ls_digest_fits(struct ls_digest *digest, const struct gg_graph *graph, uint64_t of_nodes);

#endif
