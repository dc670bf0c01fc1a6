#include "kernels/cpu/misc/floats.h"

static void widen_f16(const uint16_t *from, int64_t count, float *to) {
    int64_t i = 0;
    for (; i + LS_LANES <= count; i += LS_LANES) {
        v_store(to + i, (u8v)v_load_f16(from + i));
    }
    for (; i < count; i++) {
        to[i] = ls_from_f16(from[i]);
    }
}

/* The instructions keep a NaN's sign and leading bits, so they are given the canonical one. */
static void narrow_f16(const float *from, int64_t count, uint16_t *to) {
    int64_t i = 0;
    for (; i + LS_LANES <= count; i += LS_LANES) {
        v_store_f16(to + i, v_canonical((f32v)v_load(from + i)));
    }
    for (; i < count; i++) {
        to[i] = ls_to_f16(from[i]);
    }
}

static void dequantize(int type, const int8_t *codebooks, const char *row, int64_t first, int64_t count, float *to) {
    for (int64_t at = 0; at < count; at += LS_GROUP) {
        struct ls_group group;
        ls_unpack(type, codebooks, row, (first + at) / LS_GROUP, &group);
        group_values(&group, to + at);
    }
}

const float *ls_read_floats(const struct ls_view *view, const int8_t *codebooks, const char *row, int64_t first,
                            int64_t count, float *room) {
    const int type = (int)view->type;
    const int64_t stride = view->nb[0];
    if (ls_is_quantized(type)) {
        dequantize(type, codebooks, row, first, count, room);
        return room;
    }
    const char *from = row + first * stride;
    if (type == LS_F32 && stride == sizeof(float)) {
        return (const float *)from;
    }
    if (type == LS_F16 && stride == sizeof(uint16_t)) {
        widen_f16((const uint16_t *)from, count, room);
    } else if (type == LS_BF16 && stride == sizeof(uint16_t)) {
        for (int64_t i = 0; i < count; i++) {
            room[i] = ls_from_bf16(((const uint16_t *)from)[i]);
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            room[i] = ls_load_float(type, from + i * stride);
        }
    }
    return room;
}

void ls_write_floats(const struct ls_view *view, char *row, int64_t first, int64_t count, const float *values) {
    const int type = (int)view->type;
    const int64_t stride = view->nb[0];
    char *to = row + first * stride;
    if (type == LS_F32 && stride == sizeof(float)) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            ((float *)to)[i] = ls_canonical(values[i]);
        }
    } else if (type == LS_F16 && stride == sizeof(uint16_t)) {
        narrow_f16(values, count, (uint16_t *)to);
    } else if (type == LS_BF16 && stride == sizeof(uint16_t)) {
        for (int64_t i = 0; i < count; i++) {
            ((uint16_t *)to)[i] = ls_to_bf16(values[i]);
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            ls_store_float(type, to + i * stride, values[i]);
        }
    }
}
