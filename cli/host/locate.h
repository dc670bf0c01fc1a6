/* Where things are on disk. Each function fills a path or fails with what it tried. */
#ifndef LS_CLI_LOCATE_H
#define LS_CLI_LOCATE_H

#include "cli/options/options.h"

#include <limits.h>

/* The backend library, as an absolute path. */
void locate_plugin(const struct options *options, char path[PATH_MAX]);

/* The host's libllama, as an absolute path. A host that is named may be that file itself. */
void locate_library(const struct options *options, char path[PATH_MAX]);

/* The program that run starts. */
void locate_tool(const struct options *options, char path[PATH_MAX]);

/* These two return false instead of failing: a program as the shell finds it, and the libllama of the installation
 * that a program or a library belongs to. */
bool locate_program(const char *name, char path[PATH_MAX]);
bool locate_library_beside(const char *file, char path[PATH_MAX]);

/* Cuts the last component off an absolute path. */
void path_to_parent(char *path);

#endif
