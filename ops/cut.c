/* Where a graph may be cut in two. Any place gives the same results, but one inside a fusion would undo that. */
#include "ops/fusion/fusion.h"

int ls_place_to_cut(const struct gg_graph *graph, int from) {
    enum { LONGEST_LAYER = 128 };
    for (int at = (int)ls_max(from, 1); at < ls_min(from + LONGEST_LAYER, graph->n_nodes); at++) {
        const struct gg_tensor *node = graph->nodes[at];
        const struct gg_tensor *input = node->src[0];
        if (input == graph->nodes[at - 1] && ls_is_op(node, "RMS_NORM") && ls_host_use_count(graph, input) > 1) {
            return at; /* the residual is the input's other reader */
        }
    }
    return 0;
}
