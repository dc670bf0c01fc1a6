/* Times greedy decoding, and then the same with drafts that cost nothing and are right at a given rate. The drafts are
 * the first run's tokens, made wrong on purpose. Verifying them and taking the wrong ones out of the cache are real. */
#ifndef LS_TIMER_DRAFTS_H
#define LS_TIMER_DRAFTS_H

#include "tools/timer/steps.h"

enum { MOST_TOKENS = 1024, MOST_DRAFTS = 64 };

/* Prints both speeds, and how many results the drafts changed. */
void drafts_time(struct track *track, int tokens, int drafts, double acceptance);

#endif
