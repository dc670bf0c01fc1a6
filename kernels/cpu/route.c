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
            ls_route_choose(args, start + i, args->experts, 0, &shares[i]);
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

static struct ls_view rows_at(const float *data, int64_t length, int64_t count) {
    const int64_t row = length * (int64_t)sizeof(float);
    return (struct ls_view){
        (char *)data, {length, count, 1, 1}, {sizeof(float), row, row * count, row * count}, LS_F32};
}

int LS_VARIANT(router)(const struct ls_router_args *args, const struct ls_launch_config *how) {
    const int64_t tokens = args->route.tokens;
    const int64_t floats = tokens * args->length;
    float *rows = (float *)how->scratch;
    for (int64_t i = 0; i < floats; i++) {
        rows[i] = ls_canonical(args->x[i] + (args->addend ? args->addend[i] : -0.0F));
    }
    if (args->sum) {
        memcpy(args->sum, rows, (size_t)floats * sizeof *rows);
    }
    const struct ls_norm_args norm = {.rows = {rows_at(rows, args->length, tokens), args->gain, args->eps, 1},
                                      .dst = rows_at(args->normed, args->length, tokens)};
    const struct ls_dot_args product = {.dst = rows_at(rows + floats, args->route.experts, tokens),
                                        .a = rows_at(args->matrix, args->length, args->route.experts),
                                        .b = norm.dst,
                                        .experts = {.ne = {tokens, 1, 1}, .stacks = {1, 1}}};
    struct ls_route_args route = args->route;
    route.logits = rows + floats;
    int code = LS_VARIANT(norm)(&norm, how);
    code = code ? code : LS_VARIANT(dot_f32)(&product, how);
    return code ? code : LS_VARIANT(route)(&route, how);
}
