/* Fusion around a layer of experts. Before the products:
 *     [add]  [softmax | sigmoid]  [add]  [choose groups]  sort  lookup  [softmax]  [sum [clamp] divide]  [scale]
 * and after them:
 *     [add the biases]  multiply by the weights,  add the experts one by one,  [add]  [add] */
#include "ops/fusion/fusion.h"

/* The nodes taken so far are the window's first `count`. */
struct chain {
    const struct ls_window *window;
    int count;
};

static bool is_reshaped(const struct gg_tensor *operand, const struct gg_tensor *value, int64_t ne0, int64_t ne1,
                        int64_t ne2) {
    return ls_is_all_of(operand, value) && ls_has_shape(operand, ne0, ne1, ne2, 1);
}

/* The node `ahead` places after the chain, if it is this op. */
static const struct gg_tensor *peek(const struct chain *chain, int ahead, const char *op) {
    const int at = chain->count + ahead;
    return at < chain->window->count && strcmp(chain->window->launches[at].subject.op, op) == 0
               ? chain->window->nodes[at]
               : NULL;
}

static const struct gg_tensor *take(struct chain *chain) {
    return chain->window->nodes[chain->count++];
}

/* Whether the nodes before the chain's last, other than `kept`, need not be written: nothing outside it reads them,
 * or a view of them. */
static bool are_private(const struct chain *chain, const struct gg_tensor *kept) {
    enum { SOURCES = 3, MOST_READS = 4 * LS_ROUTE_MOST_USED };
    const struct ls_window *window = chain->window;
    const struct gg_tensor *reads[MOST_READS]; /* what the nodes read, then what the views among those do */
    int count = 0;
    for (int i = 0; i < SOURCES * chain->count; i++) {
        const struct gg_tensor *source = window->nodes[i / SOURCES]->src[i % SOURCES];
        for (bool is_new = true; source && is_new; source = source->src[0]) {
            for (int j = 0; j < count; j++) {
                is_new &= reads[j] != source;
            }
            if (count == MOST_READS) {
                return false;
            }
            reads[count++] = source;
            is_new &= source->view_src && !ls_does_work(source);
        }
    }
    for (int i = 0; i < chain->count - 1; i++) {
        const struct gg_tensor *node = window->nodes[i];
        /* CLAMP and SET_ROWS work in place on the node before them. Any other view would be somebody else's memory. */
        const bool is_in_place = ls_is_op(node, "CLAMP") || ls_is_op(node, "SET_ROWS");
        if (node != kept && node->view_src && !(i && node->view_src == window->nodes[i - 1] && is_in_place)) {
            return false;
        }
        for (int j = -1; node != kept && j < count; j++) {
            const struct gg_tensor *tensor = j < 0 ? node : reads[j];
            if (j >= 0 && tensor->view_src != node) {
                continue;
            }
            int readers = 0;
            for (int k = 0; k < count; k++) {
                readers += reads[k] == tensor;
            }
            if (tensor->flags & GG_FLAG_OUTPUT || ls_host_use_count(window->graph, tensor) != readers) {
                return false;
            }
        }
    }
    return true;
}

/* Whether the chain computes the tensor, or the one that it views. */
static bool computes(const struct chain *chain, const struct gg_tensor *tensor) {
    bool found = false;
    for (int i = 0; tensor && i < chain->count; i++) {
        found |= chain->window->nodes[i] == tensor || chain->window->nodes[i] == tensor->view_src;
    }
    return found;
}

/* Takes the sum of *value and a vector, and returns the vector. */
static const struct gg_tensor *take_vector(struct chain *chain, const struct gg_tensor **value) {
    const struct gg_tensor *sum = peek(chain, 0, "ADD");
    if (!sum || sum->src[0] != *value || !ls_is_dense_f32(sum) || !ls_is_f32_vector(sum->src[1], sum->ne[0]) ||
        computes(chain, sum->src[1])) {
        return NULL;
    }
    *value = take(chain);
    return sum->src[1];
}

static bool take_softmax(struct chain *chain, const struct gg_tensor **value, int64_t length, int64_t tokens) {
    const struct gg_tensor *node = peek(chain, 0, "SOFT_MAX");
    if (!node || node->src[1] || node->src[2] || ls_float_param(node, 0) != 1.0F || node->op_params[1] ||
        !is_reshaped(node->src[0], *value, length, tokens, 1) || !ls_is_dense_f32(node)) {
        return false;
    }
    *value = take(chain);
    return true;
}

/* The lookup after the node `ahead` places after the chain, if that node sorts from the highest down, and the lookup
 * takes the first places of each of its rows. */
static const struct gg_tensor *peek_top(const struct chain *chain, int ahead) {
    const struct gg_tensor *sort = peek(chain, ahead, "ARGSORT");
    sort = sort ? sort : peek(chain, ahead, "TOP_K");
    const struct gg_tensor *lookup = peek(chain, ahead + 1, "GET_ROWS");
    if (!sort || !lookup || !chain->window->launches[chain->count + ahead].args.sort.descending ||
        !ls_is_contiguous(sort) || !ls_is_dense_f32(lookup)) {
        return NULL;
    }
    /* Only the places that the lookup reads are written. */
    const struct gg_tensor *ids = lookup->src[1];
    bool is_start = ids->src[0] == sort && !ls_does_work(ids) && ids->data == sort->data && ids->ne[0] <= sort->ne[0] &&
                    ids->nb[0] == sort->nb[0] && ls_can_elide(chain->window, sort, 1);
    for (int d = 1; d < 4; d++) {
        is_start &= ids->ne[d] == sort->ne[d] && (ids->ne[d] == 1 || ids->nb[d] == sort->nb[d]);
    }
    return ids == sort || is_start ? lookup : NULL;
}

/* Takes DeepSeek V3's choice of groups, which leaves *ranked with minus infinity in the others:
 *     sort each group  lookup two  sum  sort the groups  lookup  fill  set the rows */
static void take_groups(struct chain *chain, const struct gg_tensor **ranked, struct ls_route_args *args) {
    enum { SORT, BEST, SUM, GROUP_SORT, KEPT, FILL, MASKED, NODES };
    const struct gg_tensor *best = peek_top(chain, SORT);
    const struct gg_tensor *sum = peek(chain, SUM, "SUM_ROWS");
    const struct gg_tensor *kept = peek_top(chain, GROUP_SORT);
    const struct gg_tensor *fill = peek(chain, FILL, "FILL");
    const struct gg_tensor *masked = peek(chain, MASKED, "SET_ROWS");
    if (!best || !sum || !kept || !fill || !masked) {
        return;
    }
    const struct gg_tensor *const *nodes = chain->window->nodes + chain->count;
    const struct gg_tensor *grouped = nodes[SORT]->src[0];
    const int64_t size = grouped->ne[0];
    const int64_t groups = grouped->ne[1];
    const bool scores_groups =
        groups <= LS_ROUTE_MOST_USED && is_reshaped(grouped, *ranked, size, groups, args->tokens) &&
        ls_is_all_of(best->src[0], *ranked) && ls_has_shape(best->src[0], 1, size, groups, args->tokens) &&
        is_reshaped(sum->src[0], best, 2, groups, args->tokens) && ls_is_dense_f32(sum) &&
        is_reshaped(nodes[GROUP_SORT]->src[0], sum, groups, args->tokens, 1);
    const bool masks_groups = kept->src[0] == grouped && ls_is_dense_f32(fill) && ls_same_shape(fill, grouped) &&
                              ls_float_param(fill, 0) == -INFINITY && masked->src[0] == kept &&
                              masked->src[1] == kept->src[1] && masked->src[2] == fill;
    if (scores_groups && masks_groups) {
        args->groups = (int)groups;
        args->used_groups = (int)kept->ne[1];
        chain->count += NODES;
        *ranked = masked;
    }
}

/* Takes the sort of `ranked` and the lookup in `scores`, and returns the sort. */
static const struct gg_tensor *take_choice(struct chain *chain, const struct gg_tensor *ranked,
                                           const struct gg_tensor *scores, struct ls_route_args *args) {
    const struct gg_tensor *lookup = peek_top(chain, 0);
    if (!lookup) {
        return NULL;
    }
    const struct gg_tensor *sort = chain->window->nodes[chain->count];
    const struct gg_tensor *ids = lookup->src[1];
    if (!is_reshaped(sort->src[0], ranked, args->experts, args->tokens, 1) ||
        !is_reshaped(lookup->src[0], scores, 1, args->experts, args->tokens) || ids->ne[0] > LS_ROUTE_MOST_USED) {
        return NULL;
    }
    args->ids = sort->data;
    args->id_stride = sort->ne[0];
    args->used = (int)ids->ne[0];
    chain->count += 2;
    return sort;
}

static void take_normalisation(struct chain *chain, const struct gg_tensor **weights, struct ls_route_args *args) {
    const struct gg_tensor *sum = peek(chain, 0, "SUM_ROWS");
    const struct gg_tensor *clamp = peek(chain, 1, "CLAMP");
    const struct gg_tensor *quotient = peek(chain, clamp ? 2 : 1, "DIV");
    if (sum && quotient && is_reshaped(sum->src[0], *weights, args->used, args->tokens, 1) &&
        is_reshaped(quotient->src[0], *weights, args->used, args->tokens, 1) && (!clamp || clamp->src[0] == sum) &&
        quotient->src[1] == (clamp ? clamp : sum) && ls_is_f32(quotient->src[1]) && ls_is_dense_f32(quotient)) {
        args->normalises = 1;
        args->lowest = clamp ? ls_float_param(clamp, 0) : -INFINITY;
        args->highest = clamp ? ls_float_param(clamp, 1) : INFINITY;
        chain->count += clamp ? 3 : 2;
        *weights = quotient;
    }
}

static void take_scale(struct chain *chain, const struct gg_tensor **weights, struct ls_route_args *args) {
    const struct gg_tensor *node = peek(chain, 0, "SCALE");
    if (node && is_reshaped(node->src[0], *weights, node->ne[0], node->ne[1], node->ne[2]) && ls_is_dense_f32(node)) {
        args->scales = 1;
        args->scale = ls_float_param(node, 0);
        args->bias = ls_float_param(node, 1);
        *weights = take(chain);
    }
}

int ls_fuse_route(const struct ls_window *window, struct ls_launch *launch) {
    const struct gg_tensor *logits = window->nodes[0]->src[0];
    if (!logits || logits->ne[0] > LS_ROUTE_MOST_EXPERTS || logits->ne[2] * logits->ne[3] != 1 ||
        !ls_is_dense_f32(logits)) {
        return 0;
    }
    struct ls_route_args args = {.logits = logits->data, .tokens = logits->ne[1], .experts = (int)logits->ne[0]};
    struct chain chain = {window, 0};
    const struct gg_tensor *scores = logits;
    const struct gg_tensor *offsets = take_vector(&chain, &scores);
    const struct gg_tensor *sigmoid = peek(&chain, 0, "SIGMOID");
    if (sigmoid && sigmoid->src[0] == scores && ls_is_dense_f32(sigmoid)) {
        args.gating = LS_SIGMOID_GATING;
        scores = take(&chain);
    } else if (take_softmax(&chain, &scores, args.experts, args.tokens)) {
        args.gating = LS_SOFTMAX_GATING;
    }
    const struct gg_tensor *ranked = scores;
    const struct gg_tensor *preferences = take_vector(&chain, &ranked);
    take_groups(&chain, &ranked, &args);
    const struct gg_tensor *sort = take_choice(&chain, ranked, scores, &args);
    if (!sort) {
        return 0;
    }
    const struct gg_tensor *weights = window->nodes[chain.count - 1];
    args.softens = take_softmax(&chain, &weights, args.used, args.tokens);
    take_normalisation(&chain, &weights, &args);
    take_scale(&chain, &weights, &args);
    if (!are_private(&chain, sort) || ls_overlap(sort, weights) || ls_overlap(sort, offsets) ||
        ls_overlap(sort, preferences) || ls_overlap(weights, offsets) || ls_overlap(weights, preferences) ||
        (ls_overlap(sort, logits) && scores == logits)) {
        return 0;
    }
    args.offsets = offsets ? offsets->data : NULL;
    args.preferences = preferences ? preferences->data : NULL;
    args.weights = weights->data;
    memset(&launch->args, 0, sizeof launch->args);
    const bool late = (ls_overlap(sort, logits) || ls_overlap(weights, logits)) && !ls_route_is_one_block(&args);
    launch->kernel = late ? LS_KERNEL_late_route : LS_KERNEL_route;
    launch->scratch = late ? (int64_t)ls_host.tensor_bytes(logits) : 0;
    launch->args.route = args;
    return chain.count;
}

/* Whether `operand` is one expert's part of the weighted outputs. */
static bool is_expert(const struct gg_tensor *operand, const struct gg_tensor *weighted, int64_t expert) {
    return operand->view_src == weighted && operand->view_offs == (size_t)expert * weighted->nb[1] &&
           ls_has_rows_of(operand, LS_F32) && ls_has_shape(operand, weighted->ne[0], weighted->ne[2], 1, 1) &&
           (operand->nb[1] == weighted->nb[2] || operand->ne[1] == 1);
}

static bool can_combine(const struct chain *chain, const struct gg_tensor *const addends[LS_MOE_COMBINE_ADDENDS]) {
    const struct gg_tensor *dst = chain->window->nodes[chain->count - 1];
    return are_private(chain, NULL) && !ls_overlap(dst, chain->window->nodes[0]->src[0]) &&
           !ls_overlap_partly(dst, addends[0]) && !ls_overlap_partly(dst, addends[1]);
}

/* Takes the sum of the chain's result and another tensor, which it returns. */
static const struct gg_tensor *take_addend(struct chain *chain) {
    const struct gg_tensor *sum = chain->window->nodes[chain->count - 1];
    const struct gg_tensor *next = peek(chain, 0, "ADD");
    const struct gg_tensor *addend = next ? next->src[next->src[0] == sum] : NULL;
    if (!next || next->src[next->src[0] != sum] != sum || !ls_is_f32(next) || !ls_is_f32(addend) ||
        !ls_same_shape(addend, sum) || computes(chain, addend)) {
        return NULL;
    }
    take(chain);
    return addend;
}

static int take_weighted_sum(const struct ls_window *window, struct ls_launch *launch) {
    struct chain chain = {window, 0};
    const struct gg_tensor *weighted = peek(&chain, 0, "MUL");
    if (!weighted || weighted->ne[1] < 2 || weighted->ne[3] != 1 || !ls_is_dense_f32(weighted) ||
        !ls_is_f32(weighted->src[0]) || !ls_is_f32(weighted->src[1]) ||
        !ls_has_shape(weighted->src[1], 1, weighted->ne[1], weighted->ne[2], 1)) {
        return 0;
    }
    const struct gg_tensor *sum = take(&chain);
    for (int64_t expert = 1; expert < weighted->ne[1]; expert++) {
        const struct gg_tensor *next = peek(&chain, 0, "ADD");
        if (!next || !ls_is_f32(next) || !is_expert(next->src[1], weighted, expert) ||
            !(expert == 1 ? is_expert(next->src[0], weighted, 0) : next->src[0] == sum)) {
            return 0;
        }
        sum = take(&chain);
    }
    const struct gg_tensor *addends[LS_MOE_COMBINE_ADDENDS] = {0};
    int added = 0;
    while (added < LS_MOE_COMBINE_ADDENDS && (addends[added] = take_addend(&chain))) {
        added++;
    }
    for (; !can_combine(&chain, addends); chain.count--) {
        if (added == 0) {
            return 0;
        }
        addends[--added] = NULL;
    }
    sum = window->nodes[chain.count - 1];
    struct ls_moe_combine_args *args = &launch->args.moe_combine;
    memset(&launch->args, 0, sizeof launch->args);
    args->dst = ls_view_of(sum);
    args->experts = ls_view_of(weighted->src[0]);
    args->weights = ls_view_of(weighted->src[1]);
    for (int i = 0; i < added; i++) {
        args->addends[i] = ls_view_of(addends[i]);
    }
    const bool late = ls_overlap(sum, weighted->src[1]);
    launch->kernel = late ? LS_KERNEL_late_moe_combine : LS_KERNEL_moe_combine;
    launch->scratch = late ? ls_rows(&args->weights) * (int64_t)sizeof(float) : 0;
    return chain.count;
}

int ls_fuse_moe_combine(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_add_rows) {
        return take_weighted_sum(window, launch);
    }
    const struct ls_window rest = ls_window_from(window, 1);
    const struct gg_tensor *outputs = window->nodes[0]->src[0];
    const int count = take_weighted_sum(&rest, launch);
    if (!count || rest.nodes[0]->src[0] != window->nodes[0] || ls_overlap(rest.nodes[count - 1], outputs) ||
        !ls_take_expert_bias(window, 0, rest.nodes[count - 1], &launch->args.moe_combine.bias)) {
        return 0;
    }
    launch->args.moe_combine.experts = ls_view_of(outputs);
    return 1 + count;
}

/* The host puts the gate's bias between the gate and the up product, and a shared expert inside the weighted sum. */
void ls_arrange_experts(struct gg_graph *graph, int at) {
    struct gg_tensor *const *nodes = graph->nodes;
    const int end = (int)ls_min(graph->n_nodes, at + 2 * LS_FUSION_REACH);
    const int next = at + 1 + (at + 1 < end && ls_is_op(nodes[at + 1], "ADD_ID"));
    if (next < end && ls_is_op(nodes[next], "MUL_MAT_ID")) {
        ls_hoist(graph, next, at + 1);
    } else if (next < end && ls_is_op(nodes[next], "MUL")) {
        for (int from = next + 1, to = at + 1; from < end; from++) {
            if (ls_hoist(graph, from, to)) {
                to++;
            } else if (ls_does_work(nodes[from]) && !ls_is_op(nodes[from], "ADD")) {
                break;
            }
        }
    }
}
