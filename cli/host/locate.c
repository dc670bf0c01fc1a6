#include "cli/host/locate.h"

#include "cli/common/util.h"
#include "env/knobs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PLUGIN_NAME "libggml-lockstep.so"

/* From the command: in a build directory, and installed. */
static const char *const plugin_folders[] = {".", LS_INSTALLED_PLUGIN};

/* Under a host: an installed prefix, a build directory, a source tree, or the binaries' own directory. */
static const char *const library_folders[] = {"lib", "lib64", "bin", "build/bin", ".", "../lib", "../lib64"};
static const char *const tool_folders[] = {"bin", "build/bin", "."};

void path_to_parent(char *path) {
    char *slash = strrchr(path, '/');
    if (slash) {
        slash[slash == path] = '\0';
    }
}

static bool is_file(const char *path, int access_mode) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, access_mode) == 0;
}

static bool join(char path[PATH_MAX], const char *root, const char *folder, const char *name) {
    return snprintf(path, PATH_MAX, "%s/%s/%s", root, folder, name) < PATH_MAX;
}

static void own_folder(char path[PATH_MAX]) {
    if (!realpath("/proc/self/exe", path)) {
        fail("cannot find this program's own path (%s); give --host and --plugin", strerror(errno));
    }
    path_to_parent(path);
}

/* The prefix that the command is installed in, or else the checkout's .local/host. */
static bool nearby_host(char path[PATH_MAX]) {
    char folder[PATH_MAX];
    own_folder(folder);
    const bool is_installed = join(path, folder, LS_INSTALLED_PLUGIN, PLUGIN_NAME) && is_file(path, R_OK);
    path_to_parent(folder);
    return snprintf(path, PATH_MAX, "%s%s", folder, is_installed ? "" : "/.local/host") < PATH_MAX;
}

static const char *named_host(const struct options *options) {
    return options->host ? options->host : ls_knobs()->host;
}

void locate_plugin(const struct options *options, char path[PATH_MAX]) {
    if (options->plugin) {
        if (!realpath(options->plugin, path)) {
            fail("cannot use the plugin %s: %s", options->plugin, strerror(errno));
        }
        return;
    }
    char folder[PATH_MAX];
    char place[PATH_MAX];
    own_folder(folder);
    for (int i = 0; i < COUNT(plugin_folders); i++) {
        if (join(place, folder, plugin_folders[i], PLUGIN_NAME) && realpath(place, path)) {
            return;
        }
    }
    fail("there is no " PLUGIN_NAME " in %s or its " LS_INSTALLED_PLUGIN "; build it, or give --plugin PATH", folder);
}

static bool find_on_path(const char *name, char path[PATH_MAX]) {
    for (const char *entry = ls_env_foreign("PATH"); entry;) {
        const int length = (int)strcspn(entry, ":");
        /* An empty entry means the current directory. */
        if (snprintf(path, PATH_MAX, "%.*s%s/%s", length, entry, length ? "" : ".", name) < PATH_MAX &&
            is_file(path, X_OK)) {
            return true;
        }
        entry = entry[length] ? entry + length + 1 : NULL;
    }
    return false;
}

static bool find_tool_in(const char *host, const char *name, char path[PATH_MAX]) {
    for (int i = 0; i < COUNT(tool_folders); i++) {
        if (join(path, host, tool_folders[i], name) && is_file(path, X_OK)) {
            return true;
        }
    }
    return false;
}

bool locate_program(const char *name, char path[PATH_MAX]) {
    return strchr(name, '/') ? snprintf(path, PATH_MAX, "%s", name) < PATH_MAX && is_file(path, X_OK)
                             : find_on_path(name, path);
}

void locate_tool(const struct options *options, char path[PATH_MAX]) {
    const char *name = options->tool[0];
    const char *host = named_host(options);
    char local[PATH_MAX];
    if (strchr(name, '/')) {
        if (!locate_program(name, path)) {
            fail("cannot run %s: %s", name, access(name, F_OK) ? strerror(errno) : "not an executable file");
        }
    } else if (host) {
        if (!find_tool_in(host, name, path) && !find_on_path(name, path)) {
            fail("cannot find %s in %s or on PATH", name, host);
        }
    } else if (!find_on_path(name, path) && !(nearby_host(local) && find_tool_in(local, name, path))) {
        fail("cannot find %s on PATH or in %s; give --host PREFIX or set LOCKSTEP_HOST", name, local);
    }
}

static bool find_library_in(const char *host, char path[PATH_MAX]) {
    static const char *const names[] = {"libllama.so", "libllama.so.0"};
    char candidate[PATH_MAX];
    for (int i = 0; i < COUNT(library_folders) * COUNT(names); i++) {
        if (join(candidate, host, library_folders[i / COUNT(names)], names[i % COUNT(names)]) &&
            is_file(candidate, R_OK) && realpath(candidate, path)) {
            return true;
        }
    }
    return false;
}

bool locate_library_beside(const char *file, char path[PATH_MAX]) {
    char folder[PATH_MAX];
    if (!realpath(file, folder)) {
        return false;
    }
    path_to_parent(folder);
    return find_library_in(folder, path);
}

void locate_library(const struct options *options, char path[PATH_MAX]) {
    static const char shared[] = "llama.cpp must be built with shared libraries";
    const char *host = named_host(options);
    char place[PATH_MAX];
    if (host && strstr(basename(host), "libllama.so") && realpath(host, path)) {
        return;
    }
    if (host) {
        if (!find_library_in(host, path)) {
            fail("%s names %s, which holds no libllama.so: %s", options->host ? "--host" : "LOCKSTEP_HOST", host,
                 access(host, F_OK) ? strerror(errno) : shared);
        }
        return;
    }
    if (options->tool) {
        locate_tool(options, place);
        if (locate_library_beside(place, path)) {
            return;
        }
    }
    if (find_on_path("llama-server", place) && locate_library_beside(place, path)) {
        return;
    }
    if (!nearby_host(place) || !find_library_in(place, path)) {
        fail("found no libllama.so near %sllama-server on PATH, nor in %s; give --host PREFIX or set "
             "LOCKSTEP_HOST (%s)",
             options->tool ? "the tool or " : "", place, shared);
    }
}
