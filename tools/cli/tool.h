/* The llama.cpp tool that run starts: what its user has chosen, and how to give it the rest. */
#ifndef LS_CLI_TOOL_H
#define LS_CLI_TOOL_H

#include "tools/cli/options.h"

/* The devices that the user chose, separated by commas, or NULL. The caller frees the text. */
char *tool_chosen_devices(char *const *tool);

/* Fills in the model and the settings that the tool will use, for a probe of them. */
void tool_describe_for_probe(char *const *tool, struct options *options);

/* Sets the environment for what the user left open, and returns the arguments to start the tool with. */
char **tool_apply_defaults(char *const *tool, const char *devices);

#endif
