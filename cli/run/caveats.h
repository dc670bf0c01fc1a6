/* The settings by which a user takes llama.cpp outside the guarantee. */
#ifndef LS_CLI_CAVEATS_H
#define LS_CLI_CAVEATS_H

#include "cli/run/traits.h"

/* Warns of each such setting of the tool, with the cause and the remedy. A routed model is not warned of what the
 * router's own flags and variables choose. --strict adds the settings that the plugin would report only later. */
void caveats_warn(const struct tool *tool, bool is_strict);

/* Does the same for the tool's encoder of images or sound. */
void caveats_warn_of_encoder(const struct tool *tool, const char *ggml_library, const char *ggml_version,
                             bool is_strict);

#endif
