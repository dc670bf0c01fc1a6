#include "compat/llama/gguf.h"

#include <dlfcn.h>
#include <string.h>

enum { TYPE_UINT32 = 4, TYPE_STRING = 8 }; /* fixed by the file format */

struct init_params {
    bool no_alloc;
    void **context;
};

#define CALLS(X)                                                                                                       \
    X(void *, gguf_init_from_file, (const char *, struct init_params))                                                 \
    X(int64_t, gguf_get_n_kv, (void *))                                                                                \
    X(int64_t, gguf_find_key, (void *, const char *))                                                                  \
    X(int64_t, gguf_find_tensor, (void *, const char *))                                                               \
    X(const char *, gguf_get_key, (void *, int64_t))                                                                   \
    X(int, gguf_get_kv_type, (void *, int64_t))                                                                        \
    X(const char *, gguf_get_val_str, (void *, int64_t))                                                               \
    X(uint32_t, gguf_get_val_u32, (void *, int64_t))

#define MEMBER(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
static struct { CALLS(MEMBER) } host;

const char *ls_gguf_bind(const char *library) {
#define SLOT(result, name, parameters) {#name, (void *)&host.name},
    static const struct {
        const char *name;
        void *slot;
    } calls[] = {CALLS(SLOT)};
    void *handle = dlopen(library, RTLD_LAZY);
    for (size_t i = 0; i < sizeof calls / sizeof calls[0]; i++) {
        void *address = handle ? dlsym(handle, calls[i].name) : NULL;
        if (!address) {
            return dlerror();
        }
        memcpy(calls[i].slot, (const void *)&address, sizeof address);
    }
    return NULL;
}

void *ls_gguf_open(const char *path) {
    return host.gguf_init_from_file(path, (struct init_params){.no_alloc = true});
}

/* The key's number, or -1. ggml aborts when it is asked for a value as another type. */
static int64_t find(void *file, const char *key, int type) {
    const int64_t id = host.gguf_find_key(file, key);
    return id >= 0 && host.gguf_get_kv_type(file, id) == type ? id : -1;
}

const char *ls_gguf_text(void *file, const char *key) {
    const int64_t id = find(file, key, TYPE_STRING);
    return id < 0 ? "" : host.gguf_get_val_str(file, id);
}

uint32_t ls_gguf_number(void *file, const char *key) {
    const int64_t id = find(file, key, TYPE_UINT32);
    return id < 0 ? 0 : host.gguf_get_val_u32(file, id);
}

bool ls_gguf_has_key_starting(void *file, const char *prefix) {
    for (int64_t id = 0; id < host.gguf_get_n_kv(file); id++) {
        if (strncmp(host.gguf_get_key(file, id), prefix, strlen(prefix)) == 0) {
            return true;
        }
    }
    return false;
}

bool ls_gguf_has_tensor(void *file, const char *name) {
    return host.gguf_find_tensor(file, name) >= 0;
}
