/* Prints the probe's logits hash from a process that has a past, or that does something else meanwhile.
 *
 *     lockstep-history OTHER.gguf probe [OPTION...] MODEL.gguf
 *
 * OTHER is loaded, run and freed. Then comes MODEL's hash from one context, and from two on two threads. */
#include "cli/common/util.h"
#include "cli/probe/chain.h"
#include "cli/probe/probe.h"
#include "cli/probe/report.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 2 };

struct hashing {
    const struct model *model;
    pthread_barrier_t *start;
    struct digest hash;
};

static void *hash_chains(void *data) {
    struct hashing *hashing = data;
    struct session session = {.model = hashing->model};
    SHA256_CTX hash;
    SHA256_Init(&hash);
    if (hashing->start) {
        pthread_barrier_wait(hashing->start);
    }
    for (int stream = 0; stream < DRAW_COUNT; stream++) {
        const struct chain chain = chain_decode(&session, probe_draw(hashing->model->options, stream));
        chain_hash(&chain, &hash);
        free(chain.logits);
    }
    hashing->hash = digest_finish(&hash);
    session_close(&session);
    return NULL;
}

/* The single tokens leave CUDA graphs behind, and the prefill leaves large blocks of scratch. */
static void run_and_free(const struct options *options, const struct devices *devices) {
    static const struct schedule prefill = {.name = "prefill", .block = MAX_BATCH};
    const struct model model = model_load(options, devices);
    struct session session = {.model = &model};
    schedule_play(&session, &(struct playback){.label = "other", .schedule = &schedule_chain, .draw = {0, 8}});
    schedule_play(&session, &(struct playback){.label = "other", .schedule = &prefill, .draw = {0, 130}});
    session_close(&session);
    ls_llama.llama_model_free(model.handle);
}

static void hash_on_threads(const struct model *model) {
    pthread_barrier_t start;
    pthread_t threads[THREADS];
    struct hashing hashings[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        hashings[i] = (struct hashing){.model = model, .start = &start};
        if (pthread_create(&threads[i], NULL, hash_chains, &hashings[i]) != 0) {
            fail("cannot start a thread");
        }
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        printf("thread-%d %.*s\n", i + 1, CHAIN_HASH_DIGITS, hashings[i].hash.text);
    }
    pthread_barrier_destroy(&start);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fail("usage: lockstep-history OTHER.gguf probe [OPTION...] MODEL.gguf");
    }
    const struct options options = options_parse(argv + 1);
    struct options other = options;
    struct devices devices;
    other.model = argv[1];
    host_open(&options);
    devices_start(options.devices, &devices);
    host_require_models();
    run_and_free(&other, &devices);

    const struct model model = model_load(&options, &devices);
    struct hashing alone = {.model = &model};
    hash_chains(&alone);
    printf("after-another %.*s\n", CHAIN_HASH_DIGITS, alone.hash.text);
    hash_on_threads(&model);
    ls_llama.llama_model_free(model.handle);
    return 0;
}
