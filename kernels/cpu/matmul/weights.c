/* ls_convert_weights for the block formats, with a row in each lane. What a K block has once, or once for a group, is
 * worked out for all the rows together. Then each row's codes are multiplied out. */
#include "kernels/cpu/matmul/codes.h"
#include "kernels/cpu/matmul/scales.h"

enum { PIECES = 2 * LS_BLOCK_GROUPS };

/* What turns each group's codes into weights. */
struct multipliers {
    u32v both[LS_BLOCK_GROUPS]; /* for v_scale: those of its two pieces, in one word */
    /* Under SHIFTED, by piece of the group. The addend takes off the offset and rounds. */
    f32v floats[2][LS_BLOCK_GROUPS], addends[2][LS_BLOCK_GROUPS];
};

LS_FN f32v finite_or_nan(f32v scale) {
    return v_fma(scale, v_splat(0.0F), scale);
}

/* Codes are scaled by 2^shift and n by 2^15 / divisor / 2^shift, so that both fit 16 bits. */
LS_FN int code_shift(int type) {
    return ls_divisor_of(type) == 512 ? 6 : ls_numerator_of(type) == 256 ? 9 : 8;
}

LS_FN void set_multiplier(int type, int piece, i32v n, struct multipliers *out) {
    const int odd = ls_divisor_of(type) > 1;
    const u32v m = (u32v)(n | odd) * (uint32_t)((1 << (15 - code_shift(type))) / ls_divisor_of(type));
    out->both[piece / 2] = ((piece % 2 ? out->both[piece / 2] : m) & 0xFFFF) | m << 16;
}

/* Each of these three reads all its scales before it stores anything, or GCC would repeat the gathers. */
LS_FN void prepare_factored(int type, struct ls_rows rows, struct multipliers *out, struct ls_weight_tile *tile) {
    const int stride = ls_has_halves(type) ? 1 : 2;
    const f32v top = finite_or_nan(ls_block_scale(type, rows));
    const f32v minimum_scale = finite_or_nan(ls_f16_in(rows, 0, 1));
    i32v factors[PIECES];
    i32v minimums[LS_BLOCK_GROUPS];
    LS_UNROLLED
    for (int piece = 0; piece < PIECES; piece += stride) {
        factors[piece] = ls_factor(type, rows, piece);
        minimums[piece / 2] = ls_k_bits(rows, piece / 2, true);
    }
    LS_UNROLLED
    for (int piece = 0; piece < PIECES; piece += stride) {
        set_multiplier(type, piece, factors[piece] * ls_numerator_of(type), out);
        if (ls_has_minimums(type)) {
            tile->minimums[piece / 2] = v_to_float(minimums[piece / 2]);
            tile->minimum_unit = minimum_scale * (1.0F / LS_GROUP_SUM_UNIT);
        }
    }
    tile->unit = top * ls_unit_of(type, 1.0F);
}

LS_FN void prepare_scaled(int type, struct ls_rows rows, struct multipliers *out, struct ls_weight_tile *tile) {
    const int stride = ls_has_halves(type) ? 1 : 2;
    f32v scales[PIECES];
    i32v largest = {0};
    LS_UNROLLED
    for (int piece = 0; piece < PIECES; piece += stride) {
        scales[piece] = ls_scale(type, rows, piece);
        largest = v_max(largest, v_magnitude_bits(scales[piece]));
    }
    const f32v top = v_weights_top(largest);
    const f32v ratio = 1.0F / top * (float)ls_numerator_of(type);
    LS_UNROLLED
    for (int piece = 0; piece < PIECES; piece += stride) {
        const f32v scale = scales[piece];
        const i32v n = ls_divisor_of(type) > 1 ? v_truncate(v_floor(scale * ratio)) : v_product_to_int(scale, ratio);
        set_multiplier(type, piece, n, out);
    }
    tile->unit = top * ls_unit_of(type, 1.0F);
}

LS_FN void prepare_shifted(int type, struct ls_rows rows, struct multipliers *out, struct ls_weight_tile *tile) {
    const int stride = ls_has_halves(type) ? 1 : 2;
    f32v scales[PIECES];
    f32v offsets[PIECES];
    i32v above = {0};
    i32v below = {0};
    LS_UNROLLED
    for (int piece = 0; piece < PIECES; piece += stride) {
        scales[piece] = ls_scale(type, rows, piece);
        offsets[piece] = ls_offset(type, rows, piece);
        const f32v end = v_fma(scales[piece], v_splat((float)ls_numerator_of(type)), -offsets[piece]);
        /* As an integer, a negative float is below zero. */
        above = v_max(above, v_max((i32v)offsets[piece] ^ INT32_MIN, (i32v)end));
        below = v_max(below, v_max((i32v)offsets[piece], (i32v)end ^ INT32_MIN));
    }
    const f32v span = v_weights_top(v_magnitude_bits((f32v)above + (f32v)below));
    const f32v ratio = 1.0F / span * (float)LS_SHIFTED_SPAN;
    const f32v tilt = v_splat(2.0F / (float)ls_numerator_of(type));
    LS_UNROLLED
    for (int piece = 0; piece < PIECES; piece += stride) {
        const f32v offset = v_fma(offsets[piece], ratio, v_splat(LS_ROUNDER)) - LS_ROUNDER;
        const f32v excess = v_fma(-offsets[piece], ratio, offset);
        const f32v multiplier = v_fma(excess, tilt, v_fma(scales[piece], ratio, v_splat(0x1.8p13F))) - 0x1.8p13F;
        out->floats[piece % 2][piece / 2] = v_round_to_f16(multiplier);
        out->addends[piece % 2][piece / 2] = LS_ROUNDER - offset;
    }
    tile->unit = span * (1.0F / LS_SHIFTED_SPAN);
}

/* The word of `row` in each group's vector, over the pieces of a step. */
LS_FN u8v spread(const void *vectors, int64_t row, int step) {
    return v_spread((const char *)vectors + (int64_t)(step * LS_PIECES / 2) * LS_VECTOR_BYTES + row * 4,
                    LS_VECTOR_BYTES);
}

LS_FN f32v spread_halves(int type, const f32v halves[2][LS_BLOCK_GROUPS], int64_t row, int step) {
    const i32v first = (i32v)spread(halves[0], row, step);
    const i32v is_second = ls_piece_numbers(step) % 2 == 1;
    return (f32v)(ls_has_halves(type) ? v_select(is_second, (i32v)spread(halves[1], row, step), first) : first);
}

/* Each lane takes one code from its piece, and an index of 128 clears its other bytes. */
LS_FN u32v shift_codes(u8v codes, i32v indices, f32v multiplier, f32v addend) {
    return (u32v)v_fma(v_to_float((i32v)v_look_up(codes, (u8v)((u32v)indices | 0x80808000U))), multiplier, addend);
}

LS_FN i16v weights_of(int type, u8v codes, const struct multipliers *multipliers, int64_t row, int step, int half) {
    if (ls_rule_of(type) == LS_SHIFTED) {
        const f32v multiplier = spread_halves(type, multipliers->floats, row, step);
        const f32v addend = spread_halves(type, multipliers->addends, row, step);
        const i32v even = v_lane_numbers() % 4 * 2 + half * 8;
        return (i16v)((shift_codes(codes, even, multiplier, addend) & 0xFFFF) |
                      shift_codes(codes, even + 1, multiplier, addend) << 16);
    }
    const i16v wide = v_widen(code_shift(type) == 9 ? codes + codes : codes, half);
    const u8v both = spread(multipliers->both, row, step);
    const u8v own = (u8v)(0x01000100 + ls_piece_numbers(step) % 2 * 0x02020202);
    return v_scale(code_shift(type) == 6 ? wide >> 2 : wide, (i16v)(ls_has_halves(type) ? v_look_up(both, own) : both));
}

LS_FN void expand_rows(int type, const struct ls_tile_source *source, const struct multipliers *multipliers,
                       bool multiplies, struct ls_weight_tile *tile) {
    const int codebook = ls_codebook_of(type);
    const int8_t *table = codebook == LS_CODEBOOK_NONE ? NULL : source->codebooks + ls_codebook_at(codebook);
    i32v sums[LS_LANES];
    _Pragma("GCC unroll 1") for (int64_t row = 0; row < LS_LANES; row++) {
        i32v halves[2] = {{0}, {0}};
        ls_prefetch_row(type, source, row);
        LS_UNROLLED
        for (int step = 0; step < LS_BLOCK_STEPS; step++) {
            const u8v codes = ls_codes(type, source->bytes + row * source->pitch, table, step);
            LS_UNROLLED
            for (int half = 0; half < 2; half++) {
                const i16v weights = weights_of(type, codes, multipliers, row, step, half);
                if (multiplies) {
                    halves[half] = v_dot(halves[half], source->limbs[2 * step + half], weights);
                } else {
                    tile->high[row][2 * step + half] = weights;
                }
            }
        }
        sums[row] = v_wrapping_add(halves[0], halves[1]);
    }
    if (multiplies) {
        tile->sums = v_sums(sums);
    }
}

LS_FN void expand(int type, struct ls_tile_source source, struct ls_weight_tile *tile) {
    const struct ls_rows rows = ls_rows_at(source.bytes, source.pitch);
    struct multipliers multipliers;
    if (ls_rule_of(type) == LS_FACTORED) {
        prepare_factored(type, rows, &multipliers, tile);
    } else if (ls_rule_of(type) == LS_SCALED) {
        prepare_scaled(type, rows, &multipliers, tile);
    } else {
        prepare_shifted(type, rows, &multipliers, tile);
    }
    if (source.limbs) {
        expand_rows(type, &source, &multipliers, true, tile);
    } else {
        expand_rows(type, &source, &multipliers, false, tile);
    }
}

#define EXPANDER(name, ...)                                                                                            \
    void LS_VARIANT(expand_##name)(const struct ls_tile_source *source, struct ls_weight_tile *restrict tile) {        \
        expand(LS_##name, *source, tile);                                                                              \
    }
LS_BLOCK_TYPES(EXPANDER)
