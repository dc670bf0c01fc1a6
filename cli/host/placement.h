/* Finds the nodes that the host runs somewhere other than on the chosen devices. */
#ifndef LS_CLI_PLACEMENT_H
#define LS_CLI_PLACEMENT_H

#include "cli/host/encoder.h"
#include "cli/host/graph.h"

enum { MAX_STRAY_OPS = 128 }; /* more than ggml has */

struct placement {
    const struct devices *devices;
    const void *encoder_device; /* if it is Lockstep's */
    int nodes_seen;
    bool has_host_layers;
    bool has_exact_moves; /* some nodes elsewhere only move values, and are no strays */
    int stray_count;
    struct node_label strays[MAX_STRAY_OPS]; /* the first node of each op; never the input embedding */
};

void placement_check(const struct model *model, struct placement *placement);

/* Adds the nodes of the model's encoder. It runs them one at a time, on a small medium of each kind that it takes. Of
 * those media only the embeddings can still be used, and the caller frees them. The others are left as they are. */
void placement_check_encoder(const struct model *model, struct placement *placement, struct medium media[MEDIUM_KINDS]);

/* Makes the first check, and warns once if a node runs elsewhere. Returns whether it warned. */
bool placement_warn(const struct model *model);

#endif
