/* Moves up to LS_LANES rows of f32 to and from vectors in which each row has a lane. Strides are in bytes.
 * A processor does not follow so many rows by itself, so the next LS_LANES are prefetched. */
#ifndef LS_CPU_MISC_TRANSPOSE_H
#define LS_CPU_MISC_TRANSPOSE_H

#include "kernels/cpu/vector.h"

/* Lanes past the last row take that row again. */
LS_FN void load_lanes(const char *from, int64_t element_stride, int64_t row_stride, int rows, int64_t count, f32v *to) {
    int64_t i = 0;
    for (; rows == LS_LANES && element_stride == sizeof(float) && i + LS_LANES <= count; i += LS_LANES) {
        f32v square[LS_LANES];
        LS_UNROLLED
        for (int row = 0; row < LS_LANES; row++) {
            square[row] = (f32v)v_load(from + row * row_stride + i * element_stride);
            __builtin_prefetch(from + (row + LS_LANES) * row_stride + i * element_stride);
        }
        v_transpose(square);
        LS_UNROLLED
        for (int j = 0; j < LS_LANES; j++) {
            to[i + j] = square[j];
        }
    }
    for (; rows == LS_LANES && row_stride <= INT32_MAX / 16 && i < count; i++) {
        const uint8_t *column = (const uint8_t *)from + i * element_stride;
        to[i] = row_stride == sizeof(float) ? (f32v)v_load(column) : (f32v)v_gather(column, row_stride);
    }
    for (; i < count; i++) {
        float column[LS_LANES];
        for (int row = 0; row < LS_LANES; row++) {
            column[row] = *(const float *)(from + ls_min(row, rows - 1) * row_stride + i * element_stride);
        }
        to[i] = (f32v)v_load(column);
    }
}

/* Stores as ls_store_float does. */
LS_FN void store_lanes(char *to, int64_t element_stride, int64_t row_stride, int rows, int64_t count,
                       const f32v *from) {
    int64_t i = 0;
    for (; rows == LS_LANES && element_stride == sizeof(float) && i + LS_LANES <= count; i += LS_LANES) {
        f32v square[LS_LANES];
        LS_UNROLLED
        for (int j = 0; j < LS_LANES; j++) {
            square[j] = v_canonical(from[i + j]);
        }
        v_transpose(square);
        LS_UNROLLED
        for (int row = 0; row < LS_LANES; row++) {
            v_store(to + row * row_stride + i * element_stride, (u8v)square[row]);
            __builtin_prefetch(to + (row + LS_LANES) * row_stride + i * element_stride, 1);
        }
    }
    for (; rows == LS_LANES && row_stride == sizeof(float) && i < count; i++) {
        v_store(to + i * element_stride, (u8v)v_canonical(from[i]));
    }
    for (; i < count; i++) {
        for (int row = 0; row < rows; row++) {
            *(float *)(to + row * row_stride + i * element_stride) = ls_canonical(from[i][row]);
        }
    }
}

#endif
