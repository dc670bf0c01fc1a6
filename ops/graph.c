/* A whole graph: one step per node, then the fusions. */
#include "env/log.h"
#include "ops/fusion/fusion.h"

#include <stdio.h>
#include <stdlib.h>

/* The first that takes a window wins. */
static ls_fusion *const fusions[] = {ls_fuse_matmul, ls_fuse_heads, ls_fuse_norm, ls_fuse_route, ls_fuse_mix};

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
static void mark_settled(const struct written *written, const struct ls_window *window, struct ls_step *step) {
    if (step->kernel != LS_KERNEL_matmul) {
        return;
    }
    step->args.matmul.settled = 1;
    for (int i = 0; i < step->nodes; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a fusion takes no more nodes than its window has
        const struct gg_tensor *weights = window->nodes[i]->src[0];
        if (window->steps[i].kernel == LS_KERNEL_matmul && is_written(written, gg_buffer_of(weights))) {
            step->args.matmul.settled = 0;
        }
    }
}

/* No kernel after a routed narrow product starts until all before that product have ended. So the ids are settled unless
 * a node from the last such product on writes them, be it one of this step. `since` counts those before this step.
 * Returns the count for the next. */
static int mark_ids_settled(const struct ls_window *window, int since, struct ls_step *step) {
    struct ls_matmul_args *args = &step->args.matmul;
    if (step->kernel != LS_KERNEL_matmul || args->tile.kernel != LS_NARROW || args->dispatch == LS_DENSE) {
        return since + step->nodes;
    }
    args->ids_settled = args->dispatch == LS_UNSORTED && args->experts.ids;
    for (int i = -since; i < step->nodes && args->ids_settled; i++) {
        args->ids_settled = !ls_overlap(window->nodes[i], window->nodes[0]->src[2]);
    }
    return step->nodes;
}

/* Tells each product of the weights of the next, unless ids choose among those. */
static void look_ahead(struct ls_plan *plan) {
    const struct ls_matmul_args *next = NULL;
    for (int i = plan->count - 1; i >= 0; i--) {
        struct ls_matmul_args *args = &plan->steps[i].args.matmul;
        if (plan->steps[i].kernel != LS_KERNEL_matmul) {
            continue;
        }
        args->ahead_count = next && next->dispatch == LS_DENSE ? next->part_count : 0;
        for (int part = 0; next && part < args->ahead_count; part++) {
            const struct ls_matmul_part *weights = &next->parts[part];
            args->ahead[part] = (struct ls_bytes){weights->weights, weights->rows * weights->row_bytes};
        }
        next = args;
    }
}

static void give_codebooks(const int8_t *books, struct ls_step *step) {
    switch (step->kernel) {
    case LS_KERNEL_matmul: step->args.matmul.books = books; break;
    case LS_KERNEL_dot_exact: step->args.dot_exact.books = books; break;
    case LS_KERNEL_copy: step->args.copy.books = books; break;
    default: break;
    }
}

static void fuse(const struct ls_window *window, struct ls_step *step) {
    for (size_t i = 0; ls_knobs()->fusion && i < sizeof fusions / sizeof fusions[0]; i++) {
        *step = window->steps[0];
        step->nodes = fusions[i](window, step);
        if (step->nodes) {
            return;
        }
    }
    *step = window->steps[0];
}

static void log_step(const struct ls_window *window, const struct ls_step *step, int number) {
#define KERNEL_NAME(name, args) #name,
    static const char *const kernels[] = {LS_KERNELS(KERNEL_NAME)};
    static const char *const tile_kernels[] = {"narrow", "wide", "portable"};
    static const char *const dispatches[] = {"", ", unsorted", ", sorted"};
    char text[LS_DESCRIPTION_SIZE];
    char tile[64] = "";
    if (step->kernel == LS_KERNEL_matmul) {
        const struct ls_matmul_args *args = &step->args.matmul;
        snprintf(tile, sizeof tile, ", tile %s %dx%d%s%s", tile_kernels[args->tile.kernel], args->tile.rows,
                 args->tile.tokens, dispatches[args->dispatch], args->ids_settled ? ", early ids" : "");
    }
    if (step->kernel == LS_KERNEL_attention && step->args.attention.tile >= LS_ATTENTION_TILE_COUNT) {
        snprintf(tile, sizeof tile, ", portable");
    }
    for (int i = 0; i < step->nodes; i++) {
        ls_log(LS_LOG_PLAN, "%s: step %d, kernel %s%s%s, %lld bytes of scratch",
               ls_describe(&window->steps[i].subject, text, sizeof text), number, kernels[step->kernel],
               step->nodes > 1 ? " (fused)" : "", tile, (long long)step->scratch);
    }
}

static enum gg_status plan_nodes(const struct ls_target *target, const int8_t *books, const struct gg_graph *graph,
                                 const struct gg_tensor **nodes, struct ls_plan *plan) {
    struct written written = {0};
    int count = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        const struct gg_tensor *node = graph->nodes[i];
        if (!ls_does_work(node)) {
            continue;
        }
        const char *why = ls_plan_node(target, node, &plan->steps[count]);
        plan->steps[count].subject = ls_subject_of(node);
        if (why || !node->data) {
            char text[LS_DESCRIPTION_SIZE];
            ls_log(LS_LOG_ERROR, "cannot compute %s: %s", ls_describe(&plan->steps[count].subject, text, sizeof text),
                   why ? why : "it has no memory");
            return GG_FAILED;
        }
        note_written(&written, gg_buffer_of(node));
        nodes[count++] = node;
    }
    for (int at = 0, in_flight = 0; at < count;) {
        const struct ls_window window = {target, graph, nodes + at, plan->steps + at, count - at};
        struct ls_step step;
        fuse(&window, &step);
        mark_settled(&written, &window, &step);
        in_flight = mark_ids_settled(&window, in_flight, &step);
        give_codebooks(books, &step);
        if (ls_log_enabled(LS_LOG_PLAN)) {
            log_step(&window, &step, plan->count);
        }
        at += step.nodes;
        plan->scratch = ls_max(plan->scratch, step.scratch);
        plan->steps[plan->count++] = step;
    }
    look_ahead(plan);
    return GG_SUCCESS;
}

enum gg_status ls_plan_graph(const struct ls_target *target, const int8_t *books, const struct gg_graph *graph,
                             struct ls_plan *plan) {
    plan->count = 0;
    plan->scratch = 0;
    if (graph->n_nodes == 0) {
        return GG_SUCCESS;
    }
    if (plan->capacity < graph->n_nodes) {
        free(plan->steps);
        plan->steps = malloc((size_t)graph->n_nodes * sizeof *plan->steps);
        plan->capacity = plan->steps ? graph->n_nodes : 0;
    }
    const struct gg_tensor **nodes = (const struct gg_tensor **)calloc((size_t)graph->n_nodes, sizeof(void *));
    enum gg_status status = GG_ALLOC_FAILED;
    if (nodes && plan->steps) {
        status = plan_nodes(target, books, graph, nodes, plan);
    } else {
        ls_log(LS_LOG_ERROR, "out of host memory while planning %d nodes", graph->n_nodes);
    }
    free((void *)nodes);
    return status;
}

int64_t ls_graph_scratch(const struct ls_target *target, const struct gg_graph *graph) {
    int64_t scratch = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ls_step step;
        if (ls_does_work(graph->nodes[i]) && !ls_plan_node(target, graph->nodes[i], &step)) {
            scratch = ls_max(scratch, ls_max(step.scratch, step.reserve));
        }
    }
    return scratch;
}
