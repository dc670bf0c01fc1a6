/* The report on a response, and the command that loads a model to make it. */
#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/receipts/generation.h"
#include "cli/served/response.h"
#include "cli/served/served.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Biases and penalties can steer an answer anywhere, so a reader has to see them. */
static void print_sampling(const struct response *response) {
    const struct ls_llama_sampling *sampling = &response->sampling;
    if (response->is_greedy) {
        fputs("sampling  greedy", stdout);
    } else {
        printf("sampling  temperature %g, seed %" PRIu32, sampling->temperature, sampling->seed);
    }
    printf(", %d logit biases, and the rest of \"generation_settings\"\n", sampling->bias_count);
}

/* Texts are quoted and on one line, so that they cannot pass for a part of the report. */
static void print_texts(const struct response *response) {
    fputs("prompt    ", stdout);
    if (response->prompt_text.size) {
        print_quoted(response->prompt_text.bytes, response->prompt_text.size);
    } else {
        printf("%d token ids", response->prompt.count);
    }
    fputs("\ntext      ", stdout);
    print_quoted(response->content.bytes, response->content.size);
    printf("\nend       %s\n", response->stop_type);
}

int served_report(const struct model *model, const char *text) {
    struct verdict verdict = served_check(model, text);
    if (verdict.status == STATUS_ERROR) {
        fail("%s", verdict.message);
    }
    generation_print_device(model->devices);
    struct response response = response_read(text, &verdict);
    print_sampling(&response);
    if (verdict.status == STATUS_EQUAL) {
        print_texts(&response);
    }
    printf("%s: %s\n", verdict.status == STATUS_EQUAL ? "PASS" : "FAIL", verdict.message);
    response_free(&response);
    verdict_free(&verdict);
    flush_output("the report");
    return verdict.status;
}

/* What a response lacks is said before a model is loaded in vain. */
static void require_replayable(const char *text) {
    struct verdict verdict = {0};
    struct response response = response_read(text, &verdict);
    response_free(&response);
    if (verdict.message) {
        fail("%s", verdict.message);
    }
}

int served_verify(const struct options *options, const char *text) {
    if (options->family && !receipt_is_family(options->family)) {
        fail("--family takes any, hopper, ampere or turing, not \"%s\"", options->family);
    }
    require_replayable(text);
    model_check_files(options);
    struct options chosen = *options;
    struct devices devices;
    generation_open(&chosen, options->family, &devices);
    host_require_models();
    const struct model model = model_load(&chosen, &devices);
    const int status = served_report(&model, text);
    ls_llama.llama_model_free(model.handle);
    return status;
}
