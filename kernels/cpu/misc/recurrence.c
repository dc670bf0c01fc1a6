/* recurrence. A lane of a vector is a row of the state, so no sum crosses the lanes, and each of the definition's eight
 * partial sums is a vector. */
#include "kernels/cpu/misc/transpose.h"
#include "kernels/cpu/runtime.h"

enum { GRAIN_ELEMENTS = 32768 };

/* LS_LANES rows of one group. */
struct tile {
    struct ls_state_tile at;
    int rows;
    int64_t padded; /* the length of a row, with its zeros */
    const char *vectors[LS_STATE_VECTORS], *values, *rates[LS_LANES], *gates[LS_LANES]; /* at the first token */
    f32v s[LS_STATE_MAX_LENGTH];
    f32v fine_gates[LS_STATE_MAX_LENGTH];
};

/* The operands of a chunk of tokens. */
struct stage {
    const float *vectors[LS_STATE_CHUNK][LS_STATE_VECTORS];
    _Alignas(64) float scalars[LS_STATE_SCALARS][LS_STATE_CHUNK * LS_LANES];
    float room[LS_STATE_CHUNK][LS_STATE_VECTORS][LS_STATE_MAX_LENGTH];
};

LS_FN bool scans(int recurrence) {
    return recurrence == LS_SCAN || recurrence == LS_FINE_SCAN;
}

static void locate(const struct ls_recurrence_args *args, int64_t number, struct tile *tile) {
    tile->at.first_row = ls_peel(&number, ls_ceil_div(args->state.ne[1], LS_LANES)) * LS_LANES;
    tile->at.group = ls_peel(&number, args->state.ne[2]);
    tile->at.sequence = number;
    tile->rows = (int)ls_min(args->state.ne[1] - tile->at.first_row, LS_LANES);
    tile->padded = (int64_t)ls_state_slots(args->state.ne[0]) * LS_STATE_LANES;
    tile->values =
        (const char *)(ls_series_of_head(&args->values, (uint32_t)tile->at.group, 0, number) + tile->at.first_row);
    for (int vector = 0; vector < ls_state_vectors(args->recurrence); vector++) {
        tile->vectors[vector] = ls_series_of_group(&args->vectors[vector], tile->at, 0);
    }
    for (int row = 0; row < LS_LANES && args->recurrence <= LS_FINE_SCAN; row++) {
        const uint32_t head = ls_state_head(args, tile->at, row);
        tile->rates[row] = (const char *)ls_series_of_head(&args->rate, head, 0, number);
        tile->gates[row] = (const char *)ls_series_of_head(&args->gate, head, 0, number);
    }
}

/* Returns false if the sequence's index is out of range. */
static bool load_state(const struct ls_recurrence_args *args, struct tile *tile) {
    const struct ls_view *state = &args->state;
    const int64_t index = args->indices ? args->indices[tile->at.sequence] : tile->at.sequence;
    const bool valid = index >= 0 && index < state->ne[3];
    if (valid) {
        load_lanes(ls_row_at(state, tile->at.first_row, tile->at.group, index), state->nb[0], state->nb[1], tile->rows,
                   state->ne[0], tile->s);
    }
    for (int64_t i = valid ? state->ne[0] : 0; i < tile->padded; i++) {
        tile->s[i] = v_splat(i < state->ne[0] ? ls_nan() : 0.0F);
    }
    for (int64_t i = 0; i < tile->padded && args->recurrence == LS_FINE_SCAN; i++) {
        for (int row = 0; row < LS_LANES; row++) {
            tile->fine_gates[i][row] = i < state->ne[0] ? ((const float *)tile->gates[row])[i] : 0.0F;
        }
    }
    return valid;
}

/* As ls_lane_save. */
static void save_state(const struct ls_recurrence_args *args, const struct tile *tile, int64_t done) {
    const struct ls_view *state = &args->state;
    const int64_t last = args->snapshot_count - 1 - (args->tokens - done);
    const int64_t group = tile->at.sequence * state->ne[2] + tile->at.group;
    for (int64_t snapshot = done ? last : 0; snapshot >= 0 && snapshot <= last; snapshot++) {
        store_lanes(args->snapshots + snapshot * args->snapshot_stride + group * state->nb[2] +
                        tile->at.first_row * state->nb[1],
                    state->nb[0], state->nb[1], tile->rows, state->ne[0], tile->s);
    }
}

static const float *stage_vector(const struct ls_recurrence_args *args, const struct tile *tile, int vector,
                                 int64_t token, float *room) {
    const float *given = (const float *)(tile->vectors[vector] + token * args->vectors[vector].token);
    const int64_t length = args->state.ne[0];
    if (length < tile->padded) {
        memset(room + length, 0, (size_t)(tile->padded - length) * sizeof *room);
        given = memcpy(room, given, (size_t)length * sizeof *room);
    }
    if (args->recurrence != LS_FINE_DELTA || vector != LS_DECAY) {
        return given;
    }
#pragma omp simd
    for (int64_t i = 0; i < tile->padded; i++) {
        room[i] = ls_exp(given[i]);
    }
    return room;
}

LS_FN void stage_chunk(const struct ls_recurrence_args *args, int recurrence, const struct tile *tile, int64_t first,
                       int64_t count, struct stage *stage) {
    float *values = stage->scalars[LS_VALUE];
    float *rates = stage->scalars[LS_RATE];
    float *decays = stage->scalars[LS_ROW_DECAY];
    load_lanes(tile->values + first * args->values.token, args->values.token, sizeof(float), tile->rows, count,
               (f32v *)values);
    for (int64_t t = 0; t < count; t++) {
        for (int vector = 0; vector < ls_state_vectors(recurrence); vector++) {
            stage->vectors[t][vector] = stage_vector(args, tile, vector, first + t, stage->room[t][vector]);
        }
        for (int row = 0; row < LS_LANES && recurrence <= LS_FINE_SCAN; row++) {
            rates[t * LS_LANES + row] = *(const float *)(tile->rates[row] + (first + t) * args->rate.token);
            decays[t * LS_LANES + row] = *(const float *)(tile->gates[row] + (first + t) * args->gate.token);
        }
    }
    if (recurrence <= LS_FINE_SCAN) {
#pragma omp simd
        for (int64_t i = 0; i < count * LS_LANES; i++) {
            rates[i] = scans(recurrence) ? ls_softplus(rates[i]) : rates[i];
            values[i] = scans(recurrence) ? values[i] * rates[i] : values[i];
            decays[i] = ls_exp(scans(recurrence) ? rates[i] * decays[i] : decays[i]);
        }
    }
}

LS_FN f32v add_in_pairs(const f32v sums[LS_STATE_LANES]) {
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

/* One token's operands, in registers. */
struct step {
    f32v value, rate, row_decay;
    const float *vectors[LS_STATE_VECTORS];
    const f32v *fine_decays;
};

LS_FN f32v decay_of(int recurrence, const struct step *step, int64_t i) {
    if (recurrence == LS_FINE_SCAN) {
        return step->fine_decays[i];
    }
    return recurrence == LS_DELTA || recurrence == LS_SCAN ? step->row_decay : v_splat(step->vectors[LS_DECAY][i]);
}

/* As ls_lane_recall, but it leaves the decay for `update` to apply again, which is cheaper than storing the state. */
LS_FN f32v recall(int recurrence, const struct step *step, const f32v *s, int64_t length) {
    f32v sums[LS_STATE_LANES] = {{0}};
    for (int64_t first = 0; first < length; first += LS_STATE_LANES) {
        LS_UNROLLED
        for (int lane = 0; lane < LS_STATE_LANES; lane++) {
            const int64_t i = first + lane;
            sums[lane] = recurrence == LS_RWKV7 ? v_fma(s[i], v_splat(step->vectors[LS_PROBE][i]), sums[lane])
                                                : v_fma(s[i] * decay_of(recurrence, step, i),
                                                        v_splat(step->vectors[LS_KEY][i]), sums[lane]);
        }
    }
    return add_in_pairs(sums);
}

/* As ls_lane_update. */
LS_FN f32v update(int recurrence, const struct step *step, f32v *s, int64_t length, f32v recalled) {
    const f32v correction = (step->value - recalled) * step->rate;
    f32v sums[LS_STATE_LANES] = {{0}};
    for (int64_t first = 0; first < length; first += LS_STATE_LANES) {
        LS_UNROLLED
        for (int lane = 0; lane < LS_STATE_LANES; lane++) {
            const int64_t i = first + lane;
            const f32v key = v_splat(step->vectors[LS_KEY][i]);
            const f32v query = v_splat(step->vectors[LS_QUERY][i]);
            const f32v bonus = v_splat(recurrence >= LS_RWKV6 ? step->vectors[LS_BONUS][i] : 0.0F);
            const f32v decay = decay_of(recurrence, step, i);
            const f32v before = s[i];
            f32v after = recurrence <= LS_FINE_DELTA ? v_fma(key, correction, before * decay)
                                                     : v_fma(before, decay, key * step->value);
            after = recurrence == LS_RWKV7 ? v_fma(bonus, recalled, after) : after;
            s[i] = after;
            sums[lane] =
                v_fma(recurrence == LS_RWKV6 ? v_fma(key * step->value, bonus, before) : after, query, sums[lane]);
        }
    }
    return add_in_pairs(sums);
}

static void find_fine_decays(const struct tile *tile, f32v rate, f32v *decays) {
    float *each = (float *)decays;
    for (int64_t i = 0; i < tile->padded; i++) {
        decays[i] = rate * tile->fine_gates[i];
    }
#pragma omp simd
    for (int64_t i = 0; i < tile->padded * LS_LANES; i++) {
        each[i] = ls_exp(each[i]);
    }
}

LS_FN void walk(const struct ls_recurrence_args *args, int recurrence, struct tile *tile, struct stage *stage) {
    const int64_t token_floats = args->state.ne[2] * args->state.ne[1];
    float *outputs = args->outputs + tile->at.sequence * args->tokens * token_floats +
                     tile->at.group * args->state.ne[1] + tile->at.first_row;
    f32v fine_decays[LS_STATE_MAX_LENGTH];
    for (int64_t token = 0; token < args->tokens; token++) {
        const int64_t t = token % LS_STATE_CHUNK;
        if (t == 0) {
            stage_chunk(args, recurrence, tile, token, ls_min(args->tokens - token, LS_STATE_CHUNK), stage);
        }
        struct step step = {.value = ((const f32v *)stage->scalars[LS_VALUE])[t], .fine_decays = fine_decays};
        LS_UNROLLED
        for (int vector = 0; vector < LS_STATE_VECTORS; vector++) {
            step.vectors[vector] = vector < ls_state_vectors(recurrence) ? stage->vectors[t][vector] : NULL;
        }
        if (recurrence <= LS_FINE_SCAN) {
            step.rate = ((const f32v *)stage->scalars[LS_RATE])[t];
            step.row_decay = ((const f32v *)stage->scalars[LS_ROW_DECAY])[t];
        }
        if (recurrence == LS_FINE_SCAN) {
            find_fine_decays(tile, step.rate, fine_decays);
        }
        const f32v recalled = ls_state_recalls((struct ls_state_form){recurrence, 0})
                                  ? recall(recurrence, &step, tile->s, tile->padded)
                                  : (f32v){0};
        const f32v output = update(recurrence, &step, tile->s, tile->padded, recalled) * args->scale;
        store_lanes((char *)(outputs + token * token_floats), 0, sizeof(float), tile->rows, 1, &output);
        if (args->tokens - token <= args->snapshot_count) {
            save_state(args, tile, token + 1);
        }
    }
}

static int tile_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_recurrence_args *args = opaque;
    struct tile tile;
    struct stage stage;
    for (int64_t number = first; number < end; number++) {
        locate(args, number, &tile);
        if (!load_state(args, &tile)) {
            ls_report_bad_index(how);
        }
        save_state(args, &tile, 0);
        switch (args->recurrence) {
#define WALK(name, vectors)                                                                                            \
    case LS_##name: walk(args, LS_##name, &tile, &stage); break;
            LS_RECURRENCES(WALK)
        default: break;
        }
    }
    return 0;
}

int LS_VARIANT(recurrence)(const struct ls_recurrence_args *args, const struct ls_launch_config *how) {
    const int64_t tiles = ls_ceil_div(args->state.ne[1], LS_LANES) * args->state.ne[2] * args->sequences;
    /* Threads that wrote to one cache line would take it from each other at every token. */
    const int64_t rows = ls_max(GRAIN_ELEMENTS / (args->state.ne[0] * (args->tokens + 1)), 32);
    return ls_pool_run(tile_task, args, how, tiles, rows / LS_LANES);
}
