#include "backend/executor.h"

#include "backend/guard.h"
#include "compat/ggml/codebooks.h"
#include "env/log.h"

#include <errno.h>
#include <stdlib.h>

enum { LAUNCH_BITS = 20, SERIALS = (1 << (32 - LAUNCH_BITS)) - 1, SHORTEST_CUDA_GRAPH = 3 };

static uint32_t tag_of(const struct ls_kept_plan *kept, int index) {
    return kept->serial << LAUNCH_BITS | (uint32_t)index % (1U << LAUNCH_BITS);
}

static int index_of(uint32_t tag) {
    return (int)(tag % (1U << LAUNCH_BITS));
}

/* NULL if it is no longer kept. */
static const struct ls_kept_plan *plan_of(const struct ls_executor *executor, uint32_t tag) {
    for (const struct ls_kept_plan *kept = executor->kept; kept < executor->kept + executor->kept_count; kept++) {
        if (kept->serial == tag >> LAUNCH_BITS && index_of(tag) < kept->plan.count) {
            return kept;
        }
    }
    return NULL;
}

static const char *describe_tag(const struct ls_executor *executor, uint32_t tag, char text[LS_DESCRIPTION_SIZE]) {
    const struct ls_kept_plan *kept = plan_of(executor, tag);
    return kept ? ls_describe(&kept->plan.launches[index_of(tag)].subject, text, LS_DESCRIPTION_SIZE)
                : "work outside the current graphs";
}

static void report(struct ls_executor *executor, int code, uint32_t tag) {
    const struct ls_kept_plan *kept = plan_of(executor, tag);
    const bool is_replayed = kept && kept->cuda_graph && index_of(tag) == 0;
    char text[LS_DESCRIPTION_SIZE];
    ls_log(LS_LOG_ERROR, "%s: %s%s failed: %s%s", executor->device->name, describe_tag(executor, tag, text),
           is_replayed ? ", or an op after it," : "", executor->device->driver->explain(code),
           is_replayed ? ". Set LOCKSTEP_GRAPHS=0 to have the op named" : "");
}

bool ls_executor_check(struct ls_executor *executor, int code) {
    if (code && !atomic_exchange(&executor->device->broken, true)) {
        report(executor, code, executor->trace->running);
    }
    return !code;
}

static bool saw_bad_index(struct ls_executor *executor) {
    const uint32_t tag = executor->trace->bad_index;
    if (tag) {
        char text[LS_DESCRIPTION_SIZE];
        ls_log(LS_LOG_ERROR, "%s: %s was given a row index or an expert id out of range", executor->device->name,
               describe_tag(executor, tag, text));
        executor->trace->bad_index = 0;
        executor->owes_failure = true;
    }
    return tag;
}

bool ls_executor_drain(struct ls_executor *executor) {
    const bool drained =
        ls_executor_check(executor, executor->device->driver->drain(executor->device, executor->queue));
    return !saw_bad_index(executor) && drained && !atomic_load(&executor->device->broken);
}

static void forget_cuda_graph(const struct ls_executor *executor, struct ls_kept_plan *kept) {
    if (kept->cuda_graph) {
        executor->device->driver->free_cuda_graph(kept->cuda_graph);
    }
    kept->cuda_graph = NULL;
    kept->runs = 0;
}

/* The last entry takes its place. */
static void forget_plan(struct ls_executor *executor, struct ls_kept_plan *kept) {
    forget_cuda_graph(executor, kept);
    free(kept->plan.launches);
    free((void *)kept->digest.sources);
    *kept = executor->kept[--executor->kept_count];
}

/* CUDA graphs hold the address of the scratch, so they go with it. */
static void release_scratch(struct ls_executor *executor) {
    if (!executor->scratch.data) {
        return;
    }
    ls_executor_drain(executor);
    for (int i = 0; i < executor->kept_count; i++) {
        forget_cuda_graph(executor, &executor->kept[i]);
    }
    ls_release(executor->device, &executor->scratch);
}

enum gg_status ls_executor_reserve(struct ls_executor *executor, int64_t scratch) {
    const struct ls_device *device = executor->device;
    scratch = ls_max(scratch, device->target.is_reference || ls_knobs()->guard ? 0 : LS_SPLIT_SCRATCH);
    if ((size_t)scratch <= executor->scratch.size) {
        return GG_SUCCESS;
    }
    release_scratch(executor);
    const int code = ls_acquire(device, (size_t)scratch, &executor->scratch);
    if (code) {
        ls_log(LS_LOG_ERROR, "%s: cannot allocate %.1f MiB of scratch%s: %s", device->name, (double)scratch / (1 << 20),
               ls_fence_note(), device->driver->explain(code));
        return GG_ALLOC_FAILED;
    }
    return GG_SUCCESS;
}

static int upload_codebooks(struct ls_executor *executor) {
    const struct ls_device *device = executor->device;
    const size_t size = (size_t)ls_codebook_at(LS_CODEBOOK_END);
    const int code = ls_acquire(device, size, &executor->codebooks);
    const struct ls_transfer all = {.to = executor->codebooks.data, .from = ls_codebooks(), .size = size, .rows = 1};
    if (code) {
        return code;
    }
    return device->driver->transfer(device, NULL, &all);
}

static void release_codebooks_and_trace(struct ls_executor *executor) {
    ls_release(executor->device, &executor->codebooks);
    executor->device->driver->release_pinned(executor->trace);
}

bool ls_executor_open(struct ls_executor *executor, struct ls_device *device) {
    const struct ls_driver *driver = device->driver;
    *executor = (struct ls_executor){.device = device,
                                     .sm_count = device->target.sm_count,
                                     .trace = driver->allocate_pinned(device, sizeof(struct ls_trace))};
    if (!executor->trace) {
        ls_log(LS_LOG_ERROR, "%s: cannot start: out of pinned host memory", device->name);
        return false;
    }
    *executor->trace = (struct ls_trace){0};
    int code = upload_codebooks(executor);
    if (!code) {
        code = driver->open_queue(device, &executor->queue);
    }
    if (code) {
        ls_log(LS_LOG_ERROR, "%s: cannot start: %s", device->name, driver->explain(code));
        release_codebooks_and_trace(executor);
    }
    return !code;
}

void ls_executor_close(struct ls_executor *executor) {
    ls_executor_drain(executor);
    release_scratch(executor);
    while (executor->kept_count) {
        forget_plan(executor, executor->kept);
    }
    free(executor->fresh.launches);
    release_codebooks_and_trace(executor);
    executor->device->driver->close_queue(executor->device, executor->queue);
}

static struct ls_kept_plan *least_recently_used(struct ls_executor *executor) {
    struct ls_kept_plan *oldest = executor->kept;
    for (struct ls_kept_plan *kept = executor->kept; kept < executor->kept + executor->kept_count; kept++) {
        oldest = kept->last_use < oldest->last_use ? kept : oldest;
    }
    return oldest;
}

static bool has_room(const struct ls_executor *executor) {
    int64_t launches = executor->fresh.capacity;
    for (int i = 0; i < executor->kept_count; i++) {
        launches += executor->kept[i].plan.capacity;
    }
    return executor->kept_count < (launches <= LS_MOST_KEPT_LAUNCHES ? LS_MOST_KEPT_PLANS : LS_LEAST_KEPT_PLANS);
}

/* Returns the entry that keeps the fresh plan: one that has the same launches already, or else a new one, for which
 * the least recently used make room. */
static struct ls_kept_plan *keep_fresh_plan(struct ls_executor *executor) {
    const struct ls_plan fresh = executor->fresh;
    for (struct ls_kept_plan *kept = executor->kept; kept < executor->kept + executor->kept_count; kept++) {
        if (kept->plan.count == fresh.count &&
            (!fresh.count ||
             memcmp(kept->plan.launches, fresh.launches, (size_t)fresh.count * sizeof *fresh.launches) == 0)) {
            return kept;
        }
    }
    while (!has_room(executor)) {
        forget_plan(executor, least_recently_used(executor));
    }
    struct ls_kept_plan *kept = &executor->kept[executor->kept_count++];
    *kept = (struct ls_kept_plan){.plan = fresh, .serial = executor->serials++ % SERIALS + 1};
    executor->fresh = (struct ls_plan){0};
    return kept;
}

static enum gg_status find_plan(struct ls_executor *executor, const struct gg_graph *graph,
                                struct ls_kept_plan **found) {
    const uint64_t of_nodes = ls_digest_of_nodes(graph);
    for (int i = 0; i < executor->kept_count; i++) {
        if (ls_digest_fits(&executor->kept[i].digest, graph, of_nodes)) {
            *found = &executor->kept[i];
            return GG_SUCCESS;
        }
    }
    const int8_t *codebooks = (const int8_t *)executor->codebooks.data;
    const enum gg_status status = ls_plan_graph(&executor->device->target, codebooks, graph, &executor->fresh);
    if (status != GG_SUCCESS) {
        return status;
    }
    *found = keep_fresh_plan(executor);
    if (!ls_take_digest(&(*found)->digest, graph, of_nodes)) {
        ls_log(LS_LOG_ERROR, "out of host memory while keeping the plan of %d nodes", graph->n_nodes);
        return GG_ALLOC_FAILED;
    }
    return GG_SUCCESS;
}

/* Returns 0, or the code of the first launch that was refused and its tag. A kernel cannot end before its tag has
 * crossed the bus, so in a CUDA graph only the first launch stores one. */
static int launch_all(struct ls_executor *executor, const struct ls_kept_plan *kept, bool is_captured, uint32_t *tag) {
    const struct ls_device *device = executor->device;
    struct ls_launch_config how = {.queue = executor->queue,
                                   .scratch = executor->scratch.data,
                                   .trace = executor->trace,
                                   .sm_count = executor->sm_count,
                                   .pdl = ls_knobs()->pdl && ls_has_pdl(&device->card)};
    int code = 0;
    for (int i = 0; i < kept->plan.count && !code; i++) {
        *tag = how.tag = tag_of(kept, i);
        how.opens_graph = i == 0;
        how.is_silent = is_captured && i > 0;
        const struct ls_launch *launch = &kept->plan.launches[i];
        code = ls_knobs()->guard ? ls_launch_guarded(device, &executor->scratch, launch, how)
                                 : device->driver->launch(device, launch->kernel, &launch->args, &how);
    }
    return code;
}

/* Captures the plan as a CUDA graph. The work has been launched already, so the GPU is busy meanwhile, and a failure
 * here costs only speed. */
static void capture(struct ls_executor *executor, struct ls_kept_plan *kept) {
    const struct ls_driver *driver = executor->device->driver;
    if (!driver->begin_capture || !ls_knobs()->graphs || ls_knobs()->guard || kept->plan.count < SHORTEST_CUDA_GRAPH ||
        driver->begin_capture(executor->device, executor->queue)) {
        return;
    }
    uint32_t tag = 0;
    const int code = launch_all(executor, kept, true, &tag);
    kept->cuda_graph = driver->end_capture(executor->queue);
    if (code) {
        forget_cuda_graph(executor, kept);
    }
}

static enum gg_status launch_plan(struct ls_executor *executor, struct ls_kept_plan *kept) {
    const struct ls_device *device = executor->device;
    if (kept->cuda_graph) {
        const int code = device->driver->replay(device, executor->queue, kept->cuda_graph);
        return ls_executor_check(executor, code) ? GG_SUCCESS : GG_FAILED;
    }
    uint32_t tag = 0;
    const int code = launch_all(executor, kept, false, &tag);
    if (code) {
        /* A launch is also refused when an earlier kernel has faulted, and then that one is to blame. */
        if (ls_executor_check(executor, device->driver->drain(device, executor->queue))) {
            report(executor, code, tag);
        }
        /* The reference device's kernels allocate, and so does a launch under LOCKSTEP_GUARD=exact. */
        const bool scratch_refused =
            ls_knobs()->guard == LS_GUARD_EXACT && !executor->scratch.data && kept->plan.scratch;
        return scratch_refused || (device->target.is_reference && code == ENOMEM) ? GG_ALLOC_FAILED : GG_FAILED;
    }
    if (kept->runs < 2 && ++kept->runs == 2) {
        capture(executor, kept);
    }
    return GG_SUCCESS;
}

static bool settles_failure(struct ls_executor *executor) {
    saw_bad_index(executor);
    const bool owed = executor->owes_failure;
    executor->owes_failure = false;
    return owed;
}

static enum gg_status run_part(struct ls_executor *executor, const struct gg_graph *graph) {
    if (atomic_load(&executor->device->broken)) {
        ls_log(LS_LOG_ERROR, "%s cannot compute after its earlier error; restart the process", executor->device->name);
        return GG_FAILED;
    }
    if (settles_failure(executor)) {
        return GG_FAILED;
    }
    struct ls_kept_plan *kept = NULL;
    enum gg_status status = find_plan(executor, graph, &kept);
    if (status == GG_SUCCESS) {
        kept->last_use = ++executor->uses;
        status = ls_executor_reserve(executor, kept->plan.scratch);
    }
    if (status == GG_SUCCESS) {
        status = launch_plan(executor, kept);
    }
    /* On a GPU the kernels may still be running, and the next synchronize looks instead. */
    return executor->device->target.is_reference && settles_failure(executor) ? GG_FAILED : status;
}

/* Recognizing a long graph takes up to a tenth of a millisecond, and planning it ten times that. So its first layers go
 * ahead, and keep the GPU busy meanwhile. */
enum gg_status ls_executor_run(struct ls_executor *executor, const struct gg_graph *graph) {
    enum { SHORTEST_CUT = 512, FRONT_IS_ONE_IN = 12 };
    const int cut = graph->n_nodes < SHORTEST_CUT ? 0 : ls_place_to_cut(graph, graph->n_nodes / FRONT_IS_ONE_IN);
    struct gg_graph front = *graph;
    struct gg_graph rest = *graph;
    front.n_nodes = cut;
    rest.nodes += cut;
    rest.n_nodes -= cut;
    const enum gg_status status = cut ? run_part(executor, &front) : GG_SUCCESS;
    return status == GG_SUCCESS ? run_part(executor, &rest) : status;
}
