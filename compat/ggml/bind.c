#include "compat/ggml/bind.h"

#include "compat/ggml/attempt.h"
#include "compat/ggml/host.h"
#include "compat/ggml/layouts.h"
#include "env/log.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    size_t field;
} symbols[] = {
    {"ggml_version", offsetof(struct ls_host, version)},
    {"ggml_op_desc", offsetof(struct ls_host, op_name)},
    {"ggml_type_name", offsetof(struct ls_host, type_name)},
    {"ggml_type_size", offsetof(struct ls_host, type_size)},
    {"ggml_blck_size", offsetof(struct ls_host, block_size)},
    {"ggml_nbytes", offsetof(struct ls_host, tensor_bytes)},
    {"ggml_backend_buffer_init", offsetof(struct ls_host, buffer_init)},
    {"ggml_backend_buft_alloc_buffer", offsetof(struct ls_host, alloc_buffer)},
    {"ggml_backend_cpu_buffer_type", offsetof(struct ls_host, cpu_buffer_type)},
    {"ggml_backend_cpu_buffer_from_ptr", offsetof(struct ls_host, cpu_buffer_from_ptr)},
    {"ggml_backend_buffer_is_host", offsetof(struct ls_host, is_host_buffer)},
    {"ggml_backend_buft_is_host", offsetof(struct ls_host, is_host_type)},
    {"ggml_backend_buffer_get_type", offsetof(struct ls_host, type_of_buffer)},
    {"ggml_backend_buft_get_device", offsetof(struct ls_host, device_of_type)},
    {"ggml_backend_get_device", offsetof(struct ls_host, device_of_backend)},
    {"ggml_backend_dev_backend_reg", offsetof(struct ls_host, registry_of_device)},
    {"ggml_get_name", offsetof(struct ls_host, name_of_tensor)},
};

/* A handle on a library that is loaded already, if ggml can be reached through it. NULL names the program. */
static void *open_with_ggml(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (library && !dlsym(library, "ggml_type_name")) {
        dlclose(library);
        return NULL;
    }
    return library;
}

static int find_base_library(struct dl_phdr_info *info, size_t size, void *path) {
    (void)size;
    if (!strstr(info->dlpi_name, "libggml-base")) {
        return 0;
    }
    *(const char **)path = info->dlpi_name;
    return 1;
}

/* Python hosts load ggml with RTLD_LOCAL, and may hold several copies, so the caller's own comes first. */
static void *find_ggml(const void *caller) {
    Dl_info info;
    void *library = dladdr(caller, &info) ? open_with_ggml(info.dli_fname) : NULL;
    if (!library) {
        library = open_with_ggml(NULL);
    }
    const char *path = NULL;
    if (!library && dl_iterate_phdr(find_base_library, (void *)&path)) {
        library = open_with_ggml(path);
    }
    return library;
}

/* The release's number, or 0 if the text does not start with three numbers. */
static long release_of(const char *version) {
    long major = -1;
    long minor = -1;
    long patch = -1;
    sscanf(version, "%3ld.%3ld.%3ld", &major, &minor, &patch);
    return major < 0 || minor < 0 || patch < 0 ? 0 : (major * 1000 + minor) * 1000 + patch;
}

static void measure(void *context, const void *unused) {
    (void)context, (void)unused;
    ls_about_to_call("accessor of an object's member");
    const char *difference = ls_measure_layouts();
    if (difference) {
        ls_give_up("%s", difference);
    }
}

void ls_refuse_host(const char *difference) {
    ls_log(LS_LOG_ERROR,
           "unknown host: ggml %s: %s. No device is offered. Use a host with ggml 0.9.11 to 1.0, such as llama.cpp "
           "9222 or llama-cpp-python 0.3.38",
           ls_host.version ? ls_host.version() : "of unknown version", difference);
}

bool ls_host_bind(const void *caller) {
    void *library = find_ggml(caller);
    if (!library) {
        ls_log(LS_LOG_ERROR, "this process has no ggml library to bind to, so no device is offered");
        return false;
    }
    const char *missing = NULL;
    for (size_t i = 0; i < sizeof symbols / sizeof symbols[0]; i++) {
        void *address = dlsym(library, symbols[i].name);
        memcpy((char *)&ls_host + symbols[i].field, (const void *)&address, sizeof address);
        missing = address || missing ? missing : symbols[i].name;
    }
    const void *traits = dlsym(library, "ggml_get_type_traits");
    memcpy((void *)&ls_host.type_traits, (const void *)&traits, sizeof traits);
    const void *by_name = dlsym(library, "ggml_backend_dev_by_name");
    memcpy((void *)&ls_host.device_by_name, (const void *)&by_name, sizeof by_name);
    if (missing) {
        char difference[128];
        snprintf(difference, sizeof difference, "it has no function %s", missing);
        ls_refuse_host(difference);
        return false;
    }
    ls_host.library = library;
    ls_host.release = release_of(ls_host.version());
    ls_host.skips_experts = ls_host.release >= LS_GGML_1_0;
    const char *difference = !ls_host.release                   ? "that is no release number"
                             : ls_host.release < LS_GGML_0_9_11 ? "it is too old"
                             : ls_host.release >= LS_GGML_0_22  ? ls_attempt(measure, NULL)
                                                                : ls_measure_layouts();
    if (difference) {
        ls_refuse_host(difference);
    }
    return !difference;
}
