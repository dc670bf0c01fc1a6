#include "cli/worker/audit.h"

#include "cli/common/file.h"
#include "cli/common/hash.h"
#include "cli/common/util.h"
#include "cli/receipts/generation.h"
#include "cli/receipts/record.h"
#include "cli/receipts/verify.h"
#include "cli/served/served.h"
#include "cli/worker/fields.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The model and the options are copies, which get the request's adapter and settings. */
struct audit {
    struct model model;
    struct options options;
    struct model_files *files;
    json_object *request;
    json_object *answer;
    struct devices devices; /* of numerics 1, if the model has been loaded again for them */
    struct session session;
    struct receipt receipt;
    char *text; /* of the file to verify */
};

static uint64_t stamp_of(const char *path, int parts) {
    uint64_t stamp = 0;
    for (int i = 0; i < parts; i++) {
        char *part = fingerprint_path(path, i);
        struct stat file;
        if (stat(part, &file) == 0) {
            stamp = hash_word(hash_word(stamp, file.st_ino), (uint64_t)file.st_size);
            stamp = hash_word(hash_word(stamp, (uint64_t)file.st_mtim.tv_sec), (uint64_t)file.st_mtim.tv_nsec);
        }
        free(part);
    }
    return stamp;
}

struct model_files audit_files(const char *path) {
    const struct fingerprints fingerprints = fingerprint_sizes("model", path);
    return (struct model_files){fingerprints, stamp_of(path, fingerprints.count)};
}

static void prepare(struct audit *audit) {
    struct options *options = &audit->options;
    audit->model.options = options;
    audit->session.model = &audit->model;
    options->lora = field_path(audit->request, "adapter");
    options->receipt = field_path(audit->request, "receipt");
    if (!options->receipt) {
        fail("the request names no receipt");
    }
}

/* A receipt holds the hashes of files, so they must be the ones that compute. The adapter is loaded afresh for that.
 * For a family of numerics 1 so is the model, on that family's device. */
static void load(struct audit *audit, const char *family) {
    struct options *options = &audit->options;
    struct fingerprints *fingerprints = &audit->files->fingerprints;
    if (stamp_of(options->model, fingerprints->count) != audit->files->stamp) {
        fail("%s has changed since it was loaded; load it again", options->model);
    }
    fingerprint_hash("model", options->model, fingerprints);
    if (receipt_is_numerics1_family(family)) {
        generation_confine_to_cpu(options);
        struct options bare = *options;
        bare.lora = NULL;
        devices_start_numerics1(family, &audit->devices);
        audit->model = model_load(&bare, &audit->devices);
        audit->model.options = options;
    }
    if (options->lora) {
        model_check_file("adapter", options->lora);
        host_forget_errors();
        audit->model.adapter = ls_llama.llama_adapter_lora_init(audit->model.handle, options->lora);
        if (!audit->model.adapter) {
            fail("cannot load the adapter %s: %s", options->lora, host_errors());
        }
    }
}

static void record(void *data) {
    struct audit *audit = data;
    struct options *options = &audit->options;
    options->force = field_flag(audit->request, "force");
    options->tokens = (int)field_whole(audit->request, "max_tokens", 1, MAX_STEPS);
    options->sampling = field_sampling(audit->request);
    const struct sampling *sampling = &options->sampling;
    if (sampling->temperature != 0 &&
        !(sampler_takes(sampling->temperature, MOST_TEMPERATURE) && sampler_takes(sampling->top_p, 1))) {
        fail("in a receipt, temperature and top_p have at most %d digits", FRACTION_DIGITS);
    }
    /* A context that is long enough for many rollouts can be too long for one receipt. */
    const int most_context = generation_most_context(&audit->model);
    options->context = options->context < most_context ? options->context : most_context;
    prepare(audit);
    load(audit, "any");
    struct receipt *receipt = &audit->receipt;
    record_prepare(options, receipt);
    memcpy(receipt->model.list, audit->files->fingerprints.list,
           (size_t)receipt->model.count * sizeof *receipt->model.list);
    receipt->prompt = field_tokens(audit->request, "prompt", &audit->model, 0);
    if (receipt->prompt.count == 0) {
        fail("the prompt has no tokens");
    }
    record_loaded(&audit->session, receipt);
    json_object *tokens = json_made(json_object_new_array());
    json_set(audit->answer, "tokens", tokens);
    for (int i = 0; i < receipt->step_count; i++) {
        json_append(tokens, json_whole(receipt->steps[i].token));
    }
    json_set(audit->answer, "digest", json_text(receipt_digest(receipt).text));
}

static void verify(void *data) {
    struct audit *audit = data;
    prepare(audit);
    audit->text = file_read_text("receipt", audit->options.receipt, RECEIPT_MOST_BYTES);
    const char *family = field_path(audit->request, "family");
    if (served_is_in(audit->text)) {
        if (family && !receipt_is_family(family)) {
            fail("the family must be any, hopper, ampere or turing, not \"%.40s\"", family);
        }
        load(audit, family ? family : "any");
        json_set(audit->answer, "passed", json_flag(served_report(&audit->model, audit->text) == STATUS_EQUAL));
        return;
    }
    audit->receipt = receipt_parse(audit->options.receipt, audit->text);
    if (family) {
        fail("a receipt names its own family; give one only for a response of llama-server");
    }
    load(audit, audit->receipt.family);
    audit->options.flash_attention = audit->receipt.flash_attention;
    audit->model.cache_type_k = model_cache_type(audit->receipt.cache_type_k);
    audit->model.cache_type_v = model_cache_type(audit->receipt.cache_type_v);
    const bool passed = verify_loaded(&audit->session, &audit->files->fingerprints, &audit->receipt);
    json_set(audit->answer, "passed", json_flag(passed));
}

/* What the command would print becomes the answer's "output". */
static char *run(void (*work)(void *data), struct audit audit) {
    const void *loaded = audit.model.handle;
    audit.options = *audit.model.options;
    audit.model.adapter = NULL;
    const int answers = dup(STDOUT_FILENO);
    const int output = memfd_create("output", MFD_CLOEXEC);
    if (answers < 0 || output < 0 || dup2(output, STDOUT_FILENO) < 0) {
        fail("cannot make a file in memory: %s", strerror(errno));
    }
    char *problem = attempt(work, &audit);
    flush_output("the output");
    const off_t size = lseek(output, 0, SEEK_END);
    char *text = allocate((size_t)size, 1);
    if (pread(output, text, (size_t)size, 0) != size || dup2(answers, STDOUT_FILENO) < 0) {
        fail("cannot read a file in memory: %s", strerror(errno));
    }
    json_set(audit.answer, "output", json_made(json_object_new_string_len(text, (int)size)));
    free(text);
    close(output);
    close(answers);
    session_close(&audit.session);
    if (audit.model.adapter) {
        ls_llama.llama_adapter_lora_free(audit.model.adapter);
    }
    if (audit.model.handle != loaded) {
        ls_llama.llama_model_free(audit.model.handle);
    }
    receipt_free(&audit.receipt);
    free(audit.text);
    return problem;
}

char *audit_record(const struct model *model, struct model_files *files, json_object *request, json_object *answer) {
    return run(record, (struct audit){.model = *model, .files = files, .request = request, .answer = answer});
}

char *audit_verify(const struct model *model, struct model_files *files, json_object *request, json_object *answer) {
    return run(verify, (struct audit){.model = *model, .files = files, .request = request, .answer = answer});
}
