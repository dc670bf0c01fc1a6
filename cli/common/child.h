/* Work in a child process, so that a crash becomes a message and the parent inherits nothing from a GPU driver. */
#ifndef LS_CLI_CHILD_H
#define LS_CLI_CHILD_H

#include <stddef.h>

/* Returns the work's exit status, or minus the signal that ended it. What the work changes in data comes back. What it
 * prints goes to *output, which the caller frees, or to stderr if output is NULL. */
int child_call(int (*work)(void *data), void *data, size_t size, char **output);

/* Does the same for a program, which is given by its path and its arguments. */
int child_execute(const char *const *words, char **output);

/* Takes the status of work that loads the plugin. It logs a crash and returns STATUS_ERROR for it. */
int child_report_crash(int status);

#endif
