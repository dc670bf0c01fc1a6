/* A graph's uid vouches for its wiring. The digest covers what a program can still change under that uid: all of the
 * nodes and of their sources but their names and their data. */
#ifndef LS_BACKEND_DIGEST_H
#define LS_BACKEND_DIGEST_H

#include "compat/ggml/abi.h"

struct ls_digest {
    uint64_t uid; /* with 0 it fits no graph */
    uint64_t of_nodes, of_sources;
    const struct gg_tensor **sources; /* owned; most that are nodes too are left out */
    size_t source_count, capacity;
};

/* Replaces the digest. False if memory ran out. */
bool ls_take_digest(struct ls_digest *digest, const struct gg_graph *graph);

bool ls_digest_fits(const struct ls_digest *digest, const struct gg_graph *graph);

#endif
