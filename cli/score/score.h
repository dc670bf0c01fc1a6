/* lockstep score: the log-probability of each token of each line, computed in batches. */
#ifndef LS_CLI_SCORE_H
#define LS_CLI_SCORE_H

#include "cli/common/lines.h"
#include "cli/host/devices.h"
#include "cli/host/host.h"

/* Scores all of the input on stdout. After a bad line it fails, with the lines before it written. */
void score_lines(const struct options *options, const struct devices *devices, struct lines *input);

#endif
