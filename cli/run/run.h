/* lockstep run. */
#ifndef LS_CLI_RUN_H
#define LS_CLI_RUN_H

#include "cli/options/options.h"

/* Becomes the tool, or ends the process with the reason why not. */
int run_tool(const struct options *options);

#endif
