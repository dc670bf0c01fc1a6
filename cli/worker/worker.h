/* lockstep worker: keeps a model loaded for the Python package, which is its only caller.
 *
 * Its first line of output describes the model. Then it answers each line of input with one line, in order. A line that
 * starts with {"op": is a request to tokenize, generate, record or verify, and any other is one of lockstep score's.
 * The answer to a bad line is {"error": CAUSE}, and the worker lives on. */
#ifndef LS_CLI_WORKER_H
#define LS_CLI_WORKER_H

#include "cli/options/options.h"

/* Returns 0 at the end of standard input. */
int worker_serve(const struct options *options);

#endif
