/* A backend library that offers the ggml RPC servers named in RPC_SERVERS, so that the probe can use them. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

__attribute__((visibility("default"))) void *ggml_backend_init(void);

/* Each server is a registry of its own. The host registers the last, which this returns. */
void *ggml_backend_init(void) {
    void *(*add_server)(const char *) = (void *(*)(const char *))dlsym(RTLD_DEFAULT, "ggml_backend_rpc_add_server");
    void (*enlist)(void *) = (void (*)(void *))dlsym(RTLD_DEFAULT, "ggml_backend_register");
    const char *servers = getenv("RPC_SERVERS");
    char *list = add_server && enlist && servers ? strdup(servers) : NULL;
    void *last = NULL;
    for (char *rest = list; rest;) {
        if (last) {
            enlist(last);
        }
        last = add_server(strsep(&rest, ","));
    }
    free(list);
    return last;
}
