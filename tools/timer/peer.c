#include "tools/timer/peer.h"

#include "cli/common/util.h"
#include "cli/host/host.h"
#include "cli/host/locate.h"
#include "compat/llama/abi.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>

/* The peer must find the host's libggml-base, not one that lies beside it. */
static void load_base(const char *library) {
    char *folder = text_of("%s", library);
    path_to_parent(folder);
    char *pattern = text_of("%s/libggml-base.so*", folder);
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0 || !dlopen(found.gl_pathv[0], RTLD_NOW | RTLD_GLOBAL)) {
        fail("the peer needs the host's libggml-base.so, and none in %s loads", folder);
    }
    globfree(&found);
    free(pattern);
    free(folder);
}

static int api_version(const void *registry) {
    return *(const int *)registry;
}

const char *peer_open(const struct options *options, const char *path) {
    char library[PATH_MAX];
    locate_library(options, library);
    load_base(library);
    /* Loaded before the host, the peer takes the place of any ggml-cuda that the host links. */
    void *handle = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    void *(*entry)(void) = handle ? (void *(*)(void))dlsym(handle, "ggml_backend_cuda_reg") : NULL;
    if (!entry) {
        fail("the peer %s gives no device CUDA0: %s", path, dlerror());
    }
    host_open(options);
    void *registry = entry();
    const void *hosts = ls_llama.ggml_backend_dev_backend_reg(ls_llama.ggml_backend_dev_by_name("CPU"));
    if (registry && api_version(registry) != api_version(hosts)) {
        fail("the peer %s has backend API %d, and the host has %d", path, api_version(registry), api_version(hosts));
    }
    if (!registry || ls_llama.ggml_backend_reg_dev_count(registry) == 0) {
        fail("the peer %s gives no device CUDA0: %s", path, host_errors());
    }
    void *device = ls_llama.ggml_backend_reg_dev_get(registry, 0);
    const char *name = ls_llama.ggml_backend_dev_name(device);
    void (*add)(void *) = (void (*)(void *))dlsym(RTLD_DEFAULT, "ggml_backend_register");
    if (add && !ls_llama.ggml_backend_dev_by_name(name)) {
        add(registry);
    }
    if (ls_llama.ggml_backend_dev_by_name(name) != device) {
        fail("the host's %s is not that of the peer %s; give the host's own libggml-cuda.so", name, path);
    }
    return name;
}
