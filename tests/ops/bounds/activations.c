/* K blocks of activations. */
#include "tests/ops/bounds/bounds.h"

#include <stdlib.h>

static const char subject[] = "activations";

/* How many units the larger sum comes to, before rounding. A block of 128 equal elements shows it to within 1/2. */
static float units_in_a_sum(void) {
    float x[LS_K_BLOCK] = {0};
    struct ls_activation_block block;
    for (int i = 0; i < 128; i++) {
        x[i] = 1;
    }
    defined_activations(x, INFINITY, &block);
    return rintf(128 / block.scale);
}

/* Every element but the last lies just past a tie, so it is rounded up and has the largest low limb. A few are so large
 * that f16 rounds them up again. Negative elements, if any, mirror the positive ones. */
static void draw_past_ties(struct rng *rng, float *x) {
    const int count = rng_below(rng, 2) ? LS_K_BLOCK : LS_K_BLOCK / 2;
    const int large = (int)rng_below(rng, 4);
    float left = units_in_a_sum();
    for (int i = 0; i < count - 1; i++) {
        const float share = left / (float)(count - i);
        const float power = (float)(8192 >> i);
        x[i] = i < large ? power + power / 2048 + 0.51F : floorf(share - 0.51F) + 0.51F;
        left -= x[i];
    }
    x[count - 1] = left;
    for (int i = count; i < LS_K_BLOCK; i++) {
        x[i] = -x[i - count];
    }
}

/* Some elements are zeros, and the others spread over up to 40 powers of two, with one sign or both. */
static void draw_spread(struct rng *rng, float *x) {
    const int64_t spread = 1 + rng_below(rng, 40) * rng_below(rng, 2);
    const int64_t one_in = (int64_t)1 << rng_below(rng, 9);
    const bool one_sign = rng_below(rng, 2);
    for (int i = 0; i < LS_K_BLOCK; i++) {
        const float value = ldexpf(rng_normal(rng), 12 - (int)rng_below(rng, spread));
        x[i] = rng_below(rng, one_in) ? 0 : one_sign ? fabsf(value) : value;
    }
}

static void check_block(const float *x, const struct ls_activation_block *a) {
    double groups[LS_K_BLOCK / LS_GROUP] = {0};
    require(isnormal(a->scale), subject, "the scale is a normal f32");
    for (int i = 0; i < LS_K_BLOCK; i++) {
        const double units = a->high[i] + (double)a->low[i] / LS_LOW_LIMB;
        const double step = a->refined ? 1.0 / LS_LOW_LIMB : abs(a->high[i]) < 2048 ? 1 : 1 + abs(a->high[i]) / 1024.0;
        require(abs(a->high[i]) < 1 << 14, subject, "an element is under 2^14");
        require(is_f16(a->high[i]) && is_f16(a->low[i]), subject, "each limb is an f16");
        require(a->refined || !a->low[i], subject, "only a refined block has low limbs");
        require(fabs(units - (double)x[i] / a->scale) <= step / 2 + fabs(units) * 0x1p-21, subject,
                "an element is the nearest to its value");
        groups[i / LS_GROUP] += units * LS_GROUP_SUM_UNIT;
    }
    for (int group = 0; group < COUNT(groups); group++) {
        require(fabs(groups[group] - a->group_sums[group]) <= 0.5, subject, "a group's sum is that of its elements");
    }
}

void draw_activations(struct rng *rng, struct ls_activation_block *block) {
    float x[LS_K_BLOCK];
    (rng_below(rng, 2) ? draw_past_ties : draw_spread)(rng, x);
    /* From subnormal numbers to the largest. */
    const double size = ldexp(1 + (double)rng_below(rng, 1 << 20) * 0x1p-20, (int)rng_below(rng, 270) - 156);
    const double factor = rng_below(rng, 2) ? size : -size;
    for (int i = 0; i < LS_K_BLOCK; i++) {
        x[i] = (float)(x[i] * factor);
    }
    defined_activations(x, rng_below(rng, 2) ? 0 : INFINITY, block);
    check_block(x, block);
}
