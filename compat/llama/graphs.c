#include "compat/llama/graphs.h"

#include "compat/llama/gguf.h"

#include <dlfcn.h>

struct ls_graph_calls ls_graphs;

const char *ls_graphs_bind(const char *library) {
    void *handle = dlopen(library, RTLD_LAZY);
    bool is_bound = handle;
#define BIND(result, name, parameters) is_bound = is_bound && (*(void **)&ls_graphs.name = dlsym(handle, #name));
    LS_GRAPH_CALLS(BIND)
    return is_bound ? ls_gguf_bind(library) : dlerror();
}
