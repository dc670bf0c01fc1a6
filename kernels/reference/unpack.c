/* The one copy of the block decoders on the CPU. */
#include "kernels/numerics/unpack.h"

void ls_unpack(int type, const int8_t *books, const char *row, int64_t group, struct ls_group *out) {
    struct ls_group local; /* which cannot overlap the row, so the loops vectorise */
    ls_unpack_inline(type, books, row, group, &local);
    *out = local;
}
