/* The one copy of the block decoders on the CPU. */
#include "kernels/numerics/unpack.h"

void ls_unpack(int type, const int8_t *restrict books, const char *restrict row, int64_t group,
               struct ls_group *restrict out) {
    ls_unpack_inline(type, books, row, group, out);
}
