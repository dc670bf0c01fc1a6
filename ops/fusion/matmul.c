/* Fusion around products with weights:
 *     [norm [gain]]  then  product [add], up to three times on the same activations
 *                    or    gate product, up product, gated unit
 * A result may overlap the activations and the ids: they are then read before any is written. */
#include "ops/fusion/fusion.h"

struct group {
    const struct gg_tensor *weights[LS_MATMUL_PARTS];
    const struct gg_tensor *results[LS_MATMUL_PARTS];
    const struct gg_tensor *addends[LS_MATMUL_PARTS];
};

static bool is_product_of(const struct ls_window *window, int at, const struct gg_tensor *activations) {
    return at < window->count && window->launches[at].kernel == LS_KERNEL_matmul &&
           window->nodes[at]->src[1] == activations;
}

/* Whether the product at `at` can be a part of the launch that begins with the one at `first`. */
static bool can_join(const struct ls_window *window, int first, int at) {
    const struct gg_tensor *leader = window->nodes[first];
    if (!is_product_of(window, at, leader->src[1]) || window->nodes[at]->src[2] != leader->src[2] ||
        memcmp(window->nodes[at]->src[0]->ne + 2, leader->src[0]->ne + 2, 2 * sizeof(int64_t)) != 0 ||
        window->launches[at].args.matmul.refining_peak != window->launches[first].args.matmul.refining_peak) {
        return false;
    }
    for (int other = first; other < at; other++) {
        if (window->launches[other].kernel == LS_KERNEL_matmul &&
            !ls_types_share_launch(window->launches[other].args.matmul.parts[0].type,
                                   window->launches[at].args.matmul.parts[0].type)) {
            return false;
        }
    }
    return true;
}

/* Takes two products and their gated unit. Returns the node after them, or `at`. */
static int take_gated(const struct ls_window *window, int at, struct ls_matmul_args *args, struct group *group) {
    if (at + 2 >= window->count || !can_join(window, at, at + 1) ||
        ls_op_of(window->nodes[at + 2])->plan != ls_plan_gated) {
        return at;
    }
    const struct gg_tensor *unit = window->nodes[at + 2];
    const int gate = unit->src[0] == window->nodes[at] ? at : at + 1;
    const int sources[2] = {gate, gate == at ? at + 1 : at};
    for (int i = 0; i < 2; i++) {
        const struct gg_tensor *product = window->nodes[sources[i]];
        if (unit->src[i] != product || !ls_can_elide(window, product, 1)) {
            return at;
        }
        args->parts[i] = window->launches[sources[i]].args.matmul.parts[0];
        group->weights[i] = product->src[0];
    }
    if (args->parts[0].type != args->parts[1].type || !ls_is_contiguous(unit)) {
        return at;
    }
    args->part_count = 2;
    args->gate = window->launches[at + 2].args.binary.activation;
    args->parts[0].dst = unit->data;
    args->parts[1].dst = NULL;
    group->results[0] = unit;
    return at + 3;
}

/* Takes products with their addends. Returns the node after them. */
static int take_products(const struct ls_window *window, int at, struct ls_matmul_args *args, struct group *group) {
    const struct gg_tensor *activations = window->nodes[at]->src[1];
    const int first = at;
    int count = 0;
    while (count < LS_MATMUL_PARTS && can_join(window, first, at)) {
        struct ls_matmul_part *part = &args->parts[count];
        const struct gg_tensor *addend = ls_addend_after(window, at);
        *part = window->launches[at].args.matmul.parts[0];
        group->weights[count] = window->nodes[at]->src[0];
        group->addends[count] = addend;
        at += addend ? 2 : 1;
        group->results[count] = window->nodes[at - 1];
        part->dst = group->results[count]->data;
        if (addend) {
            part->addend = addend->data;
            part->addend_stride = ls_same_shape(addend, group->results[count]) ? part->rows : 0;
        }
        const struct gg_tensor *result = group->results[count++];
        if (ls_overlap(result, activations) || ls_overlap(result, window->nodes[first]->src[2])) {
            break; /* alone, a later product would read what this one wrote */
        }
    }
    args->part_count = count;
    return at;
}

static bool is_free_of_hazards(const struct group *group) {
    for (int i = 0; i < LS_MATMUL_PARTS; i++) {
        const struct gg_tensor *result = group->results[i];
        for (int j = 0; j < LS_MATMUL_PARTS; j++) {
            const bool clashes = i == j
                                     ? ls_overlap_partly(result, group->addends[j])
                                     : ls_overlap(result, group->addends[j]) || ls_overlap(result, group->results[j]);
            if (clashes || ls_overlap(result, group->weights[j])) {
                return false;
            }
        }
    }
    return true;
}

/* On a GPU, a thread takes one aligned run of a row that it normalises. */
static bool fits_one_block(const struct ls_normed_rows *rows) {
    const struct ls_view *x = &rows->x;
    const bool is_matrix = (x->ne[2] == 1 || x->nb[2] == x->ne[1] * x->nb[1]) &&
                           (x->ne[3] == 1 || x->nb[3] == x->ne[2] * x->ne[1] * x->nb[1]);
    return is_matrix && x->ne[0] <= (int64_t)LS_NORM_LANES * LS_NORM_RUN &&
           (ls_row_offsets(x) | (int64_t)(uintptr_t)rows->gain) % LS_VEC16 == 0;
}

/* Whether the product can also write the result of the window's first `count` nodes, a norm and perhaps its gain. */
static bool can_keep(const struct ls_window *window, int count) {
    const struct gg_tensor *normed = window->nodes[count - 1];
    return ls_is_dense_f32(normed) && (uintptr_t)normed->data % LS_VEC16 == 0 &&
           !ls_overlap_partly(normed, window->nodes[0]->src[0]) && !(count > 1 && ls_overlap(normed, normed->src[1]));
}

int ls_fuse_matmul(const struct ls_window *window, struct ls_launch *launch) {
    const bool normed = launch->kernel == LS_KERNEL_norm;
    if (!normed && launch->kernel != LS_KERNEL_matmul) {
        return 0;
    }
    struct ls_normed_rows rows = normed ? launch->args.norm.rows : launch->args.matmul.activations;
    const int first = normed ? ls_take_gain(window, &rows) : 0;
    const struct gg_tensor *activations = normed ? window->nodes[first - 1] : window->nodes[0]->src[1];
    if (!is_product_of(window, first, activations) ||
        (normed && (window->launches[first].args.matmul.dispatch != LS_DENSE || !fits_one_block(&rows)))) {
        return 0;
    }
    struct ls_matmul_args *args = &launch->args.matmul;
    struct group group = {0};
    *launch = window->launches[first];
    args->activations = rows;
    int end = take_gated(window, first, args, &group);
    if (end == first) {
        group = (struct group){0};
        memset(args->parts, 0, sizeof args->parts);
        end = take_products(window, first, args, &group);
    }
    if (end == 1 || !is_free_of_hazards(&group)) {
        return 0;
    }
    if (normed && !ls_can_elide(window, activations, args->part_count)) {
        if (!can_keep(window, first)) {
            return 0;
        }
        args->prologue.normed = activations->data;
    }
    launch->scratch = ls_tile_matmul(window->target, args);
    return end;
}

int ls_take_products(const struct ls_window *window, int at, struct ls_launch *launch) {
    const struct ls_window rest = ls_window_from(window, at);
    *launch = rest.launches[0];
    const int taken = ls_fuse_matmul(&rest, launch);
    if (!taken) {
        *launch = rest.launches[0];
    }
    return taken ? taken : 1;
}

/* Whether the node after `at` adds a given bias to the product there. */
static bool has_bias(const struct gg_graph *graph, int at) {
    const struct gg_tensor *next = at + 1 < graph->n_nodes ? graph->nodes[at + 1] : NULL;
    const struct ls_op *op = next ? ls_op_of(next) : NULL;
    return op && op->plan == ls_plan_binary && op->variant == LS_ADD && !next->view_src &&
           next->src[0] == graph->nodes[at] && !next->src[1]->src[0];
}

/* The host puts each projection's norm and rotation between it and the next projection. */
void ls_arrange_graph(struct gg_graph *graph) {
    enum { REACH = 24 };
    struct gg_tensor **nodes = graph->nodes;
    for (int first = 0; first < graph->n_nodes; first++) {
        if (!ls_is_weight_product(nodes[first])) {
            continue;
        }
        int place = first + (has_bias(graph, first) ? 2 : 1);
        for (int at = place; at < graph->n_nodes && at < first + REACH; at++) {
            if (nodes[at]->view_src && ls_does_work(nodes[at])) {
                break; /* it writes in place, perhaps to an operand */
            }
            if (nodes[at]->src[2] && ls_is_op(nodes[at], "MUL_MAT_ID")) {
                break; /* a shared expert's products stay with their gated unit */
            }
            if (nodes[at]->src[1] != nodes[first]->src[1] || !ls_is_weight_product(nodes[at])) {
                continue;
            }
            const int last = at + (has_bias(graph, at) ? 1 : 0);
            for (int from = at; from <= last; from++, place++) {
                struct gg_tensor *moved = nodes[from];
                memmove((void *)&nodes[place + 1], (const void *)&nodes[place],
                        (size_t)(from - place) * sizeof(struct gg_tensor *));
                nodes[place] = moved;
            }
            at = last;
        }
        first = place - 1;
    }
}
