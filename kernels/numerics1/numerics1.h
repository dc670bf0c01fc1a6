/* Numerics 1, frozen so that its receipts still verify: the two kernels whose bits have changed since, on the CPU.
 * Their bits are those of a family of GPUs, by how its tensor cores round. No edit in this folder may change a bit.
 * A launch is one node, never a fusion. It reads only the arguments that describe the operands, and no scratch. */
#ifndef LS_NUMERICS1_H
#define LS_NUMERICS1_H

#include "kernels/cpu/runtime.h"

enum ls_family { LS_FAMILY_HOPPER, LS_FAMILY_AMPERE, LS_FAMILY_TURING, LS_FAMILY_COUNT };

/* Returns 0 or an errno value. */
typedef int ls_numerics1_kernel(const union ls_kernel_args *, const struct ls_launch_config *, enum ls_family);

/* The folder is compiled once for each instruction set, with these names as LS_NUMERICS1_MATMUL and _ATTENTION. */
ls_numerics1_kernel ls_numerics1_matmul_baseline, ls_numerics1_attention_baseline;
ls_numerics1_kernel ls_numerics1_matmul_avx2, ls_numerics1_attention_avx2;
ls_numerics1_kernel ls_numerics1_matmul_avx512, ls_numerics1_attention_avx512;

#endif
