#include "kernels/cpu/reference/reference.h"

int LS_VARIANT(matmul)(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    return ls_reference_matmul(args, how);
}
