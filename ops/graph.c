/* A whole graph: one launch per node, then the fusions. */
#include "env/log.h"
#include "ops/fusion/fusion.h"

#include <stdio.h>
#include <stdlib.h>

/* The first that takes a window wins. */
static ls_fusion *const fusions[] = {ls_fuse_expert_block, ls_fuse_router,     ls_fuse_residual, ls_fuse_matmul,
                                     ls_fuse_heads,        ls_fuse_norm,       ls_fuse_route,    ls_fuse_moe_combine,
                                     ls_fuse_delta_mixer,  ls_fuse_layer_norm, ls_fuse_gate,     ls_fuse_copied_product,
                                     ls_fuse_biased_unit,  ls_fuse_gelu,       ls_fuse_softcap};

/* The buffers that a graph writes: in llama.cpp its compute buffer and its caches. */
struct written {
    const struct gg_buffer *buffers[8];
    size_t count; /* past the array's length: any buffer */
};

static bool is_written(const struct written *written, const struct gg_buffer *buffer) {
    bool found = written->count > sizeof written->buffers / sizeof written->buffers[0];
    for (size_t i = 0; i < written->count && !found; i++) {
        found = written->buffers[i] == buffer;
    }
    return found;
}

static void note_written(struct written *written, const struct gg_buffer *buffer) {
    if (!is_written(written, buffer) && written->count++ < sizeof written->buffers / sizeof written->buffers[0]) {
        written->buffers[written->count - 1] = buffer;
    }
}

/* Lets a product fetch its weights before the kernels ahead of it have ended, if none of them writes there. */
static void mark_weights_prefetchable(const struct written *written, const struct ls_window *window,
                                      struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_matmul) {
        return;
    }
    launch->args.matmul.weights_prefetchable = 1;
    for (int i = 0; i < launch->nodes; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a fusion takes no more nodes than its window has
        const struct gg_tensor *weights = window->nodes[i]->src[0];
        if (window->launches[i].kernel == LS_KERNEL_matmul && is_written(written, gg_buffer_of(weights))) {
            launch->args.matmul.weights_prefetchable = 0;
        }
    }
}

static void mark_mask_constant(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel == LS_KERNEL_attention && launch->nodes == 1) {
        const struct gg_tensor *mask = window->nodes[0]->src[3];
        launch->args.attention.mask_is_constant = !mask || ls_is_constant(window, mask);
    }
}

/* Lets a routed GEMV read its expert ids before pdl_wait, where that is safe. No kernel after a routed GEMV starts
 * until all kernels before that GEMV have ended. So the ids are prefetchable unless a node from the last routed GEMV on
 * writes them, this launch's own nodes included. `since` counts such nodes before this launch. Returns the count for
 * the next launch. */
static int mark_ids_prefetchable(const struct ls_window *window, int since, struct ls_launch *launch) {
    struct ls_matmul_args *args = &launch->args.matmul;
    if (launch->kernel != LS_KERNEL_matmul || args->tile.kernel != LS_GEMV || !args->experts.ids) {
        return since + launch->nodes; /* a stack without ids may take a kernel that does not hold the next one back */
    }
    args->ids_prefetchable = args->dispatch == LS_UNSORTED;
    for (int i = -since; i < launch->nodes && args->ids_prefetchable; i++) {
        args->ids_prefetchable = !ls_overlap(window->nodes[i], window->nodes[0]->src[2]);
    }
    return launch->nodes;
}

/* Tells each product of the weights of the next, unless ids choose among those. An expert block starts with its
 * router's. */
static void look_ahead(struct ls_plan *plan) {
    struct ls_bytes next[LS_MATMUL_PARTS] = {0};
    int count = 0;
    for (int i = plan->count - 1; i >= 0; i--) {
        struct ls_matmul_args *args = &plan->launches[i].args.matmul;
        if (plan->launches[i].kernel == LS_KERNEL_expert_block) {
            const struct ls_view *router = &plan->launches[i].args.expert_block.router.product.a;
            next[0] = (struct ls_bytes){router->data, router->ne[1] * router->nb[1]};
            count = 1;
        } else if (plan->launches[i].kernel == LS_KERNEL_matmul) {
            memcpy(args->ahead, next, (size_t)count * sizeof *next);
            args->ahead_count = count;
            count = args->experts.ids ? 0 : args->part_count;
            for (int part = 0; part < count; part++) {
                const struct ls_matmul_part *weights = &args->parts[part];
                const int64_t rows = ls_expert_count(&args->experts) * weights->rows;
                next[part] = (struct ls_bytes){weights->weights, rows * weights->row_bytes};
            }
        }
    }
}

static void give_codebooks(const int8_t *codebooks, struct ls_launch *launch) {
    switch (launch->kernel) {
    case LS_KERNEL_matmul: launch->args.matmul.codebooks = codebooks; break;
    case LS_KERNEL_expert_block: launch->args.expert_block.codebooks = codebooks; break;
    case LS_KERNEL_dot_exact: launch->args.dot_exact.codebooks = codebooks; break;
    case LS_KERNEL_copy: launch->args.copy.codebooks = codebooks; break;
    default: break;
    }
}

static void fuse(const struct ls_window *window, struct ls_launch *launch) {
    const bool fuses = ls_knobs()->fusion && window->target->numerics != 1; /* its kernels take one node each */
    for (size_t i = 0; fuses && i < sizeof fusions / sizeof fusions[0]; i++) {
        *launch = window->launches[0];
        launch->nodes = fusions[i](window, launch);
        if (launch->nodes) {
            return;
        }
    }
    *launch = window->launches[0];
}

static void log_launch(const struct ls_window *window, const struct ls_launch *launch, int number) {
#define KERNEL_NAME(name, args) #name,
    static const char *const kernels[] = {LS_KERNELS(KERNEL_NAME)};
    static const char *const dispatches[] = {"", ", unsorted", ", sorted"};
    char text[LS_DESCRIPTION_SIZE];
    char tile[80] = "";
    if (launch->kernel == LS_KERNEL_matmul) {
        const struct ls_matmul_args *args = &launch->args.matmul;
        snprintf(tile, sizeof tile, ", tile %s %dx%d%s%s%s", ls_tile_kernel_name(args->tile.kernel), args->tile.rows,
                 args->tile.tokens, dispatches[args->dispatch], args->ids_prefetchable ? ", prefetchable ids" : "",
                 args->gemv.converts ? ", converts" : "");
    }
    if (launch->kernel == LS_KERNEL_attention && launch->args.attention.online.warps) {
        const struct ls_attention_args *args = &launch->args.attention;
        snprintf(tile, sizeof tile, ", online tile %s %dx%dx%d, %d splits", args->online.uses_wgmma ? "wgmma" : "mma",
                 ls_online_rows(args), (int)args->v.ne[0], args->online.keys, args->splits);
    } else if (launch->kernel == LS_KERNEL_attention && launch->args.attention.tile == LS_PREFILL_ATTENTION) {
        snprintf(tile, sizeof tile, ", packed cache");
    } else if (launch->kernel == LS_KERNEL_attention) {
        const struct ls_attention_tile row = ls_attention_table[launch->args.attention.tile];
        snprintf(tile, sizeof tile, ", tile %s %dx%dx%d", row.uses_wgmma ? "wgmma" : "mma", row.rows, row.values,
                 row.keys);
    }
    for (int i = 0; i < launch->nodes; i++) {
        ls_log(LS_LOG_PLAN, "%s: launch %d, kernel %s%s%s, %lld bytes of scratch",
               ls_describe(&window->launches[i].subject, text, sizeof text), number, kernels[launch->kernel],
               launch->nodes > 1 ? " (fused)" : "", tile, (long long)launch->scratch);
    }
}

/* `nodes` has room for two pointers for each node, and `places` for one number. */
static enum gg_status plan_nodes(const struct ls_target *target, const int8_t *codebooks, const struct gg_graph *graph,
                                 const struct gg_tensor **nodes, int *places, struct ls_plan *plan) {
    struct written written = {0};
    struct ls_overwritten overwritten = {nodes + graph->n_nodes, 0};
    int count = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        const struct gg_tensor *node = graph->nodes[i];
        if (!ls_does_work(node)) {
            continue;
        }
        const char *why = ls_plan_node(target, node, &plan->launches[count]);
        plan->launches[count].subject = ls_subject_of(node);
        if (why || !node->data) {
            char text[LS_DESCRIPTION_SIZE];
            ls_log(LS_LOG_ERROR, "cannot compute %s: %s",
                   ls_describe(&plan->launches[count].subject, text, sizeof text), why ? why : "it has no memory");
            return GG_FAILED;
        }
        note_written(&written, gg_buffer_of(node));
        if (node->view_src && ls_is_op(node->view_src, "NONE")) {
            overwritten.leaves[overwritten.count++] = node->view_src;
        }
        places[count] = i;
        nodes[count++] = node;
    }
    for (int at = 0, in_flight = 0; at < count;) {
        const struct ls_window window = {target,     graph,       nodes + at, plan->launches + at,
                                         count - at, places + at, overwritten};
        struct ls_launch launch;
        fuse(&window, &launch);
        mark_weights_prefetchable(&written, &window, &launch);
        mark_mask_constant(&window, &launch);
        in_flight = mark_ids_prefetchable(&window, in_flight, &launch);
        give_codebooks(codebooks, &launch);
        if (ls_log_enabled(LS_LOG_PLAN)) {
            log_launch(&window, &launch, plan->count);
        }
        at += launch.nodes;
        plan->scratch = ls_max(plan->scratch, launch.scratch);
        plan->launches[plan->count++] = launch;
    }
    look_ahead(plan);
    return GG_SUCCESS;
}

enum gg_status ls_plan_graph(const struct ls_target *target, const int8_t *codebooks, const struct gg_graph *graph,
                             struct ls_plan *plan) {
    plan->count = 0;
    plan->scratch = 0;
    if (graph->n_nodes == 0) {
        return GG_SUCCESS;
    }
    if (plan->capacity < graph->n_nodes) {
        free(plan->launches);
        plan->launches = malloc((size_t)graph->n_nodes * sizeof *plan->launches);
        plan->capacity = plan->launches ? graph->n_nodes : 0;
    }
    const struct gg_tensor **nodes = (const struct gg_tensor **)calloc(2 * (size_t)graph->n_nodes, sizeof(void *));
    int *places = calloc((size_t)graph->n_nodes, sizeof *places);
    enum gg_status status = GG_ALLOC_FAILED;
    if (nodes && places && plan->launches) {
        status = plan_nodes(target, codebooks, graph, nodes, places, plan);
    } else {
        ls_log(LS_LOG_ERROR, "out of host memory while planning %d nodes", graph->n_nodes);
    }
    free((void *)nodes);
    free(places);
    return status;
}

void ls_order_graph(struct gg_graph *graph) {
    ls_arrange_graph(graph);
    for (int i = 0; i < graph->n_nodes; i++) {
        if (graph->nodes[i]->src[5] && ls_is_op(graph->nodes[i], "GATED_DELTA_NET")) {
            ls_arrange_delta_mixer(graph, i);
        } else if (graph->nodes[i]->src[2] && ls_is_op(graph->nodes[i], "MUL_MAT_ID")) {
            ls_arrange_experts(graph, i);
        }
    }
}

int64_t ls_graph_scratch(const struct ls_target *target, const struct gg_graph *graph) {
    int64_t scratch = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ls_launch launch;
        if (ls_does_work(graph->nodes[i]) && !ls_plan_node(target, graph->nodes[i], &launch)) {
            scratch = ls_max(scratch, ls_max(launch.scratch, launch.reserve));
            if (launch.kernel == LS_KERNEL_recurrence) {
                scratch = ls_max(scratch, ls_delta_mixer_scratch(&launch.args.recurrence));
            }
        }
    }
    return scratch;
}
