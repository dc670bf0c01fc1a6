/* Which llama.cpp a program will load, as its own dynamic loader resolves it in this environment. */
#ifndef LS_CLI_LINKAGE_H
#define LS_CLI_LINKAGE_H

enum linkage_kind {
    LINKAGE_SCRIPT,    /* no ELF file, so anything may run behind it */
    LINKAGE_OTHER,     /* a program without ggml, such as a profiler */
    LINKAGE_BROKEN,    /* the loader does not find all of its libraries */
    LINKAGE_NO_PLUGIN, /* it has ggml, but would go on without the plugin */
    LINKAGE_SHARED,
};

struct linkage {
    enum linkage_kind kind;
    const char *problem; /* for BROKEN and NO_PLUGIN */
    /* The libraries' paths, or NULL for one that it does not load. */
    const char *base;
    const char *ggml;
    const char *llama;
};

struct linkage linkage_of(const char *program);

/* Loads the program's ggml, so that a libllama that is loaded next binds to that and to no other. */
void linkage_load_ggml(const struct linkage *linkage);

#endif
