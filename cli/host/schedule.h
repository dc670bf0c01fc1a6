/* Schedules: the ways in which the same tokens can reach a model. */
#ifndef LS_CLI_SCHEDULE_H
#define LS_CLI_SCHEDULE_H

#include "cli/host/encoder.h"

struct schedule {
    const char *name;
    int block;        /* tokens of the probed sequence in each batch */
    int wrong_drafts; /* added behind each block, then removed */
    int ubatch;       /* 0: the whole batch at once */
    enum cache_layout layout;
    bool last_logits_only;
    bool round_trip; /* save, clear and restore half way */
    bool neighbours_leave;
};

enum { SCHEDULE_COUNT = 14 };
extern const struct schedule schedules[SCHEDULE_COUNT];
extern const struct schedule schedule_chain;  /* one token at a time: what all others are held against */
extern const struct schedule schedule_drafts; /* one token and four drafts */

/* The first `length` tokens of a seeded stream. */
struct draw {
    int stream;
    int length;
};

struct playback {
    const char *label; /* for progress */
    const struct schedule *schedule;
    struct draw draw;
    int stop_after; /* if above 0, ends with the batch that completes this many tokens */
    void (*on_logits)(void *data, int index, const float *logits);
    ls_llama_observer observer;
    void *data; /* for both callbacks, either of which may be NULL */
};

bool schedule_wants_logits(const struct playback *playback, int index);

/* The position of a draw's first token. */
int schedule_start(const struct session *session);

/* Feeds the session's medium and the draw behind its prefix. False if the model's cache cannot drop wrong drafts. */
bool schedule_play(struct session *session, const struct playback *playback);

#endif
