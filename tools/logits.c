/* Writes the logits at each of a text's first tokens to a file, as f32. tools/accuracy compares them.
 *
 *     lockstep-logits HOST MODEL TEXT TOKENS OUTPUT CACHE_TYPE [PLUGIN]
 *
 * The plugin runs as in use, with flash attention. Without it the host's CPU backend runs, with flash attention off,
 * so that with an f32 cache only its products round anything further. */
#include "cli/common/file.h"
#include "cli/common/util.h"
#include "cli/host/placement.h"
#include "cli/host/session.h"
#include "cli/host/tokenizer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BYTES = 1 << 24 };
enum { CPU_BATCH = 16 }; /* from 32 tokens on, a BLAS backend would take the products away from the CPU backend */

static int32_t *first_tokens(const struct model *model, const char *path, int wanted) {
    char *text = file_read_text("the text", path, MOST_BYTES);
    int32_t *tokens = NULL;
    int count = 0;
    const char *problem =
        tokenize(model, text, strlen(text), (struct tokenizing){.most_tokens = MOST_BYTES}, &tokens, &count);
    if (problem) {
        fail("cannot use %s: %s", path, problem);
    }
    if (count < wanted) {
        fail("%s has %d tokens, and %d are wanted", path, count, wanted);
    }
    free(text);
    return tokens;
}

static void write_logits(const struct model *model, const int32_t *tokens, int count, FILE *file) {
    static struct session session;
    const int batch = model->devices->is_cpu ? CPU_BATCH : MAX_BATCH;
    struct ls_llama_context_params params = session_params(model);
    params.n_ctx = session_cells(count);
    session.model = model;
    session_open(&session, &params);
    for (int first = 0; first < count; first += batch) {
        const int rows = count - first < batch ? count - first : batch;
        for (int row = 0; row < rows; row++) {
            session_add(&session, 0, first + row, tokens[first + row], true);
        }
        session_decode(&session);
        for (int row = 0; row < rows; row++) {
            fwrite(session_logits(&session, row), sizeof(float), (size_t)model->vocabulary, file);
        }
    }
    session_close(&session);
}

int main(int argc, char **argv) {
    const long count = argc == 7 || argc == 8 ? strtol(argv[4], NULL, 10) : 0;
    if (count < 1 || count > MOST_BYTES) {
        fail("usage: lockstep-logits HOST MODEL TEXT TOKENS OUTPUT CACHE_TYPE [PLUGIN]; tools/accuracy runs it");
    }
    struct options options = options_parse((char *[]){argv[0], "probe", "--", argv[2], NULL});
    options.host = argv[1];
    options.plugin = argv[7];
    options.devices = options.plugin ? "LOCKSTEP0" : "CPU";
    options.flash_attention = options.plugin;
    options.cache_type_k = options.cache_type_v = argv[6];
    host_open(&options);
    struct devices devices;
    devices_start(options.devices, &devices);
    host_require_models();
    const struct model model = model_load(&options, &devices);
    if (options.plugin && placement_warn(&model)) {
        fail("part of %s would not run on the plugin", options.model);
    }
    int32_t *tokens = first_tokens(&model, argv[3], (int)count);
    FILE *file = fopen(argv[5], "wb");
    if (file) {
        write_logits(&model, tokens, (int)count, file);
    }
    if (!file || ferror(file) || fclose(file) != 0) {
        fail("cannot write %s: %s", argv[5], strerror(errno));
    }
    free(tokens);
    ls_llama.llama_model_free(model.handle);
    return 0;
}
