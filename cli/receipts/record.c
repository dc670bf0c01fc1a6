#include "cli/receipts/record.h"

#include "cli/common/file.h"
#include "cli/common/progress.h"
#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/receipts/generation.h"
#include "env/log.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Whether the file is absent, empty or a receipt, so that nothing else is lost. If not, errno is 0 or says why the
 * file cannot be read. */
static bool is_replaceable(const char *path) {
    struct stat status;
    if (lstat(path, &status) != 0) {
        return errno == ENOENT;
    }
    errno = 0;
    char *text = S_ISREG(status.st_mode) ? file_try_text(path, RECEIPT_MOST_BYTES) : NULL;
    if (!text) {
        return false;
    }
    const bool replaceable = !*text || receipt_is_in(text);
    free(text);
    errno = 0;
    return replaceable;
}

/* A receipt's name stands beside the model's and the prompt's on the command line, so a slip is easy. */
static void check_output(const struct options *options) {
    const char *path = options->receipt;
    file_check_writable("receipt", path, options->force);
    if (is_replaceable(path)) {
        return;
    }
    if (errno) {
        fail("cannot read %s to see that it is a receipt: %s", path, strerror(errno));
    }
    fail("%s is not a receipt, so not even --force replaces it", path);
}

static char *read_prompt(const struct options *options) {
    const size_t most_bytes = options->ids ? RECEIPT_MOST_BYTES : TEXT_MOST_BYTES;
    char *text =
        options->prompt ? text_of("%s", options->prompt) : file_read_text("prompt", options->prompt_file, most_bytes);
    size_t length = strlen(text);
    if (options->prompt_file && length > 0 && text[length - 1] == '\n') { /* an editor's, as llama.cpp has it */
        length -= length > 1 && text[length - 2] == '\r' ? 2 : 1;
        text[length] = '\0';
    }
    if (!is_utf8(text) || length == 0) {
        fail("the prompt is %s", length ? "not UTF-8 text" : "empty");
    }
    return text;
}

static void generate(struct session *session, struct receipt *receipt) {
    const struct model *model = session->model;
    const struct tokens *prompt = &receipt->prompt;
    int row = 0;
    for (int i = 0; i < prompt->count; i++) {
        if (session->count == MAX_BATCH) {
            session_decode(session);
            progress("reading the prompt", i, prompt->count);
        }
        row = session_add(session, 0, i, prompt->ids[i], i == prompt->count - 1);
    }
    progress_clear();
    receipt->steps = allocate((size_t)receipt->most_steps, sizeof *receipt->steps);
    for (int index = 0;; index++) {
        session_decode(session);
        const struct step step = generation_step(session, row, receipt, index);
        receipt->steps[receipt->step_count++] = step;
        size_t size = 0;
        char *piece = text_of_token(model, step.token, false, &size);
        fwrite(piece, 1, size, stdout);
        fflush(stdout);
        free(piece);
        if (receipt->step_count == receipt->most_steps || text_ends_with(model, step.token)) {
            break;
        }
        row = session_add(session, 0, prompt->count + index, step.token, true);
    }
    putchar('\n');
}

static json_object *notes_on(const struct options *options, const struct devices *devices) {
    json_object *notes = json_made(json_object_new_object());
    json_set(notes, "lockstep", json_text(LS_VERSION));
    json_set(notes, "ggml", json_text(ls_llama.ggml_version()));
    json_set(notes, "device", json_text(ls_llama.ggml_backend_dev_description(devices->list[0])));
    json_set(notes, "model", json_text(basename(options->model)));
    if (options->lora) {
        json_set(notes, "adapter", json_text(basename(options->lora)));
    }
    return notes;
}

static int context_for(const struct model *model, const struct receipt *receipt) {
    const int asked = model->options->context;
    const int needed = receipt->prompt.count + receipt->most_steps;
    if (asked && asked < needed) {
        fail("%d prompt tokens and %d more need a context of %d; raise --context", receipt->prompt.count,
             receipt->most_steps, needed);
    }
    return model_context(model, needed);
}

void record_prepare(const struct options *options, struct receipt *receipt) {
    *receipt = (struct receipt){.cache_type_k = options->cache_type_k,
                                .cache_type_v = options->cache_type_v,
                                .flash_attention = options->flash_attention,
                                .most_steps = options->tokens,
                                .sampling = options->sampling};
    receipt->model = fingerprint_sizes("model", options->model);
    receipt->adapters = fingerprint_sizes("adapter", options->lora);
    check_output(options);
}

void record_loaded(struct session *session, struct receipt *receipt) {
    const struct model *model = session->model;
    const struct options *options = model->options;
    receipt->family = generation_family(model->devices);
    receipt->numerics_version = model->devices->numerics_version;
    receipt->notes = notes_on(options, model->devices);
    receipt->context = context_for(model, receipt);
    generation_check(model, receipt);
    generation_require_placement(model);
    generation_begin(session, receipt);
    fingerprint_hash("model", options->model, &receipt->model);
    fingerprint_hash("adapter", options->lora, &receipt->adapters);
    generate(session, receipt);

    char *text = receipt_text(receipt);
    /* Another file may have taken the name while the text was generated. */
    file_write("receipt", options->receipt, text, options->force && is_replaceable(options->receipt));
    free(text);
}

int record_generation(const struct options *options) {
    struct receipt receipt;
    signal(SIGPIPE, SIG_IGN); /* the receipt is still due when the text's reader leaves */
    record_prepare(options, &receipt);
    char *prompt = read_prompt(options);
    if (options->ids) {
        receipt.prompt = receipt_parse_prompt(prompt);
    }
    struct devices devices;
    host_open(options);
    devices_start(options->devices, &devices);
    host_require_models();
    generation_family(&devices); /* it refuses a device before the model takes its time to load */
    const struct model model = model_load(options, &devices);
    if (!options->ids) {
        receipt.prompt = text_to_tokens(&model, prompt, options->chat, generation_most_context(&model));
    }
    free(prompt);
    struct session session = {.model = &model};
    record_loaded(&session, &receipt);
    const bool printed = fflush(stdout) == 0 && !ferror(stdout);
    ls_log(LS_LOG_INFO, "wrote %s: %d tokens after a prompt of %d, digest %s", options->receipt, receipt.step_count,
           receipt.prompt.count, receipt_digest(&receipt).text);
    if (!printed) {
        fail("the receipt is written, but the text could not be printed");
    }
    generation_end(&session);
    receipt_free(&receipt);
    return 0;
}
