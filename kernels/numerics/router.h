/* router: the logits of a few tokens' experts, with the bits of the nodes that it stands for.
 *
 *   normed = rms_norm(x) * gain;  logits = dot_f32(matrix, normed)
 *
 * Takes   contiguous rows of whole runs, of which no two overlap. No kernel of the graph writes the matrix or the gain. */
#ifndef LS_NUMERICS_ROUTER_H
#define LS_NUMERICS_ROUTER_H

#include "kernels/numerics/dot.h"
#include "kernels/numerics/norm.h"

enum { LS_ROUTER_MOST_TOKENS = 8, LS_ROUTER_MAX_LENGTH = 4096 };

struct ls_router_args {
    struct ls_norm_args norm; /* with no addend */
    struct ls_dot_args product;
};

#endif
