/* Fuses a layer of experts for a few tokens, up to their weighted sum:
 *     [add the residual]  router  route  expert  [shared expert]
 * where an expert is:  gate product, up product, [their biases] gated unit, down product */
#include "ops/fusion/fusion.h"

struct expert {
    struct ls_expert_product up, down;
    const struct gg_tensor *outputs;
};

/* Offers the nodes from *at on to another fusion, and moves past those that it takes. */
static bool take_fused(const struct ls_window *window, int *at, ls_fusion *fusion, struct ls_launch *launch) {
    if (*at >= window->count) {
        return false;
    }
    const struct ls_window rest = ls_window_from(window, *at);
    *launch = rest.launches[0];
    const int count = fusion(&rest, launch);
    *at += count;
    return count;
}

/* Whether the node at `at` multiplies all of `x` by the matrices that `ids` choose, or without ids by one matrix. */
static bool is_product(const struct ls_window *window, int at, const struct gg_tensor *x, const struct gg_tensor *ids) {
    if (at >= window->count || window->launches[at].kernel != LS_KERNEL_matmul) {
        return false;
    }
    const struct gg_tensor *node = window->nodes[at];
    return node->src[2] == ids && ls_is_all_of(node->src[1], x) && node->src[1]->ne[0] == x->ne[0] &&
           node->src[0]->ne[3] == 1 && (ids || node->src[0]->ne[2] == 1);
}

static struct ls_expert_product product_of(const struct ls_window *window, int at) {
    const struct ls_matmul_args *alone = &window->launches[at].args.matmul;
    struct ls_expert_product product;
    memset(&product, 0, sizeof product);
    product.weights[0] = alone->parts[0].weights;
    product.type = alone->parts[0].type;
    product.k = alone->k;
    product.rows = alone->parts[0].rows;
    product.row_bytes = (int)alone->parts[0].row_bytes;
    product.is_shared = !window->nodes[at]->src[2];
    product.refining_peak = alone->refining_peak;
    return product;
}

/* Takes the unit after the two products that end at *at, and gives its two operands. */
static bool take_unit(const struct ls_window *window, int *at, int64_t experts, struct ls_expert_product *up,
                      const struct gg_tensor *operands[2]) {
    const int first = *at;
    struct ls_launch biased;
    if (take_fused(window, at, ls_fuse_biased_unit, &biased)) {
        const struct ls_biased_unit_args *unit = &biased.args.biased_unit;
        bool fits = window->nodes[first]->src[2] == window->nodes[first - 1]->src[2];
        for (int i = 0; i < 2; i++) {
            operands[i] = window->nodes[first + i]->src[0];
            up->biases[i] = unit->biases[i].table;
            fits &= ls_expert_count(&unit->biases[i].experts) == experts;
        }
        up->steepness = unit->steepness;
        up->limit = unit->limit;
        return fits;
    }
    if (first >= window->count || ls_op_of(window->nodes[first])->plan != ls_plan_gated) {
        return false;
    }
    operands[0] = window->nodes[first]->src[0];
    operands[1] = window->nodes[first]->src[1];
    up->gate = window->launches[(*at)++].args.binary.activation;
    return true;
}

/* Returns the node after the expert, or 0. */
static int take_expert(const struct ls_window *window, int first, const struct ls_route_args *route,
                       const struct gg_tensor *ids, struct expert *expert) {
    const struct gg_tensor *normed = window->nodes[1];
    const struct gg_tensor *operands[2];
    int at = first + 2;
    if (!is_product(window, first, normed, ids) || !is_product(window, first + 1, normed, ids)) {
        return 0;
    }
    expert->up = product_of(window, first);
    const struct ls_expert_product second = product_of(window, first + 1);
    if (second.type != expert->up.type || second.refining_peak != expert->up.refining_peak ||
        !take_unit(window, &at, route->experts, &expert->up, operands)) {
        return 0;
    }
    const struct gg_tensor *hidden = window->nodes[at - 1];
    if (operands[0] == operands[1] || !is_product(window, at, hidden, ids) || window->nodes[at]->src[1] != hidden ||
        !ls_can_elide(window, hidden, 1) || (ids && window->nodes[at]->src[0]->ne[2] != route->experts)) {
        return 0;
    }
    for (int i = 0; i < 2; i++) {
        const struct gg_tensor *product = operands[i];
        if ((product != window->nodes[first] && product != window->nodes[first + 1]) ||
            !ls_can_elide(window, product, 1) ||
            (ids && (product->src[1]->ne[1] != 1 || product->src[0]->ne[2] != route->experts))) {
            return 0;
        }
        expert->up.weights[i] = product->src[0]->data;
    }
    expert->down = product_of(window, at);
    expert->outputs = window->nodes[at];
    expert->down.dst = expert->outputs->data;
    return at + 1;
}

/* How many of the window's first `count` nodes read the tensor. */
static int count_readers(const struct ls_window *window, int count, const struct gg_tensor *tensor) {
    int readers = 0;
    for (int i = 0; i < count; i++) {
        for (int source = 0; source < GG_MAX_SOURCES; source++) {
            readers += window->nodes[i]->src[source] == tensor;
        }
    }
    return readers;
}

/* Whether the tensor is read by those nodes alone, directly or through `view`, which may be the tensor itself. */
static bool is_private(const struct ls_window *window, int count, const struct gg_tensor *tensor,
                       const struct gg_tensor *view) {
    if (view == tensor) {
        return ls_can_elide(window, tensor, count_readers(window, count, tensor));
    }
    return view->src[0] == tensor && !(view->flags & GG_FLAG_OUTPUT) &&
           ls_host_use_count(window->graph, view) == count_readers(window, count, view) &&
           ls_can_elide(window, tensor, count_readers(window, count, tensor) + 1);
}

/* The blocks of a GPU write these while others still read and write. So none may lie over another, or over an operand
 * that comes from outside the fusion, except the router's. */
static bool are_apart(const struct ls_window *window, int count, const struct gg_tensor *const *written, int length) {
    bool apart = true;
    for (int i = 0; i < length; i++) {
        for (int j = 0; j < i; j++) {
            apart &= !ls_overlap(written[i], written[j]);
        }
        for (int at = 3; at < count; at++) {
            const bool is_matmul = window->launches[at].kernel == LS_KERNEL_matmul;
            const bool has_operand = is_matmul || window->launches[at].kernel == LS_KERNEL_add_rows ||
                                     strcmp(window->launches[at].subject.op, "ADD") == 0;
            apart &= !has_operand || !ls_overlap(written[i], window->nodes[at]->src[!is_matmul]);
        }
    }
    return apart;
}

static bool are_ids_of(const struct ls_window *window, int routed, const struct gg_tensor *ids) {
    bool found = false;
    for (int at = 3; at < routed; at++) {
        found |= strcmp(window->launches[at].subject.op, "GET_ROWS") == 0 && window->nodes[at]->src[1] == ids;
    }
    return found;
}

/* Whether only the route reads the logits. Without a gating function it reads them through a view too. */
static bool are_logits_private(const struct ls_window *window, int routed) {
    const struct gg_tensor *logits = window->nodes[2];
    const struct gg_tensor *view = logits;
    for (int at = 3; at < routed; at++) {
        view = window->nodes[at]->src[0]->view_src == logits ? window->nodes[at]->src[0] : view;
    }
    return window->nodes[3]->src[0] == logits && is_private(window, routed, logits, view);
}

/* For a window that starts with the router. If `residual` is given, it is the router's operand and is written too.
 * Where LOCKSTEP_EXPERTS names a way to multiply, the products stay apart and take it. */
static int take_block(const struct ls_window *window, const struct gg_tensor *residual, struct ls_launch *launch) {
    struct ls_launch router;
    struct ls_launch route;
    int routed = 0;
    if (window->launches->kernel != LS_KERNEL_norm || window->target->dispatch != LS_DENSE ||
        !take_fused(window, &routed, ls_fuse_router, &router) || !take_fused(window, &routed, ls_fuse_route, &route) ||
        routed >= window->count || !are_logits_private(window, routed)) {
        return 0;
    }
    const struct gg_tensor *normed = window->nodes[1];
    const struct gg_tensor *ids = window->nodes[routed]->src[2];
    struct expert experts[2] = {0};
    const int shared =
        ids && are_ids_of(window, routed, ids) ? take_expert(window, routed, &route.args.route, ids, &experts[0]) : 0;
    if (!shared) {
        return 0;
    }
    const bool would_sort = window->launches[routed].args.matmul.dispatch == LS_SORTED;
    /* Without the shared expert, the rest may still fit. */
    for (int count = 2; count > 0; count--) {
        const int end = count == 2 ? take_expert(window, shared, &route.args.route, NULL, &experts[1]) : shared;
        if (!end) {
            continue;
        }
        struct ls_expert_block_args *args = &launch->args.expert_block;
        memset(&launch->args, 0, sizeof launch->args);
        args->router = router.args.router;
        args->route = route.args.route;
        args->product_count = 2 * count;
        for (int i = 0; i < count; i++) { /* the shared expert's weights can be fetched before the route is known */
            args->products[i] = experts[count - 1 - i].up;
            args->products[count + i] = experts[count - 1 - i].down;
        }
        const bool keeps_normed = !is_private(window, end, normed, window->nodes[routed]->src[1]);
        args->router.norm.dst.data = keeps_normed ? normed->data : NULL;
        args->keeps_ids = !is_private(window, end, ls_owner_of(ids), ids);
        const struct gg_tensor *written[] = {experts[0].outputs,           count == 2 ? experts[1].outputs : NULL,
                                             window->nodes[routed - 1],    args->keeps_ids ? ids : NULL,
                                             keeps_normed ? normed : NULL, residual};
        if (residual) {
            args->router.norm.rows.x.data = residual->src[0]->data;
            args->addend = residual->src[1]->data;
            args->residual = residual->data;
        }
        if (residual && keeps_normed &&
            (ls_overlap(normed, residual->src[0]) || ls_overlap(normed, residual->src[1]))) {
            return 0;
        }
        launch->kernel = LS_KERNEL_expert_block;
        launch->scratch = ls_tile_expert_block(window->target, would_sort, args);
        if (launch->scratch && are_apart(window, end, written, sizeof written / sizeof written[0])) {
            return end;
        }
    }
    return 0;
}

int ls_fuse_expert_block(const struct ls_window *window, struct ls_launch *launch) {
    if (window->count < 2 || launch->kernel != LS_KERNEL_binary) {
        return take_block(window, NULL, launch);
    }
    const struct gg_tensor *sum = window->nodes[0];
    bool adds = ls_is_op(sum, "ADD") && window->nodes[1]->src[0] == sum;
    for (int i = 0; i < 2 && adds; i++) {
        const struct gg_tensor *term = sum->src[i];
        adds = ls_is_dense_f32(term) && ls_same_shape(term, sum) && (uintptr_t)term->data % LS_VEC16 == 0 &&
               !ls_overlap_partly(sum, term);
    }
    const struct ls_window rest = ls_window_from(window, 1);
    const int count = adds ? take_block(&rest, sum, launch) : 0;
    return count ? 1 + count : 0;
}
