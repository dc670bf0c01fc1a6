#include "tools/cli/graph.h"

#include "tools/cli/util.h"

#include <stdio.h>
#include <string.h>

struct node_label node_label_of(const struct ls_llama_tensor *node) {
    struct node_label label;
    snprintf(label.op, sizeof label.op, "%s", ls_llama.ggml_op_desc(node));
    snprintf(label.name, sizeof label.name, "%s", node->name);
    memcpy(label.shape, node->ne, sizeof label.shape);
    return label;
}

bool node_is(const struct ls_llama_tensor *node, const char *ops) {
    return is_one_of(ls_llama.ggml_op_name(node->op), ops);
}

bool node_computes(const struct ls_llama_tensor *node) {
    return (node->flags & LS_LLAMA_TENSOR_COMPUTED) && ls_llama.ggml_nbytes(node) > 0 &&
           !node_is(node, "NONE VIEW RESHAPE PERMUTE TRANSPOSE");
}

bool node_embeds_tokens(const struct ls_llama_tensor *node) {
    return node_is(node, "GET_ROWS") && strcmp(node->src[0]->name, "token_embd.weight") == 0;
}

bool node_looks_up_input(const struct ls_llama_tensor *node) {
    return node_is(node, "GET_ROWS") && is_one_of(node->src[0]->name, "token_embd.weight per_layer_token_embd.weight");
}
