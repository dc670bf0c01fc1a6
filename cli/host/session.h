/* One llama.cpp context at a time, with the probed sequence in it and the batch being built. */
#ifndef LS_CLI_SESSION_H
#define LS_CLI_SESSION_H

#include "cli/host/model.h"
#include "compat/llama/abi.h"

enum {
    SEQUENCES = 4, /* in a context that has neighbours */
    /* Cells that a sequence has beyond the prefix. The same in every context, because some models choose
     * their RoPE factors by the length of the context. */
    SESSION_ROOM = 1280,
};

enum cache_layout {
    CACHE_ALONE,
    CACHE_SEPARATE, /* a cache for each sequence */
    CACHE_SHARED,
};

struct context_kind {
    enum cache_layout layout;
    int ubatch;
    int snapshots; /* earlier recurrent states to keep, where the host can, so that tokens can be removed */
    ls_llama_observer observer; /* NULL for the runs that count: being observed changes how graphs run */
    void *observer_data;
};

struct saved_sequence {
    uint8_t *bytes;
    size_t size;
};

struct session {
    const struct model *model;
    int depth;                   /* tokens in the common prefix */
    int least_cells;             /* of a sequence */
    const struct medium *medium; /* that each schedule puts behind the prefix, or NULL */
    bool prefilling;
    int sequence; /* the probed one */
    void *context;
    void *memory;
    struct context_kind kind;
    struct saved_sequence prefix;
    int count;
    int32_t tokens[MAX_BATCH];
    int32_t positions[MAX_BATCH];
    int32_t sequences[MAX_BATCH];
    int8_t wants_logits[MAX_BATCH];
};

/* Seeded numbers. Draws count their streams up from 0, and media down from theirs. */
enum { STREAM_PREFIX = -1, STREAM_STRANGERS = -2, STREAM_NEIGHBOURS = -3, STREAM_MEDIA = -4 };
uint32_t model_random(const struct model *model, int stream, int index);

/* Seeded tokens. The probed sequence gets even ids and all others odd ones, so that a token's id says whose
 * it is however the host reorders a batch, and a wrong draft is always wrong. */
int32_t session_token(const struct session *session, int stream, int index);
int32_t session_stranger(const struct session *session, int index);
static inline bool is_stranger(int32_t token) {
    return token % 2 != 0;
}

/* llama.cpp rounds a context up to this many cells. */
int session_cells(int context);

/* Returns the parameters that all contexts have in common. */
struct ls_llama_context_params session_params(const struct model *model);

/* Replaces the session's context with a new, empty one. */
void session_open(struct session *session, const struct ls_llama_context_params *params);

/* Returns false for an encoder such as BERT, which session_open refuses. Only a context can tell. */
bool session_keeps_cache(const struct model *model);

/* Leaves a context of this kind that holds the prefix and nothing else. */
void session_begin(struct session *session, const struct context_kind *kind);

/* Returns the token's row in the batch. */
int session_add(struct session *session, int sequence, int position, int32_t token, bool wants_logits);
void session_decode(struct session *session);
/* Each row belongs to all the sequences of its list, in place of the one that it was added to. */
void session_decode_shared(struct session *session, int32_t *counts, int32_t **sequence_lists);
const float *session_logits(const struct session *session, int row);

/* Removes a sequence's tokens from a position on. False if the model's cache cannot do that. */
bool session_truncate(struct session *session, int sequence, int position);

/* Copies the probed sequence out of the context, and back into it. The caller frees the bytes. */
struct saved_sequence session_save(const struct session *session);
bool session_restore(const struct session *session, const struct saved_sequence *saved);

/* Saves the probed sequence, wipes the cache and restores the sequence. */
void session_round_trip(struct session *session);

void session_close(struct session *session);

#endif
