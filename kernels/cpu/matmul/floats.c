/* ls_convert_float_weights, with a row in each lane. */
#include "kernels/cpu/matmul/parts.h"

LS_FN f32v load_floats(int type, const uint8_t *row, int64_t vector) {
    const uint8_t *at = row + vector * LS_LANES * ls_block_bytes(type);
    return type == LS_F32 ? (f32v)v_load(at) : type == LS_F16 ? v_load_f16(at) : (f32v)((u32v)v_load_u16(at) << 16);
}

/* As bits of the weights' own type. */
struct magnitudes {
    int32_t largest;
    int32_t least; /* at most the largest of any set that is not all zeros */
};

/* Each lane of `tops` takes a part of one set. */
LS_FN struct magnitudes magnitudes_in(int type, const uint8_t *row) {
    const int quarter_bytes = LS_K_BLOCK / 4 * ls_block_bytes(type);
    const int period = (int)ls_max((int64_t)8 * ls_block_bytes(type), LS_VECTOR_BYTES);
    i32v largest = {0};
    i32v inverted = {0}; /* the largest of 2^31 less a magnitude, where 0 stays 0 */
    LS_UNROLLED
    for (int i = 0; i < 4 * period / LS_VECTOR_BYTES; i++) {
        i32v tops = {0};
        LS_UNROLLED
        for (int at = i / 4 * LS_VECTOR_BYTES; at < quarter_bytes; at += period) {
            const i32v x = (i32v)v_load(row + (int64_t)(i % 4) * quarter_bytes + at);
            tops = type == LS_F32 ? v_max(tops, x & 0x7FFFFFFF) : (i32v)v_max_16((i16v)tops, (i16v)(x & 0x7FFF7FFF));
        }
        tops = type == LS_F32 ? tops : v_max(tops & 0xFFFF, tops >> 16);
        largest = v_max(largest, tops);
        inverted = v_max(inverted, -tops & 0x7FFFFFFF);
    }
    return (struct magnitudes){v_largest(largest), -v_largest(inverted) & 0x7FFFFFFF};
}

LS_FN f32v as_floats(int type, float scale, i32v bits) {
    return type == LS_F16 ? v_from_f16(bits) * scale : (f32v)(type == LS_BF16 ? (u32v)bits << 16 : (u32v)bits);
}

static __attribute__((noinline)) bool is_uneven(int type, float scale, const uint8_t *row, float top) {
    f32v x[LS_K_BLOCK / LS_LANES];
    for (int i = 0; i < LS_K_BLOCK / LS_LANES; i++) {
        x[i] = load_floats(type, row, i) * scale;
    }
    return ls_is_uneven((const float *)x, top);
}

LS_FN void expand_row(int type, const uint8_t *row, f32v ratio, i16v *high, i16v *low) {
    for (int64_t step = 0; step < LS_BLOCK_STEPS; step++) {
        i32v highs[4];
        i32v lows[4];
        LS_UNROLLED
        for (int i = 0; i < 4; i++) {
            const f32v x = load_floats(type, row, 4 * step + i);
            highs[i] = v_product_to_int(x, ratio);
            lows[i] = v_product_to_int(v_fma(x, ratio, -v_to_float(highs[i])), v_splat(LS_LOW_LIMB));
        }
        v_narrow(highs, high + 2 * step);
        if (low) {
            v_narrow(lows, low + 2 * step);
        }
    }
}

/* Weights of `given_type` are `scale` times the numbers that the source has as `type`. */
LS_FN void expand(int type, int given_type, float scale, struct ls_tile_source source, struct ls_weight_tile *tile) {
    i32v largest = {0};
    i32v least = {0};
    for (int row = 0; row < LS_LANES; row++) {
        const struct magnitudes found = magnitudes_in(type, source.bytes + row * source.pitch);
        largest[row] = found.largest;
        least[row] = found.least;
    }
    const f32v tops = v_weights_top((i32v)as_floats(type, scale, largest));
    const f32v lows = as_floats(type, scale, least);
    const f32v ratios = (f32v)((u32v)(1.0F / tops * (float)LS_FLOAT_TOP) & 0xFFFFE000U);
    tile->unit = 1.0F / ratios;
    tile->uneven = 0;
    for (int row = 0; row < LS_LANES; row++) {
        const uint8_t *bytes = source.bytes + row * source.pitch;
        ls_prefetch_row(given_type, &source, row);
        if (least[row] && ls_is_far_below(lows[row], tops[row]) && is_uneven(type, scale, bytes, tops[row])) {
            tile->uneven |= 1U << row;
            tile->unit[row] = 0.0F;
        }
        if (source.wants_low) {
            expand_row(type, bytes, v_splat(ratios[row] * scale), tile->high[row], tile->low[row]);
        } else {
            expand_row(type, bytes, v_splat(ratios[row] * scale), tile->high[row], NULL);
        }
    }
}

void LS_VARIANT(expand_F32)(const struct ls_tile_source *source, struct ls_weight_tile *tile) {
    expand(LS_F32, LS_F32, 1.0F, *source, tile);
}

void LS_VARIANT(expand_F16)(const struct ls_tile_source *source, struct ls_weight_tile *tile) {
    expand(LS_F16, LS_F16, 1.0F, *source, tile);
}

void LS_VARIANT(expand_BF16)(const struct ls_tile_source *source, struct ls_weight_tile *tile) {
    expand(LS_BF16, LS_BF16, 1.0F, *source, tile);
}

/* An FP8 number has the bits of an f16 that is 256 times smaller, unless it is NaN. */
void LS_VARIANT(expand_F8)(const struct ls_tile_source *source, struct ls_weight_tile *tile) {
    uint16_t halves[LS_LANES][LS_K_BLOCK];
    for (int row = 0; row < LS_LANES; row++) {
        for (int i = 0; i < LS_K_BLOCK; i++) {
            const uint16_t bits = (uint16_t)((int8_t)source->bytes[row * source->pitch + i] * 128 & 0xBF80);
            halves[row][i] = (bits & 0x3F80) == 0x3F80 ? 0x7FFF : bits;
        }
    }
    struct ls_tile_source widened = *source;
    widened.bytes = (const uint8_t *)halves;
    widened.pitch = sizeof *halves;
    expand(LS_F16, LS_F8, 256.0F, widened, tile);
}
