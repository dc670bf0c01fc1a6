#include "cli/tune/workload.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "compat/llama/graphs.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Narrow batches are bound by memory, so their weights must be several times the largest L2 cache. */
    NARROW_BYTES = 384 << 20,
    WIDE_BYTES = 64 << 20,
    WIDE_TOKENS = 128,
    MOST_EXPERTS = 32,
    USED_EXPERTS = 8,
    PATTERN_WORDS = (1 << 20) + 7, /* so that rows do not repeat with it */
    CONTEXT_BYTES = 2 << 20,
};

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* A float gets a magnitude near 1. In a block, a scale of any format is finite without its bytes' second highest
 * bits. */
static uint32_t *draw_pattern(int type) {
    const char *name = ls_graphs.ggml_type_name(type);
    const bool is_half = is_one_of(name, "f16 bf16");
    const bool is_single = strcmp(name, "f32") == 0;
    const uint32_t drawn = is_half ? 0x80FF80FF : is_single ? 0x80FFFFFF : 0xBFBFBFBF;
    const uint32_t fixed = is_half ? 0x3F003F00 : is_single ? 0x3F000000 : 0;
    uint32_t *words = allocate(PATTERN_WORDS, sizeof *words);
    uint64_t state = 1;
    for (int i = 0; i < PATTERN_WORDS; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        words[i] = ((uint32_t)(state >> 32) & drawn) | fixed;
    }
    return words;
}

/* The experts take their turns, so that each gets as many tokens. */
static void fill_ids(struct gg_tensor *ids, int experts) {
    const int64_t count = ids->ne[0] * ids->ne[1];
    int32_t *values = allocate((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++) {
        values[i] = (int32_t)(i % experts);
    }
    ls_graphs.ggml_backend_tensor_set(ids, values, 0, (size_t)count * sizeof *values);
    free(values);
}

static void fill_inputs(const struct workload *workload) {
    enum { TYPES = 256 };
    const int64_t pattern_bytes = PATTERN_WORDS * (int64_t)sizeof(uint32_t);
    uint32_t *patterns[TYPES] = {0};
    void *context = workload->inputs.context;
    for (struct gg_tensor *tensor = ls_graphs.ggml_get_first_tensor(context); tensor;
         tensor = ls_graphs.ggml_get_next_tensor(context, tensor)) {
        uint32_t **pattern = &patterns[tensor->type % TYPES];
        *pattern = *pattern ? *pattern : draw_pattern(tensor->type);
        const int64_t bytes = (int64_t)ls_graphs.ggml_nbytes(tensor);
        for (int64_t at = 0; at < bytes; at += pattern_bytes) {
            ls_graphs.ggml_backend_tensor_set(tensor, *pattern, (size_t)at, (size_t)least(pattern_bytes, bytes - at));
        }
    }
    for (int i = 0; i < TYPES; i++) {
        free(patterns[i]);
    }
    for (int i = 0; i < workload->count; i++) {
        struct gg_tensor *const *sources = workload->outputs[i]->src;
        if (sources[3]) { /* a mask that hides no key */
            ls_graphs.ggml_backend_tensor_memset(sources[3], 0, 0, ls_graphs.ggml_nbytes(sources[3]));
        } else if (sources[2]) {
            fill_ids(sources[2], (int)sources[0]->ne[2]);
        }
    }
}

/* A matrix in the graph, with the operands that those of its group share. */
struct operands {
    const struct matrix *matrix;
    struct gg_tensor *weights, *activations, *ids;
};

/* Takes whole layers until there are enough bytes. Returns the number of matrices. */
static int make_weights(const struct workload *workload, const struct shapes *all, const struct ls_setting *setting,
                        struct operands chosen[MOST_PRODUCTS]) {
    const size_t enough = setting->tokens[1] < WIDE_TOKENS ? NARROW_BYTES : WIDE_BYTES;
    size_t bytes = 0;
    int count = 0;
    for (const struct matrix *matrix = all->matrices; matrix < all->matrices + all->count && count < MOST_PRODUCTS;
         matrix++) {
        if (setting->type && strcmp(setting->type, ls_graphs.ggml_type_name(matrix->type)) != 0) {
            continue;
        }
        if (bytes >= enough && matrix->layer != chosen[count - 1].matrix->layer) {
            break;
        }
        struct gg_tensor *weights = ls_graphs.ggml_new_tensor_3d(workload->inputs.context, matrix->type, matrix->k,
                                                                 matrix->rows, least(matrix->experts, MOST_EXPERTS));
        chosen[count++] = (struct operands){.matrix = matrix, .weights = weights};
        bytes +=
            ls_graphs.ggml_nbytes(weights) + (size_t)((matrix->k + matrix->rows) * setting->tokens[1]) * sizeof(float);
    }
    return count;
}

static bool share_activations(const struct matrix *a, const struct matrix *b) {
    return a->group && a->group == b->group && a->layer == b->layer && a->k == b->k && a->experts == b->experts;
}

/* A tile of experts is chosen for half as many tokens again as each gets. */
static void make_activations(const struct workload *workload, struct operands *own, int64_t tokens) {
    void *inputs = workload->inputs.context;
    const int64_t experts = own->weights->ne[2];
    const int f32 = type_named("f32");
    if (experts == 1) {
        struct gg_tensor *rows = ls_graphs.ggml_new_tensor_3d(inputs, f32, own->matrix->k, tokens, 1);
        own->activations = own->matrix->group ? ls_graphs.ggml_rms_norm(workload->results.context, rows, 1e-5F) : rows;
        return;
    }
    const int64_t used = least(experts / 2, USED_EXPERTS);
    const int64_t batch = tokens == 1 ? 1 : (2 * tokens + 2) / 3 * experts / used;
    own->activations = ls_graphs.ggml_new_tensor_3d(inputs, f32, own->matrix->k, own->matrix->group ? 1 : used, batch);
    own->ids = ls_graphs.ggml_new_tensor_3d(inputs, type_named("i32"), used, batch, 1);
}

static void add_output(struct workload *workload, struct gg_tensor *node) {
    if (ls_graphs.ggml_backend_dev_supports_op(workload->device, node)) {
        ls_graphs.ggml_build_forward_expand(workload->graph, node);
        workload->outputs[workload->count++] = node;
        workload->bytes += ls_graphs.ggml_nbytes(node);
    }
}

static void add_products(struct workload *workload, struct operands *chosen, int count, int tokens) {
    void *context = workload->results.context;
    for (struct operands *own = chosen; own < chosen + count; own++) {
        if (own > chosen && share_activations(own[-1].matrix, own->matrix)) {
            own->activations = own[-1].activations;
            own->ids = own[-1].ids;
        } else {
            make_activations(workload, own, tokens);
        }
        add_output(workload, own->ids ? ls_graphs.ggml_mul_mat_id(context, own->weights, own->activations, own->ids)
                                      : ls_graphs.ggml_mul_mat(context, own->weights, own->activations));
    }
}

/* As llama.cpp lays it out: the heads of a token lie together. */
static struct gg_tensor *by_heads(const struct workload *workload, const char *type, int64_t size, int64_t heads,
                                  int64_t tokens) {
    struct gg_tensor *stored =
        ls_graphs.ggml_new_tensor_3d(workload->inputs.context, type_named(type), size, heads, tokens);
    return ls_graphs.ggml_permute(workload->results.context, stored, 0, 2, 1, 3);
}

/* A wide batch gets fewer keys, so that its time does not drown that of the narrow one. */
static void add_attention(struct workload *workload, const struct heads *heads, int tokens) {
    const int64_t keys = tokens < WIDE_TOKENS ? heads->keys : heads->keys / 16;
    struct gg_tensor *q = by_heads(workload, "f32", heads->k_size, heads->count, tokens);
    struct gg_tensor *k = by_heads(workload, "f16", heads->k_size, heads->kv_count, keys);
    struct gg_tensor *v = by_heads(workload, "f16", heads->v_size, heads->kv_count, keys);
    struct gg_tensor *mask = ls_graphs.ggml_new_tensor_3d(workload->inputs.context, type_named("f16"), keys, tokens, 1);
    const float scale = 1.0F / (float)heads->k_size;
    add_output(workload, ls_graphs.ggml_flash_attn_ext(workload->results.context, q, k, v, mask, scale, 0, 0));
}

static struct tensors new_tensors(void) {
    void *context = ls_graphs.ggml_init((struct gg_context_params){.size = CONTEXT_BYTES, .allocates_no_data = true});
    return (struct tensors){context, NULL};
}

static void allocate_tensors(void *device, struct tensors *tensors) {
    tensors->buffer = ls_graphs.ggml_backend_alloc_ctx_tensors_from_buft(
        tensors->context, ls_graphs.ggml_backend_dev_buffer_type(device));
    if (!tensors->buffer) {
        fail("the device has too little free memory for a layer of the model. Stop the programs that use it.");
    }
}

bool workload_open(struct workload *workload, void *device, const struct shapes *all,
                   const struct ls_setting *setting) {
    struct operands chosen[MOST_PRODUCTS];
    *workload = (struct workload){.device = device, .inputs = new_tensors(), .results = new_tensors()};
    workload->graph = ls_graphs.ggml_new_graph(workload->results.context);
    const int count = setting->is_attention ? 0 : make_weights(workload, all, setting, chosen);
    for (int end = 0; end < 2; end++) {
        add_products(workload, chosen, count, setting->tokens[end]);
        if (setting->is_attention) {
            add_attention(workload, &all->heads, setting->tokens[end]);
        }
    }
    if (!workload->count) {
        workload_close(workload);
        return false;
    }
    allocate_tensors(device, &workload->inputs);
    allocate_tensors(device, &workload->results);
    fill_inputs(workload);
    return true;
}

void workload_close(const struct workload *workload) {
    ls_graphs.ggml_backend_buffer_free(workload->inputs.buffer);
    ls_graphs.ggml_backend_buffer_free(workload->results.buffer);
    ls_graphs.ggml_free(workload->inputs.context);
    ls_graphs.ggml_free(workload->results.context);
}

double workload_run(const struct workload *workload, void *backend) {
    if (ls_graphs.ggml_backend_graph_compute_async(backend, workload->graph) != GG_SUCCESS) {
        fail("the device failed while it was being tuned, so nothing is saved");
    }
    const double start = seconds_now();
    ls_graphs.ggml_backend_synchronize(backend);
    return seconds_now() - start;
}

void workload_compute(const struct workload *workload, void *backend, char *results) {
    ls_graphs.ggml_backend_buffer_clear(workload->results.buffer, 0xFF);
    workload_run(workload, backend);
    for (int i = 0; i < workload->count; i++) {
        const size_t bytes = ls_graphs.ggml_nbytes(workload->outputs[i]);
        ls_graphs.ggml_backend_tensor_get(workload->outputs[i], results, 0, bytes);
        results += bytes;
    }
}
