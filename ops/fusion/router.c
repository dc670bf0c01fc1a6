/* Fusion of all that comes before the experts' products, for a few tokens on Hopper:
 *     [add]  norm  gain  product with the router's matrix,  then what ls_fuse_route takes */
#include "ops/fusion/fusion.h"

#include <stdlib.h>

static bool is_rows(const struct gg_tensor *tensor, const struct gg_tensor *norm) {
    return ls_is_dense_f32(tensor) && ls_same_shape(tensor, norm) && (uintptr_t)tensor->data % LS_VEC16 == 0;
}

/* The route reads what it adds to its logits while the rows are being written. */
static bool adds_from(const struct ls_window *route, int count, const struct gg_tensor *rows) {
    bool found = false;
    for (int i = 0; i < count; i++) {
        found |= ls_is_op(route->nodes[i], "ADD") && ls_overlap(route->nodes[i]->src[1], rows);
    }
    return found;
}

/* Tokens run in any order, so with several only a whole row may take the place of another. */
static bool is_free_of_hazards(const struct gg_tensor *const results[4], const struct gg_tensor *const operands[2],
                               const struct gg_tensor *const constants[2], int64_t tokens) {
    bool is_free = true;
    for (int i = 0; i < 4; i++) {
        for (int j = 0; j < i; j++) {
            is_free &= !ls_overlap(results[i], results[j]);
        }
        for (int j = 0; j < 2; j++) {
            is_free &= !ls_overlap(results[i], constants[j]) &&
                       (tokens == 1 || !(i < 2 ? ls_overlap_partly : ls_overlap)(results[i], operands[j]));
        }
    }
    return is_free;
}

int ls_fuse_router(const struct ls_window *window, struct ls_launch *launch) {
    const int adds = launch->kernel == LS_KERNEL_binary && ls_is_op(window->nodes[0], "ADD");
    const struct ls_window rest = ls_window_from(window, adds);
    if (rest.count < 5 || rest.launches[0].kernel != LS_KERNEL_norm || rest.launches[2].kernel != LS_KERNEL_dot_f32 ||
        window->target->table != LS_TABLE_sm_90 || getenv("LSX_NO_ROUTER")) {
        return 0;
    }
    struct ls_normed_rows rows = rest.launches[0].args.norm.rows;
    const struct gg_tensor *norm = rest.nodes[0];
    const struct gg_tensor *normed = rest.nodes[1];
    const struct gg_tensor *logits = rest.nodes[2];
    const struct gg_tensor *sum = adds ? window->nodes[0] : NULL;
    const struct gg_tensor *operands[] = {window->nodes[0]->src[0], sum ? sum->src[1] : NULL};
    const struct gg_tensor *constants[] = {normed->src[1], logits->src[0]};
    const struct gg_tensor *matrix = logits->src[0];
    const struct ls_window route = ls_window_from(&rest, 3);
    if (ls_take_gain(&rest, &rows) != 2 || logits->src[1] != normed || logits->src[2] ||
        route.nodes[0]->src[0] != logits || !ls_can_elide(window, logits, 1) ||
        !ls_has_shape(matrix, norm->ne[0], logits->ne[0], 1, 1) || norm->ne[0] % LS_NORM_RUN ||
        norm->ne[0] > LS_ROUTER_MAX_LENGTH || norm->ne[0] * logits->ne[0] > LS_ROUTER_MOST_WEIGHTS ||
        logits->ne[0] > LS_ROUTER_MOST_EXPERTS || norm->ne[1] > LS_ROUTER_MOST_TOKENS ||
        ((uintptr_t)matrix->data | (uintptr_t)rows.gain) % LS_VEC16 || !is_rows(operands[0], norm) ||
        !is_rows(normed, norm) ||
        (sum && (norm->src[0] != sum || !is_rows(sum, norm) || !is_rows(operands[1], norm)))) {
        return 0;
    }
    *launch = route.launches[0];
    const int routed = ls_fuse_route(&route, launch);
    if (!routed || adds_from(&route, routed, sum) || adds_from(&route, routed, normed) ||
        !ls_is_constant(window->graph, constants[0]) || !ls_is_constant(window->graph, matrix)) {
        return 0;
    }
    int sort = 0;
    while (route.launches[sort + 1].kernel != LS_KERNEL_copy) { /* the lookup follows it */
        sort++;
    }
    if (!is_free_of_hazards((const struct gg_tensor *[]){sum, normed, route.nodes[sort], route.nodes[routed - 1]},
                            operands, constants, norm->ne[1])) {
        return 0;
    }
    const struct ls_route_args alone = launch->args.route;
    struct ls_router_args *args = &launch->args.router;
    memset(&launch->args, 0, sizeof launch->args);
    args->x = operands[0]->data;
    args->addend = sum ? operands[1]->data : NULL;
    args->gain = rows.gain;
    args->matrix = matrix->data;
    args->sum = sum ? sum->data : NULL;
    args->normed = normed->data;
    args->route = alone;
    args->length = (int)norm->ne[0];
    args->eps = rows.eps;
    launch->kernel = LS_KERNEL_router;
    launch->subject = rest.launches[2].subject;
    launch->scratch = window->target->is_reference ? ls_router_cpu_scratch(args) : 0;
    return adds + 3 + routed;
}
