/* The plain kernels, which read like the definitions in kernels/numerics/. The tuned ones are tested against them. */
#ifndef LS_CPU_REFERENCE_H
#define LS_CPU_REFERENCE_H

#include "kernels/cpu/runtime.h"

int ls_reference_matmul(const struct ls_matmul_args *args, const struct ls_launch_config *how);
int ls_reference_attention(const struct ls_attention_args *args, const struct ls_launch_config *how);

#endif
