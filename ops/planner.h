/* What the planners and fusions share. */
#ifndef LS_OPS_PLANNER_H
#define LS_OPS_PLANNER_H

#include "ops/ops.h"

struct ls_op;

/* Fills in a zeroed launch. Returns NULL, or why the node is declined. */
typedef const char *ls_planner(const struct ls_target *, const struct ls_op *, const struct gg_tensor *node,
                               struct ls_launch *);

struct ls_op {
    const char *name;
    ls_planner *plan; /* NULL for an op that only gives another view of its source */
    int variant;      /* for a planner that serves several ops */
    /* A bit for each source and parameter that the planner understands. A node that sets any other is declined. */
    unsigned sources, params;
};

ls_planner ls_plan_binary, ls_plan_activation, ls_plan_scale, ls_plan_gated, ls_plan_copy, ls_plan_get_rows,
    ls_plan_set_rows, ls_plan_rope, ls_plan_rms_norm, ls_plan_softmax, ls_plan_matmul, ls_plan_attention;
ls_planner ls_plan_unary, ls_plan_gated_unary, ls_plan_roll, ls_plan_pad, ls_plan_concat, ls_plan_fill,
    ls_plan_triangle, ls_plan_diagonal, ls_plan_causal_mask, ls_plan_ramp, ls_plan_patch, ls_plan_reduce,
    ls_plan_group_norm, ls_plan_total, ls_plan_sort, ls_plan_add_rows, ls_plan_convolve, ls_plan_solve,
    ls_plan_delta_net, ls_plan_scan, ls_plan_rwkv;
ls_planner ls_plan_hyper_pre, ls_plan_hyper_post, ls_plan_sinkhorn, ls_plan_pooling, ls_plan_outer_product;

ls_planner ls_plan_im2col, ls_plan_col2im, ls_plan_convolution, ls_plan_depthwise, ls_plan_transposed, ls_plan_upscale,
    ls_plan_reflect, ls_plan_windows, ls_plan_timesteps;

/* The reason to give for what ran on the host's CPU under numerics 1, and must still do so for its receipts. */
extern const char ls_not_in_numerics1[];

ls_planner ls_plan_indexer, ls_plan_top_k, ls_plan_top_k_mask;

/* Whether the tensor has rows of a type that attention and the indexer read, and the reason to give if not. */
bool ls_is_cache_type(const struct gg_tensor *tensor);
extern const char ls_not_a_cache_type[];

/* The variants of ls_plan_sort. */
enum { LS_SORT_ALL, LS_SORT_TOP, LS_SORT_LARGEST };

/* Plans a copy between f32 and i32, if the node is one. */
bool ls_plan_cast(const struct gg_tensor *node, struct ls_launch *launch);

/* The node's row in the op table, or NULL. */
const struct ls_op *ls_op_of(const struct gg_tensor *node);

bool ls_is_empty(const struct gg_tensor *node);

/* False for views, empty tensors and branches that the host has switched off. */
bool ls_does_work(const struct gg_tensor *node);

const char *ls_plan_node(const struct ls_target *target, const struct gg_tensor *node, struct ls_launch *launch);

/* Plans a product with a Hadamard matrix as a fast transform, if it has a shape for that. */
bool ls_plan_hadamard(const struct gg_tensor *node, struct ls_launch *launch);

/* Whether the tensor is the result of an IM2COL, or a view of one. */
bool ls_has_windows(const struct gg_tensor *tensor);

/* Plans the product of such windows with a matrix of filters as a convolution, if it has a shape for that. */
bool ls_plan_window_product(const struct ls_target *target, const struct gg_tensor *node, struct ls_launch *launch);

/* Turns a convolution's launch into one that takes integer sums, if its filters suit that. */
bool ls_plan_conv_gemm(const struct ls_target *target, struct ls_convolution_args convolution,
                       struct ls_launch *launch);

/* Numbers the items of a rope or hadamard launch, once its jobs are filled in. */
void ls_count_head_items(struct ls_launch *launch);

/* Whether the node is a product with a weight matrix, as opposed to a cache view or a computed operand. */
bool ls_is_weight_product(const struct gg_tensor *node);

/* ops/tensor.c */
struct ls_view ls_view_of(const struct gg_tensor *tensor); /* all zero for NULL */
float ls_float_param(const struct gg_tensor *node, int index);
int64_t ls_row_bytes(const struct ls_view *view);
int64_t ls_row_offsets(const struct ls_view *view); /* has each bit that some row's address or its size may have */
bool ls_is_f32(const struct gg_tensor *tensor);
bool ls_is_dense_f32(const struct gg_tensor *tensor); /* and contiguous */
bool ls_has_shape(const struct gg_tensor *tensor, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3);
bool ls_is_contiguous(const struct gg_tensor *tensor);
bool ls_has_rows_of(const struct gg_tensor *tensor, enum ls_type type); /* that type, with unit stride */
bool ls_is_f32_vector(const struct gg_tensor *tensor, int64_t length);
bool ls_same_shape(const struct gg_tensor *a, const struct gg_tensor *b);
bool ls_overlap(const struct gg_tensor *a, const struct gg_tensor *b);        /* false if either is NULL */
bool ls_overlap_partly(const struct gg_tensor *a, const struct gg_tensor *b); /* other than exactly in place */

#endif
