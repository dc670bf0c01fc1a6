/* lockstep run. */
#ifndef LS_CLI_RUN_H
#define LS_CLI_RUN_H

#include "tools/cli/options.h"

/* Becomes the tool. Returns an exit status only if it refuses to. */
int run_tool(const struct options *options);

#endif
