/* The boundary between the host code and the kernels: the list of kernels, and what a launch carries.
 * Both devices implement every row: a GPU as ls_cuda_NAME, and the CPU as a member of struct ls_simd. */
#ifndef LS_KERNELS_H
#define LS_KERNELS_H

#include "kernels/numerics/attention.h"
#include "kernels/numerics/binary.h"
#include "kernels/numerics/copy.h"
#include "kernels/numerics/delta_mixer.h"
#include "kernels/numerics/dot.h"
#include "kernels/numerics/encoders/conv_gemm.h"
#include "kernels/numerics/encoders/convolution.h"
#include "kernels/numerics/encoders/pooling.h"
#include "kernels/numerics/encoders/resample.h"
#include "kernels/numerics/encoders/timesteps.h"
#include "kernels/numerics/expert_bias.h"
#include "kernels/numerics/expert_block.h"
#include "kernels/numerics/hadamard.h"
#include "kernels/numerics/hyper.h"
#include "kernels/numerics/indexer.h"
#include "kernels/numerics/linear.h"
#include "kernels/numerics/matmul.h"
#include "kernels/numerics/norm.h"
#include "kernels/numerics/place.h"
#include "kernels/numerics/recurrence.h"
#include "kernels/numerics/reduce.h"
#include "kernels/numerics/rope.h"
#include "kernels/numerics/route.h"
#include "kernels/numerics/router.h"
#include "kernels/numerics/softmax.h"
#include "kernels/numerics/sort.h"
#include "kernels/numerics/top_cells.h"
#include "kernels/numerics/total.h"
#include "kernels/numerics/unary.h"

/* clang-format off */
/*    name              argument struct */
#define LS_KERNELS(X)                        \
    X(binary,           ls_binary_args)      \
    X(copy,             ls_copy_args)        \
    X(rope,             ls_rope_args)        \
    X(hadamard,         ls_rope_args)        \
    X(norm,             ls_norm_args)        \
    X(softmax,          ls_softmax_args)     \
    X(unary,            ls_unary_args)       \
    X(place,            ls_place_args)       \
    X(patch,            ls_patch_args)       \
    X(add_rows,         ls_add_rows_args)    \
    X(convolve,         ls_convolve_args)    \
    X(solve,            ls_solve_args)       \
    X(hyper_pre,        ls_hyper_pre_args)   \
    X(hyper_post,       ls_hyper_post_args)  \
    X(sinkhorn,         ls_sinkhorn_args)    \
    X(im2col,           ls_im2col_args)      \
    X(col2im,           ls_col2im_args)      \
    X(convolution,      ls_convolution_args) \
    X(conv_gemm,        ls_conv_gemm_args)   \
    X(regrid,           ls_regrid_args)      \
    X(interpolate,      ls_interpolate_args) \
    X(timesteps,        ls_timesteps_args)   \
    X(pooling,          ls_pooling_args)     \
    X(reduce,           ls_reduce_args)      \
    X(layer_norm,       ls_layer_norm_args)  \
    X(total,            ls_total_args)       \
    X(cumsum,           ls_total_args)       \
    X(sort,             ls_sort_args)        \
    X(route,            ls_route_args)       \
    X(late_route,       ls_route_args)       \
    X(router,           ls_router_args)      \
    X(expert_block,     ls_expert_block_args) \
    X(biased_unit,      ls_biased_unit_args) \
    X(moe_combine,      ls_moe_combine_args) \
    X(late_moe_combine, ls_moe_combine_args) \
    X(recurrence,       ls_recurrence_args)  \
    X(delta_mixer,      ls_delta_mixer_args) \
    X(indexer,          ls_indexer_args)     \
    X(top_cells,        ls_top_cells_args)   \
    X(top_k_mask,       ls_top_k_mask_args)  \
    X(dot_f32,          ls_dot_args)         \
    X(dot_exact,        ls_dot_args)         \
    X(matmul,           ls_matmul_args)      \
    X(attention,        ls_attention_args)

/* Those that a GPU runs as a plain loop: ls_NAME_item for each of ls_NAME_items. */
#define LS_ITEM_KERNELS(X)                                      \
    X(indexer) X(place) X(add_rows) X(timesteps)                \
    X(convolve) X(solve) X(hyper_pre) X(hyper_post) X(sinkhorn) \
    X(im2col) X(col2im) X(convolution) X(regrid) X(interpolate)
/* clang-format on */

#define LS_KERNEL_ENUM(name, args) LS_KERNEL_##name,
enum ls_kernel { LS_KERNELS(LS_KERNEL_ENUM) LS_KERNEL_COUNT };

#define LS_KERNEL_MEMBER(name, args) struct args name;
union ls_kernel_args {
    LS_KERNELS(LS_KERNEL_MEMBER)
};

/* Host memory that kernels write, so that a fault can be blamed on a launch. Each field holds a launch's tag. */
struct ls_trace {
    volatile uint32_t running;
    volatile uint32_t bad_index;
};

/* What a kernel is launched with, besides its arguments. */
struct ls_launch_config {
    void *queue;   /* the CUDA stream */
    char *scratch; /* holds whatever earlier launches left */
    struct ls_trace *trace;
    uint32_t tag;     /* never 0 */
    int sm_count;     /* on the CPU, its threads */
    bool pdl;         /* with PDL, a kernel may start before the one ahead of it has ended */
    bool is_silent;   /* its kernels do not store the tag as they start */
    bool opens_graph; /* except the first of a graph, which may follow a write to weights */
    int shared;       /* the most bytes of shared memory that a block may take, or 0 for all that the card has */
};

#ifdef __cplusplus
extern "C" {
#endif

/* Each returns 0 or a cudaError_t. */
#define LS_KERNEL_DECLARE(name, args) int ls_cuda_##name(const struct args *, const struct ls_launch_config *);
LS_KERNELS(LS_KERNEL_DECLARE)

#ifdef __cplusplus
}
#endif

#endif
