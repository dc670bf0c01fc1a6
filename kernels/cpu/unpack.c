/* The one copy of the block dequantizers on the CPU. */
#include "kernels/numerics/unpack.h"

void ls_unpack(int type, const int8_t *restrict codebooks, const char *restrict row, int64_t group,
               struct ls_group *restrict out) {
    ls_unpack_inline(type, codebooks, row, group, out);
}
