/* The model with its adapter, loaded once for all contexts. */
#ifndef LS_CLI_MODEL_H
#define LS_CLI_MODEL_H

#include "cli/host/devices.h"
#include "cli/host/host.h"
#include "cli/options/options.h"

struct model {
    void *handle;
    void *adapter; /* or NULL; it is freed with the model */
    const struct options *options;
    const struct devices *devices;
    int vocabulary;
    int window;            /* of sliding-window attention, or 0 */
    int long_rope_context; /* the shortest context that takes LongRoPE's long factors, or 0 */
    bool is_recurrent;     /* in all layers or in some */
    bool has_encoder;      /* a separate one, as T5 has */
    bool graph_varies;     /* llama.cpp computes something else when it is batched or cached otherwise */
    bool defers_copies; /* a copy of a sequence is made only at the next decode, and is wrong if the source has gone */
    int cache_type_k;
    int cache_type_v;
};

/* Fails with the cause unless the model, its adapter and its encoder are readable GGUF files. Needs no host. */
void model_check_files(const struct options *options);
/* Checks one file in that way, and returns its size. */
int64_t model_check_file(const char *what, const char *path);

/* Checks the file, and has the open host read all of it but the weights, if the host's structs are known. */
void model_check_whole(const char *path);

bool model_is_cache_type(const char *name);
/* The open host's number for it. Fails for any other name. */
int model_cache_type(const char *name);

/* Loads it on the devices, as far as the options say. Both arguments must outlive the model. */
struct model model_load(const struct options *options, const struct devices *devices);

/* Returns the cells to give a sequence that needs this many. They are at least --context. Without that flag, they are
 * enough for the RoPE factors that llama.cpp's tools take by default. */
int model_context(const struct model *model, int needed);

#endif
