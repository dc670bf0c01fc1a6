/* What --strict and --probe find out by loading a tool's model, each time in a child process. */
#ifndef LS_CLI_EXAMINE_H
#define LS_CLI_EXAMINE_H

#include "cli/run/command.h"

/* Warns unless the model runs on the devices without a word from the plugin. Here and below, the options describe
 * the model and must name the devices. */
void examine_strictly(const struct command_line *command, const struct tool *tool, const struct options *options);

/* Prints the probe's table on stderr, and returns its status. */
int examine_by_probe(const struct command_line *command, const struct options *options);

#endif
