/* The model under the probe, loaded once for all schedules. */
#ifndef LS_CLI_MODEL_H
#define LS_CLI_MODEL_H

#include "tools/cli/host.h"
#include "tools/cli/options.h"

struct model {
    void *handle;
    const struct options *options;
    const struct devices *devices;
    int vocabulary;
    int window; /* of sliding-window attention, or 0 */
    int cache_type_k;
    int cache_type_v;
};

/* Fails with the cause unless path is a readable GGUF file. Needs no host. */
void model_check_file(const char *path);

/* Loads every layer on the devices. Both arguments must outlive the model. */
struct model model_load(const struct options *options, const struct devices *devices);

#endif
