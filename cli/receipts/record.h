/* lockstep record: generates text one token at a time, and writes its receipt. */
#ifndef LS_CLI_RECORD_H
#define LS_CLI_RECORD_H

#include "cli/options/options.h"

/* Prints the text on stdout and returns 0, or fails. */
int record_generation(const struct options *options);

#endif
