#include "cli/host/model.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "compat/llama/abi.h"
#include "compat/llama/varying_graphs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const char cache_types[] = "f32 f16 bf16 q8_0 q4_0 q4_1 iq4_nl q5_0 q5_1";

int64_t model_check_file(const char *what, const char *path) {
    char header[24]; /* magic, version, and the counts of tensors and of keys */
    struct stat status = {0};
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        fail("the %s %s is %s", what, path, S_ISDIR(status.st_mode) ? "a directory" : "not a regular file");
    }
    FILE *file = fopen(path, "rb");
    if (!file) {
        fail("cannot open the %s %s: %s", what, path, strerror(errno));
    }
    const size_t size = fread(header, 1, sizeof header, file);
    fclose(file);
    if (size == 0) {
        fail("the %s %s is empty", what, path);
    }
    if (memcmp(header, "GGUF", size < 4 ? size : 4) != 0) {
        fail("the %s %s is not a GGUF file: it does not start with \"GGUF\"", what, path);
    }
    if (size < sizeof header) {
        fail("the %s %s is truncated: it ends after %zu bytes", what, path, size);
    }
    return status.st_size;
}

void model_check_files(const struct options *options) {
    model_check_file("model", options->model);
    if (options->lora) {
        model_check_file("adapter", options->lora);
    }
    if (options->mmproj) {
        model_check_file("encoder", options->mmproj);
    }
}

bool model_is_cache_type(const char *name) {
    return is_one_of(name, cache_types);
}

int model_cache_type(const char *name) {
    for (int type = 0; type <= LS_LLAMA_LAST_CACHE_TYPE && model_is_cache_type(name); type++) {
        const char *known = ls_llama.ggml_type_name(type);
        if (known && strcmp(known, name) == 0) {
            return type;
        }
    }
    fail("\"%s\" is not a cache type. Allowed: %s.", name, cache_types);
}

static bool show_loading(float fraction, void *user) {
    (void)user;
    progress("loading the model", (int)(fraction * 100), 100);
    return true;
}

static void *load(const char *path, struct ls_llama_model_params params) {
    host_forget_errors();
    void *handle = ls_llama.llama_model_load_from_file(path, params);
    if (!handle) {
        const char *why = host_errors();
        const bool ends_early = strstr(why, "within the file bounds") || strstr(why, "failed to read");
        fail("cannot load the model %s: %s%s", path, ends_early ? "it is truncated or damaged: " : "", why);
    }
    return handle;
}

void model_check_whole(const char *path) {
    model_check_file("model", path);
    if (!ls_llama_bind_models()) {
        struct ls_llama_model_params params = ls_llama.llama_model_default_params();
        params.vocab_only = true; /* it still checks where each tensor lies */
        ls_llama.llama_model_free(load(path, params));
    }
}

/* The text is empty if the model lacks the key. */
static void read_rope_key(void *handle, const char *architecture, const char *name, char *text, size_t size) {
    char *key = text_of("%s.rope.scaling.%s", architecture, name);
    if (ls_llama.llama_model_meta_val_str(handle, key, text, size) < 0) {
        *text = '\0';
    }
    free(key);
}

/* llama.cpp takes the long factors when a sequence's context exceeds the original one, and its tools' default is the
 * trained one. Phi-3's files name no type of scaling. YaRN has an original context too, but one set of factors. */
static int long_rope_context_of(void *handle, const char *architecture) {
    char type[16];
    char text[16];
    read_rope_key(handle, architecture, "type", type, sizeof type);
    read_rope_key(handle, architecture, "original_context_length", text, sizeof text);
    const long original = strtol(text, NULL, 10);
    const bool extends = original > 0 && original < ls_llama.llama_model_n_ctx_train(handle);
    return extends && (!*type || strcmp(type, "longrope") == 0) ? (int)original + 1 : 0;
}

int model_context(const struct model *model, int needed) {
    const int least = model->options->context ? model->options->context : model->long_rope_context;
    return needed > least ? needed : least;
}

struct model model_load(const struct options *options, const struct devices *devices) {
    if (options->moe_cache && !ls_llama_context_has("moe_cache_size")) {
        fail(
            "this llama.cpp has no expert cache; --moe-cache needs one with ggml 1.0, such as llama-cpp-python 0.3.38");
    }
    struct model model = {.options = options,
                          .devices = devices,
                          .cache_type_k = model_cache_type(options->cache_type_k),
                          .cache_type_v = model_cache_type(options->cache_type_v)};
    /* The host's CPU is what remains when the list is empty. */
    struct devices offloading = devices->is_cpu ? (struct devices){0} : *devices;
    struct ls_llama_model_params params = ls_llama.llama_model_default_params();
    params.devices = offloading.list;
    params.n_gpu_layers = devices->is_cpu ? 0 : options->gpu_layers;
    static struct ls_llama_override experts[2] = {{.pattern = "\\.ffn_\\w+exps"}}; /* the model keeps the pointer */
    experts[0].buft = ls_llama.ggml_backend_cpu_buffer_type();
    params.tensor_buft_overrides = options->cpu_moe ? experts : NULL;
    params.progress_callback = show_loading;
    model.handle = load(options->model, params);
    model.vocabulary = ls_llama.llama_vocab_n_tokens(ls_llama.llama_model_get_vocab(model.handle));
    model.window = ls_llama.llama_model_n_swa(model.handle);
    char architecture[64] = "";
    ls_llama.llama_model_meta_val_str(model.handle, "general.architecture", architecture, sizeof architecture);
    model.long_rope_context = long_rope_context_of(model.handle, architecture);
    model.graph_varies = ls_warning_for_architecture(architecture) != NULL;
    model.defers_copies = starts_with(architecture, "deepseek4");
    model.has_encoder = ls_llama.llama_model_has_encoder(model.handle);
    if (model.vocabulary < 4) {
        fail("%s has a vocabulary of %d tokens, too few to draw from", options->model, model.vocabulary);
    }
    model.is_recurrent =
        ls_llama.llama_model_is_recurrent(model.handle) || ls_llama.llama_model_is_hybrid(model.handle);
    if (options->lora) {
        host_forget_errors();
        model.adapter = ls_llama.llama_adapter_lora_init(model.handle, options->lora);
        if (!model.adapter) {
            fail("cannot load the adapter %s: %s", options->lora, host_errors());
        }
    }
    return model;
}
