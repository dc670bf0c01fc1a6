/* Loads a model, runs it and frees it, again and again, and prints a hash of its logits each time.
 *
 *     lockstep-cycles COUNT probe [OPTION...] MODEL.gguf
 *
 * It then prints "done" and waits for the end of its input, so that its memory can be read from outside. */
#include "cli/common/util.h"
#include "cli/probe/chain.h"
#include "cli/probe/probe.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

/* The prefill takes large scratch, and the single tokens leave CUDA graphs. */
static struct digest live_once(const struct options *options, const struct devices *devices) {
    static const struct schedule prefill = {.name = "prefill", .block = MAX_BATCH};
    const struct model model = model_load(options, devices);
    struct session session = {.model = &model};
    schedule_play(&session, &(struct playback){.label = "prefill", .schedule = &prefill, .draw = {0, 40}});
    const struct chain chain = chain_decode(&session, (struct draw){0, 8});
    SHA256_CTX hash;
    SHA256_Init(&hash);
    chain_hash(&chain, &hash);
    free(chain.logits);
    session_close(&session);
    ls_llama.llama_model_free(model.handle);
    return digest_finish(&hash);
}

int main(int argc, char **argv) {
    const long count = argc > 2 ? strtol(argv[1], NULL, 10) : 0;
    if (count < 1) {
        fail("usage: lockstep-cycles COUNT probe [OPTION...] MODEL.gguf");
    }
    const struct options options = options_parse(argv + 1);
    struct devices devices;
    host_open(&options);
    devices_start(options.devices, &devices);
    host_require_models();
    for (long cycle = 0; cycle < count; cycle++) {
        printf("%.*s\n", CHAIN_HASH_DIGITS, live_once(&options, &devices).text);
    }
    malloc_trim(0);
    puts("done");
    fflush(stdout);
    while (getchar() != EOF) {
    }
    return 0;
}
