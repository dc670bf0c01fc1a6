#include "cli/host/host.h"

#include "cli/common/util.h"
#include "cli/host/locate.h"
#include "compat/ggml/abi.h"
#include "compat/llama/abi.h"
#include "compat/llama/mtmd.h"
#include "include/lockstep.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static char library[PATH_MAX];
static _Thread_local char errors[768];
static void *plugin;

static void keep_errors(int level, const char *text, void *user) {
    (void)user;
    if (level == LS_LLAMA_LOG_ERROR) {
        append_line(errors, sizeof errors, "; ", text);
    }
}

const char *host_errors(void) {
    return *errors ? errors : "llama.cpp gave no reason";
}

void host_forget_errors(void) {
    errors[0] = '\0';
}

/* Whether a comma-separated list, or NULL, names a device that starts with prefix. */
static bool names_include(const char *names, const char *prefix) {
    for (; names; names = strchr(names, ',')) {
        names += *names == ',';
        if (strncasecmp(names, prefix, strlen(prefix)) == 0) {
            return true;
        }
    }
    return false;
}

void host_disable_vulkan(const char *names) {
    if (!names_include(names, "Vulkan")) {
        setenv("GGML_DISABLE_VULKAN", "1", 0);
    }
}

/* A host built with GGML_BACKEND_DL has no backend, not even the CPU, until it is told where to look. */
static void load_host_backends(void) {
    char folder[PATH_MAX];
    memcpy(folder, library, sizeof folder);
    path_to_parent(folder);
    char *programs = text_of("%s/../bin", folder);
    const char *const places[] = {folder, programs, NULL /* the host's own search */};
    unsetenv("GGML_BACKEND_PATH"); /* the search would load that too */
    for (int i = 0; i < COUNT(places) && !ls_llama.ggml_backend_dev_by_name("CPU"); i++) {
        ls_llama.ggml_backend_load_all_from_path(places[i]);
    }
    free(programs);
    if (!ls_llama.ggml_backend_dev_by_name("CPU")) {
        fail("%s finds no CPU backend, which llama.cpp cannot do without", library);
    }
}

static void load_plugin(const char *path) {
    host_forget_errors();
    plugin = ls_llama.ggml_backend_load(path);
    if (!plugin) {
        fail("%s could not load the plugin %s: %s", library, path, host_errors());
    }
    if (ls_llama.ggml_backend_reg_dev_count(plugin) == 0) {
        fail("the plugin %s offers no device in %s", path, library);
    }
}

static void refuse_if(const char *problem) {
    if (problem) {
        fail("cannot use %s: %s. The tested llama.cpp is build " LS_LLAMA_TESTED_BUILD
             ", or that of llama-cpp-python 0.3.38.",
             library, problem);
    }
}

void host_open(const struct options *options) {
    char path[PATH_MAX];
    const bool needs_plugin = options->command == COMMAND_RUN || options->plugin || !options->devices ||
                              names_include(options->devices, "LOCKSTEP");
    locate_library(options, library);
    if (needs_plugin) {
        locate_plugin(options, path);
    }
    host_disable_vulkan(options->devices);
    refuse_if(ls_llama_open(library));
    ls_llama.llama_log_set(keep_errors, NULL);
    load_host_backends();
    if (needs_plugin) {
        load_plugin(path);
    }
}

void host_require_models(void) {
    refuse_if(ls_llama_bind_models());
    ls_llama.llama_backend_init();
}

void host_require_encoders(void) {
    char *pattern = text_of("%.*s/libmtmd.so*", (int)(strrchr(library, '/') - library), library);
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0) {
        fail("an encoder needs llama.cpp's libmtmd.so, and there is none beside %s", library);
    }
    const char *problem = ls_mtmd_bind(found.gl_pathv[0]);
    if (problem) {
        fail("cannot use %s: %s", found.gl_pathv[0], problem);
    }
    ls_mtmd.mtmd_helper_log_set(keep_errors, NULL);
    globfree(&found);
    free(pattern);
}

static void *function_of(void *device, const char *name) {
    return ls_llama.ggml_backend_reg_get_proc_address(ls_llama.ggml_backend_dev_backend_reg(device), name);
}

int host_numerics_version(void *device) {
    const lockstep_numerics_version_t version =
        (lockstep_numerics_version_t)function_of(device, "lockstep_numerics_version");
    return version ? version() : 0;
}

const char *host_family(void *device) {
    const lockstep_device_family_t family = (lockstep_device_family_t)function_of(device, "lockstep_device_family");
    return family ? family(device) : NULL;
}

const char *host_self_check(void *device) {
    const lockstep_device_self_check_t check =
        (lockstep_device_self_check_t)function_of(device, "lockstep_device_self_check");
    return check ? check(device) : NULL;
}

void *host_numerics1_device(const char *family) {
    const lockstep_numerics1_device_t device =
        plugin ? (lockstep_numerics1_device_t)ls_llama.ggml_backend_reg_get_proc_address(plugin,
                                                                                         "lockstep_numerics1_device")
               : NULL;
    return device ? device(family) : NULL;
}

void *host_plugin_device(int index) {
    const bool exists = (size_t)index < ls_llama.ggml_backend_reg_dev_count(plugin);
    void *device = exists ? ls_llama.ggml_backend_reg_dev_get(plugin, (size_t)index) : NULL;
    return device && ls_llama.ggml_backend_dev_type(device) != GG_DEVICE_TYPE_ACCEL ? device : NULL;
}

bool host_plugin_computes(const void *node) {
    const lockstep_computes_in_host_memory_t computes =
        plugin ? (lockstep_computes_in_host_memory_t)ls_llama.ggml_backend_reg_get_proc_address(
                     plugin, "lockstep_computes_in_host_memory")
               : NULL;
    return computes && computes(node);
}
