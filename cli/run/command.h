/* The command that run is given: llama.cpp's tool in it, which may stand behind a wrapper, and the tool's host. */
#ifndef LS_CLI_COMMAND_H
#define LS_CLI_COMMAND_H

#include "cli/options/options.h"
#include "cli/run/choices.h"
#include "cli/run/linkage.h"

#include <limits.h>

struct command_line {
    char path[PATH_MAX];    /* of the first word */
    char **words;           /* all of them; the tool's are their end */
    struct tool tool;       /* the whole command, if no tool can be made out */
    struct linkage linkage; /* the tool's */
    const char *program;    /* the tool's path, or NULL if a script or a wrapper hides it */
};

/* Fails if the tool cannot be found or would go on without the plugin. */
struct command_line command_read(const struct options *options);

/* Works like host_open, with the very libraries that the tool will load, where those are known. */
void command_open_host(const struct command_line *command, const struct options *options);

#endif
