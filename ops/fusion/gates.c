/* Fusion of elementwise gates:
 *     [copy]  function  multiply                     as on the outputs of gated attention
 *     add an expert's bias, twice,  SWIGLU_OAI       between the products of gpt-oss */
#include "ops/fusion/fusion.h"

int ls_fuse_gate(const struct ls_window *window, struct ls_launch *launch) {
    const int copies = launch->kernel == LS_KERNEL_copy && ls_is_op(window->nodes[0], "CONT");
    const struct ls_window rest = ls_window_from(window, copies);
    if (rest.count < 2 || rest.launches[0].kernel != LS_KERNEL_unary || !ls_is_op(rest.nodes[1], "MUL")) {
        return 0;
    }
    const struct gg_tensor *x = window->nodes[0]->src[0];
    const struct gg_tensor *gate = rest.nodes[0];
    const struct gg_tensor *product = rest.nodes[1];
    const struct gg_tensor *other = product->src[product->src[0] == gate];
    const struct ls_unary_args *alone = &rest.launches[0].args.unary;
    /* The functions that have constants may also clamp the other factor. */
    if (alone->gated || ls_constants_of(alone->function) || product->src[product->src[0] != gate] != gate ||
        !ls_can_elide(window, gate, 1) || !ls_is_f32(x) || !ls_is_dense_f32(gate) || !ls_is_dense_f32(other) ||
        !ls_is_dense_f32(product) || !ls_same_shape(other, gate) || ls_overlap_partly(product, x) ||
        ls_overlap_partly(product, other) ||
        (copies && (gate->src[0] != window->nodes[0] || !ls_can_elide(window, gate->src[0], 1)))) {
        return 0;
    }
    *launch = rest.launches[0];
    struct ls_unary_args *args = &launch->args.unary;
    args->gated = 1;
    args->dst = args->a = ls_view_of(x);
    for (int d = 0; d < 4; d++) { /* the copy may have changed the shape */
        args->dst.nb[d] = d ? args->dst.nb[d - 1] * args->dst.ne[d - 1] : (int64_t)sizeof(float);
    }
    args->b = args->dst;
    args->b.data = other->data;
    args->dst.data = product->data;
    return copies + 2;
}

bool ls_take_expert_bias(const struct ls_window *window, int at, const struct gg_tensor *result,
                         struct ls_expert_bias *bias) {
    const struct gg_tensor *node = window->nodes[at];
    const struct ls_add_rows_args *alone = &window->launches[at].args.add_rows;
    if (window->launches[at].kernel != LS_KERNEL_add_rows || node->ne[3] != 1 || !ls_can_elide(window, node, 1) ||
        !ls_is_dense_f32(node->src[1]) || ls_overlap(result, node->src[1]) || ls_overlap(result, node->src[2])) {
        return false;
    }
    *bias = (struct ls_expert_bias){.table = node->src[1]->data,
                                    .experts = {.ids = alone->ids.data,
                                                .id_nb = {alone->ids.nb[0], alone->ids.nb[1]},
                                                .ne = {node->ne[1], node->ne[2], 1},
                                                .stacks = {alone->table.ne[1], 1},
                                                .skips = alone->skips}};
    return true;
}

int ls_fuse_biased_unit(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_add_rows || window->count < 3 || !ls_is_op(window->nodes[2], "SWIGLU_OAI")) {
        return 0;
    }
    const struct gg_tensor *unit = window->nodes[2];
    const float *constants = window->launches[2].args.unary.constants;
    struct ls_biased_unit_args args = {
        .dst = unit->data, .length = unit->ne[0], .steepness = constants[0], .limit = constants[1]};
    uintptr_t addresses = (uintptr_t)unit->data | (uintptr_t)unit->ne[0] * sizeof(float);
    for (int i = 0; i < 2; i++) {
        const struct gg_tensor *biased = window->nodes[i];
        if (unit->src[i] != biased || !ls_take_expert_bias(window, i, unit, &args.biases[i]) ||
            biased->src[2] != window->nodes[0]->src[2] || !ls_is_dense_f32(biased->src[0]) ||
            ls_overlap_partly(unit, biased->src[0])) {
            return 0;
        }
        *(i ? &args.up : &args.gate) = biased->src[0]->data;
        addresses |= (uintptr_t)biased->src[0]->data | (uintptr_t)args.biases[i].table;
    }
    if (addresses % LS_VEC16 || !ls_is_dense_f32(unit)) {
        return 0;
    }
    memset(&launch->args, 0, sizeof launch->args);
    launch->kernel = LS_KERNEL_biased_unit;
    launch->args.biased_unit = args;
    return 3;
}
