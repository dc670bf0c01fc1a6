/* Fusion of a gated delta net with all that lies between its projections:
 *
 *   gather window -> concat with x -> convolve -> silu -> norm, [scale] of queries and of keys -> | delta | -> norm,
 *                     +-> save windows            alpha -> add, softplus, multiply             -> |  net  |    gain,
 *   gather state  ->                              beta -> sigmoid                              -> |       |    times
 *                                                                                   save states <-+            silu(z)
 *
 * The host puts the projections among these nodes, so they are moved out of the way before allocation. */
#include "ops/fusion/fusion.h"

enum role {
    DELTA,
    QUERY_SCALE,
    QUERY_NORM,
    KEY_SCALE,
    KEY_NORM,
    CONVOLVED,
    CONVOLUTION,
    JOINED,
    WINDOW_GATHER,
    GATE,
    SOFTPLUS,
    BIASED,
    RATE,
    STATE_GATHER,
    RAMP, /* with the next two, the slots of several windows */
    RAMP_SCALE,
    SLOTS,
    NORM,
    GAINED,
    Z_GATE,
    RESULT, /* from here on, the nodes' results are written */
    WINDOW_SAVE,
    STATE_SAVE,
    ROLES
};

struct mixer {
    const struct gg_tensor *nodes[ROLES]; /* some may be absent */
    int count, first, last;               /* how many there are, and their places in the graph */
    int z_operand;                        /* which of the result's two factors is the gate */
};

enum { MOST_TOKENS = 1 << 24, MOST_HEADS = 1 << 12 }; /* so that the kernels' offsets fit an int */

/* The node that computes an operand of `node`, if it is this op. */
static const struct gg_tensor *source_of(const struct gg_tensor *node, int operand, const char *op) {
    const struct gg_tensor *source = node && node->src[operand] ? ls_owner_of(node->src[operand]) : NULL;
    return source && ls_is_op(source, op) ? source : NULL;
}

/* The first node of this op that reads `node`, or a view of it, as one of its first two operands. */
static const struct gg_tensor *reader_of(const struct gg_graph *graph, int near, const struct gg_tensor *node,
                                         const char *op) {
    const int place = ls_place_of(graph, node, near);
    for (int at = place + 1; place >= 0 && at < graph->n_nodes && at <= near + LS_FUSION_REACH; at++) {
        const struct gg_tensor *reader = graph->nodes[at];
        for (int i = 0; i < 2; i++) {
            if (reader->src[i] && ls_owner_of(reader->src[i]) == node && ls_is_op(reader, op)) {
                return reader;
            }
        }
    }
    return NULL;
}

/* Follows the graph's edges from the delta net at `at`. It looks at no shape and no address. */
static bool find_mixer(const struct gg_graph *graph, int at, struct mixer *mixer) {
    const struct gg_tensor **nodes = mixer->nodes;
    const struct gg_tensor *delta = nodes[DELTA] = graph->nodes[at];
    for (int i = 0; i < 2; i++) {
        const struct gg_tensor *scale = nodes[i ? KEY_SCALE : QUERY_SCALE] = source_of(delta, i, "SCALE");
        nodes[i ? KEY_NORM : QUERY_NORM] = scale ? source_of(scale, 0, "RMS_NORM") : source_of(delta, i, "L2_NORM");
    }
    nodes[CONVOLVED] = source_of(delta, 2, "SILU");
    nodes[CONVOLUTION] = source_of(nodes[CONVOLVED], 0, "SSM_CONV");
    nodes[JOINED] = source_of(nodes[CONVOLUTION], 0, "CONCAT");
    nodes[WINDOW_GATHER] = source_of(nodes[JOINED], 0, "GET_ROWS");
    nodes[GATE] = source_of(delta, 3, "MUL");
    nodes[SOFTPLUS] = source_of(nodes[GATE], 0, "SOFTPLUS");
    nodes[BIASED] = source_of(nodes[SOFTPLUS], 0, "ADD");
    nodes[RATE] = source_of(delta, 4, "SIGMOID");
    nodes[STATE_GATHER] = source_of(delta, 5, "GET_ROWS");
    nodes[NORM] = reader_of(graph, at, delta, "RMS_NORM");
    nodes[GAINED] = reader_of(graph, at, nodes[NORM], "MUL");
    nodes[RESULT] = reader_of(graph, at, nodes[GAINED], "MUL");
    mixer->z_operand = !source_of(nodes[RESULT], 0, "SILU");
    nodes[Z_GATE] = source_of(nodes[RESULT], mixer->z_operand, "SILU");
    nodes[STATE_SAVE] = reader_of(graph, at, delta, "CPY");
    const struct gg_tensor *copy = reader_of(graph, at, nodes[JOINED], "CPY");
    nodes[WINDOW_SAVE] = copy ? copy : reader_of(graph, at, nodes[JOINED], "SET_ROWS");
    nodes[SLOTS] = copy ? NULL : source_of(nodes[WINDOW_SAVE], 1, "CPY");
    nodes[RAMP_SCALE] = source_of(nodes[SLOTS], 0, "SCALE");
    nodes[RAMP] = source_of(nodes[RAMP_SCALE], 0, "ARANGE");
    mixer->count = 0;
    mixer->first = mixer->last = at;
    for (int role = 0; role < ROLES; role++) {
        if (!nodes[role] && (role == QUERY_SCALE || role == KEY_SCALE || (copy && role >= RAMP && role <= SLOTS))) {
            continue;
        }
        const int place = ls_place_of(graph, nodes[role], at);
        mixer->count++;
        if (place < 0) {
            return false;
        }
        mixer->first = (int)ls_min(mixer->first, place);
        mixer->last = (int)ls_max(mixer->last, place);
    }
    return true;
}

static bool has_role(const struct mixer *mixer, const struct gg_tensor *node, enum role end) {
    bool found = false;
    for (enum role role = 0; role < end; role++) {
        found |= mixer->nodes[role] == node;
    }
    return found;
}

/* The allocator puts a product in the place of its first factor. With the gate first, the result replaces z, and so
 * lies over nothing that another head still has to read. */
static void put_gate_first(struct gg_tensor *result, int z_operand) {
    struct gg_tensor *gate = result->src[z_operand];
    if (!result->view_src && ls_same_shape(gate, result) && gate->type == result->type) {
        result->src[z_operand] = result->src[0];
        result->src[0] = gate;
    }
}

/* The projections then follow one another, the two large ones first, since those often share a type. */
void ls_arrange_delta_mixer(struct gg_graph *graph, int at) {
    struct mixer mixer;
    if (!find_mixer(graph, at, &mixer)) {
        return;
    }
    put_gate_first(graph->nodes[ls_place_of(graph, mixer.nodes[RESULT], at)], mixer.z_operand);
    for (int from = mixer.first; from < mixer.last; from++) {
        mixer.first += !has_role(&mixer, graph->nodes[from], ROLES) && ls_hoist(graph, from, mixer.first);
    }
    static const enum role readers[] = {Z_GATE, BIASED, RATE};
    const struct gg_tensor *x = ls_owner_of(mixer.nodes[JOINED]->src[1]);
    const int normed = ls_place_of(graph, x->src[1], at);
    if (normed >= 0 && ls_place_of(graph, x, at) > normed) { /* a new sequence clears its window between the two */
        ls_hoist(graph, ls_place_of(graph, x, at), normed + 1);
    }
    int place = ls_place_of(graph, x, at) + 1;
    for (size_t i = 0; place > 0 && i < sizeof readers / sizeof readers[0]; i++) {
        const int from = ls_place_of(graph, ls_owner_of(mixer.nodes[readers[i]]->src[0]), at);
        place += from >= place && ls_hoist(graph, from, place);
    }
}

/* Whether the mixer's nodes are all that works in their part of the graph, and nothing else reads what is not written. */
static bool is_closed(const struct gg_graph *graph, const struct mixer *mixer) {
    for (int at = mixer->first; at <= mixer->last; at++) {
        const struct gg_tensor *node = graph->nodes[at];
        if (ls_does_work(node) != has_role(mixer, node, ROLES) || (node->view_src && has_role(mixer, node, RESULT))) {
            return false;
        }
        if (!has_role(mixer, ls_owner_of(node), RESULT)) {
            continue;
        }
        int readers = 0;
        for (int later = at; later <= mixer->last; later++) { /* a cast is its own second operand */
            for (int i = 0; i < GG_MAX_SOURCES; i++) {
                readers += graph->nodes[later]->src[i] == node;
            }
        }
        if ((node->flags & GG_FLAG_OUTPUT) || ls_host_use_count(graph, node) != readers) {
            return false;
        }
    }
    return true;
}

static int64_t floats_of(const struct gg_tensor *tensor) {
    return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

static bool is_dense(const struct gg_tensor *tensor, int64_t floats) {
    return ls_is_dense_f32(tensor) && floats_of(tensor) == floats;
}

/* Whether the operand is these floats of the node's result. The offset and the strides count floats. */
static bool is_view(const struct gg_tensor *operand, const struct gg_tensor *node, int64_t offset, const int64_t ne[4],
                    const int64_t strides[4]) {
    bool fits = ls_owner_of(operand) == node && ls_is_dense_f32(node) && ls_is_f32(operand) &&
                (const char *)operand->data - (const char *)node->data == offset * (int64_t)sizeof(float);
    for (int d = 0; d < 4; d++) {
        fits &= operand->ne[d] == ne[d] && (ne[d] == 1 || operand->nb[d] == (size_t)strides[d] * sizeof(float));
    }
    return fits;
}

/* Whether the operand is all of the node's result, in any shape. */
static bool is_all_of(const struct gg_tensor *operand, const struct gg_tensor *node) {
    return ls_owner_of(operand) == node && operand->data == node->data && ls_is_dense_f32(node) &&
           is_dense(operand, floats_of(node));
}

static bool take_convolution(const struct mixer *mixer, struct ls_delta_mixer_args *args) {
    const struct gg_tensor *const *nodes = mixer->nodes;
    const struct gg_tensor *joined = nodes[JOINED];
    const struct gg_tensor *x = joined->src[1];
    const struct gg_tensor *taps = nodes[CONVOLUTION]->src[1];
    const int64_t channels = ls_mixer_channels(args);
    const int64_t tokens = args->tokens;
    args->x = x->data;
    args->taps = taps->data;
    return joined->op_params[0] == 0 && is_all_of(joined->src[0], nodes[WINDOW_GATHER]) &&
           ls_has_shape(joined->src[0], LS_MIXER_WINDOW, channels, args->sequences, 1) &&
           is_view(x, ls_owner_of(x), (int64_t)(x->view_offs / sizeof(float)),
                   (int64_t[]){tokens, channels, args->sequences, 1}, (int64_t[]){channels, 1, tokens * channels, 0}) &&
           nodes[CONVOLUTION]->src[0] == joined && ls_is_dense_f32(joined) &&
           ls_has_shape(taps, LS_MIXER_TAPS, channels, 1, 1) && ls_is_dense_f32(taps) &&
           is_all_of(nodes[CONVOLVED]->src[0], nodes[CONVOLUTION]);
}

static bool take_heads(const struct mixer *mixer, struct ls_delta_mixer_args *args) {
    const struct gg_tensor *const *nodes = mixer->nodes;
    const int64_t channels = ls_mixer_channels(args);
    const int64_t keys = (int64_t)args->key_heads * LS_MIXER_HEAD;
    const int64_t strides[] = {1, LS_MIXER_HEAD, channels, channels * args->tokens};
    const int64_t key_shape[] = {LS_MIXER_HEAD, args->key_heads, args->tokens, args->sequences};
    const struct gg_tensor *key_scale = nodes[KEY_SCALE];
    args->is_unit_length = !key_scale;
    args->key_eps = ls_float_param(nodes[KEY_NORM], 0);
    args->key_scale = key_scale ? ls_float_param(key_scale, 0) : 1.0F;
    args->key_bias = key_scale ? ls_float_param(key_scale, 1) : -0.0F;
    bool fits = is_view(nodes[DELTA]->src[2], nodes[CONVOLVED], 2 * keys, nodes[DELTA]->src[2]->ne, strides);
    for (int i = 0; i < 2 && fits; i++) {
        const struct gg_tensor *norm = nodes[i ? KEY_NORM : QUERY_NORM];
        const struct gg_tensor *scale = nodes[i ? KEY_SCALE : QUERY_SCALE];
        fits = is_view(norm->src[0], nodes[CONVOLVED], i * keys, key_shape, strides) &&
               nodes[DELTA]->src[i] == (scale ? scale : norm) && norm->op_params[0] == nodes[KEY_NORM]->op_params[0] &&
               (scale && key_scale ? scale->src[0] == norm &&
                                         memcmp(scale->op_params, key_scale->op_params, sizeof scale->op_params) == 0
                                   : scale == key_scale);
    }
    return fits;
}

static bool take_gates(const struct mixer *mixer, struct ls_delta_mixer_args *args) {
    const struct gg_tensor *const *nodes = mixer->nodes;
    const int64_t count = (int64_t)args->heads * args->tokens * args->sequences;
    args->alpha = nodes[BIASED]->src[0]->data;
    args->alpha_bias = nodes[BIASED]->src[1]->data;
    args->alpha_factor = nodes[GATE]->src[1]->data;
    args->beta = nodes[RATE]->src[0]->data;
    return is_dense(nodes[BIASED]->src[0], count) && ls_is_f32_vector(nodes[BIASED]->src[1], args->heads) &&
           is_all_of(nodes[SOFTPLUS]->src[0], nodes[BIASED]) && is_all_of(nodes[GATE]->src[0], nodes[SOFTPLUS]) &&
           ls_is_f32_vector(nodes[GATE]->src[1], args->heads) && is_all_of(nodes[DELTA]->src[3], nodes[GATE]) &&
           is_dense(nodes[RATE]->src[0], count) && is_all_of(nodes[DELTA]->src[4], nodes[RATE]);
}

static bool take_gated_norm(const struct mixer *mixer, struct ls_delta_mixer_args *args) {
    const struct gg_tensor *const *nodes = mixer->nodes;
    const struct gg_tensor *outputs = nodes[NORM]->src[0];
    const int64_t count = floats_of(nodes[DELTA]->src[2]);
    args->eps = ls_float_param(nodes[NORM], 0);
    args->gain = nodes[GAINED]->src[1]->data;
    args->z = nodes[Z_GATE]->src[0]->data;
    args->dst = nodes[RESULT]->data;
    return outputs->data == nodes[DELTA]->data && outputs->ne[0] == LS_MIXER_HEAD && is_dense(outputs, count) &&
           is_all_of(nodes[GAINED]->src[0], nodes[NORM]) && ls_is_f32_vector(nodes[GAINED]->src[1], LS_MIXER_HEAD) &&
           is_all_of(nodes[RESULT]->src[!mixer->z_operand], nodes[GAINED]) &&
           is_all_of(nodes[RESULT]->src[mixer->z_operand], nodes[Z_GATE]) && is_dense(nodes[Z_GATE]->src[0], count) &&
           is_dense(nodes[RESULT], count);
}

/* Completes a cache whose snapshots and bytes are set. */
static bool take_cache(const struct ls_window *window, const struct gg_tensor *gather, const struct gg_tensor *save,
                       const struct ls_delta_mixer_args *args, struct ls_state_cache *cache) {
    const struct gg_tensor *rows = gather->src[0];
    const struct gg_tensor *indices = gather->src[1];
    cache->rows = rows->data;
    cache->row_count = rows->ne[1];
    cache->indices = indices->data;
    cache->saved = save->data;
    return ls_is_dense_f32(rows) && ls_has_shape(rows, cache->row_bytes / (int64_t)sizeof(float), rows->ne[1], 1, 1) &&
           ls_has_rows_of(indices, LS_I32) && ls_has_shape(indices, args->sequences, 1, 1, 1) &&
           ls_is_constant(window, indices) && ls_is_f32(save) && ls_owner_of(save) == ls_owner_of(rows) &&
           (cache->saved - cache->rows) % cache->row_bytes == 0 && cache->snapshots <= args->tokens &&
           (cache->snapshots == 1 ||
            (cache->slot_bytes % cache->row_bytes == 0 && cache->slot_bytes >= args->sequences * cache->row_bytes));
}

/* Whether the scatter sends each of `count` windows, the oldest first, to the slot whose number is its age. */
static bool counts_down(const struct mixer *mixer, int64_t count) {
    const struct gg_tensor *ramp = mixer->nodes[RAMP];
    const struct gg_tensor *scale = mixer->nodes[RAMP_SCALE];
    const struct gg_tensor *cast = mixer->nodes[SLOTS];
    const struct gg_tensor *slots = mixer->nodes[WINDOW_SAVE]->src[1];
    bool fits = scale->src[0] == ramp && cast->src[0] == scale && ls_is_dense_f32(scale) && ls_is_contiguous(cast) &&
                ls_has_rows_of(cast, LS_I32) && ls_has_rows_of(slots, LS_I32) && ls_has_shape(slots, count, 1, 1, 1) &&
                count <= mixer->nodes[WINDOW_SAVE]->ne[1];
    for (int64_t i = 0; i < count && fits; i++) {
        const int64_t at = (int64_t)(slots->view_offs / sizeof(int32_t)) + i;
        const float step = fmaf(ls_float_param(ramp, 2), (float)at, ls_float_param(ramp, 0));
        fits = fmaf(step, ls_float_param(scale, 0), ls_float_param(scale, 1)) == (float)(count - 1 - i);
    }
    return fits;
}

/* The host copies the last window, or scatters the last few. */
static bool take_windows(const struct ls_window *window, const struct mixer *mixer, struct ls_delta_mixer_args *args) {
    const struct gg_tensor *save = mixer->nodes[WINDOW_SAVE];
    const int64_t channels = ls_mixer_channels(args);
    const int64_t length = LS_MIXER_WINDOW + args->tokens;
    const int64_t floats = LS_MIXER_WINDOW * channels;
    const bool scatters = ls_is_op(save, "SET_ROWS");
    const int64_t count = scatters ? ls_min(save->src[0]->ne[1], MOST_TOKENS) : 1;
    args->windows.row_bytes = floats * (int64_t)sizeof(float);
    args->windows.slot_bytes = scatters ? (int64_t)save->nb[1] : 0;
    args->windows.snapshots = (int)count;
    const bool fits =
        scatters ? is_view(save->src[0], mixer->nodes[JOINED], args->tokens - (count - 1),
                           (int64_t[]){LS_MIXER_WINDOW, count, channels, args->sequences},
                           (int64_t[]){1, 1, length, length * channels}) &&
                       is_view(save, ls_owner_of(save), (int64_t)(save->view_offs / sizeof(float)), save->ne,
                               (int64_t[]){1, (int64_t)(save->nb[1] / sizeof(float)), LS_MIXER_WINDOW, floats}) &&
                       counts_down(mixer, count)
                 : is_view(save->src[0], mixer->nodes[JOINED], args->tokens,
                           (int64_t[]){LS_MIXER_WINDOW, channels, args->sequences, 1},
                           (int64_t[]){1, length, length * channels, 0}) &&
                       ls_is_contiguous(save);
    return fits && take_cache(window, mixer->nodes[WINDOW_GATHER], save, args, &args->windows);
}

/* The host copies the newest state, or the newest few with the newest first. */
static bool take_states(const struct ls_window *window, const struct mixer *mixer,
                        const struct ls_recurrence_args *alone, struct ls_delta_mixer_args *args) {
    const struct gg_tensor *save = mixer->nodes[STATE_SAVE];
    const int64_t floats = (int64_t)args->heads * LS_MIXER_HEAD * LS_MIXER_HEAD;
    const int64_t count = floats_of(save) / (floats * args->sequences);
    args->states.row_bytes = floats * (int64_t)sizeof(float);
    args->states.slot_bytes = count > 1 ? (int64_t)save->nb[2] : 0;
    args->states.snapshots = (int)ls_min(count, INT32_MAX);
    const bool is_in_slots = count == 1
                                 ? ls_is_contiguous(save)
                                 : count > 1 && alone->snapshot_stride < 0 &&
                                       is_view(save, ls_owner_of(save), (int64_t)(save->view_offs / sizeof(float)),
                                               (int64_t[]){floats, args->sequences, count, 1},
                                               (int64_t[]){1, floats, (int64_t)(save->nb[2] / sizeof(float)), 0});
    return is_in_slots && is_dense(save->src[0], count * floats * args->sequences) &&
           save->src[0]->data == alone->snapshots + (alone->snapshot_count - 1) * alone->snapshot_stride &&
           is_all_of(mixer->nodes[DELTA]->src[5], mixer->nodes[STATE_GATHER]) &&
           take_cache(window, mixer->nodes[STATE_GATHER], save, args, &args->states);
}

/* The first of several kernels reads the operands of the convolution and the gates, so those may lie under the result.
 * So may z, element for element. */
static bool is_free_of_hazards(const struct mixer *mixer, struct ls_delta_mixer_args *args) {
    enum { READ_LATE = 3 };
    const struct gg_tensor *const *nodes = mixer->nodes;
    const struct gg_tensor *windows = ls_owner_of(nodes[WINDOW_SAVE]);
    const struct gg_tensor *states = ls_owner_of(nodes[STATE_SAVE]);
    const struct gg_tensor *operands[] = {
        nodes[Z_GATE]->src[0], nodes[GAINED]->src[1],      nodes[STATE_GATHER]->src[1], nodes[WINDOW_GATHER]->src[1],
        nodes[JOINED]->src[1], nodes[CONVOLUTION]->src[1], nodes[BIASED]->src[0],       nodes[BIASED]->src[1],
        nodes[GATE]->src[1],   nodes[RATE]->src[0]};
    /* The allocator may place a cache only if the graph computes it, and then its memory has other uses. */
    bool is_free = ls_is_op(windows, "NONE") && ls_is_op(states, "NONE") && !ls_overlap(windows, states) &&
                   !ls_overlap(nodes[RESULT], windows) && !ls_overlap(nodes[RESULT], states);
    for (size_t i = 0; i < sizeof operands / sizeof operands[0] && is_free; i++) {
        const bool is_overwritten = ls_overlap(operands[i], nodes[RESULT]) && (i > 0 || args->z != args->dst);
        args->overwrites_operands |= is_overwritten;
        is_free = !has_role(mixer, ls_owner_of(operands[i]), ROLES) && !ls_overlap(operands[i], windows) &&
                  !ls_overlap(operands[i], states) && (i >= READ_LATE || !is_overwritten);
    }
    return is_free;
}

static bool is_aligned(const struct ls_delta_mixer_args *args) {
    return ((uintptr_t)args->taps | (uintptr_t)args->gain | (uintptr_t)args->z | (uintptr_t)args->dst |
            (uintptr_t)args->windows.rows | (uintptr_t)args->states.rows) %
               LS_VEC16 ==
           0;
}

/* Sets the sizes and the places in scratch. Returns the bytes of scratch, or 0 for a delta net that no mixer has. */
static int64_t lay_out(const struct ls_recurrence_args *alone, struct ls_delta_mixer_args *args) {
    if (alone->recurrence != LS_DELTA || alone->state.ne[0] != LS_MIXER_HEAD || alone->state.ne[2] > MOST_HEADS ||
        alone->tokens * alone->sequences > MOST_TOKENS) {
        return 0;
    }
    args->key_heads = (int)alone->vectors[LS_KEY].heads;
    args->heads = (int)alone->state.ne[2];
    args->tokens = (int)alone->tokens;
    args->sequences = (int)alone->sequences;
    args->scale = alone->scale;
    const int64_t aside = (alone->sequences > 1 ? alone->sequences : 0) * (int64_t)sizeof(float);
    args->windows.aside_at = alone->tokens * alone->sequences *
                             (ls_mixer_token_floats(args) + args->heads * LS_MIXER_HEAD) * (int64_t)sizeof(float);
    args->states.aside_at = args->windows.aside_at + aside * LS_MIXER_WINDOW * ls_mixer_channels(args);
    return args->states.aside_at + aside * args->heads * LS_MIXER_HEAD * LS_MIXER_HEAD;
}

int64_t ls_delta_mixer_scratch(const struct ls_recurrence_args *alone) {
    struct ls_delta_mixer_args args = {0};
    return lay_out(alone, &args);
}

int ls_fuse_delta_mixer(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_copy && launch->kernel != LS_KERNEL_binary) {
        return 0;
    }
    int delta = 0;
    while (delta < ls_min(window->count, ROLES) - 1 && window->launches[delta].kernel != LS_KERNEL_recurrence) {
        delta++;
    }
    const struct ls_recurrence_args *alone = &window->launches[delta].args.recurrence;
    struct ls_delta_mixer_args *args = &launch->args.delta_mixer;
    const struct gg_graph *graph = window->graph;
    struct mixer mixer;
    memset(&launch->args, 0, sizeof launch->args);
    if (window->launches[delta].kernel != LS_KERNEL_recurrence || !(launch->scratch = lay_out(alone, args)) ||
        !find_mixer(graph, window->places[delta], &mixer) || mixer.first != window->places[0] ||
        !is_closed(graph, &mixer) || !take_convolution(&mixer, args) || !take_heads(&mixer, args) ||
        !take_gates(&mixer, args) || !take_gated_norm(&mixer, args) || !take_windows(window, &mixer, args) ||
        !take_states(window, &mixer, alone, args) || !is_aligned(args) || !is_free_of_hazards(&mixer, args)) {
        return 0;
    }
    launch->kernel = LS_KERNEL_delta_mixer;
    return mixer.count;
}
