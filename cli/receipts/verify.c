#include "cli/receipts/verify.h"

#include "cli/common/progress.h"
#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/receipts/generation.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct verifier {
    struct options options; /* with the receipt's settings */
    struct receipt receipt;
    struct devices devices;
};

static bool same_digest(const struct digest *a, const struct digest *b) {
    return strcmp(a->text, b->text) == 0;
}

/* Prints the file's line of the report: for sizes alone, only if they differ. */
static bool same_file(const char *what, const char *path, const struct fingerprint *found,
                      const struct fingerprint *recorded) {
    const bool hashed = *found->sha256.text;
    if (found->bytes != recorded->bytes) {
        printf("FAIL: %s is not the recorded %s: it has %" PRId64 " bytes, not %" PRId64 "%s\n", path, what,
               found->bytes, recorded->bytes,
               found->bytes < recorded->bytes ? ", so it is truncated or another file" : "");
        return false;
    }
    if (hashed && !same_digest(&found->sha256, &recorded->sha256)) {
        printf("FAIL: %s is not the recorded %s: its SHA-256 is %s, not %s\n", path, what, found->sha256.text,
               recorded->sha256.text);
        return false;
    }
    if (hashed) {
        printf("%-9s %s: SHA-256 %s\n", what, path, found->sha256.text);
    }
    return true;
}

static bool same_files(const char *what, const char *path, const struct fingerprints *found,
                       const struct fingerprints *recorded) {
    bool same = found->count == recorded->count;
    if (!same) {
        printf("FAIL: %s is not the recorded %s: the number of files is %d, not %d\n", path, what, found->count,
               recorded->count);
    }
    for (int i = 0; same && i < found->count; i++) {
        char *part = fingerprint_path(path, i);
        same = same_file(what, part, &found->list[i], &recorded->list[i]);
        free(part);
    }
    return same;
}

static bool check_files(const char *what, const char *path, const struct fingerprints *recorded) {
    struct fingerprints found = fingerprint_sizes(what, path);
    bool same = same_files(what, path, &found, recorded);
    if (same) {
        fingerprint_hash(what, path, &found);
        same = same_files(what, path, &found, recorded);
    }
    free(found.list);
    return same;
}

static void check_devices(const struct devices *devices, const struct receipt *receipt) {
    generation_family(devices);
    if (devices->numerics_version != receipt->numerics_version) {
        fail("the receipt is of numerics version %d and this plugin of %d; verify it with a Lockstep of its version",
             receipt->numerics_version, devices->numerics_version);
    }
}

static void print_setup(const struct devices *devices, const struct receipt *receipt) {
    const struct sampling *sampling = &receipt->sampling;
    generation_print_device(devices);
    printf("settings  cache %s/%s, flash attention %s, context %d, ", receipt->cache_type_k, receipt->cache_type_v,
           receipt->flash_attention ? "on" : "off", receipt->context);
    if (sampling->temperature == 0) {
        puts("greedy");
    } else {
        printf("temperature %g, top-k %d, top-p %g, seed %" PRIu32 "\n", sampling->temperature, sampling->top_k,
               sampling->top_p, sampling->seed);
    }
    fflush(stdout);
}

static int32_t token_at(const struct receipt *receipt, int position) {
    const int index = position - receipt->prompt.count;
    return index < 0 ? receipt->prompt.ids[position] : receipt->steps[index].token;
}

/* The text is quoted and on one line, so that it cannot pass for a part of the report. */
static void print_tokens(const struct model *model, const struct receipt *receipt, int first, int end) {
    char *text = NULL;
    size_t length = 0;
    FILE *joined = open_memstream(&text, &length);
    for (int position = first; joined && position < end; position++) {
        size_t size = 0;
        char *piece = text_of_token(model, token_at(receipt, position), true, &size);
        fwrite(piece, 1, size, joined);
        free(piece);
    }
    if (!joined || fclose(joined) != 0) {
        fail("out of host memory");
    }
    print_quoted(text, length);
    free(text);
}

static void print_token(const struct model *model, int32_t token) {
    size_t size = 0;
    char *piece = text_of_token(model, token, true, &size);
    printf("%d ", token);
    print_quoted(piece, size);
    free(piece);
}

static void print_difference(struct session *session, const struct receipt *receipt, int index,
                             const struct step *replayed) {
    const struct model *model = session->model;
    const struct step *recorded = &receipt->steps[index];
    const char *ggml = json_object_get_string(json_object_object_get(receipt->notes, "ggml"));
    const bool same_logits = same_digest(&replayed->logits, &recorded->logits);
    if (!same_logits) { /* with work off the device, the fault would be this machine's and not the receipt's */
        session_close(session);
        generation_require_placement(model);
    }
    progress_clear();
    if (!same_logits && ggml && strcmp(ggml, ls_llama.ggml_version()) != 0) {
        fputs("The build of llama.cpp decides the graph, and the receipt notes ggml ", stdout);
        print_quoted(ggml, strnlen(ggml, 40));
        printf(", not \"%s\".\n", ls_llama.ggml_version());
    }
    printf("FAIL: the first token that differs is generated token %d of %d, ", index + 1, receipt->step_count);
    print_token(model, recorded->token);
    if (same_logits) {
        fputs(": its logits are as recorded, but they give ", stdout);
        print_token(model, replayed->token);
        putchar('\n');
    } else {
        printf(": its logits have the SHA-256 %s, not %s%s\n", replayed->logits.text, recorded->logits.text,
               index ? "" : ". The cause may lie in any token of the prompt, or in a setting.");
    }
}

/* Whether the batch, which ends before position `end`, gives the recorded steps. */
static bool check_batch(struct session *session, const struct receipt *receipt, int end) {
    const int rows = session->count;
    session_decode(session);
    for (int row = 0; row < rows; row++) {
        const int index = end - rows + row + 1 - receipt->prompt.count;
        if (index < 0) {
            continue;
        }
        const struct step step = generation_step(session, row, receipt, index);
        if (step.token != receipt->steps[index].token || !same_digest(&step.logits, &receipt->steps[index].logits)) {
            print_difference(session, receipt, index, &step);
            return false;
        }
    }
    return true;
}

static bool replay(struct session *session, const struct receipt *receipt) {
    const int length = receipt->prompt.count + receipt->step_count - 1; /* nothing follows the last token */
    for (int position = 0; position < length; position++) {
        progress("replaying", position - session->count, length);
        session_add(session, 0, position, token_at(receipt, position), position + 1 >= receipt->prompt.count);
        if ((session->count == MAX_BATCH || position + 1 == length) && !check_batch(session, receipt, position + 1)) {
            return false;
        }
    }
    progress_clear();
    return true;
}

/* Anyone can drop a receipt's last steps and compute its digest again, and what is left still replays. */
static void print_pass(const struct model *model, const struct receipt *receipt, const struct digest *digest) {
    const int length = receipt->prompt.count + receipt->step_count;
    const bool ended = text_ends_with(model, token_at(receipt, length - 1));
    const bool early = !ended && receipt->step_count < receipt->most_steps;
    fputs("prompt    ", stdout);
    print_tokens(model, receipt, 0, receipt->prompt.count);
    fputs("\ntext      ", stdout);
    print_tokens(model, receipt, receipt->prompt.count, length);
    if (ended) {
        puts("\nend       the model ends the text");
    } else {
        printf("\nend       the model would go on; the receipt has %d of the %d tokens that it allows\n",
               receipt->step_count, receipt->most_steps);
    }
    printf("digest    %s\nPASS: all %d generated tokens and their logits are as recorded%s\n", digest->text,
           receipt->step_count, early ? ", but the text stops early" : "");
}

/* The digest comes last, since a replay can say where a change lies. */
static bool check_generation(struct session *session, const struct receipt *receipt) {
    const struct model *model = session->model;
    generation_check(model, receipt);
    generation_begin(session, receipt);
    if (model->long_rope_context) {
        progress_clear();
        printf("LongRoPE  the %s factors\n",
               session_cells(receipt->context) >= model->long_rope_context ? "long" : "short");
    }
    const struct digest digest = receipt_digest(receipt);
    const bool replayed = replay(session, receipt);
    const bool unchanged = same_digest(&digest, &receipt->digest);
    if (replayed && unchanged) {
        print_pass(model, receipt, &digest);
    } else if (replayed) {
        printf("FAIL: every step replays, but the receipt was changed after it was written: its digest is %s, not %s\n",
               digest.text, receipt->digest.text);
    }
    return replayed && unchanged;
}

static bool load_and_check(struct verifier *verifier) {
    generation_open(&verifier->options, verifier->receipt.family, &verifier->devices);
    check_devices(&verifier->devices, &verifier->receipt);
    print_setup(&verifier->devices, &verifier->receipt);
    host_require_models();
    const struct model model = model_load(&verifier->options, &verifier->devices);
    struct session session = {.model = &model};
    const bool holds = check_generation(&session, &verifier->receipt);
    generation_end(&session);
    return holds;
}

static void require_adapter(const struct options *options, const struct receipt *receipt) {
    if (receipt->adapters.count && !options->lora) {
        fail("the receipt was made with an adapter, of SHA-256 %s; give it with --lora",
             receipt->adapters.list[0].sha256.text);
    }
    if (options->lora && !receipt->adapters.count) {
        fail("the receipt was made with no adapter; leave out --lora");
    }
}

bool verify_loaded(struct session *session, const struct fingerprints *files, const struct receipt *receipt) {
    const struct model *model = session->model;
    require_adapter(model->options, receipt);
    if (!same_files("model", model->options->model, files, &receipt->model) ||
        !check_files("adapter", model->options->lora, &receipt->adapters)) {
        return false;
    }
    check_devices(model->devices, receipt);
    print_setup(model->devices, receipt);
    return check_generation(session, receipt);
}

int verify_receipt(const struct options *options, const char *text) {
    struct verifier verifier = {.options = *options, .receipt = receipt_parse(options->receipt, text)};
    struct receipt *receipt = &verifier.receipt;
    verifier.options.cache_type_k = receipt->cache_type_k;
    verifier.options.cache_type_v = receipt->cache_type_v;
    verifier.options.flash_attention = receipt->flash_attention;
    model_check_files(options);
    require_adapter(options, receipt);
    const bool holds = check_files("model", options->model, &receipt->model) &&
                       check_files("adapter", options->lora, &receipt->adapters) && load_and_check(&verifier);
    receipt_free(receipt);
    flush_output("the report");
    return holds ? STATUS_EQUAL : STATUS_DIFFERENT;
}
