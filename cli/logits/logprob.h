/* Log-probabilities from logits. They use IEEE add, multiply and divide alone, in one order, so that equal
 * logits give equal bits with any C library, instruction set and thread count. */
#ifndef LS_CLI_LOGPROB_H
#define LS_CLI_LOGPROB_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static const double ln2 = 0.6931471805599453;

/* e^x for x from -700 to 0, to 12 digits. It has no branch, so that loops over it vectorize. */
static inline double exponential(double x) {
    const double rounder = 0x1.8p52; /* adding it leaves the nearest integer in the low bits */
    const double rounded = x * (1 / ln2) + rounder;
    const double r = x - (rounded - rounder) * ln2;
    double sum = 1;
#pragma GCC unroll 10
    for (int n = 10; n > 0; n--) {
        sum = 1 + r * (1.0 / n) * sum;
    }
    uint64_t bits;
    double power;
    memcpy(&bits, &rounded, sizeof bits);
    bits = (bits + 1023) << 52;
    memcpy(&power, &bits, sizeof power);
    return sum * power;
}

/* The first token with the largest logit; -1 if a logit is NaN or plus infinity, or none is finite. */
int32_t logprob_best(const float *logits, int vocabulary);

struct logprob_rank {
    int32_t token; /* -1 where fewer tokens are possible than were asked for */
    float logprob;
};

struct logprob_job {
    const float *logits;
    int32_t token;
    int top_count;
    float *result;      /* NaN if a logit is NaN or plus infinity, or none is finite; then nothing else is written */
    double temperature; /* divides the logits; 0 means 1 */
    /* Each of these may be NULL. */
    bool *is_best;            /* whether logprob_best gives the token */
    float *entropy;           /* in nats */
    struct logprob_rank *top; /* the likeliest tokens first, and among equals the lowest id */
};

void logprob_compute(const struct logprob_job *jobs, int count, int vocabulary, int threads);

#endif
