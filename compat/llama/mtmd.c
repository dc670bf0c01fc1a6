#include "compat/llama/mtmd.h"

#include <dlfcn.h>
#include <stdlib.h>

struct ls_mtmd ls_mtmd;

/* The fields that both layouts of mtmd_context_params have behind their start. */
struct settings {
    const char *image_marker, *media_marker;
    int32_t flash_attn_type;
    uint8_t warmup;
    int32_t image_min_tokens, image_max_tokens;
    ls_llama_observer cb_eval;
    void *cb_eval_user_data;
};

/* It travels by value, in memory, so a larger struct can stand in for the host's. */
union params {
    struct {
        uint8_t use_gpu, print_timings;
        int32_t n_threads;
        struct settings settings;
    } by_variable; /* MTMD_BACKEND_DEVICE names the device */
    struct {
        uint8_t use_gpu;
        void *device;
        uint8_t print_timings;
        int32_t n_threads;
        struct settings settings;
    } with_device;
    unsigned char bytes[512];
};

/* Older hosts have no length in mtmd_input_text, and their two flags in its place. A length of 1 gives them the same
 * flags as these, so the prompt's marker is one character. */
struct text {
    const char *text;
    size_t text_len;
    bool add_special, parse_special;
};
static const char marker[] = "*";

static struct {
    union params (*defaults)(void);
    void *(*init)(const char *, void *, union params);
    int32_t (*tokenize)(void *, void *, const struct text *, void **, size_t);
    bool has_device;
} host;

static bool holds_defaults(int32_t threads, const struct settings *settings) {
    return threads == 4 && settings->flash_attn_type == -1 && settings->warmup == 1 &&
           settings->image_min_tokens == -1 && settings->image_max_tokens == -1 && !settings->cb_eval &&
           !settings->cb_eval_user_data;
}

#define CALL(result, name, parameters) {#name, (void *)&ls_mtmd.name},

const char *ls_mtmd_bind(const char *library) {
    static const struct ls_llama_call calls[] = {
        LS_MTMD_CALLS(CALL){"mtmd_context_params_default", (void *)&host.defaults},
        {"mtmd_init_from_file", (void *)&host.init},
        {"mtmd_tokenize", (void *)&host.tokenize}};
    static const struct ls_llama_call batch_calls[] = {LS_MTMD_BATCH_CALLS(CALL)};
    void *handle = dlopen(library, RTLD_NOW);
    const char *problem = handle ? ls_llama_bind_calls(handle, calls, sizeof calls / sizeof calls[0]) : dlerror();
    if (problem) {
        return problem;
    }
    ls_mtmd.has_batches = !ls_llama_bind_calls(handle, batch_calls, sizeof batch_calls / sizeof batch_calls[0]);
    const union params defaults = host.defaults();
    host.has_device =
        !defaults.with_device.device && holds_defaults(defaults.with_device.n_threads, &defaults.with_device.settings);
    return host.has_device || holds_defaults(defaults.by_variable.n_threads, &defaults.by_variable.settings)
               ? NULL
               : "its mtmd_context_params has another layout";
}

void *ls_mtmd_load(const char *path, void *model, const struct ls_mtmd_settings *settings) {
    union params params = host.defaults();
    struct settings *theirs = host.has_device ? &params.with_device.settings : &params.by_variable.settings;
    theirs->media_marker = marker;
    theirs->flash_attn_type = settings->flash_attn_type;
    theirs->cb_eval = settings->observer;
    theirs->cb_eval_user_data = settings->observer_data;
    if (host.has_device) {
        params.with_device.device = settings->device;
        params.with_device.n_threads = settings->threads;
    } else {
        params.by_variable.n_threads = settings->threads;
    }
    /* The plugin reads it too, in any host. */
    setenv("MTMD_BACKEND_DEVICE", ls_llama.ggml_backend_dev_name(settings->device), 1);
    return host.init(path, model, params);
}

int32_t ls_mtmd_tokenize(void *encoder, void *chunks, void *bitmap) {
    return host.tokenize(encoder, chunks, &(struct text){marker, 1, .add_special = true}, &bitmap, 1);
}
