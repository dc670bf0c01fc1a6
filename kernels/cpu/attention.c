/* Attention on the CPU. */
#include "kernels/cpu/reference/reference.h"

int LS_VARIANT(attention)(const struct ls_attention_args *args, const struct ls_launch_config *how) {
    return ls_reference_attention(args, how);
}
