/* A context whose sequences hold a prefix, and the timing of steps that follow it. */
#ifndef LS_TIMER_STEPS_H
#define LS_TIMER_STEPS_H

#include "cli/host/session.h"

struct track {
    struct session session; /* its depth is each sequence's prefix */
    int sequences;
    int cells;    /* of each sequence */
    int position; /* of the next token */
    int drawn;    /* tokens so far: fresh ones keep an expert cache from learning the work */
};

struct work {
    int width;   /* tokens of each sequence in a step */
    int outputs; /* the last so many of them have their logits read */
    int steps;   /* in a repetition */
    int warm_up; /* repetitions */
    int repetitions;
};

/* Decodes one step and reads its logits, which waits for the device. */
void track_step(struct track *track, int width, int outputs);

/* Leaves the prefix in the context, and nothing else. */
void track_restart(struct track *track);

/* Prints the tokens a second of each repetition, the share of the steps that reused llama.cpp's graph, and the most
 * memory that the process has had resident. */
void steps_time(struct track *track, const struct work *work);

#endif
