#include "compat/llama/abi.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

struct ls_llama ls_llama;

static void *handle;
static char reason[256];

#define CALL(result, name, parameters) {#name, (void *)&ls_llama.name},

const char *ls_llama_bind_calls(void *library, const struct ls_llama_call *calls, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, calls[i].name);
        if (!address) {
            snprintf(reason, sizeof reason, "it has no function %s", calls[i].name);
            return reason;
        }
        memcpy(calls[i].slot, (const void *)&address, sizeof address);
    }
    return NULL;
}

const char *ls_llama_open(const char *library) {
    static const struct ls_llama_call calls[] = {LS_LLAMA_DEVICE_CALLS(CALL)};
    /* Global, as in llama.cpp's own tools: a backend may leave ggml's symbols to the process. */
    handle = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    return handle ? ls_llama_bind_calls(handle, calls, sizeof calls / sizeof calls[0]) : dlerror();
}

/* The host's parameters travel by value, in memory, as a function's result or its last argument. So this, which is
 * larger, can stand in for either struct. */
struct host_params {
    _Alignas(8) unsigned char bytes[512];
};

struct field {
    const char *name;
    size_t offset, size;
    int layouts;
};

enum { MOST_FIELDS = 64, LACKING = -1, IN_DOUBT = -2 };

struct params {
    const char *name;
    const struct field *fields; /* up to one with no name */
    const void *presets;
    struct host_params defaults;
    int places[MOST_FIELDS]; /* each field's offset in the host's struct, or LACKING or IN_DOUBT */
};

/* A known layout, with a field of `size` bytes added before the one numbered `before`. A size of 0 adds none. */
struct guess {
    int layout, before;
    size_t size;
};

#define PRESET(type, name, preset, layouts) .name = (preset),
#define FIELD(owner, type, name, layouts) {#name, offsetof(struct owner, name), sizeof(type), LS_LLAMA_##layouts},
#define MODEL_FIELD(type, name, preset, layouts) FIELD(ls_llama_model_params, type, name, layouts)
#define CONTEXT_FIELD(type, name, preset, layouts) FIELD(ls_llama_context_params, type, name, layouts)
static const struct ls_llama_model_params model_presets = {LS_LLAMA_MODEL_FIELDS(PRESET)};
static const struct ls_llama_context_params context_presets = {LS_LLAMA_CONTEXT_FIELDS(PRESET)};
static const struct field model_fields[] = {LS_LLAMA_MODEL_FIELDS(MODEL_FIELD){0}};
static const struct field context_fields[] = {LS_LLAMA_CONTEXT_FIELDS(CONTEXT_FIELD){0}};
_Static_assert(sizeof context_fields / sizeof context_fields[0] <= MOST_FIELDS,
               "the larger struct has too many fields");
static struct params model = {.name = "llama_model_params", .fields = model_fields, .presets = &model_presets};
static struct params context = {.name = "llama_context_params", .fields = context_fields, .presets = &context_presets};

static struct {
    struct host_params (*model_defaults)(void), (*context_defaults)(void);
    void *(*load)(const char *, struct host_params);
    void *(*init)(void *, struct host_params);
} host;

/* Every field is aligned to its size. */
static size_t aligned(size_t at, size_t size) {
    return (at + size - 1) / size * size;
}

/* Finds each field's place. Returns the number of the first that does not hold its known default, or -1. */
static int try_guess(const struct params *params, struct guess guess, int places[MOST_FIELDS]) {
    size_t at = 0;
    for (int i = 0; params->fields[i].name; i++) {
        const struct field *field = &params->fields[i];
        if (guess.size && i == guess.before) {
            at = aligned(at, guess.size) + guess.size;
        }
        places[i] = LACKING;
        if (field->layouts & guess.layout) {
            at = aligned(at, field->size);
            if (memcmp(params->defaults.bytes + at, (const char *)params->presets + field->offset, field->size) != 0) {
                return i;
            }
            places[i] = (int)at;
            at += field->size;
        }
    }
    return -1;
}

/* A new field may look like its neighbours, so several guesses can fit. A place is known if they all agree on it. */
static bool fit_added_field(struct params *params) {
    static const size_t sizes[] = {1, 4, 8};
    int fits = 0;
    for (int before = 0; params->fields[before].name; before++) {
        for (size_t size = 0; size < sizeof sizes / sizeof sizes[0]; size++) {
            int places[MOST_FIELDS] = {0};
            if (try_guess(params, (struct guess){LS_LLAMA_NEWEST, before, sizes[size]}, places) < 0) {
                for (int i = 0; i < MOST_FIELDS; i++) {
                    params->places[i] = fits && params->places[i] != places[i] ? IN_DOUBT : places[i];
                }
                fits++;
            }
        }
    }
    return fits > 0;
}

/* Finds the layout in which every field holds its known default. */
static const char *check_fields(struct params *params, struct host_params defaults) {
    int farthest = 0;
    params->defaults = defaults;
    for (int layout = 1; layout & LS_LLAMA_ANY; layout *= 2) {
        const int misfit = try_guess(params, (struct guess){.layout = layout}, params->places);
        if (misfit < 0) {
            return NULL;
        }
        farthest = misfit > farthest ? misfit : farthest;
    }
    if (fit_added_field(params)) {
        return NULL;
    }
    snprintf(reason, sizeof reason, "its %s has another layout (%s does not hold its known default)", params->name,
             params->fields[farthest].name);
    return reason;
}

/* Through the host's logger, where callers look for the reason that a model or a context was not made. */
static void report_doubt(const struct params *params, const struct field *field) {
    void (*get_logger)(ls_llama_logger *, void **) =
        (void (*)(ls_llama_logger *, void **))dlsym(handle, "llama_log_get");
    ls_llama_logger logger = NULL;
    void *user = NULL;
    if (get_logger) {
        get_logger(&logger, &user);
    }
    snprintf(reason, sizeof reason, "this llama.cpp's %s has a new field, which leaves the place of %s in doubt\n",
             params->name, field->name);
    if (logger) {
        logger(LS_LLAMA_LOG_ERROR, reason, user);
    }
}

static bool convert(const struct params *params, const void *ours, struct host_params *theirs) {
    *theirs = params->defaults;
    for (int i = 0; params->fields[i].name; i++) {
        const struct field *field = &params->fields[i];
        const char *value = (const char *)ours + field->offset;
        if (params->places[i] >= 0) {
            memcpy(theirs->bytes + params->places[i], value, field->size);
        } else if (params->places[i] == IN_DOUBT &&
                   memcmp(value, (const char *)params->presets + field->offset, field->size) != 0) {
            report_doubt(params, field);
            return false;
        }
    }
    return true;
}

bool ls_llama_context_has(const char *field) {
    for (int i = 0; context.fields[i].name; i++) {
        if (strcmp(context.fields[i].name, field) == 0) {
            return context.places[i] != LACKING;
        }
    }
    return false;
}

static struct ls_llama_model_params model_defaults(void) {
    return model_presets;
}

static struct ls_llama_context_params context_defaults(void) {
    return context_presets;
}

static void *load(const char *path, struct ls_llama_model_params params) {
    struct host_params theirs;
    return convert(&model, &params, &theirs) ? host.load(path, theirs) : NULL;
}

static void *init(void *loaded, struct ls_llama_context_params params) {
    struct host_params theirs;
    return convert(&context, &params, &theirs) ? host.init(loaded, theirs) : NULL;
}

const char *ls_llama_bind_models(void) {
    static const struct ls_llama_call calls[] = {
        LS_LLAMA_MODEL_CALLS(CALL){"llama_model_default_params", (void *)&host.model_defaults},
        {"llama_context_default_params", (void *)&host.context_defaults},
        {"llama_model_load_from_file", (void *)&host.load},
        {"llama_init_from_model", (void *)&host.init}};
    const char *problem = ls_llama_bind_calls(handle, calls, sizeof calls / sizeof calls[0]);
    ls_llama.llama_model_default_params = model_defaults;
    ls_llama.llama_context_default_params = context_defaults;
    ls_llama.llama_model_load_from_file = load;
    ls_llama.llama_init_from_model = init;
    problem = problem ? problem : check_fields(&model, host.model_defaults());
    return problem ? problem : check_fields(&context, host.context_defaults());
}
