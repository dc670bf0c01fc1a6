/* router: all that comes before the experts' products for a few tokens, with the bits of the nodes that it stands for.
 *
 *   sum = x + addend;  normed = rms_norm(sum) * gain;  logits = dot_f32(matrix, normed);  then route
 *
 * Takes   contiguous rows of whole runs. No kernel of the graph writes the gain or the matrix.
 * Split   a token reads all its operands before it writes any result. */
#ifndef LS_NUMERICS_ROUTER_H
#define LS_NUMERICS_ROUTER_H

#include "kernels/numerics/route.h"

/* On a GPU a token has one cluster, which is too few SMs for a larger matrix. */
enum {
    LS_ROUTER_MOST_TOKENS = 16,
    LS_ROUTER_MOST_EXPERTS = 128,
    LS_ROUTER_MAX_LENGTH = 4096,
    LS_ROUTER_MOST_WEIGHTS = 3 << 17
};

struct ls_router_args {
    const float *x, *addend, *gain, *matrix;
    float *sum, *normed;        /* without an addend there is no sum */
    struct ls_route_args route; /* but for its logits */
    int length;
    float eps;
};

/* The CPU keeps the rows and the logits there. */
LS_FN int64_t ls_router_cpu_scratch(const struct ls_router_args *args) {
    return args->route.tokens * (args->length + args->route.experts) * (int64_t)sizeof(float);
}

#endif
