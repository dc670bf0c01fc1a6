/* Stands in for the plugin on a machine whose GPUs differ. It loads the plugin that REAL_PLUGIN names, and gives its
 * devices the families and the GiB of memory that DEVICES lists, as in "hopper 8 ampere 24". */
#include "compat/ggml/abi.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 8 };

static struct gg_registry_vtable real;
static struct description {
    const struct gg_device *device;
    const char *family;
    size_t memory;
} descriptions[MOST_DEVICES];

static const struct description *description_of(const struct gg_device *device) {
    const struct description *description = descriptions;
    while (description->device != device) {
        description++;
    }
    return description;
}

static const char *device_family(struct gg_device *device) {
    return description_of(device)->family;
}

static void get_memory(struct gg_device *device, size_t *available, size_t *total) {
    *available = *total = description_of(device)->memory;
}

static void *get_proc_address(struct gg_registry *registry, const char *name) {
    return strcmp(name, "lockstep_device_family") == 0 ? (void *)device_family : real.get_proc_address(registry, name);
}

__attribute__((visibility("default"))) struct gg_registry *ggml_backend_init(void);

struct gg_registry *ggml_backend_init(void) {
    static char words[256];
    void *library = dlopen(getenv("REAL_PLUGIN"), RTLD_NOW);
    struct gg_registry *registry = ((struct gg_registry * (*)(void)) dlsym(library, "ggml_backend_init"))();
    real = registry->vtable;
    registry->vtable.get_proc_address = get_proc_address;
    snprintf(words, sizeof words, "%s", getenv("DEVICES"));
    char *rest = words;
    for (size_t i = 0; i < real.get_device_count(registry); i++) {
        struct gg_device *device = real.get_device(registry, i);
        device->vtable.get_memory = get_memory;
        descriptions[i].device = device;
        descriptions[i].family = strsep(&rest, " ");
        descriptions[i].memory = strtoul(strsep(&rest, " "), NULL, 10) << 30;
    }
    return registry;
}
