/* The recurrences over tokens. Each node's result is its outputs, followed by its new states.
 * Hosts have changed these ops' operands under the same name, so every shape is checked. */
#include "ops/planner.h"

static const char *const unknown_shape = "an operand has a shape that this release does not know";

static int64_t elements_of(const struct gg_tensor *tensor) {
    return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

static bool divides(int64_t part, int64_t whole) {
    return part == whole || (part > 0 && whole % part == 0);
}

/* From a tensor of elements, heads, tokens and sequences. */
static struct ls_series series_of(const struct gg_tensor *tensor, int64_t sequences) {
    return (struct ls_series){.data = tensor->data,
                              .head = (int64_t)tensor->nb[1],
                              .token = (int64_t)tensor->nb[2],
                              .sequence = (int64_t)tensor->nb[3],
                              .heads = tensor->ne[1],
                              .sharers = ls_max(sequences / ls_max(tensor->ne[3], 1), 1)};
}

static const char *check_types(const struct gg_tensor *node, int floats, const struct gg_tensor *state) {
    for (int i = 0; i < floats; i++) {
        if (!node->src[i] || !ls_has_rows_of(node->src[i], LS_F32)) {
            return "an operand is absent, or its rows are not contiguous f32";
        }
    }
    return ls_is_dense_f32(node) && ls_is_contiguous(state) ? NULL : "the state or the result is not contiguous f32";
}

/* How many states the result keeps. ggml 0.12 to 0.14 put the oldest first, and give the delta net's state as many
 * slots. Later hosts put the newest first, and count them in a parameter. */
struct snapshots {
    int64_t count;
    bool newest_first;
};

static struct snapshots counted_snapshots(const struct gg_tensor *node) {
    return (struct snapshots){ls_max(node->op_params[0], 1), true};
}

/* Lays out the state, whose sizes are set, and the result. */
static const char *finish(const struct gg_tensor *node, const struct gg_tensor *state, struct snapshots kept,
                          struct ls_launch *launch) {
    struct ls_recurrence_args *args = &launch->args.recurrence;
    struct ls_view *view = &args->state;
    const int64_t outputs = view->ne[1] * view->ne[2] * args->tokens * args->sequences;
    const int64_t size = view->ne[0] * view->ne[1] * view->ne[2];
    const int64_t slots = kept.newest_first ? 1 : kept.count;
    if (view->ne[0] < 1 || view->ne[0] > LS_STATE_MAX_LENGTH) {
        return "a row of the state is not within 1..256";
    }
    if (view->ne[1] * view->ne[2] > INT32_MAX || args->sequences > INT32_MAX) {
        return "there are 2^31 sequences, or as many rows in a state";
    }
    if (elements_of(node) != outputs + size * kept.count * args->sequences ||
        elements_of(state) != size * slots * view->ne[3]) {
        return unknown_shape;
    }
    const int64_t stride = size * args->sequences * (int64_t)sizeof(float);
    const int64_t oldest = outputs * (int64_t)sizeof(float) + (kept.newest_first ? (kept.count - 1) * stride : 0);
    launch->kernel = LS_KERNEL_recurrence;
    view->data = state->data;
    view->nb[0] = sizeof(float);
    view->nb[1] = view->nb[0] * view->ne[0];
    view->nb[2] = view->nb[1] * view->ne[1];
    view->nb[3] = view->nb[2] * view->ne[2] * slots;
    args->outputs = node->data;
    args->snapshots = (char *)((uintptr_t)node->data + (uintptr_t)oldest);
    args->snapshot_stride = kept.newest_first ? -stride : stride;
    args->snapshot_count = kept.count;
    return NULL;
}

static void set_state_shape(struct ls_recurrence_args *args, int64_t length, int64_t rows, int64_t groups,
                            int64_t states) {
    memcpy(args->state.ne, (const int64_t[]){length, rows, groups, states}, sizeof args->state.ne);
}

const char *ls_plan_delta_net(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                              struct ls_launch *launch) {
    (void)target, (void)op;
    enum { QUERY, KEY, VALUE, GATE, BETA, STATE, SOURCES };
    struct gg_tensor *const *src = node->src;
    const char *why = check_types(node, SOURCES, src[STATE]);
    if (why) {
        return why;
    }
    struct ls_recurrence_args *args = &launch->args.recurrence;
    const int64_t size = src[VALUE]->ne[0];
    const int64_t heads = src[VALUE]->ne[1];
    const int64_t tokens = args->tokens = src[VALUE]->ne[2];
    const int64_t sequences = args->sequences = src[VALUE]->ne[3];
    const bool fine = src[GATE]->ne[0] != 1;
    const bool is_square = ls_has_shape(src[STATE], size, size, heads, sequences);
    const struct snapshots kept = is_square ? counted_snapshots(node) : (struct snapshots){src[STATE]->ne[1], false};
    bool fits = ls_has_shape(src[GATE], fine ? size : 1, heads, tokens, sequences) &&
                ls_has_shape(src[BETA], 1, heads, tokens, sequences) &&
                (is_square ||
                 (node->op_params[0] <= 1 && ls_has_shape(src[STATE], size * size * heads, kept.count, sequences, 1)));
    for (int i = QUERY; i <= KEY; i++) {
        const int64_t *ne = src[i]->ne;
        fits &= ne[0] == size && divides(ne[1], heads) && ne[2] == tokens && divides(ne[3], sequences);
        args->vectors[i == KEY ? LS_KEY : LS_QUERY] = series_of(src[i], sequences);
    }
    args->recurrence = fine ? LS_FINE_DELTA : LS_DELTA;
    args->gate = args->vectors[LS_DECAY] = series_of(src[GATE], sequences);
    args->values = series_of(src[VALUE], sequences);
    args->rate = series_of(src[BETA], sequences);
    args->head_rows = size;
    args->scale = 1.0F / sqrtf((float)size);
    set_state_shape(args, size, size, heads, sequences);
    return fits ? finish(node, src[STATE], kept, launch) : unknown_shape;
}

const char *ls_plan_scan(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target, (void)op;
    enum { STATE, X, DT, A, B, C, IDS };
    struct gg_tensor *const *src = node->src;
    const char *why = check_types(node, IDS, src[STATE]);
    if (why) {
        return why;
    }
    if (!src[IDS] || !ls_has_rows_of(src[IDS], LS_I32)) {
        return "the state indices are not contiguous i32";
    }
    struct ls_recurrence_args *args = &launch->args.recurrence;
    const int64_t length = src[STATE]->ne[0];
    const int64_t size = args->head_rows = src[X]->ne[0];
    const int64_t heads = src[X]->ne[1];
    const int64_t tokens = args->tokens = src[X]->ne[2];
    const int64_t sequences = args->sequences = src[X]->ne[3];
    const int64_t groups = src[B]->ne[1];
    const bool fine = src[A]->ne[0] != 1;
    const int64_t head_bytes = size * (int64_t)sizeof(float);
    if (groups < 1 || !divides(groups, heads) || !ls_has_shape(src[STATE], length, size, heads, src[STATE]->ne[3]) ||
        !ls_has_shape(src[DT], heads, tokens, sequences, 1) || !ls_has_shape(src[A], fine ? length : 1, heads, 1, 1) ||
        !ls_has_shape(src[B], length, groups, tokens, sequences) || !ls_same_shape(src[B], src[C]) ||
        !ls_has_shape(src[IDS], sequences, 1, 1, 1) || (heads > 1 && (int64_t)src[X]->nb[1] != head_bytes)) {
        return unknown_shape;
    }
    args->recurrence = fine ? LS_FINE_SCAN : LS_SCAN;
    args->vectors[LS_KEY] = series_of(src[B], sequences);
    args->vectors[LS_QUERY] = series_of(src[C], sequences);
    args->values = series_of(src[X], sequences);
    args->values.head = heads / groups * head_bytes;
    args->rate = (struct ls_series){.data = src[DT]->data,
                                    .head = sizeof(float),
                                    .token = (int64_t)src[DT]->nb[1],
                                    .sequence = (int64_t)src[DT]->nb[2]};
    args->gate = (struct ls_series){.data = src[A]->data, .head = (int64_t)src[A]->nb[1]};
    args->indices = src[IDS]->data;
    args->scale = 1.0F;
    set_state_shape(args, length, heads / groups * size, groups, src[STATE]->ne[3]);
    return finish(node, src[STATE], counted_snapshots(node), launch);
}

const char *ls_plan_rwkv(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target;
    /* The source that holds the values, then each vector: key, query, decay, bonus, probe. */
    static const int sources[][1 + LS_STATE_VECTORS] = {
        [LS_LINEAR] = {1, 0, 2, 3}, [LS_RWKV6] = {1, 0, 2, 4, 3}, [LS_RWKV7] = {3, 2, 0, 1, 5, 4}};
    const int count = __builtin_popcount(op->sources);
    const struct gg_tensor *state = node->src[count - 1];
    const char *why = check_types(node, count, state);
    if (why) {
        return why;
    }
    struct ls_recurrence_args *args = &launch->args.recurrence;
    const int64_t *ne = node->src[0]->ne; /* the sequences' tokens lie end to end */
    args->recurrence = op->variant;
    args->sequences = state->ne[1];
    args->tokens = ne[2] / ls_max(args->sequences, 1);
    bool fits = args->tokens * args->sequences == ne[2];
    for (int i = 0; i < count - 1; i++) {
        const struct gg_tensor *source = node->src[sources[op->variant][i]];
        struct ls_series *series = i ? &args->vectors[i - 1] : &args->values;
        *series = series_of(source, 1);
        series->sequence = series->token * args->tokens;
        if (op->variant == LS_RWKV6 && i - 1 == LS_BONUS) {
            /* To place this weight, llama.cpp asks about a node of some other size. So its heads repeat. */
            *series = (struct ls_series){.data = source->data,
                                         .head = ne[0] * (int64_t)sizeof(float),
                                         .heads = ls_min(elements_of(source) / ls_max(ne[0], 1), INT32_MAX),
                                         .sharers = 1};
            fits &= ls_is_contiguous(source) && series->heads > 0;
        } else {
            fits &= ls_has_shape(source, ne[0], ne[1], ne[2], 1);
        }
    }
    args->head_rows = ne[0];
    args->scale = op->variant == LS_LINEAR ? ls_float_param(node, 0) : 1.0F;
    set_state_shape(args, ne[0], ne[0], ne[1], args->sequences);
    why = fits ? finish(node, state, (struct snapshots){1, false}, launch) : unknown_shape;
    if (op->variant != LS_RWKV7) { /* the others keep a row's elements a row apart */
        args->state.nb[0] = args->state.nb[1];
        args->state.nb[1] = sizeof(float);
    }
    return why;
}
