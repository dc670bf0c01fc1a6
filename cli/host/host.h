/* llama.cpp inside this process: its library, its backends and the plugin. */
#ifndef LS_CLI_HOST_H
#define LS_CLI_HOST_H

#include "cli/options/options.h"

/* Loads the host, and the plugin unless options name other backends' devices alone. */
void host_open(const struct options *options);

/* One of the plugin's devices that take layers, which has not been started, or NULL past the last. */
void *host_plugin_device(int index);

/* Whether the plugin computes a node that lies in host memory. */
bool host_plugin_computes(const void *node);

/* The plugin's device that computes numerics 1 as that family did, or NULL. */
void *host_numerics1_device(const char *family);

/* The family that a device's receipts name, and what its self-check found. NULL for another backend's. */
const char *host_family(void *device);
const char *host_self_check(void *device);

/* The numerics version of a device, or 0 for another backend's. */
int host_numerics_version(void *device);

/* Prepares the host for loading models; refuses one whose structs are not as declared. */
void host_require_models(void);

/* Then prepares it for loading encoders of images and sound, with the libmtmd that lies beside its libllama. */
void host_require_encoders(void);

/* Keeps Vulkan from claiming the GPU, here and in programs started later, unless names ask for it. */
void host_disable_vulkan(const char *names);

/* What the host has logged as errors since host_forget_errors. Its other messages are dropped. */
const char *host_errors(void);
void host_forget_errors(void);

#endif
