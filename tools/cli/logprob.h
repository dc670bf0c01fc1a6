/* Log-probabilities from logits. They use IEEE add, multiply and divide alone, in one order, so that equal
 * logits give equal bits with any C library, instruction set and thread count. */
#ifndef LS_CLI_LOGPROB_H
#define LS_CLI_LOGPROB_H

#include <stdint.h>

struct logprob_job {
    const float *logits;
    int32_t token;
    float *result; /* NaN if a logit is NaN or plus infinity, or none is finite */
};

void logprob_compute(const struct logprob_job *jobs, int count, int vocabulary, int threads);

#endif
