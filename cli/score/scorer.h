/* Answers a stream of score's lines on stdout, in order, with a context of its own. */
#ifndef LS_CLI_SCORER_H
#define LS_CLI_SCORER_H

#include "cli/host/model.h"

/* A bad line fails with the input's name, once the lines before it are answered. With a NULL name, it is answered with
 * its "error" instead, and no progress is shown. */
struct scorer *scorer_open(const struct model *model, const char *input_name);

/* Gives the number of the last line, for the progress. */
void scorer_expect(struct scorer *scorer, long lines);

/* Queues a line, which must have a NUL after its `length` bytes. A blank one gets no answer. */
void scorer_add(struct scorer *scorer, const char *line, size_t length, long number);

/* Answers all that is queued. */
void scorer_drain(struct scorer *scorer);

void scorer_close(struct scorer *scorer);

#endif
