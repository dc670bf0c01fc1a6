#include "cli/logits/logprob.h"

#include "cli/common/util.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

enum { GROUP = 256, LOGITS_PER_THREAD = 1 << 16 /* fewer are done sooner than a thread starts */ };

/* x must be 1 or more. With m in [1, 2), ln m = 2 atanh((m - 1) / (m + 1)). */
static double logarithm(double x) {
    int exponent = 0;
    const double m = 2 * frexp(x, &exponent);
    const double z = (m - 1) / (m + 1);
    double sum = 0;
    for (int n = 31; n > 0; n -= 2) {
        sum = 1.0 / n + z * z * sum;
    }
    return (exponent - 1) * ln2 + 2 * z * sum;
}

int32_t logprob_best(const float *logits, int vocabulary) {
    float top = -INFINITY;
    int32_t best = -1;
    bool broken = false;
    for (int i = 0; i < vocabulary; i++) {
        best = logits[i] > top ? i : best;
        top = logits[i] > top ? logits[i] : top;
        broken |= isnan(logits[i]) != 0;
    }
    return broken || isinf(top) ? -1 : best;
}

static float logprob_of(const float *logits, int vocabulary, int32_t token) {
    const int32_t best = logprob_best(logits, vocabulary);
    if (best < 0) {
        return NAN;
    }
    const float top = logits[best];
    double total = 0;
    for (int first = 0; first < vocabulary; first += GROUP) {
        const int count = vocabulary - first < GROUP ? vocabulary - first : GROUP;
        double terms[GROUP];
        for (int i = 0; i < count; i++) {
            const double x = (double)logits[first + i] - top;
            terms[i] = x > -700 ? x : -700;
        }
        for (int i = 0; i < count; i++) {
            terms[i] = exponential(terms[i]);
        }
        for (int i = 0; i < count; i++) {
            total += terms[i];
        }
    }
    return (float)((double)logits[token] - top - logarithm(total));
}

struct share {
    const struct logprob_job *jobs;
    int count;
    int vocabulary;
    pthread_t thread;
    bool has_thread;
};

static void *work(void *data) {
    const struct share *share = data;
    for (const struct logprob_job *job = share->jobs; job < share->jobs + share->count; job++) {
        *job->result = logprob_of(job->logits, share->vocabulary, job->token);
    }
    return NULL;
}

void logprob_compute(const struct logprob_job *jobs, int count, int vocabulary, int threads) {
    while (threads > 1 && (threads > count || (int64_t)count * vocabulary / threads < LOGITS_PER_THREAD)) {
        threads--;
    }
    struct share *shares = allocate((size_t)threads, sizeof *shares);
    for (int i = threads - 1; i >= 0; i--) {
        struct share *share = &shares[i];
        const int first = count * i / threads;
        *share =
            (struct share){.jobs = jobs + first, .count = count * (i + 1) / threads - first, .vocabulary = vocabulary};
        share->has_thread = i > 0 && pthread_create(&share->thread, NULL, work, share) == 0;
        if (!share->has_thread) {
            work(share);
        }
    }
    for (int i = 0; i < threads; i++) {
        if (shares[i].has_thread) {
            pthread_join(shares[i].thread, NULL);
        }
    }
    free(shares);
}
