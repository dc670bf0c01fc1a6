/* The llama.cpp tool that run starts: which devices and model its user has chosen, and how it gets the rest. */
#ifndef LS_CLI_TOOL_H
#define LS_CLI_TOOL_H

#include "cli/host/devices.h"
#include "cli/options/options.h"
#include "cli/run/choices.h"

/* The devices that the user chose, separated by commas, or NULL. The caller frees the text. */
char *tool_chosen_devices(const struct tool *tool);

bool tool_is_lockstep_device(const char *name);

/* Warns, and returns true, if one of those is not Lockstep's. The names are the default devices. */
bool tool_warn_of_foreign_device(const struct tool *tool, const char *chosen, const char *names);

/* For llama-bench, which does not say why a model fails to load: fails with the cause. The host must be open. */
void tool_check_models(const struct tool *tool);

/* Fills in the model and the settings that the tool will use, for --probe and --strict. */
void tool_describe(const struct tool *tool, struct options *options);

/* Turns --no-mmproj-offload into the choice of the plugin's device in host memory, if the devices are the plugin's. */
void tool_keep_encoder_exact(const struct tool *tool, const char *devices);

/* Chooses what the user left open. */
void tool_apply_defaults(const struct tool *tool, const char *devices);

/* Has a server show its clients that Lockstep is on, beside the user's own tags. */
void tool_add_tags(const struct tool *tool, int numerics_version);

#endif
