#include "cli/served/served.h"

#include "cli/common/progress.h"
#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/host/tokenizer.h"
#include "cli/receipts/generation.h"
#include "cli/served/content.h"
#include "cli/served/prompt.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first generated token that the sampler does not draw again. */
struct difference {
    int index; /* -1 if there is none */
    int32_t drawn;
};

static int32_t token_at(const struct response *response, int position) {
    const int index = position - response->prompt.count;
    return index < 0 ? response->prompt.ids[position] : response->tokens.ids[index];
}

static void check_ids(const struct model *model, const struct response *response, struct verdict *verdict) {
    for (int i = 0; response->prompt.ids && i < response->prompt.count; i++) {
        if (response->prompt.ids[i] >= model->vocabulary) {
            verdict_give(verdict, STATUS_ERROR, "prompt token %d is %d, but this model's token ids are 0 to %d", i + 1,
                         response->prompt.ids[i], model->vocabulary - 1);
        }
    }
    for (int i = 0; i < response->tokens.count && !verdict->message; i++) {
        if (response->tokens.ids[i] >= model->vocabulary) {
            verdict->token = i + 1;
            verdict_give(verdict, STATUS_DIFFERENT, "generated token %d is %d, but this model's token ids are 0 to %d",
                         i + 1, response->tokens.ids[i], model->vocabulary - 1);
        }
    }
}

static void check_model(const struct model *model, const struct response *response, struct verdict *verdict) {
    const int most = generation_most_context(model);
    const char *unknown = ls_llama_bind_samplers(model->handle);
    if (unknown) {
        verdict_give(verdict, STATUS_ERROR,
                     "this llama.cpp has no %s of a known form; give --host one of build " LS_LLAMA_TESTED_BUILD,
                     unknown);
    }
    if (!tokenizer_of(model)) {
        verdict_give(verdict, STATUS_ERROR, "the model has no tokenizer, so a response's text cannot be checked");
    }
    if (response->prompt.count > most - response->tokens.count) {
        verdict_give(verdict, STATUS_ERROR, "the response has %d prompt tokens and %d more, and this model takes %d",
                     response->prompt.count, response->tokens.count, most);
    }
    if (response->adapter_scale != 0 && !model->adapter) {
        verdict_give(verdict, STATUS_ERROR, "the answer was made with an adapter; give its file with --lora");
    }
    check_ids(model, response, verdict);
}

static void open_context(struct session *session, const struct response *response, int length) {
    struct ls_llama_context_params params = session_params(session->model);
    params.n_ctx = (uint32_t)model_context(session->model, length);
    session_open(session, &params);
    void *adapter = session->model->adapter;
    float scale = response->adapter_scale;
    if (adapter && response->names_adapters &&
        ls_llama.llama_set_adapters_lora(session->context, &adapter, scale != 0, &scale) != 0) {
        fail("cannot apply the adapter at a scale of %g: %s", scale, host_errors());
    }
}

/* The sampler sees every token, since penalties and DRY count the prompt too. */
static struct difference replay(const struct model *model, const struct response *response) {
    const int length = response->prompt.count + response->tokens.count;
    struct session session = {.model = model};
    open_context(&session, response, length);
    void *chain = ls_llama_chain(model->handle, &response->sampling, length);
    struct ls_llama_candidate *room = allocate((size_t)model->vocabulary, sizeof *room);
    struct difference difference = {.index = -1};
    for (int first = 0; first < length - 1 && difference.index < 0; first += MAX_BATCH) {
        const int end = first + MAX_BATCH < length - 1 ? first + MAX_BATCH : length - 1;
        progress("replaying", first, length - 1);
        for (int position = first; position < end; position++) {
            session_add(&session, 0, position, token_at(response, position), position + 1 >= response->prompt.count);
        }
        session_decode(&session);
        for (int position = first; position < end && difference.index < 0; position++) {
            const int index = position + 1 - response->prompt.count;
            ls_llama_samplers.llama_sampler_accept(chain, token_at(response, position));
            if (index >= 0) {
                const float *logits = session_logits(&session, position - first);
                difference.drawn = ls_llama_draw(chain, logits, model->vocabulary, room);
                difference.index = difference.drawn == response->tokens.ids[index] ? -1 : index;
            }
        }
    }
    progress_clear();
    free(room);
    ls_llama_samplers.llama_sampler_free(chain);
    session_close(&session);
    return difference;
}

/* Returns why an honest answer could differ at this token, or NULL. */
static const char *doubt_about(const struct model *model, const struct response *response, struct difference found) {
    if (found.drawn < 0) {
        return "the sampler's settings leave no token to draw";
    }
    if (response->backend_sampling) {
        return "the server's device drew the tokens, by other arithmetic; ask with \"backend_sampling\": false";
    }
    if (model->graph_varies) {
        return "llama.cpp computes this architecture differently in other batches";
    }
    if (content_may_be_forced(model, response, found.index)) {
        return "a budget for reasoning may have forced it. If the server had none, the answer is not the model's";
    }
    if (prompt_is_ambiguous(model, response)) {
        return "the server drops spaces before punctuation when it writes this model's prompts; " PROMPT_REMEDY;
    }
    return NULL;
}

static void judge_difference(const struct model *model, const struct response *response, struct difference found,
                             struct verdict *verdict) {
    generation_require_placement(model); /* with work off the device, the fault would be this machine's */
    const struct options *options = model->options;
    const char *doubt = doubt_about(model, response, found);
    verdict->token = found.index + 1;
    if (doubt) {
        verdict_give(verdict, STATUS_ERROR, "generated token %d of %d does not replay, but that proves nothing: %s",
                     verdict->token, response->tokens.count, doubt);
    }
    verdict_give(verdict, STATUS_DIFFERENT,
                 "the first token that is not the model's is generated token %d of %d: it is %d, and the model gives "
                 "%d. This assumes a server on Lockstep and this build of llama.cpp, a prompt that was sent as text, "
                 "and what a response does not say: --family %s, --cache-type-k %s, --cache-type-v %s, --flash-attn "
                 "%s, %s --lora%s",
                 verdict->token, response->tokens.count, response->tokens.ids[found.index], found.drawn,
                 generation_family(model->devices), options->cache_type_k, options->cache_type_v,
                 options->flash_attention ? "on" : "off", model->adapter ? "this" : "no",
                 model->long_rope_context ? ", and a --context that takes the server's LongRoPE factors" : "");
}

static void check(const struct model *model, struct response *response, struct verdict *verdict) {
    generation_family(model->devices);
    check_model(model, response, verdict);
    if (!verdict->message && !response->prompt.ids) {
        prompt_recover(model, response, verdict);
    }
    if (verdict->message) {
        return;
    }
    const struct difference difference = replay(model, response);
    if (difference.index >= 0) {
        judge_difference(model, response, difference, verdict);
        return;
    }
    content_check(model, response, verdict);
    verdict_give(verdict, STATUS_EQUAL, "all %d generated tokens, their text and their end are the model's",
                 response->tokens.count);
}

bool served_is_in(const char *text) {
    return response_is_in(text);
}

void served_require_replayable(const char *text) {
    struct verdict verdict = {0};
    struct response response = response_read(text, &verdict);
    response_free(&response);
    if (verdict.message) {
        fail("%s", verdict.message);
    }
}

struct verdict served_check(const struct model *model, const char *text) {
    struct verdict verdict = {0};
    struct response response = response_read(text, &verdict);
    if (!verdict.message) {
        check(model, &response, &verdict);
    }
    response_free(&response);
    return verdict;
}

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
    printf("device    %s: %s, %s family\n", model->devices->names,
           ls_llama.ggml_backend_dev_description(model->devices->list[0]), generation_family(model->devices));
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
