/* K blocks of weights in every format, from random bytes, climbing towards the widest interval. */
#include "compat/ggml/codebooks.h"
#include "compat/ggml/host.h"
#include "tests/ops/bounds/bounds.h"

#include <stdlib.h>

enum { STEPS = 100 };

struct bytes {
    _Alignas(16) uint8_t data[LS_K_BLOCK * sizeof(float)];
};

static void check_multipliers(enum ggml_type type, const struct bytes *bytes, const struct ls_weight_block *w) {
    const char *name = ggml_type_name(type);
    int8_t codes[LS_K_BLOCK];
    struct multiplier multipliers[LS_K_BLOCK / 16];
    if (!defined_multipliers(ls_match_type(type), ls_codebooks(), (const char *)bytes->data, codes, multipliers)) {
        return;
    }
    for (int i = 0; i < LS_K_BLOCK; i++) {
        const struct multiplier fraction = multipliers[i / 16];
        const double multiplier = (double)fraction.n / fraction.divisor;
        const double distance = fabs(codes[i] * multiplier - w->high[i]);
        require(i % 16 || is_f16(multiplier), name, "a multiplier is a normal f16");
        require(distance <= 0.5, name, "a weight is its code times its multiplier, rounded");
        require(distance != 0.5, name, "no product of a code is a tie");
    }
}

/* Rounding moves a weight by half a unit. Its multiplier adds up to 1/2 under FACTORED and SCALED, or 1 where the divisor
 * is 1. Under SHIFTED the multiplier and the offset add 1/2 each. */
static void check_values(enum ggml_type type, const float *values, const struct ls_weight_block *w) {
    const double slack = ggml_is_quantized(type) ? 1.54 : 0.51 / LS_LOW_LIMB;
    for (int i = 0; i < LS_K_BLOCK; i++) {
        const int minimum = w->minimums[i / LS_GROUP];
        const double offset = (double)minimum * w->minimum_unit * LS_GROUP_SUM_UNIT;
        const double value = (w->high[i] + (double)w->low[i] / LS_LOW_LIMB) * w->unit - offset;
        require(fabs(value - values[i]) <= slack * fabsf(w->unit) + 0x1p-23 * fabs(offset), ggml_type_name(type),
                "a weight is near the host's value");
    }
}

/* All zeros for a block that counts as not finite. */
static struct weight_extremes examine(enum ggml_type type, const struct bytes *bytes) {
    struct ls_weight_block w;
    struct weight_extremes extremes = {0};
    float values[LS_K_BLOCK];
    uint32_t largest = 0;
    defined_weights(ls_match_type(type), ls_codebooks(), (const char *)bytes->data, &w);
    decode(type, bytes->data, values, LS_K_BLOCK);
    for (int i = 0; i < LS_K_BLOCK; i++) {
        largest = ls_larger_magnitude(largest, values[i]);
    }
    if (isnan(w.unit) || isnan(w.minimum_unit)) {
        require(largest >= ls_bits(0x1p100F), ggml_type_name(type), "only a block with a huge weight gives NaN");
        return extremes;
    }
    check_values(type, values, &w);
    check_multipliers(type, bytes, &w);
    for (int i = 0; i < LS_K_BLOCK; i++) {
        extremes.highest = (int)max64(extremes.highest, w.high[i]);
        extremes.lowest = (int)min64(extremes.lowest, w.high[i]);
        extremes.low_limb = (int)max64(extremes.low_limb, abs(w.low[i]));
        extremes.minimum = (int)max64(extremes.minimum, abs(w.minimums[i / LS_GROUP]));
    }
    return extremes;
}

static int width_of(struct weight_extremes extremes) {
    return extremes.highest - extremes.lowest;
}

static void draw_weights(enum ggml_type type, struct rng *rng, int trial, struct bytes *bytes) {
    float values[LS_K_BLOCK];
    if (trial == 0) {
        draw_heavy_weights(type, rng, bytes->data, values, LS_K_BLOCK);
    } else if (ggml_is_quantized(type)) {
        draw_blocks(type, trial % 2 ? SCALES_SANE : SCALES_WILD, rng, bytes->data, ggml_row_size(type, LS_K_BLOCK));
    } else {
        const int range = type == GGML_TYPE_F16 || type == TYPE_F8 ? 14 : 125;
        const int exponent = (int)rng_below(rng, 2 * range + 10) - range - 10;
        for (int i = 0; i < LS_K_BLOCK; i++) {
            values[i] = ldexpf(rng_normal(rng), exponent);
        }
        encode(type, values, bytes->data, LS_K_BLOCK);
    }
}

/* Sets a run of bytes to one that gives extreme codes, or to any byte, or copies an earlier run over it. */
static void mutate(struct rng *rng, uint8_t *bytes, int64_t size) {
    static const uint8_t edges[] = {0x00, 0xFF, 0x80, 0x7F};
    const int64_t at = rng_below(rng, size);
    const size_t length = (size_t)min64(size - at, 1 << rng_below(rng, 4));
    const int64_t pick = rng_below(rng, COUNT(edges) + 2);
    if (pick <= COUNT(edges)) {
        memset(bytes + at, pick < COUNT(edges) ? edges[pick] : (int)rng_below(rng, 256), length);
    } else {
        memmove(bytes + at, bytes + rng_below(rng, at + 1), length);
    }
}

struct weight_extremes worst_weights(enum ggml_type type, struct rng *rng, int trials) {
    struct weight_extremes worst = {0};
    for (int trial = 0; trial < trials; trial++) {
        struct bytes kept = {{0}};
        int width = 0;
        draw_weights(type, rng, trial, &kept);
        for (int step = 0; step < STEPS; step++) {
            struct bytes changed = kept;
            if (step) {
                mutate(rng, changed.data, (int64_t)ggml_row_size(type, LS_K_BLOCK));
            }
            const struct weight_extremes found = examine(type, &changed);
            if (width_of(found) >= width) {
                kept = changed;
                width = width_of(found);
            }
            if (width_of(found) > width_of(worst)) {
                worst.highest = found.highest;
                worst.lowest = found.lowest;
            }
            worst.low_limb = (int)max64(worst.low_limb, found.low_limb);
            worst.minimum = (int)max64(worst.minimum, found.minimum);
        }
    }
    return worst;
}
