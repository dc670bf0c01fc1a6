/* lockstep probe. */
#ifndef LS_CLI_PROBE_H
#define LS_CLI_PROBE_H

#include "cli/host/devices.h"
#include "cli/host/host.h"
#include "cli/host/schedule.h"
#include "cli/options/options.h"

/* The tokens of a draw. The logits hash covers the chains of all draws, in order. */
struct draw probe_draw(const struct options *options, int stream);

/* Prints the report and returns STATUS_EQUAL or STATUS_DIFFERENT. The host must be open. */
int probe_model(const struct options *options, const struct devices *devices);

#endif
