#include "cli/host/inventory.h"

#include "cli/common/util.h"
#include "cli/host/host.h"
#include "compat/llama/abi.h"
#include "env/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct inventory inventory_take(void) {
    struct inventory inventory = {0};
    for (void *device; (device = host_plugin_device(inventory.count));) {
        if (inventory.count == MAX_DEVICES) {
            fail("llama.cpp takes at most %d devices", MAX_DEVICES);
        }
        struct listed_device *listed = &inventory.devices[inventory.count++];
        const char *family = host_family(device);
        size_t available = 0;
        snprintf(listed->name, sizeof listed->name, "%s", ls_llama.ggml_backend_dev_name(device));
        snprintf(listed->family, sizeof listed->family, "%s", family ? family : "");
        ls_llama.ggml_backend_dev_memory(device, &available, &listed->memory);
    }
    return inventory;
}

static bool is_of(const struct listed_device *device, const char *family) {
    return strcmp(device->family, family) == 0;
}

void inventory_names(const struct inventory *inventory, const char *family, char names[DEVICE_NAMES_SIZE]) {
    *names = '\0';
    for (int i = 0; i < inventory->count; i++) {
        if (is_of(&inventory->devices[i], family)) {
            append_line(names, DEVICE_NAMES_SIZE, ",", inventory->devices[i].name);
        }
    }
}

static size_t memory_of(const struct inventory *inventory, const char *family) {
    size_t memory = 0;
    for (int i = 0; i < inventory->count; i++) {
        memory += is_of(&inventory->devices[i], family) ? inventory->devices[i].memory : 0;
    }
    return memory;
}

static const char *largest_family(const struct inventory *inventory) {
    const char *largest = inventory->devices[0].family;
    for (int i = 1; i < inventory->count; i++) {
        const char *family = inventory->devices[i].family;
        largest = memory_of(inventory, family) > memory_of(inventory, largest) ? family : largest;
    }
    return largest;
}

/* A device that cannot start has no known family. It is taken, so that starting it fails with the cause: to pass it
 * over could change the family, and so the bits, while a GPU is busy. */
static bool is_chosen(const struct inventory *inventory, const struct listed_device *device) {
    return is_of(device, largest_family(inventory)) || is_of(device, "unknown");
}

void inventory_choose(const struct inventory *inventory, char names[DEVICE_NAMES_SIZE]) {
    *names = '\0';
    for (int i = 0; i < inventory->count; i++) {
        if (is_chosen(inventory, &inventory->devices[i])) {
            append_line(names, DEVICE_NAMES_SIZE, ",", inventory->devices[i].name);
        }
    }
}

void inventory_explain_choice(const struct inventory *inventory) {
    char chosen[DEVICE_NAMES_SIZE];
    char others[DEVICE_NAMES_SIZE] = "";
    inventory_choose(inventory, chosen);
    for (const struct listed_device *device = inventory->devices; device < inventory->devices + inventory->count;
         device++) {
        if (!is_chosen(inventory, device)) {
            char *text = text_of("%s (%s)", device->name, device->family);
            append_line(others, sizeof others, ", ", text);
            free(text);
        }
    }
    if (*others) {
        ls_log(LS_LOG_INFO,
               "using %s (%s) and not %s, because a model that is spread over two families has logits that depend on "
               "the split. Choose others with --device.",
               chosen, largest_family(inventory), others);
    }
}

/* llama.cpp ignores the case of a device's name. */
static const struct listed_device *find(const struct inventory *inventory, const char *name) {
    for (int i = 0; i < inventory->count; i++) {
        if (strcasecmp(inventory->devices[i].name, name) == 0) {
            return &inventory->devices[i];
        }
    }
    return NULL;
}

bool inventory_find_mixed(const struct inventory *inventory, const char *names, const struct listed_device *pair[2]) {
    char *copy = text_of("%s", names);
    pair[0] = pair[1] = NULL;
    for (char *rest = copy; rest && !pair[1];) {
        const struct listed_device *device = find(inventory, strsep(&rest, ",/"));
        if (!pair[0]) {
            pair[0] = device;
        } else if (device && !is_of(device, pair[0]->family)) {
            pair[1] = device;
        }
    }
    free(copy);
    return pair[1];
}
