#include "compat/host.h"

#include "compat/attempt.h"
#include "compat/codebooks.h"
#include "compat/layouts.h"
#include "env/log.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { CACHED_TYPES = 256 };

struct ls_host ls_host;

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

enum ls_type ls_match_type(int number) {
#define TYPE_NAME(name, host, ...) host,
    static const char *const names[] = {LS_TYPES(TYPE_NAME)};
    for (int type = 0; type < LS_TYPE_UNKNOWN; type++) {
        if (strcmp(ls_host.type_name(number), names[type]) == 0 &&
            ls_host.type_size(number) == (size_t)ls_block_bytes(type) &&
            ls_host.block_size(number) == ls_block_elements(type)) {
            return (enum ls_type)type;
        }
    }
    return LS_TYPE_UNKNOWN;
}

enum ls_type ls_host_type(const struct gg_tensor *tensor) {
    /* The host does not say how many types it has, so each is bound when a tensor first shows it. */
    static atomic_uchar bound[CACHED_TYPES]; /* the type plus one */
    if (tensor->type < 0 || tensor->type >= CACHED_TYPES) {
        return LS_TYPE_UNKNOWN;
    }
    int known = atomic_load_explicit(&bound[tensor->type], memory_order_relaxed);
    if (!known) {
        const enum ls_type type = ls_match_type(tensor->type);
        known = (int)(ls_has_codebook(ls_book_of(type)) ? type : LS_TYPE_UNKNOWN) + 1;
        atomic_store_explicit(&bound[tensor->type], (unsigned char)known, memory_order_relaxed);
    }
    return (enum ls_type)(known - 1);
}

int ls_host_use_count(const struct gg_graph *graph, const struct gg_tensor *tensor) {
    for (size_t probe = 0; graph->use_counts && probe < graph->slots; probe++) {
        const size_t slot = (((uintptr_t)tensor >> 4) + probe) % graph->slots;
        if (!(graph->slot_used[slot / 32] >> slot % 32 & 1)) {
            break;
        }
        if (graph->slot_keys[slot] == tensor) {
            return graph->use_counts[slot];
        }
    }
    return -1;
}
