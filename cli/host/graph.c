#include "cli/host/graph.h"

#include "cli/common/util.h"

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
    static const char tables[] = "token_embd.weight per_layer_token_embd.weight value_embd.weight position_embd.weight";
    return node_is(node, "GET_ROWS") ? is_one_of(node->src[0]->name, tables)
                                     : node_is(node, "MUL") && strcmp(node->name, "inp_scaled") == 0;
}

static bool lies_in_float_cache(const struct ls_llama_tensor *tensor) {
    const struct ls_llama_tensor *whole = tensor->view_src ? tensor->view_src : tensor;
    return starts_with(whole->name, "cache_") && is_one_of(ls_llama.ggml_type_name(whole->type), "f32 f16");
}

bool node_moves_cache(const struct ls_llama_tensor *node) {
    if (node_is(node, "GET_ROWS")) {
        return lies_in_float_cache(node->src[0]);
    }
    if (node_is(node, "PAD")) { /* a transposed cache has the rows of the widest layer */
        return strstr(node->src[0]->name, "Vcur") != NULL;
    }
    const bool clears = node_is(node, "SCALE") && node->op_params[0] == 0 && node->op_params[1] == 0;
    return (clears || node_is(node, "SET_ROWS CPY")) && node->view_src && lies_in_float_cache(node);
}

bool node_moves_values(const struct ls_llama_tensor *node) {
    if (node_is(node, "SET_ROWS CPY")) {
        return node->type == node->src[0]->type || starts_with(node->src[0]->name, "attn_inp_kq_mask");
    }
    return node_is(node, "FILL REPEAT GET_ROWS");
}
