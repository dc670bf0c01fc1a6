#include "cli/logits/logprob.h"

#include "cli/common/util.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { LOGITS_PER_THREAD = 1 << 18 }; /* fewer are done sooner than a thread starts */
/* A row's terms are added one after another, which leaves the processor waiting. So rows are summed side by side. */
enum { ROWS = 4, GROUP = 128 };

/* Compiled into each of its callers, for that one's instruction set. */
#define INLINED static inline __attribute__((always_inline))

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

/* Turns a float's bits into an integer of the same order, and back. NaNs lie beyond the infinities. */
INLINED int32_t ordered(int32_t bits) {
    return bits ^ (bits < 0 ? INT32_MAX : 0);
}

/* NaN if a logit is NaN or plus infinity, or none is finite. It compares integers, since those loops vectorize. */
INLINED float largest_of(const float *logits, int vocabulary) {
    enum { INFINITY_BITS = 0x7f800000 };
    int32_t most = INT32_MIN;
    int32_t least = INT32_MAX;
    for (int i = 0; i < vocabulary; i++) {
        int32_t bits;
        memcpy(&bits, &logits[i], sizeof bits);
        bits = ordered(bits);
        most = bits > most ? bits : most;
        least = bits < least ? bits : least;
    }
    float largest;
    most = ordered(most);
    memcpy(&largest, &most, sizeof largest);
    return isfinite(largest) && least >= ~INFINITY_BITS ? largest : NAN;
}

static int32_t first_equal(const float *logits, float value) {
    int32_t token = 0;
    while (logits[token] != value) {
        token++;
    }
    return token;
}

int32_t logprob_best(const float *logits, int vocabulary) {
    const float largest = largest_of(logits, vocabulary);
    return isnan(largest) ? -1 : first_equal(logits, largest);
}

struct row {
    const struct logprob_job *job;
    double temperature;
    float largest;
    double total;    /* of e^x */
    double weighted; /* the total of x e^x, if the job asks for the entropy */
};

INLINED void find_terms(struct row *row, int first, int count, double terms[GROUP]) {
    const float *logits = row->job->logits + first;
    const double largest = row->largest;
    const double temperature = row->temperature;
    double x[GROUP];
    for (int i = 0; i < count; i++) {
        x[i] = logits[i] - largest;
    }
    for (int i = 0; temperature != 1 && i < count; i++) {
        x[i] /= temperature;
    }
    for (int i = 0; i < count; i++) {
        x[i] = x[i] > -700 ? x[i] : -700;
    }
    for (int i = 0; i < count; i++) {
        terms[i] = exponential(x[i]);
    }
    if (row->job->entropy) {
        double weighted = row->weighted;
        for (int i = 0; i < count; i++) {
            weighted += x[i] * terms[i];
        }
        row->weighted = weighted;
    }
}

static float logprob_in(const struct row *row, float logit) {
    return (float)(((double)logit - row->largest) / row->temperature - logarithm(row->total));
}

/* The list holds logits until all tokens are seen, because unequal ones can round to one log-probability. */
static void rank(const struct row *row, int vocabulary) {
    const float *logits = row->job->logits;
    struct logprob_rank *top = row->job->top;
    const int last = row->job->top_count - 1;
    for (int place = 0; place <= last; place++) {
        top[place] = (struct logprob_rank){-1, -INFINITY};
    }
    for (int32_t token = 0; token < vocabulary; token++) {
        if (logits[token] > top[last].logprob) {
            int place = last;
            for (; place > 0 && logits[token] > top[place - 1].logprob; place--) {
                top[place] = top[place - 1];
            }
            top[place] = (struct logprob_rank){token, logits[token]};
        }
    }
    for (int place = 0; place <= last; place++) {
        top[place].logprob = logprob_in(row, top[place].logprob);
    }
}

static void finish(const struct row *row, int vocabulary) {
    const struct logprob_job *job = row->job;
    if (isnan(row->largest)) {
        *job->result = NAN;
        return;
    }
    const float logit = job->logits[job->token];
    *job->result = logprob_in(row, logit);
    if (job->is_best) {
        *job->is_best = logit == row->largest && first_equal(job->logits, logit) == job->token;
    }
    if (job->entropy) {
        *job->entropy = (float)(logarithm(row->total) - row->weighted / row->total);
    }
    if (job->top && job->top_count > 0) {
        rank(row, vocabulary);
    }
}

/* Takes up to ROWS jobs. */
INLINED void reduce(const struct logprob_job *jobs, int count, int vocabulary) {
    struct row rows[ROWS];
    double terms[ROWS][GROUP] = {{0}};
    double totals[ROWS] = {0};
    for (int r = 0; r < count; r++) {
        rows[r] = (struct row){.job = &jobs[r],
                               .temperature = jobs[r].temperature > 0 ? jobs[r].temperature : 1,
                               .largest = largest_of(jobs[r].logits, vocabulary)};
    }
    for (int first = 0; first < vocabulary; first += GROUP) {
        const int width = vocabulary - first < GROUP ? vocabulary - first : GROUP;
        for (int r = 0; r < count; r++) {
            find_terms(&rows[r], first, width, terms[r]);
        }
        for (int i = 0; i < width; i++) {
            for (int r = 0; r < ROWS; r++) {
                totals[r] += terms[r][i];
            }
        }
    }
    for (int r = 0; r < count; r++) {
        rows[r].total = totals[r];
        finish(&rows[r], vocabulary);
    }
}

#ifdef __x86_64__
__attribute__((target("avx512f"))) static void reduce_avx512(const struct logprob_job *jobs, int count,
                                                             int vocabulary) {
    reduce(jobs, count, vocabulary);
}

__attribute__((target("avx2"))) static void reduce_avx2(const struct logprob_job *jobs, int count, int vocabulary) {
    reduce(jobs, count, vocabulary);
}
#endif

static void reduce_widest(const struct logprob_job *jobs, int count, int vocabulary) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        (__builtin_cpu_supports("avx512f") ? reduce_avx512 : reduce_avx2)(jobs, count, vocabulary);
        return;
    }
#endif
    reduce(jobs, count, vocabulary);
}

struct work {
    const struct logprob_job *jobs;
    int count;
    int vocabulary;
    int step; /* the jobs that a thread takes at once */
    atomic_int next;
};

static void *take_jobs(void *data) {
    struct work *work = data;
    for (int first; (first = atomic_fetch_add(&work->next, work->step)) < work->count;) {
        const int left = work->count - first;
        reduce_widest(work->jobs + first, left < work->step ? left : work->step, work->vocabulary);
    }
    return NULL;
}

void logprob_compute(const struct logprob_job *jobs, int count, int vocabulary, int threads) {
    while (threads > 1 && (threads > count || (int64_t)count * vocabulary / threads < LOGITS_PER_THREAD)) {
        threads--;
    }
    struct work work = {jobs, count, vocabulary, .step = count >= threads * ROWS ? ROWS : 1};
    pthread_t *helpers = allocate((size_t)threads, sizeof *helpers);
    int started = 0;
    while (started < threads - 1 && pthread_create(&helpers[started], NULL, take_jobs, &work) == 0) {
        started++;
    }
    take_jobs(&work);
    while (started > 0) {
        pthread_join(helpers[--started], NULL);
    }
    free(helpers);
}
