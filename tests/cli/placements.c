/* Runs one model under several placements, and prints a line of JSON for each: the hash of its logits, and where its
 * nodes ran.
 *
 *     lockstep-placements probe [OPTION...] MODEL.gguf < PLACEMENTS
 *
 * A placement is a line of words such as `layers=1` and `move=exps=CPU`. See `apply` for all of them. */
#include "cli/common/hash.h"
#include "cli/common/util.h"
#include "cli/host/graph.h"
#include "cli/host/host.h"
#include "cli/host/session.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_MOVES = 8, MAPPING_OFF = 0 };

/* A prompt of several micro-batches, of which some have no outputs; a block of drafts; and single tokens. */
static const struct { int tokens, outputs; } batches[] = {{53, 18}, {5, 5}, {1, 1}, {1, 1}, {1, 1}};

struct census {
    int on_card, streamed, in_host_memory;
    int unmapped; /* products whose weights are a copy of the file's */
    bool reads_maps;
    char strays[256];
};

struct setup {
    struct devices devices;
    struct ls_llama_override moves[MOST_MOVES + 1];
    struct ls_llama_model_params model;
    struct ls_llama_context_params context;
    struct census census;
};

static bool is_in_model_file(const void *data) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[PATH_MAX + 128];
    bool found = false;
    while (maps && !found && fgets(line, sizeof line, maps)) {
        char *rest = NULL;
        const uintptr_t start = strtoull(line, &rest, 16);
        found = strstr(line, ".gguf") && (uintptr_t)data >= start && (uintptr_t)data < strtoull(rest + 1, NULL, 16);
    }
    if (maps) {
        fclose(maps);
    }
    return found;
}

static bool count_node(struct ls_llama_tensor *node, bool ask, void *data) {
    struct census *census = data;
    (void)ask;
    if (!node_computes(node)) {
        return false;
    }
    const bool has_weights = node_is(node, "MUL_MAT MUL_MAT_ID") && strstr(node->src[0]->name, ".weight");
    census->unmapped += census->reads_maps && has_weights && !is_in_model_file(node->src[0]->data);
    if (!ls_llama.ggml_backend_buffer_is_host(node->view_src ? node->view_src->buffer : node->buffer)) {
        census->on_card++;
        census->streamed += has_weights && strchr(node->src[0]->name, '#');
    } else if (host_plugin_computes(node)) {
        census->in_host_memory += !node_looks_up_input(node);
    } else if (!strstr(census->strays, node_label_of(node).op)) {
        append_line(census->strays, sizeof census->strays, " ", node_label_of(node).op);
    }
    return false;
}

static void add_move(struct setup *setup, char *text) {
    void *(*type_of)(void *) = (void *(*)(void *))dlsym(RTLD_DEFAULT, "ggml_backend_dev_buffer_type");
    struct ls_llama_override *move = setup->moves;
    while (move->pattern) {
        move++;
    }
    move->pattern = strsep(&text, "=");
    void *device = text ? ls_llama.ggml_backend_dev_by_name(text) : NULL;
    if (!device || !type_of || move == setup->moves + MOST_MOVES) {
        fail("cannot move %s", move->pattern);
    }
    move->buft = type_of(device);
    setup->model.tensor_buft_overrides = setup->moves;
}

/* Its device is RPC0, that of the next RPC1, and so on. */
static void add_server(const char *endpoint) {
    void *(*registry_of)(const char *) = (void *(*)(const char *))dlsym(RTLD_DEFAULT, "ggml_backend_rpc_add_server");
    void (*enlist)(void *) = (void (*)(void *))dlsym(RTLD_DEFAULT, "ggml_backend_register");
    void *registry = registry_of && enlist ? registry_of(endpoint) : NULL;
    if (!registry) {
        fail("cannot use the RPC server %s", endpoint);
    }
    enlist(registry);
}

static void apply(struct setup *setup, const char *key, char *text) {
    const int number = (int)strtol(text, NULL, 10);
    if (strcmp(key, "devices") == 0) {
        devices_start(text, &setup->devices);
    } else if (strcmp(key, "server") == 0) {
        add_server(text);
    } else if (strcmp(key, "move") == 0) {
        add_move(setup, text);
    } else if (strcmp(key, "layers") == 0) {
        setup->model.n_gpu_layers = number;
    } else if (strcmp(key, "mapped") == 0) {
        setup->model.use_mmap = (uint8_t)number;
        setup->model.load_mode = number ? setup->model.load_mode : MAPPING_OFF;
    } else if (strcmp(key, "cache") == 0) {
        setup->context.type_k = setup->context.type_v = model_cache_type(text);
    } else if (strcmp(key, "flash") == 0) {
        setup->context.flash_attn_type = number;
    } else if (strcmp(key, "kv_offload") == 0) {
        setup->context.offload_kqv = (uint8_t)number;
    } else if (strcmp(key, "op_offload") == 0) {
        setup->context.op_offload = (uint8_t)number;
    } else if (strcmp(key, "ubatch") == 0) {
        setup->context.n_ubatch = (uint32_t)number;
    } else if (strcmp(key, "sequences") == 0) {
        setup->context.n_seq_max = (uint32_t)number;
        setup->context.n_ctx *= (uint32_t)number;
    } else if (strcmp(key, "expert_cache") == 0) {
        setup->context.moe_cache_size = (size_t)number << 20;
    } else if (strcmp(key, "cpu_percent") == 0) {
        setup->context.moe_cache_cpu_share = (float)number / 100;
    } else if (strcmp(key, "census") == 0) {
        setup->context.cb_eval = number ? count_node : NULL;
        setup->census.reads_maps = number == 2;
        setup->context.cb_eval_user_data = &setup->census;
    } else {
        fail("a placement has no \"%s\"", key);
    }
}

static uint64_t hash_logits(struct session *session) {
    uint64_t hash = 0;
    int position = 0;
    for (int i = 0; i < COUNT(batches); i++) {
        const int first_output = batches[i].tokens - batches[i].outputs;
        for (int row = 0; row < batches[i].tokens; row++, position++) {
            session_add(session, 0, position, session_token(session, 0, position), row >= first_output);
        }
        session_decode(session);
        for (int row = first_output; row < batches[i].tokens; row++) {
            hash = hash_bytes(hash, session_logits(session, row), (size_t)session->model->vocabulary * sizeof(float));
        }
    }
    return hash;
}

static void run(const struct options *options, char *line) {
    struct setup setup = {.model = ls_llama.llama_model_default_params(),
                          .context = ls_llama.llama_context_default_params()};
    setup.context.n_ctx = 256;
    setup.context.n_threads = setup.context.n_threads_batch = 1;
    setup.context.swa_full = false;
    devices_start("LOCKSTEP0", &setup.devices);
    for (char *word; (word = strsep(&line, " \n"));) {
        const char *key = strsep(&word, "=");
        if (word) {
            apply(&setup, key, word);
        }
    }
    setup.model.devices = setup.devices.list + setup.devices.is_cpu;
    host_forget_errors();
    struct model model = {.options = options,
                          .handle = ls_llama.llama_model_load_from_file(options->model, setup.model)};
    if (!model.handle) {
        fail("cannot load the model: %s", host_errors());
    }
    model.vocabulary = ls_llama.llama_vocab_n_tokens(ls_llama.llama_model_get_vocab(model.handle));
    model.adapter = options->lora ? ls_llama.llama_adapter_lora_init(model.handle, options->lora) : NULL;
    struct session session = {.model = &model};
    session_open(&session, &setup.context);
    const uint64_t hash = hash_logits(&session);
    session_close(&session);
    ls_llama.llama_model_free(model.handle);
    printf("{\"hash\": \"%016" PRIx64 "\", \"on_card\": %d, \"streamed\": %d, \"in_host_memory\": %d, "
           "\"unmapped\": %d, \"strays\": \"%s\"}\n",
           hash, setup.census.on_card, setup.census.streamed, setup.census.in_host_memory, setup.census.unmapped,
           setup.census.strays);
    flush_output("a placement's line");
}

int main(int argc, char **argv) {
    (void)argc;
    const struct options options = options_parse(argv);
    host_open(&options);
    host_require_models();
    char line[1024];
    while (fgets(line, sizeof line, stdin)) {
        run(&options, line);
    }
    return 0;
}
