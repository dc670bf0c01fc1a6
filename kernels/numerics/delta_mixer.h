/* delta_mixer: all that lies between the projections of a gated delta net, with the bits of the nodes that it stands for.
 *
 *   query, key, value = silu(convolution of x over the last 4 tokens);  query and key are then normalised
 *   gate = softplus(alpha + bias) * factor;  rate = sigmoid(beta)
 *   dst = rms_norm(delta net of all these) * gain * silu(z)
 *
 * Takes   heads of 128, and contiguous operands. Each sequence's state and its window of the last 3 tokens' x are read
 *         from the caches and written back there, with no copy between.
 * Fails   on an index out of range. That sequence then starts from NaN. */
#ifndef LS_NUMERICS_DELTA_MIXER_H
#define LS_NUMERICS_DELTA_MIXER_H

#include "kernels/numerics/binary.h"
#include "kernels/numerics/norm.h"
#include "kernels/numerics/recurrence.h"

enum {
    LS_MIXER_HEAD = 128,
    LS_MIXER_TAPS = 4,
    LS_MIXER_WINDOW = LS_MIXER_TAPS - 1,
    LS_MIXER_SHARES = LS_MIXER_HEAD / LS_NORM_RUN, /* of a head's sum of squares */
    LS_MIXER_GATE_FLOATS = 4,                      /* a gate and a rate, padded to 16 bytes */
};

/* The host's cache of one kind of state. Snapshots go to whole rows of it, no two to the same. */
struct ls_state_cache {
    const char *rows;
    const int32_t *indices; /* the row that each sequence starts from. No kernel of the graph writes them. */
    char *saved;            /* the first sequence's row in slot 0, which the other sequences' rows follow */
    int64_t row_bytes, row_count, slot_bytes;
    int64_t aside_at; /* in scratch, with several sequences: a row for each */
    int snapshots;    /* after each of that many last tokens, in the slot whose number is their age */
};

struct ls_delta_mixer_args {
    const float *x, *taps, *alpha, *alpha_bias, *alpha_factor, *beta, *gain, *z;
    float *dst;
    struct ls_state_cache windows, states;
    int key_heads, heads, tokens, sequences;
    int is_unit_length;      /* queries and keys take L2_NORM, not RMS_NORM */
    int overwrites_operands; /* dst lies over an operand of the convolution or the gates. It may always be z itself. */
    float key_eps, key_scale, key_bias;
    float scale, eps; /* of the delta net's outputs, and of their norm */
};

/* Queries, then keys, then values. */
LS_FN int ls_mixer_channels(const struct ls_delta_mixer_args *args) {
    return (2 * args->key_heads + args->heads) * LS_MIXER_HEAD;
}

/* Scratch starts with each token's operands of the delta net: its channels, then the gates of each head. */
LS_FN int ls_mixer_token_floats(const struct ls_delta_mixer_args *args) {
    return ls_mixer_channels(args) + args->heads * LS_MIXER_GATE_FLOATS;
}

/* The delta net's outputs follow, laid out like dst. */
LS_FN float *ls_mixer_outputs(const struct ls_delta_mixer_args *args, char *scratch) {
    return (float *)scratch + (int64_t)args->sequences * args->tokens * ls_mixer_token_floats(args);
}

/* NULL for an index out of range. */
LS_FN const char *ls_cached_row(const struct ls_state_cache *cache, int sequence) {
    const int32_t index = cache->indices[sequence];
    return index >= 0 && index < cache->row_count ? cache->rows + index * cache->row_bytes : NULL;
}

LS_FN char *ls_saved_row(const struct ls_state_cache *cache, int sequence, int slot) {
    return cache->saved + sequence * cache->row_bytes + slot * cache->slot_bytes;
}

/* Another sequence may overwrite a row that is not the sequence's own, so that is first copied to scratch. Returns the
 * place of the copy, or NULL if none is made. */
LS_FN char *ls_row_aside(const struct ls_state_cache *cache, int sequences, int sequence, char *scratch) {
    const char *row = ls_cached_row(cache, sequence);
    return sequences > 1 && row && row != ls_saved_row(cache, sequence, 0)
               ? scratch + cache->aside_at + sequence * cache->row_bytes
               : NULL;
}

LS_FN const float *ls_starting_row(const struct ls_state_cache *cache, int sequences, int sequence, char *scratch) {
    const char *aside = ls_row_aside(cache, sequences, sequence, scratch);
    return (const float *)(aside ? aside : ls_cached_row(cache, sequence));
}

LS_FN float ls_mixer_convolve(const float *x, const float *taps) {
    float sum = 0.0F;
    for (int i = 0; i < LS_MIXER_TAPS; i++) {
        sum = fmaf(x[i], taps[i], sum);
    }
    return ls_gate(LS_SILU, sum);
}

/* The shares add in pairs. For RMS_NORM one is a lane of norm.h, and for L2_NORM two lanes of reduce.h. */
LS_FN float ls_mixer_squares(bool is_unit_length, const float *head, int share) {
    if (!is_unit_length) {
        return ls_run_squares(head + (int64_t)share * LS_NORM_RUN);
    }
    float lanes[2] = {0.0F, 0.0F};
    for (int i = 0; i < LS_NORM_RUN; i++) {
        const float x = head[i / 2 * 2 * LS_MIXER_SHARES + 2 * share + i % 2];
        lanes[i % 2] = fmaf(x, x, lanes[i % 2]);
    }
    return lanes[0] + lanes[1];
}

LS_FN float ls_mixer_key_factor(const struct ls_delta_mixer_args *args, float squares) {
    const float root = sqrtf(args->is_unit_length ? squares : squares / LS_MIXER_HEAD + args->key_eps);
    return 1.0F / (args->is_unit_length && root < args->key_eps ? args->key_eps : root);
}

LS_FN float ls_mixer_key(const struct ls_delta_mixer_args *args, float x, float factor) {
    return fmaf(x * factor, args->key_scale, args->key_bias);
}

LS_FN float ls_mixer_gate(float alpha, float bias, float factor) {
    return ls_softplus(alpha + bias) * factor;
}

LS_FN float ls_mixer_gated(float output, float factor, float gain, float silu_of_z) {
    return ls_canonical(output * factor * gain * silu_of_z);
}

/* Saves one channel's windows. `before` is the window that it started from, and `x` its first token's input. */
LS_FN void ls_save_windows(const struct ls_delta_mixer_args *args, int sequence, int channel, const float *before,
                           const float *x) {
    LS_UNROLL(1)
    for (int age = 0; age < args->windows.snapshots; age++) {
        float window[LS_MIXER_WINDOW];
        for (int i = 0; i < LS_MIXER_WINDOW; i++) { /* it has at least one new token */
            const int token = args->tokens - age - LS_MIXER_WINDOW + i;
            window[i] = token >= 0 ? x[(int64_t)token * ls_mixer_channels(args)] : token == -1 ? before[2] : before[1];
        }
        for (int i = 0; i < LS_MIXER_WINDOW; i++) {
            ((float *)ls_saved_row(&args->windows, sequence, age))[channel * LS_MIXER_WINDOW + i] = window[i];
        }
    }
}

#endif
