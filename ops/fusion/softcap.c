/* Fuses a scale, a tanh and a scale, with which Gemma bounds its logits. */
#include "ops/fusion/fusion.h"

int ls_fuse_softcap(const struct ls_window *window, struct ls_launch *launch) {
    static const char *const ops[] = {"SCALE", "TANH", "SCALE"};
    enum { NODES = sizeof ops / sizeof ops[0] };
    if (launch->kernel != LS_KERNEL_binary || window->count < NODES) {
        return 0;
    }
    const struct gg_tensor *const *nodes = window->nodes;
    for (int i = 0; i < NODES; i++) {
        if (!ls_is_op(nodes[i], ops[i]) || !ls_is_f32(nodes[i]) ||
            (i > 0 && (nodes[i]->src[0] != nodes[i - 1] || !ls_can_elide(window, nodes[i - 1], 1)))) {
            return 0;
        }
    }
    const struct ls_binary_args *before = &window->launches[0].args.binary;
    const struct ls_binary_args *after = &window->launches[NODES - 1].args.binary;
    memset(&launch->args, 0, sizeof launch->args);
    launch->kernel = LS_KERNEL_unary;
    launch->args.unary = (struct ls_unary_args){.dst = ls_view_of(nodes[NODES - 1]),
                                                .a = ls_view_of(nodes[0]->src[0]),
                                                .function = LS_SOFTCAP,
                                                .constants = {before->scale, before->bias, after->scale, after->bias}};
    return ls_overlap_partly(nodes[NODES - 1], nodes[0]->src[0]) ? 0 : NODES;
}
