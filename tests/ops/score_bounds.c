/* Drives the integers of attention's scores to their worst cases, and prints how much of each bound they use. A sum of
 * magnitudes bounds every partial sum, in any order. The status is 1 if a bound does not hold. */
#include "kernels/numerics/attention.h"
#include "tests/common/util.h"

#include <stdio.h>

enum { TRIALS = 20000 };
enum shape { BELL, LEVEL, SPIKE, HALF_STEPS, SHAPES };

struct use {
    double limb_sum, whole_sum, element;
    bool exact; /* f16 holds every operand of a tensor core */
};

static float draw(struct rng *rng, enum shape shape, int i) {
    switch (shape) {
    case LEVEL: return 1;
    case SPIKE: return i ? rng_normal(rng) / 4096 : 1;
    /* All but the first become about 32, so their low limbs are as large as can be. */
    case HALF_STEPS: return i ? 32 : 31990;
    default: return rng_normal(rng);
    }
}

static bool f16_holds(float integer) {
    return ls_from_f16(ls_to_f16(integer)) == integer;
}

static void make_query(struct rng *rng, int size, float *integers) {
    const enum shape shape = (enum shape)rng_below(rng, SHAPES);
    const float magnitude = ldexpf(1 + (float)rng_below(rng, 1024) / 1024, (int)rng_below(rng, 250) - 140);
    uint32_t largest = 0;
    uint32_t squares = 0;
    for (int i = 0; i < size; i++) {
        integers[i] = draw(rng, shape, i) * magnitude;
        largest = ls_larger_magnitude(largest, integers[i]);
    }
    for (int i = 0; i < size; i++) {
        squares += ls_query_square(integers[i], ls_query_prescale(largest));
    }
    const float in = ls_query_scale_for(ls_query_prescale(largest), squares, 1).in;
    for (int i = 0; i < size; i++) {
        integers[i] = ls_query_integer(integers[i], in);
    }
}

/* The worst key for a limb is parallel to it, with a norm just under a power of two. */
static void make_key(struct rng *rng, const float *along, int size, float *integers) {
    double length = 0x1p-40;
    for (int i = 0; i < size; i++) {
        length += (double)along[i] * along[i];
    }
    const double norm = ldexp(1 - (double)rng_below(rng, 64) / 0x1p15, (int)rng_below(rng, 36) - 20);
    float squares = 0;
    for (int i = 0; i < size; i++) {
        integers[i] = ls_from_f16(ls_to_f16((float)(along[i] * norm / sqrt(length))));
        squares += integers[i] * integers[i];
    }
    for (int i = 0; i < size; i++) {
        integers[i] = rintf(integers[i] * ls_pow2(-ls_key_exponent(squares)));
    }
}

static double worst_sum(struct rng *rng, const float *query, int size, struct use *use) {
    float key[LS_HEAD_PART];
    double sum = 0;
    make_key(rng, query, size, key);
    for (int i = 0; i < size; i++) {
        sum += fabs((double)key[i] * query[i]);
        use->element = fmax(use->element, fmaxf(fabsf(key[i]), fabsf(query[i])) / (double)INT16_MAX);
        use->exact &= f16_holds(key[i]);
    }
    return sum;
}

int main(void) {
    struct rng rng = {16};
    struct use use = {.exact = true};
    for (int trial = 0; trial < TRIALS; trial++) {
        const int size = trial % 2 ? LS_HEAD_PART : 1 + (int)rng_below(&rng, LS_HEAD_PART);
        float query[LS_HEAD_PART];
        float limbs[2][LS_HEAD_PART];
        make_query(&rng, size, query);
        for (int i = 0; i < size; i++) {
            limbs[0][i] = ls_query_high_limb(query[i]);
            limbs[1][i] = query[i] - LS_QUERY_RADIX * limbs[0][i];
            use.exact &= f16_holds(limbs[0][i]) && f16_holds(limbs[1][i]);
        }
        use.whole_sum = fmax(use.whole_sum, worst_sum(&rng, query, size, &use) / INT32_MAX);
        for (int limb = 0; limb < 2; limb++) {
            use.limb_sum = fmax(use.limb_sum, worst_sum(&rng, limbs[limb], size, &use) / 0x1p24);
        }
    }
    printf("limb %.4f\nwhole %.4f\nelement %.4f\nexact %d\n", use.limb_sum, use.whole_sum, use.element, use.exact);
    return use.limb_sum > 1 || use.whole_sum > 1 || use.element > 1 || !use.exact;
}
