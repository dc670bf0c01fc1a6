/* Finds the nodes that the host runs somewhere other than on the chosen devices. */
#ifndef LS_CLI_PLACEMENT_H
#define LS_CLI_PLACEMENT_H

#include "cli/host/graph.h"
#include "cli/host/model.h"

enum { MAX_STRAY_OPS = 128 }; /* more than ggml has */

struct placement {
    const struct devices *devices;
    int nodes_seen;
    bool has_host_layers;
    bool has_exact_moves; /* some nodes elsewhere only move values, and are no strays */
    int stray_count;
    struct node_label strays[MAX_STRAY_OPS]; /* the first node of each op; never the input embedding */
};

void placement_check(const struct model *model, struct placement *placement);

/* Makes that check, and warns once if a node runs elsewhere. Returns whether it warned. */
bool placement_warn(const struct model *model);

#endif
