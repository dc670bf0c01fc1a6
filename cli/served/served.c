#include "cli/served/served.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/tokenizer.h"
#include "cli/receipts/generation.h"
#include "cli/served/content.h"
#include "cli/served/prompt.h"

#include <stdlib.h>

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

/* A response does not say which build made it, so there is a replica of the sampler for each way of drawing. */
struct replica {
    struct ls_llama_chain chain;
    struct difference difference;
};

/* Takes the batch that starts at this position. Penalties and DRY count the prompt's tokens too. */
static void follow(struct replica *replica, const struct session *session, const struct response *response, int first,
                   int end) {
    const int vocabulary = session->model->vocabulary;
    struct ls_llama_candidate *room = allocate((size_t)vocabulary, sizeof *room);
    for (int position = first; position < end && replica->difference.index < 0; position++) {
        const int index = position + 1 - response->prompt.count;
        ls_llama_samplers.llama_sampler_accept(replica->chain.samplers, token_at(response, position));
        if (index >= 0) {
            const float *logits = session_logits(session, position - first);
            const int32_t drawn = ls_llama_chain_draw(&replica->chain, logits, vocabulary, room);
            replica->difference = (struct difference){drawn == response->tokens.ids[index] ? -1 : index, drawn};
        }
    }
    free(room);
}

static struct difference later_of(struct difference a, struct difference b) {
    return a.index < 0 || (b.index >= 0 && a.index >= b.index) ? a : b;
}

static struct difference replay(const struct model *model, const struct response *response) {
    const int length = response->prompt.count + response->tokens.count;
    struct session session = {.model = model};
    open_context(&session, response, length);
    struct replica older = {ls_llama_chain_make(model->handle, &response->sampling, length, false), {.index = -1}};
    struct replica newer = {ls_llama_chain_make(model->handle, &response->sampling, length, true), {.index = -1}};
    struct difference difference = {.index = -1};
    for (int first = 0; first < length - 1 && difference.index < 0; first += MAX_BATCH) {
        const int end = first + MAX_BATCH < length - 1 ? first + MAX_BATCH : length - 1;
        progress("replaying", first, length - 1);
        for (int position = first; position < end; position++) {
            session_add(&session, 0, position, token_at(response, position), position + 1 >= response->prompt.count);
        }
        session_decode(&session);
        follow(&older, &session, response, first, end);
        follow(&newer, &session, response, first, end);
        difference = later_of(older.difference, newer.difference);
    }
    progress_clear();
    ls_llama_chain_free(&older.chain);
    ls_llama_chain_free(&newer.chain);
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
    if (response->has_unknown_setting) {
        return "its \"generation_settings\" has keys that verify does not know; serve it with "
               "build " LS_LLAMA_TESTED_BUILD;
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
                 "and what a response does not say: numerics version %d, --family %s, --cache-type-k %s, "
                 "--cache-type-v %s, --flash-attn "
                 "%s, %s%s",
                 verdict->token, response->tokens.count, response->tokens.ids[found.index], found.drawn,
                 model->devices->numerics_version, generation_family(model->devices), options->cache_type_k,
                 options->cache_type_v, options->flash_attention ? "on" : "off",
                 model->adapter ? "--lora at the scale in \"lora\" or else 1" : "no --lora",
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

struct verdict served_check(const struct model *model, const char *text) {
    struct verdict verdict = {0};
    struct response response = response_read(text, &verdict);
    if (!verdict.message) {
        check(model, &response, &verdict);
    }
    response_free(&response);
    return verdict;
}
