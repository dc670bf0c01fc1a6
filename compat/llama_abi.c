#include "compat/llama_abi.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

struct ls_llama ls_llama;

static void *handle;
static char reason[256];

struct call {
    const char *name;
    void *slot;
};
#define CALL(result, name, parameters) {#name, (void *)&ls_llama.name},

static const char *bind_calls(const struct call *calls, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(handle, calls[i].name);
        if (!address) {
            snprintf(reason, sizeof reason, "it has no function %s", calls[i].name);
            return reason;
        }
        memcpy(calls[i].slot, (const void *)&address, sizeof address);
    }
    return NULL;
}

const char *ls_llama_open(const char *library) {
    static const struct call calls[] = {LS_LLAMA_DEVICE_CALLS(CALL)};
    /* Global, as in llama.cpp's own tools: a backend may leave ggml's symbols to the process. */
    handle = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    return handle ? bind_calls(calls, sizeof calls / sizeof calls[0]) : dlerror();
}

struct field {
    const char *name;
    bool as_declared;
};
#define FIELD(type, name, preset) {#name, defaults.name == (preset)},

static const char *check_fields(const char *owner, const struct field *fields, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!fields[i].as_declared) {
            snprintf(reason, sizeof reason, "its %s has another layout (%s does not hold its known default)", owner,
                     fields[i].name);
            return reason;
        }
    }
    return NULL;
}

static const char *check_model_params(void) {
    const struct ls_llama_model_params defaults = ls_llama.llama_model_default_params();
    const struct field fields[] = {LS_LLAMA_MODEL_FIELDS(FIELD)};
    return check_fields("llama_model_params", fields, sizeof fields / sizeof fields[0]);
}

static const char *check_context_params(void) {
    const struct ls_llama_context_params defaults = ls_llama.llama_context_default_params();
    const struct field fields[] = {LS_LLAMA_CONTEXT_FIELDS(FIELD)};
    return check_fields("llama_context_params", fields, sizeof fields / sizeof fields[0]);
}

const char *ls_llama_bind_models(void) {
    static const struct call calls[] = {LS_LLAMA_MODEL_CALLS(CALL)};
    const char *problem = bind_calls(calls, sizeof calls / sizeof calls[0]);
    problem = problem ? problem : check_model_params();
    return problem ? problem : check_context_params();
}
