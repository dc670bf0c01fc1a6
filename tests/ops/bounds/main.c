/* lockstep-bounds [SEED]: searches for the worst operands of a product in every format, and holds each partial sum of a
 * K block to 2^24. It prints how near each sum came. */
#include "compat/ggml/host.h"
#include "tests/ops/bounds/bounds.h"

#include <stdio.h>
#include <stdlib.h>

enum { WEIGHT_TRIALS = 24, ACTIVATION_TRIALS = 4000, BOUND = 1 << 24 };

/* The largest magnitudes that a partial sum can have, in any order. */
struct peaks {
    int64_t high, low, minimums;
};

void require(bool holds, const char *subject, const char *property) {
    if (!holds) {
        printf("FAIL %s: %s\n", subject, property);
        exit(1);
    }
}

bool is_f16(double value) {
    return ggml_fp16_to_fp32(ggml_fp32_to_fp16((float)value)) == value && (value == 0 || fabs(value) >= 0x1p-14);
}

/* Gives each activation the extreme weight that moves the sum in one direction. */
static void oppose(struct weight_extremes extremes, const struct ls_activation_block *a, int direction,
                   struct ls_weight_block *w) {
    *w = (struct ls_weight_block){.unit = 1};
    for (int i = 0; i < LS_K_BLOCK; i++) {
        const bool agrees = a->high[i] * direction > 0;
        w->high[i] = (int16_t)(agrees ? extremes.highest : extremes.lowest);
        w->low[i] = (int16_t)(agrees ? extremes.low_limb : -extremes.low_limb);
    }
}

/* No order of the terms passes the sum of those that have one sign. The sum of the high limbs starts from that of the low
 * ones, which is taken at its largest whatever the weights are that this needs. */
static struct peaks peaks_of(const char *name, struct weight_extremes extremes, const struct ls_activation_block *a,
                             int direction) {
    struct ls_weight_block w;
    struct peaks peaks = {0};
    int64_t low = 0;
    oppose(extremes, a, direction, &w);
    for (int i = 0; i < LS_K_BLOCK; i++) {
        const int64_t low_weights = a->refined ? (int64_t)w.low[i] * a->high[i] : 0;
        peaks.high += llabs((int64_t)w.high[i] * a->high[i]);
        peaks.low += max64(extremes.highest, -extremes.lowest) * abs(a->low[i]) + llabs(low_weights);
        low += (int64_t)w.high[i] * a->low[i] + low_weights;
    }
    require(defined_product(&w, a) == (float)((double)(direction * peaks.high) + rint((double)low / LS_LOW_LIMB)), name,
            "a block's product is the sum of its limbs' products");
    peaks.high += (peaks.low + LS_LOW_LIMB / 2) / LS_LOW_LIMB;
    for (int group = 0; group < LS_K_BLOCK / LS_GROUP; group++) {
        peaks.minimums += max64(0, (int64_t)direction * extremes.minimum * a->group_sums[group]);
    }
    return peaks;
}

static void check_type(enum ggml_type type, struct rng *rng, const struct ls_activation_block *activations) {
    const char *name = ggml_type_name(type);
    const struct weight_extremes extremes = worst_weights(type, rng, WEIGHT_TRIALS);
    struct peaks most = {0};
    for (int i = 0; i < 2 * ACTIVATION_TRIALS; i++) {
        const struct peaks peaks = peaks_of(name, extremes, &activations[i / 2], i % 2 ? 1 : -1);
        most = (struct peaks){max64(most.high, peaks.high), max64(most.low, peaks.low),
                              max64(most.minimums, peaks.minimums)};
    }
    printf("%-8s weights %4d to %3d; of 2^24, high limbs %.4f, low limbs %.4f, minimums %.4f\n", name, extremes.lowest,
           extremes.highest, (double)most.high / BOUND, (double)most.low / BOUND, (double)most.minimums / BOUND);
    require(most.high <= BOUND, name, "the sum of the high limbs stays within 2^24");
    require(most.low <= BOUND, name, "the sum of the low limbs stays within 2^24");
    require(most.minimums <= BOUND, name, "the sum of the minimums stays within 2^24");
    require(extremes.highest - extremes.lowest <= 1024, name, "the weights lie in an interval of width 1,024");
}

int main(int argc, char **argv) {
    struct rng rng = {argc > 1 ? strtoull(argv[1], NULL, 0) : 0};
    ls_host.type_traits = (const struct gg_type_traits *(*)(int))ggml_get_type_traits;
    ls_host.type_name = (const char *(*)(int))ggml_type_name;
    ls_host.type_size = (size_t(*)(int))ggml_type_size;
    ls_host.block_size = (int64_t(*)(int))ggml_blck_size;
    struct ls_activation_block *activations = allocate(ACTIVATION_TRIALS * sizeof *activations);
    for (int i = 0; i < ACTIVATION_TRIALS; i++) {
        draw_activations(&rng, &activations[i]);
    }
    for (int i = 0; i < weight_type_count(); i++) {
        check_type(weight_type(i), &rng, activations);
    }
    free(activations);
    return 0;
}
