/* The adapters that requests name, for one context. The last few stay loaded. */
#ifndef LS_CLI_ADAPTERS_H
#define LS_CLI_ADAPTERS_H

#include "cli/host/session.h"

#include <sys/stat.h>

enum { MOST_ADAPTERS = 4 };

/* Zero it for a context that session_open has just made. */
struct adapters {
    int count;
    struct loaded_adapter {
        void *handle;
        struct stat file;    /* a trainer saves each step's adapter under one name */
    } loaded[MOST_ADAPTERS]; /* the one applied last comes first */
    bool has_applied;
    void *applied; /* or NULL */
    float scale;
};

/* In both functions, a NULL path means no adapter, and the pointer options->lora the one loaded with the model. */
bool adapters_holds(const struct adapters *adapters, const struct model *model, const char *path, float scale);

/* Empties the context's cache, unless it holds this adapter already. Returns NULL, or a problem that the caller frees,
 * and then nothing has changed. */
char *adapters_apply(struct adapters *adapters, struct session *session, const char *path, float scale);

/* The context must be closed first. */
void adapters_free(struct adapters *adapters);

#endif
