/* Generates many rollouts at once, by continuous batching in one shared cache. */
#ifndef LS_CLI_GENERATOR_H
#define LS_CLI_GENERATOR_H

#include "cli/host/adapters.h"
#include "cli/worker/rollout.h"

/* Set the session's model and the context, and zero the rest. The first run makes the cache. */
struct generator {
    struct session session;
    struct adapters adapters;
    int context; /* cells, which the rollouts in progress share */
};

/* Finishes each rollout, which must fit the context, or fails. Neighbours with the same prompt compute it once.
 * Returns the number of tokens that the model was given. */
int64_t generator_run(struct generator *generator, struct rollout *rollouts, int count, const char *adapter,
                      float scale);

void generator_close(struct generator *generator);

#endif
