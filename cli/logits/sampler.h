/* The sampler of receipts. llama.cpp's own draws differently with another C++ library, so this one is made of
 * IEEE operations and integers alone. docs/guide/receipts.md defines it, and stored receipts depend on every bit. */
#ifndef LS_CLI_SAMPLER_H
#define LS_CLI_SAMPLER_H

#include <stdbool.h>
#include <stdint.h>

/* Between these, a number of six digits has one spelling in JSON, which a receipt's digest needs. */
#define LEAST_FRACTION 0.001
#define MOST_TEMPERATURE 100.0
enum { FRACTION_DIGITS = 6 };

struct sampling {
    double temperature; /* 0: greedy, and the rest is unused */
    double top_p;       /* 1: all */
    int top_k;          /* 0: all */
    uint32_t seed;
};

/* Whether a temperature or a top_p is within those limits and at most `most`. */
bool sampler_takes(double number, double most);

/* The token that a generation's step number `step` draws; -1 if a logit is NaN or plus infinity, or none is finite. */
int32_t sampler_draw(const struct sampling *sampling, int step, const float *logits, int vocabulary);

#endif
