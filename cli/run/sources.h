/* Where the file of a tool's model lies. llama.cpp keeps one that it has downloaded in a cache. */
#ifndef LS_CLI_SOURCES_H
#define LS_CLI_SOURCES_H

#include "cli/run/choices.h"

struct source {
    enum {
        SOURCE_NONE,     /* no model is given */
        SOURCE_FILE,     /* at path, if it exists at all */
        SOURCE_REMOTE,   /* it is not downloaded yet, or run does not know where to */
        SOURCE_BUILT_IN, /* a flag such as --gpt-oss-20b-default names it */
    } kind;
    const char *path;
    const char *projector; /* that of its repository, which llama.cpp loads unasked, or NULL */
    bool has_window;       /* of a built-in model, none of which is recurrent or has LongRoPE */
};

struct source source_of_model(const struct tool *tool);
struct source source_of_draft(const struct tool *tool);
struct source source_of_projector(const struct tool *tool);

#endif
