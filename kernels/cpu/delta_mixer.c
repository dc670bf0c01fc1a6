/* delta_mixer: prepares the delta net's operands in scratch, runs the recurrence on the cache, and normalises its outputs. */
#include "kernels/cpu/rows.h"

enum { GRAIN_HEADS = 16 };

static float squares_of(bool is_unit_length, const float *head) {
    float shares[LS_MIXER_SHARES];
    for (int share = 0; share < LS_MIXER_SHARES; share++) {
        shares[share] = ls_mixer_squares(is_unit_length, head, share);
    }
    return ls_sum_in_pairs(shares, LS_MIXER_SHARES);
}

static void normalise_key(const struct ls_delta_mixer_args *args, float *head) {
    const float factor = ls_mixer_key_factor(args, squares_of(args->is_unit_length, head));
    for (int i = 0; i < LS_MIXER_HEAD; i++) {
        head[i] = ls_mixer_key(args, head[i], factor);
    }
}

/* All tokens of one head's channels. Returns false for an index out of range. */
static bool prepare_head(const struct ls_delta_mixer_args *args, char *scratch, int sequence, int head) {
    const int64_t channels = ls_mixer_channels(args);
    const int64_t first = (int64_t)head * LS_MIXER_HEAD;
    const int64_t start = (int64_t)sequence * args->tokens;
    const float *window = ls_starting_row(&args->windows, args->sequences, sequence, scratch);
    const float *x = args->x + start * channels + first;
    float recent[LS_MIXER_TAPS][LS_MIXER_HEAD];
    float taps[LS_MIXER_TAPS][LS_MIXER_HEAD];
    for (int i = 0; i < LS_MIXER_HEAD; i++) {
        float before[LS_MIXER_WINDOW];
        for (int age = 0; age < LS_MIXER_WINDOW; age++) {
            recent[age][i] = before[age] = window ? window[(first + i) * LS_MIXER_WINDOW + age] : ls_nan();
        }
        for (int tap = 0; tap < LS_MIXER_TAPS; tap++) {
            taps[tap][i] = args->taps[(first + i) * LS_MIXER_TAPS + tap];
        }
        ls_save_windows(args, sequence, (int)first + i, before, x + i);
    }
    for (int64_t token = start; token < start + args->tokens; token++, x += channels) {
        float *operands = (float *)scratch + token * ls_mixer_token_floats(args);
        memcpy(recent[LS_MIXER_WINDOW], x, sizeof recent[0]);
        for (int i = 0; i < LS_MIXER_HEAD; i++) {
            operands[first + i] = ls_mixer_convolve((float[]){recent[0][i], recent[1][i], recent[2][i], recent[3][i]},
                                                    (float[]){taps[0][i], taps[1][i], taps[2][i], taps[3][i]});
        }
        memmove(recent[0], recent[1], LS_MIXER_WINDOW * sizeof recent[0]);
        const int64_t own = head - 2 * args->key_heads;
        if (own < 0) {
            normalise_key(args, operands + first);
            continue;
        }
        float *gates = operands + channels + own * LS_MIXER_GATE_FLOATS;
        gates[0] =
            ls_mixer_gate(args->alpha[token * args->heads + own], args->alpha_bias[own], args->alpha_factor[own]);
        gates[1] = ls_sigmoid(args->beta[token * args->heads + own]);
    }
    return window != NULL;
}

static int prepare_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_delta_mixer_args *args = opaque;
    const int heads = ls_mixer_channels(args) / LS_MIXER_HEAD;
    for (int64_t item = first; item < end; item++) {
        if (!prepare_head(args, how->scratch, (int)(item / heads), (int)(item % heads))) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

static struct ls_series series_at(const struct ls_delta_mixer_args *args, const float *first, int heads, int pitch) {
    return (struct ls_series){.data = (const char *)first,
                              .head = pitch * (int64_t)sizeof(float),
                              .token = ls_mixer_token_floats(args) * (int64_t)sizeof(float),
                              .heads = (uint32_t)heads,
                              .sharers = 1};
}

static int walk_sequence(const struct ls_delta_mixer_args *args, const struct ls_launch_config *how, int sequence) {
    const struct ls_state_cache *states = &args->states;
    const int64_t start = (int64_t)sequence * args->tokens;
    const int64_t keys = (int64_t)args->key_heads * LS_MIXER_HEAD;
    const int64_t row = LS_MIXER_HEAD * sizeof(float);
    const float *operands = (const float *)how->scratch + start * ls_mixer_token_floats(args);
    const float *gates = operands + ls_mixer_channels(args);
    const float *state = ls_starting_row(states, args->sequences, sequence, how->scratch);
    const struct ls_recurrence_args recurrence = {
        /* Among no states, every index is out of range. */
        .state = {.data = state ? (char *)state : (char *)states->rows,
                  .ne = {LS_MIXER_HEAD, LS_MIXER_HEAD, args->heads, state != NULL},
                  .nb = {sizeof(float), row, row * LS_MIXER_HEAD, states->row_bytes}},
        .vectors = {[LS_QUERY] = series_at(args, operands, args->key_heads, LS_MIXER_HEAD),
                    [LS_KEY] = series_at(args, operands + keys, args->key_heads, LS_MIXER_HEAD)},
        .values = series_at(args, operands + 2 * keys, args->heads, LS_MIXER_HEAD),
        .gate = series_at(args, gates, args->heads, LS_MIXER_GATE_FLOATS),
        .rate = series_at(args, gates + 1, args->heads, LS_MIXER_GATE_FLOATS),
        .outputs = ls_mixer_outputs(args, how->scratch) + start * args->heads * LS_MIXER_HEAD,
        .snapshots = ls_saved_row(states, sequence, states->snapshots - 1),
        .snapshot_stride = -states->slot_bytes,
        .snapshot_count = states->snapshots,
        .tokens = args->tokens,
        .sequences = 1,
        .head_rows = LS_MIXER_HEAD,
        .recurrence = LS_DELTA,
        .scale = args->scale};
    return LS_VARIANT(recurrence)(&recurrence, how);
}

static int finish_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_delta_mixer_args *args = opaque;
    for (int64_t at = first * LS_MIXER_HEAD; at < end * LS_MIXER_HEAD; at += LS_MIXER_HEAD) {
        const float *head = ls_mixer_outputs(args, how->scratch) + at;
        const float factor = ls_norm_factor(squares_of(false, head), LS_MIXER_HEAD, args->eps);
#pragma omp simd
        for (int i = 0; i < LS_MIXER_HEAD; i++) {
            args->dst[at + i] = ls_mixer_gated(head[i], factor, args->gain[i], ls_gate(LS_SILU, args->z[at + i]));
        }
    }
    return 0;
}

static void set_aside(const struct ls_state_cache *cache, int sequences, char *scratch) {
    for (int sequence = 0; sequence < sequences; sequence++) {
        char *aside = ls_row_aside(cache, sequences, sequence, scratch);
        if (aside) {
            memcpy(aside, cache->rows + cache->indices[sequence] * cache->row_bytes, (size_t)cache->row_bytes);
        }
    }
}

int LS_VARIANT(delta_mixer)(const struct ls_delta_mixer_args *args, const struct ls_launch_config *how) {
    const int64_t sequences = args->sequences;
    set_aside(&args->windows, args->sequences, how->scratch);
    set_aside(&args->states, args->sequences, how->scratch);
    int code = ls_pool_run(prepare_task, args, how, sequences * (ls_mixer_channels(args) / LS_MIXER_HEAD),
                           ls_ceil_div(GRAIN_HEADS, args->tokens));
    for (int sequence = 0; sequence < args->sequences && !code; sequence++) {
        code = walk_sequence(args, how, sequence);
    }
    return code ? code : ls_pool_run(finish_task, args, how, sequences * args->tokens * args->heads, GRAIN_HEADS);
}
