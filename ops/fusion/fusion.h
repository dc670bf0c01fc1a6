/* A fusion makes one launch do the work of several neighbouring nodes. These are the fusions, and what they share. */
#ifndef LS_OPS_FUSION_FUSION_H
#define LS_OPS_FUSION_FUSION_H

#include "ops/planner.h"

/* The tensors that are given to a graph and that its nodes write in place, such as caches. */
struct ls_overwritten {
    const struct gg_tensor **leaves;
    int count;
};

/* The nodes still to be placed, each with the launch that would compute it alone. */
struct ls_window {
    const struct ls_target *target;
    const struct gg_graph *graph;
    const struct gg_tensor *const *nodes;
    const struct ls_launch *launches;
    int count;
    const int *places; /* of the nodes in the graph */
    struct ls_overwritten overwritten;
};

/* Given a copy of the window's first launch, makes it do the work of more nodes, with the same bits.
 * Returns how many nodes it now stands for, or 0 to have the copy thrown away. */
typedef int ls_fusion(const struct ls_window *, struct ls_launch *);

ls_fusion ls_fuse_expert_block, ls_fuse_router, ls_fuse_residual, ls_fuse_matmul, ls_fuse_norm, ls_fuse_layer_norm,
    ls_fuse_gelu, ls_fuse_softcap, ls_fuse_heads, ls_fuse_route, ls_fuse_gate, ls_fuse_copied_product,
    ls_fuse_biased_unit, ls_fuse_moe_combine, ls_fuse_delta_mixer;

/* The window without its first `at` nodes. */
struct ls_window ls_window_from(const struct ls_window *window, int at);

/* The tensor whose memory this one is. */
const struct gg_tensor *ls_owner_of(const struct gg_tensor *tensor);

/* Whether `operand` is all of the dense f32 `value`, in any shape. */
bool ls_is_all_of(const struct gg_tensor *operand, const struct gg_tensor *value);

bool ls_is_op(const struct gg_tensor *node, const char *op);

/* Whether the tensor is given to the graph, and no node writes it. */
bool ls_is_constant(const struct ls_window *window, const struct gg_tensor *tensor);

/* Whether `tensor` need not be written when its `readers` join its launch. */
bool ls_can_elide(const struct ls_window *window, const struct gg_tensor *tensor, int readers);

/* Whether `view` is all of `result` in another shape, and nothing else reads either. */
bool ls_is_only_reader(const struct ls_window *window, const struct gg_tensor *result, const struct gg_tensor *view);

/* For a window that starts with a norm: folds in the product by its gain if that follows.
 * Returns how many nodes `rows` then stands for. */
int ls_take_gain(const struct ls_window *window, struct ls_normed_rows *rows);

/* Makes the launch that of the product at `at`, with all that it can take after it. Returns how many nodes that is. */
int ls_take_products(const struct ls_window *window, int at, struct ls_launch *launch);

/* The bias or residual that the node after `at` adds to the result there, which nothing else reads; or NULL. */
const struct gg_tensor *ls_addend_after(const struct ls_window *window, int at);

/* Whether the node at `at` adds the experts' biases, and its one reader may do that while it writes `result`. */
bool ls_take_expert_bias(const struct ls_window *window, int at, const struct gg_tensor *result,
                         struct ls_expert_bias *bias);

/* The most scratch that a delta net needs as part of a mixer. */
int64_t ls_delta_mixer_scratch(const struct ls_recurrence_args *alone);

/* Before allocation: makes neighbours of the products that share their activations. */
void ls_arrange_graph(struct gg_graph *graph);

/* Before allocation: makes neighbours of the nodes around the delta net at `at`. */
void ls_arrange_delta_mixer(struct gg_graph *graph, int at);

/* Before allocation: makes neighbours of the nodes after the routed product at `at`. */
void ls_arrange_experts(struct gg_graph *graph, int at);

/* ops/fusion/order.c */
enum { LS_FUSION_REACH = 64 };

/* The node's place in the graph, if that is within reach of `near`. Else, and for NULL, -1. */
int ls_place_of(const struct gg_graph *graph, const struct gg_tensor *node, int near);

/* Moves a node to an earlier place, unless it must follow one of those between. Returns whether it did. */
bool ls_hoist(struct gg_graph *graph, int from, int to);

#endif
