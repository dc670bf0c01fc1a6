#include "tests/ops/suite/perf.h"

#include "tests/ops/suite/cublas.h"
#include "tests/ops/suite/placement.h"
#include "tests/ops/suite/twins.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* One graph holds copies of the case with inputs of their own, three times an H100's L2 in all. Each copy
 * then finds the cache cold, and the cost of a launch is spread over many. */
#define COLD_BYTES (150 * MIB)
#define SAMPLE_SECONDS 2e-3
#define ARM_SECONDS 30e-3
#define PEER_BOUND 1e-3 /* NMSE; stock rounds activations to 8 bits */
enum { MAX_COPIES = 128, WARM_UP_RUNS = 3, FEWEST_SAMPLES = 3, MAX_SAMPLES = 32, PROBE = 4096 };
enum { GEMM_COLUMNS = 128 }; /* the fewest columns for which cuBLAS is timed */

struct arm {
    struct gemm *gemm; /* cuBLAS has this in place of the next three */
    ggml_backend_t backend;
    struct problem *p;
    struct placement placement;
    int64_t copies, runs_per_sample;
    double bytes; /* that one copy reads and writes */
    double samples[MAX_SAMPLES];
    float probe[PROBE]; /* the end of the result */
};

static tensor *counterpart(tensor *const *originals, tensor *const *copies, int count, const tensor *t) {
    for (int i = 0; i < count; i++) {
        if (originals[i] == t) {
            return copies[i];
        }
    }
    return NULL;
}

/* A context lists its tensors in order of creation, so sources come before their users. */
static void add_copy(struct problem *p, tensor *const *originals, int count) {
    tensor *copies[MAX_SLOTS];
    for (int i = 0; i < count; i++) {
        const tensor *t = originals[i];
        tensor *copy = copies[i] = node_like(p, t, t->ne);
        memcpy(copy->nb, t->nb, sizeof copy->nb);
        copy->flags = t->flags;
        copy->view_offs = t->view_offs;
        copy->view_src = counterpart(originals, copies, i, t->view_src);
        for (int j = 0; j < GGML_MAX_SRC; j++) {
            copy->src[j] = counterpart(originals, copies, i, t->src[j]);
        }
        if (t->op == GGML_OP_NONE) {
            struct slot *slot = problem_add_slot(p, copy);
            slot->source = slot_of(p, t);
            slot->weight = slot->source->weight;
        }
    }
    for (int i = 0; i < p->n_outputs; i++) {
        problem_expand(p, counterpart(originals, copies, count, p->outputs[i]));
    }
}

static bool run_graph(const struct arm *arm) {
    bool ok = true;
    for (int64_t i = 0; i < arm->runs_per_sample; i++) {
        ok &= ggml_backend_graph_compute_async(arm->backend, arm->p->graph) == GGML_STATUS_SUCCESS;
    }
    ggml_backend_synchronize(arm->backend);
    return ok;
}

/* Returns the seconds for one copy, or NaN when the device fails. */
static double sample(const struct arm *arm) {
    const double start = seconds();
    const bool ok = arm->gemm ? gemm_run(arm->gemm, arm->runs_per_sample) : run_graph(arm);
    return ok ? (seconds() - start) / (double)(arm->runs_per_sample * arm->copies) : NAN;
}

static bool warm_up(struct arm *arm) {
    arm->runs_per_sample = 1;
    double time = 0;
    for (int i = 0; i < WARM_UP_RUNS; i++) {
        time = sample(arm);
    }
    arm->runs_per_sample += isnan(time) ? 0 : (int64_t)(SAMPLE_SECONDS / (time * (double)arm->copies));
    return !isnan(time);
}

static size_t probe_size(const tensor *result) {
    return (size_t)min64(PROBE, ggml_nelements(result)) * sizeof(float);
}

/* Returns NULL, or why the arm cannot be timed. */
static const char *prepare(struct arm *arm, const struct test_case *c) {
    struct problem *p = arm->p = build_case(c, FOR_TIMING);
    tensor *originals[MAX_SLOTS];
    int count = 0;
    size_t input_bytes = 1;
    for (tensor *t = ggml_get_first_tensor(p->ctx); t; t = ggml_get_next_tensor(p->ctx, t)) {
        if (computes(t) && !backend_accepts(arm->backend, t)) {
            return "declined";
        }
        originals[count++] = t;
        input_bytes += t->op == GGML_OP_NONE ? ggml_nbytes(t) : 0;
        arm->bytes += t->view_src ? 0 : (double)ggml_nbytes(t);
    }
    input_bytes -= p->idle_bytes;
    arm->bytes -= (double)p->idle_bytes;
    arm->copies = min64((int64_t)(COLD_BYTES / input_bytes) + 2, min64(MAX_COPIES, MAX_SLOTS / (count + 1)));
    for (int64_t i = 1; i < arm->copies; i++) {
        add_copy(p, originals, count);
    }
    problem_finish(p);
    if (!placement_open(&arm->placement, p, arm->backend, PLACE_ALL)) {
        return "out of memory";
    }
    if (!warm_up(arm)) {
        return "compute failed";
    }
    const tensor *result = p->outputs[0];
    if (result->type == GGML_TYPE_F32 && ggml_is_contiguous(result) && !result->view_src) {
        const size_t size = probe_size(result);
        ggml_backend_tensor_get(result, arm->probe, ggml_nbytes(result) - size, size);
    }
    return NULL;
}

/* Without a peer the arm meets itself, which still catches a result that is not finite. */
static bool agree(const struct arm *a, const struct arm *b) {
    double error = 0;
    double energy = 0;
    for (int i = 0; i < PROBE; i++) {
        const double difference = (double)a->probe[i] - b->probe[i];
        error += difference * difference;
        energy += (double)b->probe[i] * b->probe[i];
    }
    return error <= energy * PEER_BOUND;
}

static bool is_gemm(const tensor *t) {
    bool is_plain = t->op == GGML_OP_MUL_MAT && t->ne[1] >= GEMM_COLUMNS;
    for (int i = 0; i < 2 && is_plain; i++) {
        is_plain = t->src[i]->op == GGML_OP_NONE && ggml_is_matrix(t->src[i]);
    }
    return is_plain;
}

/* Returns false if cuBLAS is not to be timed. */
static bool prepare_cublas(struct arm *arm, const struct arm *plugin, const char **obstacle) {
    const tensor *product = plugin->p->outputs[0];
    if (plugin->p->n_outputs > 1 || !is_gemm(product)) {
        return false;
    }
    const size_t size = (size_t)ggml_nelements(product->src[0]) * sizeof(ggml_fp16_t);
    arm->copies = min64((int64_t)(COLD_BYTES / size) + 2, plugin->copies);
    arm->gemm = gemm_open(product, arm->copies);
    if (arm->gemm && !(warm_up(arm) && gemm_read_end(arm->gemm, arm->probe, probe_size(product)))) {
        *obstacle = "compute failed";
    } else if (arm->gemm && !agree(arm, plugin)) {
        *obstacle = "another result";
    }
    return arm->gemm && !*obstacle;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Takes the arms in turn, a different one first each round, and gives each one's median. */
static bool measure(struct arm *arms, int n_arms, double *medians) {
    const double start = seconds();
    int rounds = 0;
    for (; rounds < FEWEST_SAMPLES || (rounds < MAX_SAMPLES && seconds() - start < ARM_SECONDS * n_arms); rounds++) {
        for (int i = 0; i < n_arms; i++) {
            struct arm *arm = &arms[(i + rounds) % n_arms];
            arm->samples[rounds] = sample(arm);
            if (isnan(arm->samples[rounds])) {
                return false;
            }
        }
    }
    for (int i = 0; i < n_arms; i++) {
        qsort(arms[i].samples, (size_t)rounds, sizeof(double), by_value);
        medians[i] = arms[i].samples[rounds / 2];
    }
    return true;
}

void perf_heading(bool with_peer) {
    printf("%-44s %9s %6s %7s%s\n", "case", "us", "GB/s", "TFLOP/s",
           with_peer ? "   peer us ratio noise   GB/s TFLOP/s" : "");
}

static void print_rates(const struct arm *arm, double time) {
    printf(" %6.0f %7.1f", arm->bytes / time * 1e-9, arm->p->flops / time * 1e-12);
}

static void print_times(const struct arm *plugin, const double *times, int backends, bool with_cublas) {
    const double time = times[ARM_PLUGIN];
    printf(" %9.1f", time * 1e6);
    print_rates(plugin, time);
    if (backends == ARM_COUNT) {
        const double peer = times[ARM_PEER];
        printf(" %9.1f %5.2f %5.2f", peer * 1e6, peer / time, peer / times[ARM_PEER_AGAIN]);
        if (plugin->p->flops > 0) { /* the other ops are bound by their launches */
            print_rates(plugin, peer);
        }
    }
    if (with_cublas) {
        const double cublas = times[backends];
        printf("  cuBLAS %.1f us %.1f TFLOP/s %.2f", cublas * 1e6, plugin->p->flops / cublas * 1e-12, cublas / time);
    }
}

static void print_obstacle(const char *whose, const char *obstacle) {
    if (obstacle) {
        printf("  %s: %s", whose, obstacle);
    }
}

void perf_case(ggml_backend_t const backends[ARM_COUNT], const struct test_case *c, struct verdict *verdict) {
    struct arm *arms = allocate((ARM_COUNT + 1) * sizeof *arms); /* cuBLAS follows the backends that are ready */
    const char *obstacle = NULL;
    const char *cublas_obstacle = NULL;
    int ready = 0;
    while (ready < ARM_COUNT && backends[ready] && !obstacle) {
        arms[ready].backend = backends[ready];
        obstacle = prepare(&arms[ready], c);
        ready += !obstacle;
    }
    const bool with_cublas = ready > 0 && prepare_cublas(&arms[ready], &arms[ARM_PLUGIN], &cublas_obstacle);
    double times[ARM_COUNT + 1] = {0};
    if (ready == 0 || !measure(arms, ready + with_cublas, times)) {
        report(verdict, CHECK_RUN, "%s", ready == 0 ? obstacle : "compute failed");
    } else if (!agree(&arms[ARM_PLUGIN], &arms[ready - 1])) {
        report(verdict, CHECK_ORACLE, "the result is not finite, or far from the peer's");
    } else {
        printf("%-44s", c->name);
        print_times(&arms[ARM_PLUGIN], times, ready, with_cublas);
        print_obstacle("peer", obstacle);
        print_obstacle("cuBLAS", cublas_obstacle);
        printf("\n");
    }
    gemm_close(arms[ready].gemm);
    for (int i = 0; i < ARM_COUNT && arms[i].p; i++) {
        placement_close(&arms[i].placement);
        problem_free(arms[i].p);
    }
    free(arms);
}
