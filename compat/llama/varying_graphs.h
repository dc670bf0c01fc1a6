/* The models for which llama.cpp builds another computation when tokens are batched or cached otherwise. Exact ops
 * cannot make up for that, so the plugin and the command name them. */
#ifndef LS_COMPAT_LLAMA_VARYING_GRAPHS_H
#define LS_COMPAT_LLAMA_VARYING_GRAPHS_H

#include <string.h>

#define LS_MIXED_TOKEN_SHIFTS                                                                                          \
    "llama.cpp mixes up the token shifts of this RWKV model's sequences when they share a batch, so its logits "       \
    "depend on the batch and can be wrong. Use --parallel 1."

static const struct ls_varying_graph {
    const char *architecture; /* as in the model's metadata */
    const char *node;         /* part of the name of a node or weight that no other model has */
    const char *warning;
} ls_varying_graphs[] = {
    {"minimax-01", "diag_decay-",
     "llama.cpp computes MiniMax-01's linear attention in chunks of one micro-batch, so this model's logits depend on "
     "the batch. They repeat only with --ubatch-size 1."},
    {"minimax-m3", "msa_bs-",
     "llama.cpp gives MiniMax-M3 dense attention in place of sparse when several sequences share one cache, so this "
     "model's logits depend on that. Use --no-kv-unified in all runs that must agree."},
    {"arwkv7", "(copy of attn_norm-0 (view) (view))", LS_MIXED_TOKEN_SHIFTS},
    {"rwkv6qwen2", "(copy of attn_norm-0 (view) (view))", LS_MIXED_TOKEN_SHIFTS},
    {"cogvlm", ".vis_attn_qkv.",
     "llama.cpp returns CogVLM's logits for the wrong tokens unless a batch asks for all of them, so they depend on "
     "the batch. They are right only with --ubatch-size 1."},
};

enum { LS_VARYING_GRAPHS = sizeof ls_varying_graphs / sizeof ls_varying_graphs[0] };

/* The warning for the model that has a node or weight of this name, or NULL. */
static inline const char *ls_warning_for_node(const char *name) {
    for (int i = 0; i < LS_VARYING_GRAPHS; i++) {
        if (strstr(name, ls_varying_graphs[i].node)) {
            return ls_varying_graphs[i].warning;
        }
    }
    return NULL;
}

/* The warning for models of this architecture, or NULL. */
static inline const char *ls_warning_for_architecture(const char *architecture) {
    for (int i = 0; i < LS_VARYING_GRAPHS; i++) {
        if (strcmp(architecture, ls_varying_graphs[i].architecture) == 0) {
            return ls_varying_graphs[i].warning;
        }
    }
    return NULL;
}

#endif
