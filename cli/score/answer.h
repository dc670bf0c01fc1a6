/* The lines that score writes on stdout. */
#ifndef LS_CLI_ANSWER_H
#define LS_CLI_ANSWER_H

#include "cli/score/task.h"

/* Returns NULL, or, with nothing written, a problem that the caller frees. */
char *answer_write(const struct task *task);

void answer_write_error(const struct task *task, const char *problem);

#endif
