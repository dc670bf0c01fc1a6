/* Turns a real host into a made-up later one, by standing before its libraries. LATER_VERSION is the version that it
 * gives, and LATER_CHANGE a word from below and up to three numbers. It changes only what the plugin and the command
 * see, since the host's own backends were built for the real layouts. */
#include "compat/ggml/abi.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

enum kind { TYPE, BUFFER, BACKEND, DEVICE, REGISTRY };

static char change[32];
static int numbers[3];

__attribute__((constructor)) static void read_change(void) {
    const char *text = getenv("LATER_CHANGE");
    sscanf(text ? text : "", "%31s %d %d %d", change, &numbers[0], &numbers[1], &numbers[2]);
}

static bool is(const char *word) {
    return strcmp(change, word) == 0;
}

static bool is_in_plugin(const void *address) {
    Dl_info info;
    return dladdr(address, &info) && strstr(info.dli_fname, "libggml-lockstep");
}

EXPORTED const char *ggml_version(void) {
    return getenv("LATER_VERSION");
}

// NOLINTBEGIN(bugprone-macro-parentheses): the macros define functions

/* "add KIND": the table has one more slot, so the member after it has moved. "indirect": a slot returns the member. */
#define ACCESSOR(name, kind)                                                                                           \
    EXPORTED void *name(void **object) {                                                                               \
        if (is("indirect") && is_in_plugin(__builtin_return_address(0))) {                                             \
            return ((void *(*)(void **))object[0])(object);                                                            \
        }                                                                                                              \
        return REAL(name)(object + (is("add") && numbers[0] == (kind) && is_in_plugin(__builtin_return_address(0))));  \
    }
ACCESSOR(ggml_backend_buft_get_device, TYPE)
ACCESSOR(ggml_backend_buffer_get_type, BUFFER)
ACCESSOR(ggml_backend_get_device, BACKEND)
ACCESSOR(ggml_backend_dev_backend_reg, DEVICE)

/* "swap KIND SLOT": that slot and the next have changed places. */
static void swap(enum kind kind, void **object) {
    void **table = object + (kind == BACKEND || kind == REGISTRY);
    if (is("swap") && numbers[0] == (int)kind && object && is_in_plugin(table[0])) {
        void *first = table[numbers[1]];
        table[numbers[1]] = table[numbers[1] + 1];
        table[numbers[1] + 1] = first;
    }
}

EXPORTED void *ggml_backend_buffer_init(void *type, struct gg_table table, void *context, size_t size) {
    swap(BUFFER, table.words);
    return REAL(ggml_backend_buffer_init)(type, table, context, size);
}

#define CALLS_SLOT(name, kind, object)                                                                                 \
    EXPORTED void *name(void **a, void **b, void *c, void *d, void *e, void *f, void *g, void *h) {                    \
        void **swapped = is("swap") && numbers[0] == (kind) && a ? (object) : NULL;                                    \
        swap(kind, swapped);                                                                                           \
        void *result = REAL(name)(a, b, c, d, e, f, g, h);                                                             \
        swap(kind, strstr(#name, "backend_free") ? NULL : swapped);                                                    \
        return result;                                                                                                 \
    }
// NOLINTEND(bugprone-macro-parentheses)
CALLS_SLOT(ggml_backend_buft_name, TYPE, a)
CALLS_SLOT(ggml_backend_buft_alloc_buffer, TYPE, a)
CALLS_SLOT(ggml_backend_buft_get_alignment, TYPE, a)
CALLS_SLOT(ggml_backend_buft_is_host, TYPE, a)
CALLS_SLOT(ggml_backend_name, BACKEND, a)
CALLS_SLOT(ggml_backend_free, BACKEND, a)
CALLS_SLOT(ggml_backend_tensor_set_async, BACKEND, a)
CALLS_SLOT(ggml_backend_tensor_get_async, BACKEND, a)
CALLS_SLOT(ggml_backend_tensor_set_2d_async, BACKEND, a)
CALLS_SLOT(ggml_backend_tensor_get_2d_async, BACKEND, a)
CALLS_SLOT(ggml_backend_tensor_copy_async, BACKEND, b)
CALLS_SLOT(ggml_backend_synchronize, BACKEND, a)
CALLS_SLOT(ggml_backend_graph_compute_async, BACKEND, a)
CALLS_SLOT(ggml_backend_event_record, BACKEND, b)
CALLS_SLOT(ggml_backend_event_wait, BACKEND, a)
CALLS_SLOT(ggml_backend_dev_name, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_description, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_memory, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_type, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_init, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_buffer_type, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_host_buffer_type, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_supports_op, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_supports_buft, DEVICE, a)
CALLS_SLOT(ggml_backend_dev_offload_op, DEVICE, a)
CALLS_SLOT(ggml_backend_event_new, DEVICE, a)
CALLS_SLOT(ggml_backend_event_free, DEVICE, *a)
CALLS_SLOT(ggml_backend_event_synchronize, DEVICE, *a)
CALLS_SLOT(ggml_backend_reg_name, REGISTRY, a)
CALLS_SLOT(ggml_backend_reg_dev_count, REGISTRY, a)
CALLS_SLOT(ggml_backend_reg_dev_get, REGISTRY, a)
CALLS_SLOT(ggml_backend_reg_get_proc_address, REGISTRY, a)

/* "props": a device has one more property. */
EXPORTED void ggml_backend_dev_get_props(void **device, char *props) {
    swap(DEVICE, device);
    REAL(ggml_backend_dev_get_props)(device, props);
    swap(DEVICE, device);
    if (is("props")) {
        memset(props + sizeof(struct gg_device_props), 0, sizeof(void *));
    }
}

/* "arguments": the slot takes its size before its offset. "abort" and "fault": the function needs more than it gets. */
EXPORTED void ggml_backend_tensor_memset(struct gg_tensor *tensor, uint8_t value, size_t offset, size_t size) {
    const bool swaps = is("arguments");
    REAL(ggml_backend_tensor_memset)
    (is("fault") ? (void *)1 : tensor, value, swaps ? size : offset, is("abort") ? 1 << 30 : swaps ? offset : size);
}

/* "graph": a graph has another member where its identity was. */
EXPORTED struct gg_graph *ggml_new_graph_custom(void *context, size_t size, bool gradients) {
    struct gg_graph *graph = REAL(ggml_new_graph_custom)(context, size, gradients);
    if (is("graph")) {
        graph->uid = 1;
    }
    return graph;
}

/* "flag": the flag of outputs has another bit. */
EXPORTED void ggml_set_output(struct gg_tensor *tensor) {
    tensor->flags |= is("flag") ? 2 * GG_FLAG_OUTPUT : GG_FLAG_OUTPUT;
}

/* "op": an op has kept its name and changed its meaning. */
EXPORTED struct gg_tensor *ggml_mul(void *context, struct gg_tensor *a, struct gg_tensor *b) {
    return is("op") ? ((__typeof__(ggml_mul) *)dlsym(RTLD_NEXT, "ggml_add"))(context, a, b)
                    : REAL(ggml_mul)(context, a, b);
}

/* "optimize SLOT": the scheduler has another use for that slot, and does not call it. */
EXPORTED void *ggml_backend_sched_new(struct gg_backend **backends, void *types, int count, size_t size, bool parallel,
                                      bool offloads) {
    if (is("optimize")) {
        backends[0]->table.words[numbers[0]] = NULL;
    }
    return REAL(ggml_backend_sched_new)(backends, types, count, size, parallel, offloads);
}

/* "reuse": the first parameter holds the square of what it did. "signature": the constructor takes another tensor. */
EXPORTED struct gg_tensor *ggml_soft_max_ext(void *context, struct gg_tensor *a, struct gg_tensor *mask, float scale,
                                             float bias) {
    const bool takes_more = is("signature") && bias > 0;
    return REAL(ggml_soft_max_ext)(context, takes_more ? (void *)1 : a, mask, is("reuse") ? scale * scale : scale,
                                   bias);
}

/* "setter": the hint lies where the precision of the sums does. */
EXPORTED void ggml_mul_mat_set_hint(struct gg_tensor *node, int hint) {
    node->op_params[is("setter") ? 0 : 1] = hint;
}

/* "field OFFSET BYTE": the context's parameters have eight more bytes there, which hold that byte by default. */
struct params {
    char bytes[256];
};

EXPORTED struct params llama_context_default_params(void) {
    struct params params = REAL(llama_context_default_params)();
    if (is("field")) {
        memmove(params.bytes + numbers[0] + 8, params.bytes + numbers[0], sizeof params - (size_t)numbers[0] - 8);
        memset(params.bytes + numbers[0], numbers[1], 8);
    }
    return params;
}

EXPORTED void *llama_init_from_model(void *model, struct params params) {
    if (is("field")) {
        if (memcmp(params.bytes + numbers[0], llama_context_default_params().bytes + numbers[0], 8) != 0) {
            abort();
        }
        memmove(params.bytes + numbers[0], params.bytes + numbers[0] + 8, sizeof params - (size_t)numbers[0] - 8);
    }
    return REAL(llama_init_from_model)(model, params);
}
