#include "cli/host/session.h"

#include "cli/common/hash.h"
#include "cli/common/progress.h"
#include "cli/common/util.h"

#include <stdlib.h>

enum { CELL_PADDING = 256, MOST_UNUSED_SEQUENCES = 32 };

uint32_t model_random(const struct model *model, int stream, int index) {
    const uint64_t start = hash_word(hash_word(0, model->options->seed), (uint32_t)stream);
    return (uint32_t)(hash_word(hash_word(start, (uint32_t)index), 0) >> 32);
}

int32_t session_token(const struct session *session, int stream, int index) {
    return 2 * (int32_t)(model_random(session->model, stream, index) % (uint32_t)(session->model->vocabulary / 2));
}

int32_t session_stranger(const struct session *session, int index) {
    return session_token(session, STREAM_STRANGERS, index) + 1;
}

int session_add(struct session *session, int sequence, int position, int32_t token, bool wants_logits) {
    const int row = session->count++;
    session->tokens[row] = token;
    session->positions[row] = position;
    session->sequences[row] = sequence;
    session->wants_logits[row] = (int8_t)wants_logits;
    return row;
}

void session_decode(struct session *session) {
    int32_t ones[MAX_BATCH];
    int32_t *sequence_lists[MAX_BATCH];
    for (int row = 0; row < session->count; row++) {
        ones[row] = 1;
        sequence_lists[row] = &session->sequences[row];
    }
    session_decode_shared(session, ones, sequence_lists);
}

void session_decode_shared(struct session *session, int32_t *counts, int32_t **sequence_lists) {
    const struct ls_llama_batch batch = {.n_tokens = session->count,
                                         .token = session->tokens,
                                         .pos = session->positions,
                                         .n_seq_id = counts,
                                         .seq_id = sequence_lists,
                                         .logits = session->wants_logits};
    host_forget_errors();
    const int status = ls_llama.llama_decode(session->context, batch);
    if (status != 0) {
        fail("decoding %d tokens at position %d failed with status %d: %s", session->count, session->positions[0],
             status, host_errors());
    }
    session->count = 0;
}

const float *session_logits(const struct session *session, int row) {
    const float *logits = ls_llama.llama_get_logits_ith(session->context, row);
    if (!logits) {
        fail("the model gave no logits: %s", host_errors());
    }
    return logits;
}

bool session_truncate(struct session *session, int sequence, int position) {
    return ls_llama.llama_memory_seq_rm(session->memory, sequence, position, -1);
}

struct saved_sequence session_save(const struct session *session) {
    host_forget_errors();
    const size_t size = ls_llama.llama_state_seq_get_size(session->context, session->sequence);
    uint8_t *bytes = allocate(size, 1);
    if (size == 0 || ls_llama.llama_state_seq_get_data(session->context, bytes, size, session->sequence) != size) {
        fail("cannot save the sequence: %s", host_errors());
    }
    return (struct saved_sequence){bytes, size};
}

bool session_restore(const struct session *session, const struct saved_sequence *saved) {
    host_forget_errors();
    return ls_llama.llama_state_seq_set_data(session->context, saved->bytes, saved->size, session->sequence) != 0;
}

void session_round_trip(struct session *session) {
    const struct saved_sequence saved = session_save(session);
    ls_llama.llama_memory_clear(session->memory, true);
    if (!session_restore(session, &saved)) {
        fail("cannot restore the saved sequence: %s", host_errors());
    }
    free(saved.bytes);
}

static void close_context(struct session *session) {
    if (session->context) {
        ls_llama.llama_free(session->context);
    }
    session->context = NULL;
}

int session_cells(int context) {
    return (context + CELL_PADDING - 1) / CELL_PADDING * CELL_PADDING;
}

struct ls_llama_context_params session_params(const struct model *model) {
    struct ls_llama_context_params params = ls_llama.llama_context_default_params();
    params.n_batch = params.n_ubatch = MAX_BATCH;
    params.n_threads = params.n_threads_batch = core_count();
    params.flash_attn_type = model->options->flash_attention ? LS_LLAMA_FLASH_ON : LS_LLAMA_FLASH_OFF;
    params.type_k = model->cache_type_k;
    params.type_v = model->cache_type_v;
    params.moe_cache_size = (size_t)model->options->moe_cache << 20;
    params.moe_cache_cpu_share = (float)model->options->moe_cache_cpu_share;
    /* This is the tools' default: a window's cache wraps, and its keys fall out of order. */
    params.swa_full = false;
    return params;
}

static void *new_context(const struct model *model, const struct ls_llama_context_params *params) {
    host_forget_errors();
    void *context = ls_llama.llama_init_from_model(model->handle, *params);
    if (!context) {
        fail("cannot make a context of %u cells: %s", params->n_ctx, host_errors());
    }
    return context;
}

bool session_keeps_cache(const struct model *model) {
    struct ls_llama_context_params params = session_params(model);
    params.n_ctx = CELL_PADDING;
    void *context = new_context(model, &params);
    const bool keeps = ls_llama.llama_get_memory(context) != NULL;
    ls_llama.llama_free(context);
    return keeps;
}

void session_open(struct session *session, const struct ls_llama_context_params *params) {
    const struct model *model = session->model;
    if (model->has_encoder) {
        fail("%s has an encoder; this command takes models that only decode", model->options->model);
    }
    close_context(session);
    session->context = new_context(model, params);
    session->memory = ls_llama.llama_get_memory(session->context);
    if (!session->memory) {
        fail("%s keeps no cache, so it does not decode one token after another", model->options->model);
    }
    void *adapter = model->adapter;
    if (adapter && ls_llama.llama_set_adapters_lora(session->context, &adapter, 1, &(float){1}) != 0) {
        fail("cannot apply the adapter %s: %s", model->options->lora, host_errors());
    }
}

static void open_context(struct session *session, const struct context_kind *kind) {
    const struct model *model = session->model;
    const int needed = session->depth + SESSION_ROOM;
    const uint32_t cells = (uint32_t)session_cells(needed > session->least_cells ? needed : session->least_cells);
    struct ls_llama_context_params params = session_params(model);
    params.n_ctx = kind->layout == CACHE_SEPARATE ? cells * SEQUENCES : cells;
    params.n_seq_max = kind->layout == CACHE_ALONE ? 1 : SEQUENCES;
    params.kv_unified = kind->layout == CACHE_SHARED;
    if (session->depth > 0 && model->window > 0 && kind->ubatch < MAX_BATCH) {
        /* A window's cache has one window of cells for each sequence that shares it, plus one ubatch. Unused
         * sequences make up for the small ubatch, so that the prefix saved from another context fits. */
        const int unused = (MAX_BATCH + model->window - 1) / model->window;
        params.n_seq_max += unused < MOST_UNUSED_SEQUENCES ? unused : MOST_UNUSED_SEQUENCES;
        params.kv_unified = true;
    }
    params.n_ubatch = kind->ubatch;
    params.n_rs_seq = kind->snapshots;
    params.cb_eval = kind->observer;
    params.cb_eval_user_data = kind->observer_data;
    session_open(session, &params);
    session->kind = *kind;
    session->sequence = kind->layout == CACHE_ALONE ? 0 : 1; /* with neighbours on both sides */
}

static void prefill(struct session *session) {
    session->prefilling = true;
    ls_llama.llama_memory_clear(session->memory, false); /* a restore that fails may leave a part behind */
    for (int position = 0; position < session->depth; position++) {
        const bool last = position == session->depth - 1;
        const int32_t token = session_token(session, STREAM_PREFIX, position);
        session_add(session, session->sequence, position, token, last);
        if (last || session->count == MAX_BATCH) {
            session_decode(session);
            progress("prefilling", position + 1, session->depth);
        }
    }
    session->prefilling = false;
}

/* Drops all but the prefix. Returns false if that leaves less than the next token must see: a sliding window may
 * have overwritten its oldest keys, and a recurrent state cannot go back at all. */
static bool rewind_to_prefix(struct session *session) {
    for (int sequence = 0; sequence < SEQUENCES && session->kind.layout != CACHE_ALONE; sequence++) {
        if (sequence != session->sequence) {
            session_truncate(session, sequence, 0);
        }
    }
    if (!session_truncate(session, session->sequence, session->depth)) {
        return false;
    }
    const int window = session->model->window;
    const int oldest = ls_llama.llama_memory_seq_pos_min(session->memory, session->sequence);
    return oldest == 0 || (oldest > 0 && window > 0 && oldest <= session->depth - window + 1);
}

void session_begin(struct session *session, const struct context_kind *kind) {
    if (!session->context || session->kind.layout != kind->layout || session->kind.ubatch != kind->ubatch ||
        session->kind.snapshots != kind->snapshots || session->kind.observer != kind->observer ||
        session->kind.observer_data != kind->observer_data) {
        open_context(session, kind);
    } else if (session->depth > 0 && rewind_to_prefix(session)) {
        return;
    }
    /* The cells keep what earlier schedules wrote: it is masked, so it must not matter. */
    ls_llama.llama_memory_clear(session->memory, false);
    /* A deep prefix takes far longer to compute than to copy. But the host restores a sequence only into a
     * context with as many caches as the one that saved it. */
    const bool one_cache = kind->layout != CACHE_SEPARATE;
    if (session->depth == 0 || (one_cache && session->prefix.bytes && session_restore(session, &session->prefix))) {
        return;
    }
    prefill(session);
    if (one_cache && !session->prefix.bytes) {
        session->prefix = session_save(session);
    }
}

void session_close(struct session *session) {
    close_context(session);
    free(session->prefix.bytes);
    session->prefix = (struct saved_sequence){0};
}
