/* From the host's nodes to kernel launches. An op is supported exactly when it can be planned. */
#ifndef LS_OPS_OPS_H
#define LS_OPS_OPS_H

#include "compat/ggml/types.h"
#include "compat/tiles/tiles.h"

enum { LS_SUBJECT_TENSORS = 4 };

/* What a launch computes, kept for messages: the host may free its graph before a fault comes to light. */
struct ls_subject {
    const char *op;
    char name[GG_MAX_NAME];
    const char *types[LS_SUBJECT_TENSORS]; /* the result, then the sources; NULL where there is none */
    int64_t ne[LS_SUBJECT_TENSORS][4];
};

/* One row of kernels/kernels.h with its arguments. On a GPU it may take several CUDA kernels, as a matmul does.
 * Unused bytes are zero, so equal work compares equal with memcmp. */
struct ls_launch {
    int kernel; /* enum ls_kernel */
    int nodes;  /* above 1 for a fusion */
    int64_t scratch;
    int64_t reserve; /* if the node may need more scratch in a smaller graph, the most */
    union ls_kernel_args args;
    struct ls_subject subject;
};

struct ls_plan {
    struct ls_launch *launches; /* owned; reused from one graph to the next */
    int count, capacity;
    int64_t scratch;
};

/* NULL if the node can be computed, else why not. Reads no data, and the token count plays no part. */
const char *ls_why_declined(const struct ls_target *target, const struct gg_tensor *node);

/* To be called whenever the scheduler asks about a node, which is before it replaces any operand by a copy. */
void ls_note_operands(const struct gg_tensor *node);

/* Whether a GPU should take the node from the host's CPU, and have its weights copied. */
bool ls_can_stream(const struct gg_tensor *node);

/* Whether every host's scheduler places the node by where its weights lie. Some pass over those that are small. */
bool ls_is_placed_by_weights(const struct gg_tensor *node);

/* What decides whether a product or attention repays a copy. For any other node both members are zero. */
struct ls_reuse {
    const struct gg_tensor *operand; /* the weights or the keys */
    int64_t width;                   /* how many tokens use each of their values; for experts, the mean */
};
struct ls_reuse ls_reuse_of(const struct gg_tensor *node);

/* The rows that the node looks up, or 0 if it is no lookup. */
int64_t ls_rows_looked_up(const struct gg_tensor *node);

/* Replaces the plan's launches with those of an allocated graph. `codebooks` must be in the device's memory. Failures
 * are logged. */
enum gg_status ls_plan_graph(const struct ls_target *target, const int8_t *codebooks, const struct gg_graph *graph,
                             struct ls_plan *plan);

/* The first place from `from` on where a cut through the graph would spoil little: the start of a layer or of its second
 * half. If there is none nearby, 0. */
int ls_place_to_cut(const struct gg_graph *graph, int from);

/* Before allocation: moves nodes that can share a launch next to each other. */
void ls_order_graph(struct gg_graph *graph);

/* Before allocation: the most scratch that any one node needs. */
int64_t ls_graph_scratch(const struct ls_target *target, const struct gg_graph *graph);

struct ls_subject ls_subject_of(const struct gg_tensor *node);

/* Writes, for example, `MUL_MAT "q-0" f32 64x3 from q4_K 256x64, f32 256x3`, and returns `text`. */
const char *ls_describe(const struct ls_subject *subject, char *text, size_t size);
enum { LS_DESCRIPTION_SIZE = 512 };

#endif
