/* Dequantizes any block format, 32 elements at a time. */
#ifndef LS_NUMERICS_UNPACK_H
#define LS_NUMERICS_UNPACK_H

#include "kernels/numerics/unpack_coded.h"
#include "kernels/numerics/unpack_linear.h"
#include "kernels/numerics/unpack_ternary.h"

LS_FN void ls_unpack_inline(int type, const int8_t *codebooks, const char *row, int64_t group, struct ls_group *out) {
    struct ls_block at;
    out->offset[0] = out->offset[1] = 0.0F;
#define LS_TYPE_UNPACK(name, host, elements, size, type_group, table)                                                  \
    case LS_##name:                                                                                                    \
        at.bytes = (const uint8_t *)row + group / ((elements) / LS_GROUP) * (size);                                    \
        at.codebook =                                                                                                  \
            LS_CODEBOOK_##table == LS_CODEBOOK_NONE ? codebooks : codebooks + ls_codebook_at(LS_CODEBOOK_##table);     \
        at.group = (int)((uint64_t)group % ((elements) / LS_GROUP));                                                   \
        ls_unpack_##name(at, out);                                                                                     \
        break;
    switch (type) {
        LS_BLOCK_TYPES(LS_TYPE_UNPACK)
    default: memset(out, 0, sizeof *out);
    }
}

/* Elements 32 * group and up of a quantized row. `codebooks` may be NULL for a type without a codebook.
 * The dequantizers are too large to have a copy in every caller. */
#ifdef __CUDACC__
[[maybe_unused]] static inline __host__ __device__ __noinline__ void
ls_unpack(int type, const int8_t *codebooks, const char *row, int64_t group, struct ls_group *out) {
    ls_unpack_inline(type, codebooks, row, group, out);
}
#else
void ls_unpack(int type, const int8_t *codebooks, const char *row, int64_t group, struct ls_group *out);
#endif

#endif
