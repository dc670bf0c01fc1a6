/* lockstep tune: times each card's routes and tiles, and saves the fastest. See docs/guide/tuning.md. */
#ifndef LS_CLI_TUNE_H
#define LS_CLI_TUNE_H

#include "cli/options/options.h"

/* Returns the exit status. */
int tune_cards(const struct options *options);

#endif
