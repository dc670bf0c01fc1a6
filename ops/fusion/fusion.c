#include "ops/fusion/fusion.h"

struct ls_window ls_window_from(const struct ls_window *window, int at) {
    struct ls_window rest = *window;
    rest.nodes += at;
    rest.launches += at;
    rest.places += at;
    rest.count -= at;
    return rest;
}

const struct gg_tensor *ls_owner_of(const struct gg_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

bool ls_is_all_of(const struct gg_tensor *operand, const struct gg_tensor *value) {
    return ls_owner_of(operand) == ls_owner_of(value) && operand->data == value->data && ls_is_dense_f32(operand) &&
           ls_host.tensor_bytes(operand) == ls_host.tensor_bytes(value);
}

bool ls_is_op(const struct gg_tensor *node, const char *op) {
    return strcmp(ls_host.op_name(node), op) == 0;
}

bool ls_is_constant(const struct ls_window *window, const struct gg_tensor *tensor) {
    const struct gg_tensor *owner = ls_owner_of(tensor);
    bool constant = ls_is_op(owner, "NONE");
    for (int i = 0; i < window->overwritten.count && constant; i++) {
        constant = window->overwritten.leaves[i] != owner;
    }
    return constant;
}

bool ls_can_elide(const struct ls_window *window, const struct gg_tensor *tensor, int readers) {
    return !tensor->view_src && !(tensor->flags & GG_FLAG_OUTPUT) &&
           ls_host_use_count(window->graph, tensor) == readers;
}

bool ls_is_only_reader(const struct ls_window *window, const struct gg_tensor *result, const struct gg_tensor *view) {
    if (view->data != result->data || !ls_is_dense_f32(view) || !ls_is_dense_f32(result) ||
        ls_host.tensor_bytes(view) != ls_host.tensor_bytes(result)) {
        return false;
    }
    for (; view != result; view = view->src[0]) {
        if (view->view_src != result || ls_does_work(view) || (view->flags & GG_FLAG_OUTPUT) ||
            ls_host_use_count(window->graph, view) != 1) {
            return false;
        }
    }
    return ls_can_elide(window, result, 1);
}

int ls_take_gain(const struct ls_window *window, struct ls_normed_rows *rows) {
    if (window->count < 2 || ls_op_of(window->nodes[1])->plan != ls_plan_binary ||
        window->launches[1].args.binary.combine != LS_MUL) {
        return 1;
    }
    const struct gg_tensor *norm = window->nodes[0];
    const struct gg_tensor *product = window->nodes[1];
    if (product->src[0] != norm || !ls_can_elide(window, norm, 1) || !ls_has_rows_of(product, LS_F32) ||
        !ls_is_f32_vector(product->src[1], norm->ne[0])) {
        return 1;
    }
    rows->gain = product->src[1]->data;
    return 2;
}

const struct gg_tensor *ls_addend_after(const struct ls_window *window, int at) {
    if (at + 1 >= window->count || window->launches[at + 1].kernel != LS_KERNEL_binary ||
        window->launches[at + 1].args.binary.combine != LS_ADD) {
        return NULL;
    }
    const struct gg_tensor *product = window->nodes[at];
    const struct gg_tensor *sum = window->nodes[at + 1];
    const struct gg_tensor *other = sum->src[0] == product ? sum->src[1] : sum->src[0];
    const bool fits = (sum->src[0] == product || sum->src[1] == product) && ls_can_elide(window, product, 1) &&
                      ls_same_shape(sum, product) && ls_is_dense_f32(sum) && ls_is_dense_f32(other) &&
                      (ls_same_shape(other, product) || ls_is_f32_vector(other, product->ne[0]));
    return fits ? other : NULL;
}
