#include "cli/host/devices.h"

#include "cli/common/util.h"
#include "cli/host/host.h"
#include "compat/ggml/abi.h"
#include "compat/llama/abi.h"

#include <stdlib.h>
#include <string.h>

void *device_named(const char *name) {
    void *device = ls_llama.ggml_backend_dev_by_name(name);
    if (!device) {
        char known[DEVICE_NAMES_SIZE] = "";
        for (size_t i = 0; i < ls_llama.ggml_backend_dev_count(); i++) {
            append_line(known, sizeof known, ", ", ls_llama.ggml_backend_dev_name(ls_llama.ggml_backend_dev_get(i)));
        }
        fail("there is no device \"%s\". The devices are: %s.", name, known);
    }
    return device;
}

static void add_device(struct devices *devices, void *device) {
    const char *name = ls_llama.ggml_backend_dev_name(device);
    if (devices->count == MAX_DEVICES) {
        fail("llama.cpp takes at most %d devices", MAX_DEVICES);
    }
    if (host_numerics_version(device) && ls_llama.ggml_backend_dev_type(device) == GG_DEVICE_TYPE_ACCEL) {
        fail("%s takes no layers. To compute on the CPU, set LOCKSTEP_DEVICE=reference.", name);
    }
    /* A device can be listed and yet fail to start, for want of memory or of a working driver. */
    host_forget_errors();
    void *backend = ls_llama.ggml_backend_dev_init(device, NULL);
    if (!backend) {
        fail("the device %s does not start: %s", name, host_errors());
    }
    ls_llama.ggml_backend_free(backend);
    if (devices->count == 0 || devices->numerics_version) {
        devices->numerics_version = host_numerics_version(device);
    }
    devices->is_cpu = devices->is_cpu || device == ls_llama.ggml_backend_dev_by_name("CPU");
    devices->list[devices->count++] = device;
    append_line(devices->names, sizeof devices->names, ",", name);
}

void devices_start_numerics1(const char *family, struct devices *devices) {
    void *device = host_numerics1_device(family);
    if (!device) {
        fail("the plugin has no device of numerics 1 for the %s family", family);
    }
    *devices = (struct devices){0};
    add_device(devices, device);
    devices->numerics_version = 1;
}

void devices_start(const char *names, struct devices *devices) {
    *devices = (struct devices){0};
    for (int i = 0; !names && host_plugin_device(i); i++) {
        add_device(devices, host_plugin_device(i));
    }
    char *copy = names ? text_of("%s", names) : NULL;
    for (char *rest = copy; rest;) {
        add_device(devices, device_named(strsep(&rest, ",")));
    }
    free(copy);
    if (devices->is_cpu && devices->count > 1) {
        fail("CPU cannot be listed with other devices");
    }
}
