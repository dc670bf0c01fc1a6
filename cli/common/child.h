/* Work in a child process, so that a crash becomes a message and the parent inherits nothing from a GPU driver. */
#ifndef LS_CLI_CHILD_H
#define LS_CLI_CHILD_H

#include "cli/common/options.h"

#include <stddef.h>

/* Returns an exit status, and may write an answer to the descriptor. */
typedef int (*child_work)(const struct options *options, int answer);

/* Returns the work's status, or minus the signal that ended it. An answer that does not fit is cut. */
int child_run(child_work work, const struct options *options, char *answer, size_t size);

/* The same for work that loads the plugin. A crash is logged, and gives STATUS_ERROR. */
int child_check_devices(child_work work, const struct options *options, char *answer, size_t size);

/* For a status as child_run gives it: logs a crash of work that loads the plugin, and gives STATUS_ERROR for one. */
int child_report_crash(int status);

/* Returns as child_run does. What the work changes in data comes back. What it prints goes to *output, which the
 * caller frees, or with NULL to stderr. */
int child_call(int (*work)(void *data), void *data, size_t size, char **output);

/* The same for a program, given by its path and its arguments. */
int child_execute(const char *const *words, char **output);

#endif
