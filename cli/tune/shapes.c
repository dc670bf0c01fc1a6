#include "cli/tune/shapes.h"

#include "cli/common/util.h"
#include "cli/host/host.h"
#include "cli/receipts/fingerprint.h"
#include "compat/llama/gguf.h"
#include "compat/llama/graphs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_MATRICES = 4096, USUAL_LAYERS = 4, MOST_SIDE = 1 << 18, MOST_HEADS = 256, MOST_HEAD_SIZE = 576 };

static const struct heads usual_heads = {32, 8, 128, 128, 32768};

int type_named(const char *name) {
    for (int type = 0; type < GG_KNOWN_TYPES; type++) {
        const char *known = ls_graphs.ggml_type_name(type);
        if (known && strcmp(known, name) == 0) {
            return type;
        }
    }
    fail("llama.cpp has no type %s", name);
}

static int group_of(const char *role) {
    static const char *const groups[] = {"attn_q attn_k attn_v", "ffn_gate ffn_up", "ffn_gate_exps ffn_up_exps",
                                         "ffn_gate_shexp ffn_up_shexp"};
    for (int i = 0; i < COUNT(groups); i++) {
        if (is_one_of(role, groups[i])) {
            return i + 1;
        }
    }
    return 0;
}

/* Keeps the list in the order of layers, and within each in that of groups. */
static void insert(struct shapes *all, struct matrix matrix) {
    int at = all->count++;
    for (; at > 0; at--) {
        const struct matrix *before = &all->matrices[at - 1];
        if (before->layer < matrix.layer || (before->layer == matrix.layer && before->group <= matrix.group)) {
            break;
        }
        all->matrices[at] = *before;
    }
    all->matrices[at] = matrix;
}

/* Tensors of f32 are gains, biases, routers and the like, which take no tile. */
static void take_tensor(struct shapes *all, const struct gg_tensor *tensor) {
    const char *block = strstr(tensor->name, "blk.");
    char *rest = NULL;
    char role[GG_MAX_NAME] = "";
    const int layer = block ? (int)strtol(block + strlen("blk."), &rest, 10) : 0;
    if (!block || sscanf(rest, ".%63[^.]", role) != 1 || tensor->type == type_named("f32")) {
        return;
    }
    const int64_t *ne = tensor->ne;
    const bool is_matrix = ne[0] > 1 && ne[1] > 1 && ne[3] == 1 && (ne[2] == 1 || (ne[2] > 1 && strstr(role, "_exps")));
    if (is_matrix && ne[0] <= MOST_SIDE && ne[1] <= MOST_SIDE && all->count < MOST_MATRICES) {
        insert(all, (struct matrix){tensor->type, layer, group_of(role), ne[0], ne[1], ne[2]});
    }
}

static int64_t number_of(void *file, const char *name, int64_t otherwise) {
    char *key = text_of("%s.%s", ls_gguf_text(file, "general.architecture"), name);
    const int64_t number = ls_gguf_number(file, key);
    free(key);
    return number ? number : otherwise;
}

/* The usual heads stay where the model has none, or where they vary from layer to layer. */
static void take_heads(struct heads *heads, void *file) {
    const int64_t count = number_of(file, "attention.head_count", 0);
    const int64_t kv_count = number_of(file, "attention.head_count_kv", 0);
    if (!count || count > MOST_HEADS || !kv_count || count % kv_count) {
        return;
    }
    const int64_t k_size = number_of(file, "attention.key_length", number_of(file, "embedding_length", 0) / count);
    const int64_t v_size = number_of(file, "attention.value_length", k_size);
    if (k_size && k_size <= MOST_HEAD_SIZE && v_size <= MOST_HEAD_SIZE) {
        *heads = (struct heads){count, kv_count, k_size, v_size, heads->keys};
    }
}

/* A small model's cache is kept within the size of its layers. */
static void limit_keys(struct shapes *all) {
    enum { FEWEST_KEYS = 4096 };
    struct heads *heads = &all->heads;
    int64_t weights = 0;
    for (int i = 0; i < all->count; i++) {
        weights += all->matrices[i].k * all->matrices[i].rows;
    }
    while (heads->keys > FEWEST_KEYS && heads->keys * heads->kv_count * (heads->k_size + heads->v_size) > weights) {
        heads->keys /= 2;
    }
}

static void take_file(struct shapes *all, const char *path) {
    void *context = NULL;
    host_forget_errors();
    void *file = ls_graphs.gguf_init_from_file(path, (struct gg_file_params){true, &context});
    if (!file) {
        fail("cannot read the model %s: %s", path, host_errors());
    }
    for (struct gg_tensor *tensor = ls_graphs.ggml_get_first_tensor(context); tensor;
         tensor = ls_graphs.ggml_get_next_tensor(context, tensor)) {
        take_tensor(all, tensor);
    }
    take_heads(&all->heads, file);
    ls_graphs.gguf_free(file);
    ls_graphs.ggml_free(context);
}

static void take_usual(struct shapes *all) {
    static const char *const types[] = {"q4_K", "q6_K", "q5_K", "q8_0", "q4_0", "iq4_xs", "mxfp4", "f16", "bf16"};
    static const struct {
        const char *role;
        int k, rows;
    } shapes[] = {{"attn_q", 4096, 4096},      {"attn_k", 4096, 1024},    {"attn_v", 4096, 1024},
                  {"attn_output", 4096, 4096}, {"ffn_gate", 4096, 14336}, {"ffn_up", 4096, 14336},
                  {"ffn_down", 14336, 4096}};
    for (int layer = 0; layer < COUNT(types) * USUAL_LAYERS; layer++) {
        const int type = type_named(types[layer / USUAL_LAYERS]);
        for (int i = 0; i < COUNT(shapes); i++) {
            insert(all, (struct matrix){type, layer, group_of(shapes[i].role), shapes[i].k, shapes[i].rows, 1});
        }
    }
}

struct shapes shapes_of(const char *model) {
    struct shapes all = {allocate(MOST_MATRICES, sizeof(struct matrix)), 0, usual_heads};
    const struct fingerprints parts = fingerprint_sizes("model", model);
    for (int part = 0; part < parts.count; part++) {
        char *path = fingerprint_path(model, part);
        take_file(&all, path);
        free(path);
    }
    free(parts.list);
    if (!model) {
        take_usual(&all);
    }
    limit_keys(&all);
    return all;
}
