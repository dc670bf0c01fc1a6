#include "tests/ops/suite/formats.h"

#include <math.h>
#include <string.h>

enum { FORK_TYPES = 3, NVFP4_SCALES = 4 };

/* Where a block keeps its f16 scale and, after it, its offset, and their usual sizes. The types that a
 * host may lack come last, where weight_type_count can leave them out. */
static const struct format {
    enum ggml_type type;
    int scale_at;
    float scale, offset;
} formats[] = {
    {GGML_TYPE_F32, 0, 0, 0},
    {GGML_TYPE_F16, 0, 0, 0},
    {GGML_TYPE_BF16, 0, 0, 0},
    {GGML_TYPE_Q4_0, 0, 2e-2F, 0},
    {GGML_TYPE_Q4_1, 0, 2e-2F, -0.15F},
    {GGML_TYPE_Q5_0, 0, 1e-2F, 0},
    {GGML_TYPE_Q5_1, 0, 1e-2F, -0.15F},
    {GGML_TYPE_Q8_0, 0, 1e-3F, 0},
    {GGML_TYPE_Q2_K, 80, 8e-3F, 1.2e-2F},
    {GGML_TYPE_Q3_K, 108, 2e-3F, 0},
    {GGML_TYPE_Q4_K, 0, 4e-4F, 3e-3F},
    {GGML_TYPE_Q5_K, 0, 2e-4F, 3e-3F},
    {GGML_TYPE_Q6_K, 208, 6e-5F, 0},
    {GGML_TYPE_IQ1_S, 0, 1.5e-2F, 0},
    {GGML_TYPE_IQ1_M, 48, 1.5e-2F, 0}, /* in the top nibbles of four 16-bit words */
    {GGML_TYPE_IQ2_XXS, 0, 2e-3F, 0},
    {GGML_TYPE_IQ2_XS, 0, 2e-3F, 0},
    {GGML_TYPE_IQ2_S, 0, 2e-3F, 0},
    {GGML_TYPE_IQ3_XXS, 0, 1e-3F, 0},
    {GGML_TYPE_IQ3_S, 0, 1e-3F, 0},
    {GGML_TYPE_IQ4_NL, 0, 1.5e-3F, 0},
    {GGML_TYPE_IQ4_XS, 0, 8e-5F, 0},
    {GGML_TYPE_MXFP4, 0, 0, 0},
    {GGML_TYPE_NVFP4, 0, 0, 0},
    {TYPE_Q1_0, 0, 0.1F, 0},
    {GGML_TYPE_TQ1_0, 52, 0.12F, 0},
    {GGML_TYPE_TQ2_0, 64, 0.1F, 0},
    {TYPE_F8, 0, 0, 0},
    {TYPE_Q2_0, 0, 0.1F, 0},
    {TYPE_PQ2_0, 0, 0.1F, 0},
    {TYPE_PTQ1_0, 26, 0.12F, 0},
};

int weight_type_count(void) {
    return (int)COUNT(formats) - (can_add_types() ? 0 : FORK_TYPES + !host_has_f8());
}

enum ggml_type weight_type(int index) {
    return formats[index].type;
}

int length_step(enum ggml_type type) {
    return ggml_is_quantized(type) ? (int)ggml_blck_size(type) : type == TYPE_F8 ? 16 : 8;
}

/* In a block of zeros, ggml's encoder leaves the codes as it finds them. The plugin writes the level nearest to 0. */
static void settle_zero_blocks(const float *values, uint8_t *block, int64_t count) {
    for (; count > 0; count -= 32, values += 32, block += 18) {
        int zeros = 0;
        for (int i = 0; i < 32; i++) {
            zeros += values[i] == 0;
        }
        memset(block + 2, 0x88, zeros == 32 ? 16 : 0);
    }
}

void encode(enum ggml_type type, const float *values, void *bytes, int64_t count) {
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_I32) {
        memcpy(bytes, values, (size_t)count * sizeof *values);
    } else {
        ggml_get_type_traits(type)->from_float_ref(values, bytes, count);
    }
    if (type == GGML_TYPE_IQ4_NL) {
        settle_zero_blocks(values, bytes, count);
    }
}

void decode(enum ggml_type type, const uint8_t *bytes, float *values, int64_t count) {
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_I32) {
        memcpy(values, bytes, (size_t)count * sizeof *values);
    } else {
        ggml_get_type_traits(type)->to_float(bytes, values, count);
    }
}

static const struct format *format_of(enum ggml_type type) {
    for (int64_t i = 0; i < COUNT(formats); i++) {
        if (formats[i].type == type) {
            return &formats[i];
        }
    }
    die("no blocks can be drawn for %s", ggml_type_name(type));
}

bool has_half_scale(enum ggml_type type) {
    return format_of(type)->scale != 0;
}

void set_half_scale(enum ggml_type type, uint8_t *block, ggml_fp16_t scale) {
    uint8_t *place = block + format_of(type)->scale_at;
    if (type != GGML_TYPE_IQ1_M) {
        memcpy(place, &scale, sizeof scale);
        return;
    }
    for (int i = 0; i < 4; i++) {
        place[2 * i + 1] = (uint8_t)((place[2 * i + 1] & 0xf) | (scale >> 4 * i & 0xf) << 4);
    }
}

bool set_half_offset(enum ggml_type type, uint8_t *block, ggml_fp16_t offset) {
    const struct format *format = format_of(type);
    if (format->offset != 0) {
        memcpy(block + format->scale_at + sizeof offset, &offset, sizeof offset);
    }
    return format->offset != 0;
}

static ggml_fp16_t draw_half(enum scales scales, struct rng *rng, float usual) {
    static const ggml_fp16_t edges[] = {0, 1, 0x3ff, 0x400, 0x7bff};
    if (scales == SCALES_SANE) {
        return ggml_fp32_to_fp16(usual * (1 + rng_normal(rng) / 4));
    }
    const int64_t pick = rng_below(rng, 4 * COUNT(edges));
    const int64_t size = pick < COUNT(edges) ? edges[pick] : rng_below(rng, 0x7c00);
    return (ggml_fp16_t)(size | rng_below(rng, 2) << 15);
}

static void draw_scales(const struct format *format, enum scales scales, struct rng *rng, uint8_t *block) {
    if (format->scale != 0) {
        const float sign = rng_below(rng, 2) ? 1 : -1;
        set_half_scale(format->type, block, draw_half(scales, rng, sign * format->scale));
        if (format->offset != 0) {
            set_half_offset(format->type, block, draw_half(scales, rng, sign * format->offset));
        }
    } else if (scales == SCALES_SANE && format->type == GGML_TYPE_MXFP4) {
        block[0] = (uint8_t)(119 + block[0] % 5); /* 2^-8 to 2^-4 */
    } else if (scales == SCALES_SANE) {
        for (int i = 0; i < NVFP4_SCALES; i++) {
            block[i] %= 40; /* zero, the subnormals, and up to 2^-2 */
        }
    }
}

void draw_blocks(enum ggml_type type, enum scales scales, struct rng *rng, uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        const uint64_t word = rng_next(rng);
        memcpy(bytes + i, &word, size - i < sizeof word ? size - i : sizeof word);
    }
    const struct format *format = format_of(type);
    const size_t block_size = ggml_type_size(type);
    for (size_t i = 0; i < size; i += block_size) {
        draw_scales(format, scales, rng, bytes + i);
    }
}

/* Gives a block fixed scales, with which its offsets add to its weights, and returns the sum of their magnitudes. */
static float weigh(const struct format *format, float sign, uint8_t *block, float *values) {
    const int64_t length = ggml_blck_size(format->type);
    if (format->scale != 0) {
        set_half_scale(format->type, block, ggml_fp32_to_fp16(sign * format->scale));
        set_half_offset(format->type, block, ggml_fp32_to_fp16(-sign * format->offset));
    } else {
        memset(block, 120, format->type == GGML_TYPE_MXFP4 ? 1 : NVFP4_SCALES);
    }
    ggml_get_type_traits(format->type)->to_float(block, values, length);
    float sum = 0;
    for (int64_t i = 0; i < length; i++) {
        sum += fabsf(values[i]);
    }
    return sum;
}

/* Flips each bit in turn and keeps what makes the block heavier, which needs no knowledge of the layout. */
static void make_heavy(const struct format *format, float sign, uint8_t *block, float *values) {
    const size_t bits = 8 * ggml_type_size(format->type);
    float best = weigh(format, sign, block, values);
    for (size_t step = 0; step < 2 * bits; step++) {
        uint8_t *byte = &block[step % bits / 8];
        *byte ^= (uint8_t)(1 << step % 8);
        const float sum = weigh(format, sign, block, values);
        *byte ^= (uint8_t)((sum <= best) << step % 8);
        best = fmaxf(best, sum);
    }
    weigh(format, sign, block, values);
}

void draw_heavy_weights(enum ggml_type type, struct rng *rng, uint8_t *bytes, float *values, int64_t count) {
    const struct ggml_type_traits *traits = ggml_get_type_traits(type);
    for (int64_t i = 0; i < count; i += traits->blck_size, bytes += traits->type_size) {
        const float sign = rng_below(rng, 2) ? 1 : -1;
        if (traits->is_quantized) {
            draw_blocks(type, SCALES_SANE, rng, bytes, traits->type_size);
            make_heavy(format_of(type), sign, bytes, values + i);
        } else {
            values[i] = sign * (1 - (float)rng_below(rng, 1000) * 0x1p-17F);
            encode(type, values + i, bytes, 1);
        }
    }
}
