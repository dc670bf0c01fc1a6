/* The faults of llama.cpp that break the guarantee, and what avoids each. */
#ifndef LS_CLI_FAULTS_H
#define LS_CLI_FAULTS_H

#include "cli/run/traits.h"

struct launch {
    const struct tool *tool;
    const char *ggml_version;
    struct traits model;
    struct traits draft;
};

/* What can be turned off with no change to an answer. */
struct feature {
    const char *is_off;
    struct setting settings[4];
};

struct fault {
    const char *tools;
    bool (*applies)(const struct launch *launch);
    const char *sound_in; /* the releases of ggml in whose llama.cpp a test has found no such fault, or NULL */
    const char *what;     /* follows "llama.cpp" */
    /* The cure is a setting, with its value or a function that gives that; or to turn a feature off; or not to
     * start. A fault with none of these draws a warning. */
    const struct setting *setting;
    const char *value;
    const char *(*value_for)(const struct launch *launch);
    const char *usual; /* the host's own value, where a router's model without the fault must get it back */
    const struct feature *ends;
    bool refuses;
    const char *advice; /* a sentence that ends the line; a setting needs none */
    const char *test;   /* in tests/cli/test_host_faults.py: it fails once the tested host has lost the fault */
};

/* The table ends with a row that has no tools. The order counts: a row sees the cures of those above it. */
extern const struct fault faults[];

#endif
