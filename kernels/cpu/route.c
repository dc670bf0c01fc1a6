/* route: a block's tokens are one task's, and as on a GPU they all read before any writes. */
#include "kernels/cpu/runtime.h"

#include <errno.h>
#include <stdlib.h>

enum { GRAIN_BLOCKS = 16 };

static int route_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_route_args *args = opaque;
    const int tokens = ls_route_block_tokens(args);
    struct ls_route_share *shares = malloc((size_t)tokens * sizeof *shares);
    if (!shares) {
        return ENOMEM;
    }
    for (int64_t start = first * tokens; start < end * tokens; start += tokens) {
        const int count = (int)ls_min(args->tokens - start, tokens);
        for (int i = 0; i < count; i++) {
            ls_route_score(args, args->logits + (start + i) * args->experts, args->experts, 0, &shares[i]);
        }
        for (int i = 0; i < count; i++) {
            ls_route_weigh(args, start + i, 0, true, ls_route_choose(args->used, args->experts, 0, &shares[i]));
        }
    }
    free(shares);
    return 0;
}

int LS_VARIANT(route)(const struct ls_route_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(route_task, args, how, ls_ceil_div(args->tokens, ls_route_block_tokens(args)), GRAIN_BLOCKS);
}

int LS_VARIANT(late_route)(const struct ls_route_args *args, const struct ls_launch_config *how) {
    struct ls_route_args route = *args;
    const struct ls_place_args copy = ls_set_logits_aside(&route, how->scratch);
    const int code = LS_VARIANT(place)(&copy, how);
    if (code) {
        return code;
    }
    return LS_VARIANT(route)(&route, how);
}

int LS_VARIANT(router)(const struct ls_router_args *args, const struct ls_launch_config *how) {
    const int code = LS_VARIANT(norm)(&args->norm, how);
    if (code) {
        return code;
    }
    return LS_VARIANT(dot_f32)(&args->product, how);
}
