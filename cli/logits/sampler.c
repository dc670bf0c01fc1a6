#include "cli/logits/sampler.h"

#include "cli/common/digest.h"
#include "cli/common/util.h"
#include "cli/logits/logprob.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { WEIGHT_BITS = 32 };

struct weights {
    uint64_t *of;
    int count;
};

bool sampler_takes(double number, double most) {
    char text[32];
    snprintf(text, sizeof text, "%.*g", FRACTION_DIGITS, number);
    return number >= LEAST_FRACTION && number <= most && strtod(text, NULL) == number;
}

/* Returns the weight, or else the number, of the tokens that weigh `least` or more. */
static uint64_t total_from(const struct weights *weights, uint64_t least, bool by_weight) {
    uint64_t total = 0;
    for (int i = 0; i < weights->count; i++) {
        total += weights->of[i] < least ? 0 : by_weight ? weights->of[i] : 1;
    }
    return total;
}

/* The largest weight from which the total reaches the goal. Tokens of equal weight stay or go together. */
static uint64_t threshold_for(const struct weights *weights, double goal, bool by_weight) {
    uint64_t threshold = 0;
    for (uint64_t bit = UINT64_C(1) << WEIGHT_BITS; bit; bit >>= 1) {
        threshold |= (double)total_from(weights, threshold | bit, by_weight) >= goal ? bit : 0;
    }
    return threshold;
}

static uint64_t random_below(uint64_t limit, uint32_t seed, int step) {
    char text[32];
    struct digest digest = digest_of(text, (size_t)snprintf(text, sizeof text, "%" PRIu32 ":%d", seed, step));
    digest.text[16] = '\0';
    return (uint64_t)((__uint128_t)strtoull(digest.text, NULL, 16) * limit >> 64);
}

int32_t sampler_draw(const struct sampling *sampling, int step, const float *logits, int vocabulary) {
    const int32_t best = logprob_best(logits, vocabulary);
    if (best < 0 || sampling->temperature == 0) {
        return best;
    }
    const struct weights weights = {allocate((size_t)vocabulary, sizeof(uint64_t)), vocabulary};
    for (int i = 0; i < vocabulary; i++) {
        const double x = ((double)logits[i] - logits[best]) / sampling->temperature;
        weights.of[i] = (uint64_t)(exponential(x > -700 ? x : -700) * (double)(UINT64_C(1) << WEIGHT_BITS));
    }
    uint64_t least = sampling->top_k ? threshold_for(&weights, sampling->top_k, false) : 0;
    if (sampling->top_p < 1) {
        least = threshold_for(&weights, sampling->top_p * (double)total_from(&weights, least, true), true);
    }
    const uint64_t target = random_below(total_from(&weights, least, true), sampling->seed, step);
    int32_t token = -1;
    for (uint64_t passed = 0; passed <= target;) {
        token++;
        passed += weights.of[token] < least ? 0 : weights.of[token];
    }
    free(weights.of);
    return token;
}
