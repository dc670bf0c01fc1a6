/* Finds where a schedule first parts from the chain, by replaying both and comparing node by node. */
#ifndef LS_CLI_TRACE_H
#define LS_CLI_TRACE_H

#include "cli/host/graph.h"
#include "cli/probe/chain.h"

enum trace_result {
    TRACE_NOTHING, /* both replays were equal */
    TRACE_OP,      /* with nodes run one at a time, this is the first that differs */
    TRACE_LAYER,   /* only with nodes run together; this is the first layer output that differs */
    TRACE_ENCODER, /* the embeddings differ, first at the position's row, and nothing is replayed */
};

struct divergence {
    enum trace_result result;
    const struct comparison *comparison;
    int position; /* of the token in its sequence */
    struct node_label node;
    bool is_behind_medium; /* whose own tokens are not traced */
};

struct divergence trace_divergence(struct session *session, const struct comparison *comparison);

#endif
