/* A graph on which a setting's options are timed: the products of a model's first layers, or its attention, on random
 * values. */
#ifndef LS_CLI_TUNE_WORKLOAD_H
#define LS_CLI_TUNE_WORKLOAD_H

#include "cli/tune/shapes.h"
#include "include/tuner.h"

enum { MOST_PRODUCTS = 256 };

struct workload {
    void *device, *graph;
    /* Apart, as in llama.cpp: a product fetches its weights early only from a buffer that the graph does not write. */
    struct tensors {
        void *context, *buffer;
    } inputs, results;
    struct gg_tensor *outputs[2 * MOST_PRODUCTS];
    int count;
    size_t bytes; /* of the outputs */
};

/* Returns false, and holds nothing, if the setting governs none of the matrices. */
bool workload_open(struct workload *workload, void *device, const struct shapes *all, const struct ls_setting *setting);
void workload_close(const struct workload *workload);

/* Returns the seconds that it took after its launch. Planning is left out, since a model's graphs are planned once. */
double workload_run(const struct workload *workload, void *backend);

/* Runs it on results that were NaN, and copies them out. */
void workload_compute(const struct workload *workload, void *backend, char *results);

#endif
