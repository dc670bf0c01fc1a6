/* The places of nodes in a graph, and moving them there before it is allocated. */
#include "ops/fusion/fusion.h"

int ls_place_of(const struct gg_graph *graph, const struct gg_tensor *node, int near) {
    for (int distance = 0; node && distance <= LS_FUSION_REACH; distance++) {
        if (near >= distance && graph->nodes[near - distance] == node) {
            return near - distance;
        }
        if (near + distance < graph->n_nodes && graph->nodes[near + distance] == node) {
            return near + distance;
        }
    }
    return -1;
}

/* Whether `writer` works in place on memory that `other` uses. */
static bool writes_under(const struct gg_tensor *writer, const struct gg_tensor *other) {
    if (!writer->view_src) {
        return false;
    }
    bool shares = writer->view_src == other->view_src;
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        shares |= other->src[i] && ls_owner_of(other->src[i]) == writer->view_src;
    }
    return shares && ls_does_work(writer) && ls_does_work(other);
}

static bool reads(const struct gg_tensor *node, const struct gg_tensor *earlier) {
    bool found = node->view_src == earlier;
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        found |= node->src[i] == earlier;
    }
    return found;
}

bool ls_hoist(struct gg_graph *graph, int from, int to) {
    struct gg_tensor *node = graph->nodes[from];
    const bool works = ls_does_work(node);
    for (int at = from - 1; at >= to; at--) { /* what a node reads is usually near it */
        const struct gg_tensor *earlier = graph->nodes[at];
        if (reads(node, earlier) || (works && (writes_under(node, earlier) || writes_under(earlier, node)))) {
            return false;
        }
    }
    memmove((void *)&graph->nodes[to + 1], (const void *)&graph->nodes[to],
            (size_t)(from - to) * sizeof(struct gg_tensor *));
    graph->nodes[to] = node;
    return true;
}
