/* The plain kernels, which read like the definitions in kernels/numerics/. The tuned ones are tested against them. */
#ifndef LS_CPU_REFERENCE_H
#define LS_CPU_REFERENCE_H

#include "kernels/cpu/runtime.h"

/* clang-format off */
#define LS_PLAIN_KERNELS(X)             \
    X(binary,      ls_binary_args)      \
    X(unary,       ls_unary_args)       \
    X(copy,        ls_copy_args)        \
    X(place,       ls_place_args)       \
    X(add_rows,    ls_add_rows_args)    \
    X(convolve,    ls_convolve_args)    \
    X(indexer,     ls_indexer_args)     \
    X(rope,        ls_rope_args)        \
    X(moe_combine, ls_moe_combine_args) \
    X(hadamard,    ls_rope_args)        \
    X(softmax,     ls_softmax_args)     \
    X(reduce,      ls_reduce_args)      \
    X(recurrence,  ls_recurrence_args)  \
    X(dot_f32,     ls_dot_args)         \
    X(dot_exact,   ls_dot_args)         \
    X(attention,   ls_attention_args)
/* clang-format on */

#define LS_PLAIN_DECLARE(name, args) int ls_reference_##name(const struct args *, const struct ls_launch_config *);
LS_PLAIN_KERNELS(LS_PLAIN_DECLARE)

int ls_reference_matmul(const struct ls_matmul_args *args, const struct ls_launch_config *how);

#endif
