/* lockstep-context: one llama.cpp context from its making through a context shift. See docs/internals/testing.md. */
#include "tests/common/tables.h"
#include "tests/common/util.h"

#include <dlfcn.h>
#include <errno.h>
#include <llama.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "usage: lockstep-context PLUGIN DEVICE MODEL K_TYPE V_TYPE flash|plain LOGITS_FILE "
                            "[no-shift|no-reserve]";

enum { PLUGIN = 1, DEVICE, MODEL, K_TYPE, V_TYPE, ATTENTION, LOGITS_FILE, FAULT, ARGUMENT_COUNT };
enum { CELLS = 256, WIDEST = 96, KEPT = 16, DISCARDED = 57, COMPARED = 4 };

static void *plugin_base;
static size_t buffer_alignment;
static atomic_int allocations;

/* The reference device takes its buffers and its scratch from here, and this definition comes before libc's.
 * What its threads take for themselves has another alignment. */
__attribute__((visibility("default"))) int posix_memalign(void **memptr, size_t alignment, size_t size) {
    Dl_info caller;
    if (plugin_base && dladdr(__builtin_return_address(0), &caller) && caller.dli_fbase == plugin_base &&
        alignment == buffer_alignment) {
        allocations++;
    }
    *memptr = memalign(alignment, size);
    return *memptr ? 0 : ENOMEM;
}

static struct gg_device_vtable real_device;

static struct gg_backend *start_without_reserving(struct gg_device *device, const char *params) {
    struct gg_backend *backend = real_device.init_backend(device, params);
    if (backend) {
        struct gg_backend_vtable vtable = {0};
        ls_read_vtable(LS_BACKEND, backend, &vtable);
        vtable.graph_optimize = NULL;
        ls_write_vtable(LS_BACKEND, backend, &vtable);
    }
    return backend;
}

static ggml_backend_dev_t open_device(const char *plugin, const char *name, bool reserves) {
    ggml_backend_load_all();
    ggml_backend_reg_t reg = ggml_backend_load(plugin);
    ggml_backend_dev_t device = ggml_backend_dev_by_name(name);
    Dl_info library;
    if (!reg || !device || !dladdr(ggml_backend_reg_get_proc_address(reg, "lockstep_numerics_version"), &library)) {
        die("%s is not the plugin, or there is no device named %s", plugin, name);
    }
    buffer_alignment = ggml_backend_buft_get_alignment(ggml_backend_dev_buffer_type(device));
    plugin_base = library.dli_fbase;
    if (!reserves) {
        struct gg_device_vtable *vtable = &((struct gg_device *)device)->vtable;
        measure_tables();
        real_device = *vtable;
        vtable->init_backend = start_without_reserving;
    }
    return device;
}

static enum ggml_type type_named(const char *name) {
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
        if (ggml_type_name(type) && strcmp(ggml_type_name(type), name) == 0) {
            return type;
        }
    }
    die("unknown cache type \"%s\"", name);
}

static struct llama_model *open_model(const char *path, ggml_backend_dev_t device) {
    static ggml_backend_dev_t devices[2];
    devices[0] = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ? NULL : device;
    struct llama_model_params params = llama_model_default_params();
    params.devices = devices;
    struct llama_model *model = llama_model_load_from_file(path, params);
    if (!model) {
        die("cannot load %s", path);
    }
    return model;
}

static struct llama_context *open_context(struct llama_model *model, char **argv) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = CELLS;
    params.n_batch = params.n_ubatch = WIDEST;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = type_named(argv[K_TYPE]);
    params.type_v = type_named(argv[V_TYPE]);
    params.flash_attn_type =
        strcmp(argv[ATTENTION], "flash") == 0 ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) {
        die("cannot make a context");
    }
    return context;
}

/* Appends seeded tokens to the sequence. */
static void decode(struct llama_context *context, struct rng *rng, int vocabulary, int count) {
    llama_token tokens[WIDEST];
    for (int i = 0; i < count; i++) {
        tokens[i] = (llama_token)rng_below(rng, vocabulary);
    }
    if (llama_decode(context, llama_batch_get_one(tokens, count)) != 0) {
        die("decoding %d tokens failed", count);
    }
    llama_synchronize(context);
}

static void end_phase(const char *name) {
    fprintf(stderr, "\nend of %s: %d allocations\n", name, atomic_exchange(&allocations, 0));
}

int main(int argc, char **argv) {
    const char *fault = argc == ARGUMENT_COUNT ? argv[FAULT] : "";
    const bool shifts = strcmp(fault, "no-shift") != 0;
    const bool reserves = strcmp(fault, "no-reserve") != 0;
    if ((argc != FAULT && shifts && reserves) ||
        (strcmp(argv[ATTENTION], "flash") != 0 && strcmp(argv[ATTENTION], "plain") != 0)) {
        die("%s", usage);
    }
    setenv("GGML_DISABLE_VULKAN", "1", 0);
    struct llama_model *model = open_model(argv[MODEL], open_device(argv[PLUGIN], argv[DEVICE], reserves));
    struct llama_context *context = open_context(model, argv);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    end_phase("making");

    /* Rising widths, so that scratch that grew on demand would have to grow again and again. */
    static const int widths[] = {1, 5, 33, WIDEST};
    struct rng rng = {1};
    for (int64_t i = 0; i < COUNT(widths); i++) {
        decode(context, &rng, vocabulary, widths[i]);
    }
    end_phase("prompt");

    llama_memory_t memory = llama_get_memory(context);
    if (!llama_memory_seq_rm(memory, 0, KEPT, KEPT + DISCARDED)) {
        die("the cache cannot drop tokens");
    }
    if (shifts) {
        llama_memory_seq_add(memory, 0, KEPT + DISCARDED, -1, -DISCARDED);
    }
    FILE *file = fopen(argv[LOGITS_FILE], "wb");
    bool written = file;
    for (int i = 0; i < COMPARED && written; i++) {
        decode(context, &rng, vocabulary, 1);
        written = fwrite(llama_get_logits_ith(context, -1), sizeof(float) * vocabulary, 1, file) == 1;
    }
    if (!written || fclose(file) != 0) {
        die("cannot write %s: %s", argv[LOGITS_FILE], strerror(errno));
    }
    end_phase("shift");
    llama_free(context);
    llama_model_free(model);
    return 0;
}
