/* Sparse attention's choice of cells: the indexer's scores, their top k, and the mask that keeps those. */
#include "ops/planner.h"

const char *ls_plan_indexer(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                            struct ls_launch *launch) {
    (void)target, (void)op;
    const struct gg_tensor *keys = node->src[1];
    if (!ls_has_rows_of(node, LS_F32) || !ls_has_rows_of(node->src[0], LS_F32) ||
        !ls_has_rows_of(node->src[2], LS_F32) || !ls_has_rows_of(node->src[3], LS_F16)) {
        return "the queries, the weights or the scores are not f32 rows, or the mask is not f16 rows";
    }
    if (!ls_is_cache_type(keys)) {
        return ls_not_a_cache_type;
    }
    if (keys->ne[0] > INT32_MAX / 2 || node->src[0]->ne[1] > INT32_MAX / 2) {
        return "there are more than 2^30 heads, or elements in one";
    }
    launch->kernel = LS_KERNEL_indexer;
    launch->args.indexer = (struct ls_indexer_args){.dst = ls_view_of(node),
                                                    .q = ls_view_of(node->src[0]),
                                                    .k = ls_view_of(keys),
                                                    .weights = ls_view_of(node->src[2]),
                                                    .mask = ls_view_of(node->src[3])};
    return NULL;
}

/* The keys are no source of this node, so the host may give their memory to the next result that it places. That is
 * this node's own, since a graph takes a node with one source straight after that source. */
const char *ls_plan_top_k(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    const struct gg_tensor *scores = node->src[0];
    const struct ls_op *scorer = ls_op_of(scores);
    const char *why = ls_plan_sort(target, op, node, launch);
    if (why || !scorer || scorer->plan != ls_plan_indexer || !ls_is_cache_type(scores->src[1]) || node->ne[0] < 1 ||
        node->ne[0] == scores->ne[0]) {
        return why;
    }
    const struct gg_tensor *keys = scores->src[1];
    const enum ls_type type = ls_host_type(keys);
    memset(&launch->args, 0, sizeof launch->args);
    launch->kernel = LS_KERNEL_top_cells;
    launch->args.top_cells =
        (struct ls_top_cells_args){.dst = ls_view_of(node),
                                   .scores = ls_view_of(scores),
                                   .keys = ls_view_of(keys),
                                   .key_bytes = keys->ne[0] / ls_block_elements(type) * ls_block_bytes(type)};
    launch->scratch = ls_top_cells_scratch(&launch->args.top_cells);
    return NULL;
}

static bool is_absent_or(const struct gg_tensor *tensor, enum ls_type type) {
    return !tensor || ls_host_type(tensor) == type;
}

const char *ls_plan_top_k_mask(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                               struct ls_launch *launch) {
    (void)target, (void)op;
    enum { MASK, PICKS, SCORES, MEMBERS, EXTRA };
    struct gg_tensor *const *src = node->src;
    const enum ls_type type = ls_host_type(node);
    if (!ls_is_float(type) || ls_host_type(src[MASK]) != type || ls_host_type(src[PICKS]) != LS_I32 ||
        !is_absent_or(src[SCORES], LS_F32) || !is_absent_or(src[MEMBERS], LS_I32) ||
        !is_absent_or(src[EXTRA], LS_I32)) {
        return "the masks are not floats of one type, the scores not f32, or the picks or cells not i32";
    }
    launch->kernel = LS_KERNEL_top_k_mask;
    launch->args.top_k_mask = (struct ls_top_k_mask_args){.dst = ls_view_of(node),
                                                          .mask = ls_view_of(src[MASK]),
                                                          .picks = ls_view_of(src[PICKS]),
                                                          .scores = ls_view_of(src[SCORES]),
                                                          .members = ls_view_of(src[MEMBERS]),
                                                          .extra = ls_view_of(src[EXTRA])};
    return NULL;
}
