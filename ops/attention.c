/* Flash attention, and the soft maximum that stands in for it when flash attention is off. */
#include "ops/planner.h"

enum { MAX_QUERY_ROWS = 1 << 30 };

const char ls_not_a_cache_type[] = "the cache is not f32, f16, bf16, q8_0, q5_1, q5_0, q4_1 or q4_0";

bool ls_is_cache_type(const struct gg_tensor *tensor) {
    const enum ls_type type = ls_host_type(tensor);
#define IS_TYPE(name) type == LS_##name ||
    return (LS_CACHE_TYPES(IS_TYPE) false) && ls_has_rows_of(tensor, type);
}

static const char *take_sinks(const struct gg_tensor *sinks, int64_t heads, const float **data) {
    *data = sinks ? sinks->data : NULL;
    return !sinks || ls_is_f32_vector(sinks, heads) ? NULL : "the sinks are not one f32 for each head";
}

static const char *check_attention(const struct gg_tensor *node) {
    const struct gg_tensor *q = node->src[0];
    const struct gg_tensor *k = node->src[1];
    const struct gg_tensor *v = node->src[2];
    const struct gg_tensor *mask = node->src[3];
    const struct gg_tensor *list = node->src[5];
    const int64_t keys = list ? list->ne[0] : k->ne[1];
    if (!ls_has_rows_of(q, LS_F32) || ls_host_type(node) != LS_F32 || !ls_is_contiguous(node)) {
        return "the queries or the result are not contiguous f32 rows";
    }
    if (!ls_is_cache_type(k) || !ls_is_cache_type(v)) {
        return ls_not_a_cache_type;
    }
    if (k->ne[0] < 1 || k->ne[0] > LS_ATTENTION_MAX_K_SIZE || v->ne[0] > LS_ATTENTION_MAX_V_SIZE) {
        return "the head size is above 576 for keys or 512 for values";
    }
    if (k->ne[1] != v->ne[1] || k->ne[2] != v->ne[2] || k->ne[2] < 1) {
        return "keys and values differ in their cells or heads";
    }
    if (list && !(mask && ls_has_rows_of(list, LS_I32) && ls_has_shape(list, keys, q->ne[3], 1, 1) && k->ne[1] > 0 &&
                  k->ne[1] <= INT32_MAX && k->ne[3] == 1 && v->ne[3] == 1)) {
        return "the lists of cells are not one i32 row for each stream, over one cache and with a mask";
    }
    if (keys > LS_ATTENTION_MAX_KEYS || q->ne[1] * q->ne[2] * q->ne[3] > MAX_QUERY_ROWS) {
        return "there are more than 2^22 cells or 2^30 query rows";
    }
    if (mask && (!ls_has_rows_of(mask, LS_F16) || mask->ne[0] < keys || mask->ne[1] < q->ne[1])) {
        return "the mask is not f16, or does not cover every query and cell";
    }
    /* The parameter after this one bounds the visible cells of a row, which the mask gives anyway. */
    return gg_f32_sums_suffice(node->op_params[3]) ? NULL : "the precision is unknown";
}

/* The kernels see a cache for each stream, as long as its list. */
static void take_cell_lists(const struct gg_tensor *lists, struct ls_attention_args *args) {
    args->lists = (struct ls_cell_lists){
        .cells = lists->data, .pitch = (int64_t)(lists->nb[1] / sizeof(int32_t)), .cache_cells = args->k.ne[1]};
    args->k.ne[1] = args->v.ne[1] = lists->ne[0];
    args->k.ne[3] = args->v.ne[3] = lists->ne[1];
    args->k.nb[3] = args->v.nb[3] = 0;
}

const char *ls_plan_attention(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                              struct ls_launch *launch) {
    (void)op;
    const char *why = check_attention(node);
    if (why) {
        return why;
    }
    struct ls_attention_args *args = &launch->args.attention;
    const float scale = ls_float_param(node, 0);
    const float cap = ls_float_param(node, 2);
    launch->kernel = LS_KERNEL_attention;
    args->q = ls_view_of(node->src[0]);
    args->k = ls_view_of(node->src[1]);
    args->v = ls_view_of(node->src[2]);
    args->mask = ls_view_of(node->src[3]);
    args->dst = node->data;
    if (node->src[5]) {
        take_cell_lists(node->src[5], args);
    }
    args->score_scale = cap == 0.0F ? scale * LS_LOG2E : scale / cap;
    args->cap = cap * LS_LOG2E;
    args->max_bias = ls_float_param(node, 1);
    if (ls_rows(&args->q) && !ls_tile_online_attention(target, args, &launch->scratch)) {
        launch->scratch = ls_tile_attention(target, args);
    }
    launch->reserve = ls_attention_reserve(target, args);
    return take_sinks(node->src[4], args->q.ne[2], &args->sinks);
}

const char *ls_plan_softmax(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                            struct ls_launch *launch) {
    (void)target, (void)op;
    const struct gg_tensor *mask = node->src[1];
    if (!ls_has_rows_of(node->src[0], LS_F32) || !ls_has_rows_of(node, LS_F32) ||
        (mask && !ls_is_float(ls_host_type(mask)))) {
        return "the rows are not contiguous f32, or the mask is not of a float type";
    }
    if (node->ne[0] > LS_SOFTMAX_MAX_LENGTH) {
        return "a row is longer than 2^22";
    }
    struct ls_softmax_args *args = &launch->args.softmax;
    launch->kernel = LS_KERNEL_softmax;
    args->dst = ls_view_of(node);
    args->x = ls_view_of(node->src[0]);
    args->mask = ls_view_of(mask);
    args->scale = ls_float_param(node, 0);
    args->max_bias = ls_float_param(node, 1);
    return take_sinks(node->src[2], node->ne[2], &args->sinks);
}
