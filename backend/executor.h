/* Runs graphs on one queue: keeps their plans and CUDA graphs, the scratch they share, and the blame for
 * faults. */
#ifndef LS_BACKEND_EXECUTOR_H
#define LS_BACKEND_EXECUTOR_H

#include "backend/digest.h"
#include "backend/memory.h"
#include "ops/ops.h"

/* 16 whole graphs, of two parts each, are enough for a server that alternates between drafting, verifying and prefilling. With weights in
 * host memory a graph comes as hundreds of splits, so more plans are kept while they have few launches in all. */
enum { LS_LEAST_KEPT_PLANS = 32, LS_MOST_KEPT_PLANS = 1024, LS_MOST_KEPT_LAUNCHES = 8192 };

struct ls_kept_plan {
    struct ls_plan plan;
    void *cuda_graph;        /* NULL until the plan has come twice */
    struct ls_digest digest; /* of the graph that last gave this plan */
    uint64_t last_use;
    uint32_t serial; /* the high bits of the tags of its launches */
    int runs;
};

struct ls_executor {
    struct ls_device *device;
    void *queue;
    int sm_count; /* of its launches. On the CPU that is a number of threads, which the host may set. */
    struct ls_trace *trace;
    struct ls_memory codebooks; /* the codebooks */
    struct ls_memory scratch;
    struct ls_plan fresh;
    struct ls_kept_plan kept[LS_MOST_KEPT_PLANS];
    int kept_count;
    uint64_t uses;
    uint32_t serials;
    bool owes_failure; /* a fault came to light where no status could be returned */
};

/* Failures are logged. */
bool ls_executor_open(struct ls_executor *executor, struct ls_device *device);
void ls_executor_close(struct ls_executor *executor);

enum gg_status ls_executor_reserve(struct ls_executor *executor, int64_t scratch);
enum gg_status ls_executor_run(struct ls_executor *executor, const struct gg_graph *graph);

/* Takes the code of a call on the queue. A failure is logged with the launch that was running, and breaks the
 * device. Returns whether `code` is 0. */
bool ls_executor_check(struct ls_executor *executor, int code);

/* Waits for the queue. False if its results cannot be trusted. */
bool ls_executor_drain(struct ls_executor *executor);

#endif
