/* Without vectors, products with weights take the reference. The other builds have matmul/. */
#include "kernels/cpu/reference/reference.h"
#include "kernels/cpu/rows.h"

#ifndef LS_VECTOR_BYTES
int LS_VARIANT(matmul)(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    return ls_has_prologue(args) ? LS_VARIANT(matmul_with_prologue)(args, how) : ls_reference_matmul(args, how);
}
#endif
