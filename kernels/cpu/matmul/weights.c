/* ls_convert_weights, for a row in each lane. What a block has once is worked out for all the rows together, and then
 * each row's codes are multiplied out. */
#include "kernels/cpu/matmul/scales.h"

LS_FN void prefetch_row(int type, const struct ls_tile_source *source, int64_t row) {
    const int bytes = LS_K_BLOCK / ls_block_elements(type) * ls_block_bytes(type);
    LS_UNROLLED
    for (int at = 0; at < bytes; at += LS_CACHE_LINE) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array
        __builtin_prefetch((const void *)(source->ahead + (uintptr_t)(row * source->ahead_pitch + at)), 0, 2);
    }
}

LS_FN f32v weights_top(i32v largest) {
    return (f32v)(v_max(largest, v_splat_int(0x0D800000)) | ((largest >= 0x77800000) & 0x7FFFFFFF));
}

LS_FN f32v finite_or_nan(f32v scale) {
    return v_fma(scale, v_splat(0.0F), scale);
}

LS_FN f32v load_floats(int type, const uint8_t *row, int64_t vector) {
    const uint8_t *at = row + vector * LS_LANES * ls_block_bytes(type);
    return type == LS_F32 ? (f32v)v_load(at) : type == LS_F16 ? v_load_f16(at) : (f32v)((u32v)v_load_u16(at) << 16);
}

/* The bits of the row's largest magnitude, in its own type. */
LS_FN int32_t largest_in(int type, const uint8_t *row) {
    i32v largest = {0};
    LS_UNROLLED
    for (int at = 0; at < LS_K_BLOCK * ls_block_bytes(type); at += LS_VECTOR_BYTES) {
        const i32v x = (i32v)v_load(row + at);
        largest =
            type == LS_F32 ? v_max(largest, x & 0x7FFFFFFF) : (i32v)v_max_16((i16v)largest, (i16v)(x & 0x7FFF7FFF));
    }
    return v_largest(type == LS_F32 ? largest : v_max(largest & 0xFFFF, largest >> 16));
}

LS_FN void expand_float_row(int type, const uint8_t *row, f32v ratio, i16v *high, i16v *low) {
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

LS_FN void expand_floats(int type, int given_type, const struct ls_tile_source *source, struct ls_weight_tile *tile) {
    i32v largest = {0};
    for (int row = 0; row < LS_LANES; row++) {
        largest[row] = largest_in(type, source->bytes + row * source->pitch);
    }
    largest = type == LS_F16 ? (i32v)v_from_f16(largest) : type == LS_BF16 ? largest << 16 : largest;
    const f32v ratios = (f32v)((u32v)(1.0F / weights_top(largest) * (float)LS_FLOAT_TOP) & 0xFFFFE000U);
    tile->unit = 1.0F / ratios;
    for (int row = 0; row < LS_LANES; row++) {
        const uint8_t *bytes = source->bytes + row * source->pitch;
        prefetch_row(given_type, source, row);
        if (source->wants_low) {
            expand_float_row(type, bytes, v_splat(ratios[row]), tile->high[row], tile->low[row]);
        } else {
            expand_float_row(type, bytes, v_splat(ratios[row]), tile->high[row], NULL);
        }
    }
}

/* An f16 holds every FP8 number. A bf16 does too, and is quicker to make. */
LS_FN void expand_f8(struct ls_tile_source source, struct ls_weight_tile *tile) {
    uint16_t halves[LS_LANES][LS_K_BLOCK];
    for (int row = 0; row < LS_LANES; row++) {
        for (int i = 0; i < LS_K_BLOCK; i++) {
            halves[row][i] = (uint16_t)(ls_bits(ls_from_f8(source.bytes[row * source.pitch + i])) >> 16);
        }
    }
    source.bytes = (const uint8_t *)halves;
    source.pitch = sizeof *halves;
    expand_floats(LS_BF16, LS_F8, &source, tile);
}

/* The word of `row` in each group's vector, over the pieces of a step. */
LS_FN u8v spread(const void *vectors, int row, int step) {
    return v_spread((const char *)vectors + (int64_t)(step * LS_PIECES / 2) * LS_VECTOR_BYTES + (int64_t)row * 4,
                    LS_VECTOR_BYTES);
}

/* Codes are scaled by 2^shift and n by 2^15 / divisor / 2^shift, so that both fit 16 bits. */
LS_FN int code_shift(int type) {
    return ls_divisor_of(type) == 512 ? 6 : ls_numerator_of(type) == 256 ? 9 : 8;
}

/* Each group's two multipliers for v_scale, in one word. */
LS_FN void find_multipliers(int type, const struct ls_scales *scales, u32v *multipliers, struct ls_weight_tile *tile) {
    const int stride = ls_has_halves(type) ? 1 : 2;
    const bool rounds = ls_divisor_of(type) > 1;
    i32v largest = {0};
    if (ls_rule_of(type) == LS_SCALED) {
        LS_UNROLLED
        for (int n = 0; n < 2 * LS_BLOCK_GROUPS; n += stride) {
            largest = v_max(largest, v_magnitude_bits(scales->scale[n]));
        }
    }
    const f32v top = ls_rule_of(type) == LS_SCALED ? weights_top(largest) : finite_or_nan(scales->block_scale);
    const f32v ratio = 1.0F / top * (float)ls_numerator_of(type);
    tile->unit = top * ls_unit_of(type, 1.0F);
    LS_UNROLLED
    for (int piece = 0; piece < 2 * LS_BLOCK_GROUPS; piece += stride) {
        const i32v n = ls_rule_of(type) == LS_FACTORED ? scales->factor[piece] * ls_numerator_of(type)
                       : rounds                        ? v_truncate(v_floor(scales->scale[piece] * ratio))
                                                       : v_product_to_int(scales->scale[piece], ratio);
        const u32v m = (u32v)(n | (int)rounds) * (uint32_t)((1 << (15 - code_shift(type))) / ls_divisor_of(type));
        multipliers[piece / 2] = (piece % 2 ? multipliers[piece / 2] : m) & 0xFFFF;
        multipliers[piece / 2] |= m << 16;
    }
    if (ls_has_minimums(type)) {
        tile->minimum_unit = finite_or_nan(scales->minimum_scale) * (1.0F / LS_GROUP_SUM_UNIT);
        LS_UNROLLED
        for (int group = 0; group < LS_BLOCK_GROUPS; group++) {
            tile->minimums[group] = v_to_float(scales->minimum[group]);
        }
    }
}

LS_FN void multiply_codes(int type, u8v codes, u8v multipliers, int step, i16v out[2]) {
    const u8v own_half = (u8v)(0x01000100 + ls_piece_numbers(step) % 2 * 0x02020202);
    const i16v multiplier = (i16v)(ls_has_halves(type) ? v_look_up(multipliers, own_half) : multipliers);
    LS_UNROLLED
    for (int half = 0; half < 2; half++) {
        const i16v wide = v_widen(code_shift(type) == 9 ? codes + codes : codes, half);
        out[half] = v_scale(code_shift(type) == 6 ? wide >> 2 : wide, multiplier);
    }
}

/* Under SHIFTED, for the first and second halves of each group. The addend takes off the offset and rounds. */
struct grid {
    f32v multipliers[2][LS_BLOCK_GROUPS], addends[2][LS_BLOCK_GROUPS];
};

LS_FN void find_grid(int type, const struct ls_scales *scales, struct grid *grid, struct ls_weight_tile *tile) {
    const int stride = ls_has_halves(type) ? 1 : 2;
    i32v largest = {0};
    LS_UNROLLED
    for (int n = 0; n < 2 * LS_BLOCK_GROUPS; n += stride) {
        const f32v end = v_fma(scales->scale[n], v_splat((float)ls_numerator_of(type)), -scales->offset[n]);
        largest = v_max(largest, v_max(v_magnitude_bits(scales->offset[n]), v_magnitude_bits(end)));
    }
    const f32v top = weights_top(largest);
    const f32v ratio = 1.0F / top * (float)LS_SHIFTED_TOP;
    tile->unit = top * (1.0F / LS_SHIFTED_TOP);
    LS_UNROLLED
    for (int n = 0; n < 2 * LS_BLOCK_GROUPS; n += stride) {
        const f32v offset = v_fma(scales->offset[n], ratio, v_splat(LS_ROUNDER)) - LS_ROUNDER;
        grid->multipliers[n % 2][n / 2] =
            v_round_to_f16(v_fma(scales->scale[n], ratio, v_splat(0x1.8p13F)) - 0x1.8p13F);
        grid->addends[n % 2][n / 2] = LS_ROUNDER - offset;
    }
}

LS_FN f32v spread_halves(int type, const f32v halves[2][LS_BLOCK_GROUPS], int row, int step) {
    const i32v first = (i32v)spread(halves[0], row, step);
    const i32v is_second = ls_piece_numbers(step) % 2 == 1;
    return (f32v)(ls_has_halves(type) ? v_select(is_second, (i32v)spread(halves[1], row, step), first) : first);
}

LS_FN void shift_codes(int type, u8v codes, const struct grid *grid, int row, int step, i16v out[2]) {
    const f32v multiplier = spread_halves(type, grid->multipliers, row, step);
    const f32v addend = spread_halves(type, grid->addends, row, step);
    LS_UNROLLED
    for (int half = 0; half < 2; half++) {
        const i32v wide = (i32v)v_widen(codes, half);
        const u32v even = (u32v)v_fma(v_to_float(wide >> 8 & 0xFF), multiplier, addend);
        const u32v odd = (u32v)v_fma(v_to_float(wide >> 24), multiplier, addend);
        out[half] = (i16v)((even & 0xFFFF) | odd << 16);
    }
}

LS_FN void expand_blocks(int type, struct ls_tile_source source, struct ls_weight_tile *tile) {
    const int codebook = ls_codebook_of(type);
    const int8_t *table = codebook == LS_CODEBOOK_NONE ? NULL : source.codebooks + ls_codebook_at(codebook);
    struct ls_scales scales;
    struct grid grid;
    u32v multipliers[LS_BLOCK_GROUPS];
    ls_read_scales(type, source.bytes, source.pitch, &scales);
    if (ls_rule_of(type) == LS_SHIFTED) {
        find_grid(type, &scales, &grid, tile);
    } else {
        find_multipliers(type, &scales, multipliers, tile);
    }
    _Pragma("GCC unroll 1") for (int row = 0; row < LS_LANES; row++) {
        i16v *restrict out = tile->high[row];
        prefetch_row(type, &source, row);
        LS_UNROLLED
        for (int step = 0; step < LS_BLOCK_STEPS; step++, out += 2) {
            const u8v codes = ls_codes(type, source.bytes + row * source.pitch, table, step);
            if (ls_rule_of(type) == LS_SHIFTED) {
                shift_codes(type, codes, &grid, row, step, out);
            } else {
                multiply_codes(type, codes, spread(multipliers, row, step), step, out);
            }
        }
    }
}

LS_FN void expand_unpacked(int type, struct ls_tile_source source, struct ls_weight_tile *tile) {
    struct ls_group groups[LS_LANES][LS_BLOCK_GROUPS];
    for (int row = 0; row < LS_LANES; row++) {
        for (int group = 0; group < LS_BLOCK_GROUPS; group++) {
            ls_unpack(type, source.codebooks, (const char *)source.bytes + row * source.pitch, group,
                      &groups[row][group]);
        }
    }
    source.bytes = (const uint8_t *)groups;
    source.pitch = sizeof *groups;
    expand_blocks(type, source, tile);
}

LS_FN void expand(int type, const struct ls_tile_source *source, struct ls_weight_tile *tile) {
    if (type == LS_F8) {
        expand_f8(*source, tile);
    } else if (ls_is_float(type)) {
        expand_floats(type, type, source, tile);
    } else if (ls_has_vector_codes(type)) {
        expand_blocks(type, *source, tile);
    } else {
        expand_unpacked(type, *source, tile);
    }
}

#define EXPANDER(name, ...)                                                                                            \
    static void expand_##name(const struct ls_tile_source *source, struct ls_weight_tile *restrict tile) {             \
        expand(LS_##name, source, tile);                                                                               \
    }
LS_MATMUL_TYPES(EXPANDER)

#define ROW(name, ...) [LS_##name] = expand_##name,
ls_expander *const LS_VARIANT(expanders)[LS_TYPE_UNKNOWN] = {LS_MATMUL_TYPES(ROW)};
