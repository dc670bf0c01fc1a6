/* Cuts a queue of passages into batches, and decodes once what neighbours begin with. */
#ifndef LS_CLI_FEEDER_H
#define LS_CLI_FEEDER_H

#include "cli/score/pipeline.h"
#include "cli/score/task.h"

enum { MOST_PREFIXES = 4 };

struct feeder {
    struct pipeline pipeline;
    int context; /* the most tokens in a passage */
    int most_prefixes;
    unsigned free_sequences; /* a bit for each */
    /* Sequences that hold ever longer beginnings of the passage started last. */
    struct prefix {
        int sequence;
        int length;
    } prefixes[MOST_PREFIXES];
    int prefix_count;
    struct passage *current; /* the first that is not wholly decoded, or NULL */
    int sequence;            /* its own, or -1 before it starts */
    int position;
    int fork; /* where its next prefix is to be kept, or 0 */
    int waiting;
    int64_t waiting_tokens; /* of the passages that have not started */
};

/* The feeder must be zeroed, and stay where it is. */
void feeder_open(struct feeder *feeder, const struct model *model);

/* Queues a passage behind `last`, which is NULL if the cache was cleared since, or there was none. */
void feeder_add(struct feeder *feeder, struct passage *last, struct passage *passage);

/* Decodes one batch. On return, the passages that were before `current` at the call lack only feeder_complete. */
void feeder_step(struct feeder *feeder);

/* Copies the scores of the skipped tokens from the passage before, which must be complete. */
void feeder_complete(const struct passage *last, struct passage *passage);

#endif
