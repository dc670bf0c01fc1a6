#include "cli/served/response.h"

#include "cli/common/util.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_VALUES = 1 << 22, MOST_NESTING = 64 };

static json_object *get(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

static int length_of(json_object *list) {
    return json_object_is_type(list, json_type_array) ? (int)json_object_array_length(list) : 0;
}

static json_object *item(json_object *list, int index) {
    return index < length_of(list) ? json_object_array_get_idx(list, (size_t)index) : NULL;
}

/* Returns NULL unless the text is one JSON value within the limits. */
static json_object *parse(const char *text, const struct json_census *census) {
    json_object *root = NULL;
    if (census->foreign || census->values > MOST_VALUES ||
        json_read(&text, MOST_NESTING, &root) != json_tokener_success || *text) {
        json_object_put(root);
        return NULL;
    }
    return root;
}

static bool is_stream(const char *text) {
    return starts_with(text, "data:") || starts_with(text, "event:");
}

bool response_is_in(const char *text) {
    static const char *const keys[] = {"generation_settings", "content", "choices", "output", "error"};
    const struct json_census census = json_census_of(text);
    json_object *root = parse(text, &census);
    json_object *first = length_of(root) ? item(root, 0) : root;
    bool found = is_stream(text);
    for (int i = 0; i < COUNT(keys); i++) {
        found |= get(first, keys[i]) && !get(first, "format");
    }
    json_object_put(root);
    return found;
}

static void refuse_value(struct verdict *verdict, json_object *value, const char *key, const char *kind) {
    if (value) {
        verdict_give(verdict, STATUS_ERROR, "the response's \"%s\" must be %s", key, kind);
    } else {
        verdict_give(verdict, STATUS_ERROR,
                     "the response has no \"%s\"; save all of it, and leave \"response_fields\" out of the request",
                     key);
    }
}

static json_object *typed(struct verdict *verdict, json_object *value, const char *key, json_type type) {
    if (!json_object_is_type(value, type)) {
        char *kind = text_of("a JSON %s", json_type_to_name(type));
        refuse_value(verdict, value, key, kind);
        free(kind);
        return NULL;
    }
    return value;
}

static json_object *member(struct verdict *verdict, json_object *object, const char *key, json_type type) {
    return typed(verdict, get(object, key), key, type);
}

static struct span span_of(struct verdict *verdict, json_object *value, const char *key) {
    value = typed(verdict, value, key, json_type_string);
    return (struct span){value ? json_object_get_string(value) : "", (size_t)json_object_get_string_len(value)};
}

static double number_of(json_object *value) {
    const bool is_number = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return is_number ? json_object_get_double(value) : NAN;
}

static float real(struct verdict *verdict, json_object *object, const char *key) {
    const double number = number_of(get(object, key));
    if (!(fabs(number) <= FLT_MAX)) {
        refuse_value(verdict, get(object, key), key, "a finite number");
        return 0;
    }
    return (float)number;
}

static int64_t whole_within(struct verdict *verdict, json_object *value, const char *key, int64_t least, int64_t most) {
    const double number = number_of(value);
    if (!(number >= (double)least && number <= (double)most && number == floor(number))) {
        char *kind = text_of("whole, from %" PRId64 " to %" PRId64, least, most);
        refuse_value(verdict, value, key, kind);
        free(kind);
        return 0;
    }
    return (int64_t)number;
}

static int32_t whole(struct verdict *verdict, json_object *object, const char *key, int32_t least) {
    return (int32_t)whole_within(verdict, get(object, key), key, least, INT32_MAX);
}

static struct tokens read_tokens(struct verdict *verdict, json_object *object, const char *key) {
    json_object *list = member(verdict, object, key, json_type_array);
    struct tokens tokens = {.count = length_of(list)};
    tokens.ids = allocate((size_t)tokens.count + 1, sizeof *tokens.ids);
    for (int i = 0; i < tokens.count; i++) {
        tokens.ids[i] = (int32_t)whole_within(verdict, item(list, i), key, 0, INT32_MAX);
    }
    return tokens;
}

static int read_words(struct verdict *verdict, json_object *object, const char *key, const char **words, int most) {
    json_object *list = member(verdict, object, key, json_type_array);
    if (length_of(list) > most) {
        verdict_give(verdict, STATUS_ERROR, "the response has more than %d \"%s\"; ask with fewer", most, key);
        return 0;
    }
    int count = 0;
    for (; count < length_of(list); count++) {
        words[count] = span_of(verdict, item(list, count), key).bytes;
    }
    return count;
}

/* The server writes minus infinity as null. It has already added the biases that stand for "ignore_eos". */
static void read_biases(struct verdict *verdict, json_object *settings, struct ls_llama_sampling *sampling) {
    json_object *list = member(verdict, settings, "logit_bias", json_type_array);
    sampling->bias_count = length_of(list);
    sampling->biases = allocate((size_t)sampling->bias_count + 1, sizeof *sampling->biases);
    for (int i = 0; i < sampling->bias_count; i++) {
        json_object *entry = item(list, i);
        sampling->biases[i].token = whole(verdict, entry, "token", 0);
        sampling->biases[i].bias = get(entry, "bias") ? real(verdict, entry, "bias") : -INFINITY;
    }
}

static bool uses(const struct ls_llama_sampling *sampling, const char *name) {
    bool found = false;
    for (int i = 0; i < sampling->sampler_count; i++) {
        found |= strcmp(sampling->samplers[i], name) == 0;
    }
    return found;
}

static bool is_greedy(const struct ls_llama_sampling *sampling) {
    const bool is_cold = uses(sampling, "temperature") && sampling->temperature <= 0 && sampling->dynatemp_range <= 0;
    const bool keeps_one = uses(sampling, "top_k") && sampling->top_k == 1;
    return (is_cold || keeps_one) && !sampling->mirostat && !(uses(sampling, "xtc") && sampling->xtc_probability > 0);
}

static void read_sampling(struct verdict *verdict, json_object *settings, struct ls_llama_sampling *sampling) {
#define READ_FLOAT(name) sampling->name = real(verdict, settings, #name);
    LS_LLAMA_SAMPLING_FLOATS(READ_FLOAT)
    sampling->seed = (uint32_t)whole_within(verdict, get(settings, "seed"), "seed", 0, UINT32_MAX);
    sampling->top_k = whole(verdict, settings, "top_k", INT32_MIN);
    sampling->min_keep = whole(verdict, settings, "min_keep", 0);
    sampling->repeat_last_n = whole(verdict, settings, "repeat_last_n", 0);
    sampling->dry_allowed_length = whole(verdict, settings, "dry_allowed_length", 0);
    sampling->dry_penalty_last_n = whole(verdict, settings, "dry_penalty_last_n", 0);
    sampling->mirostat = (int32_t)whole_within(verdict, get(settings, "mirostat"), "mirostat", 0, 2);
    sampling->sampler_count = read_words(verdict, settings, "samplers", sampling->samplers, LS_LLAMA_MOST_SAMPLERS);
    sampling->breaker_count =
        read_words(verdict, settings, "dry_sequence_breakers", sampling->breakers, LS_LLAMA_MOST_BREAKERS);
    read_biases(verdict, settings, sampling);
    if (sampling->repeat_penalty <= 0) {
        refuse_value(verdict, settings, "repeat_penalty", "above 0");
    }
    for (int i = 0; i < sampling->sampler_count && !sampling->mirostat; i++) {
        if (strchr(sampling->samplers[i], ' ') || !is_one_of(sampling->samplers[i], LS_LLAMA_SAMPLERS)) {
            verdict_give(verdict, STATUS_ERROR,
                         "the response lacks the settings of the sampler \"%.40s\"; leave it out of \"samplers\"",
                         sampling->samplers[i]);
        }
    }
}

static void read_adapters(struct verdict *verdict, json_object *settings, struct response *response) {
    json_object *list = member(verdict, settings, "lora", json_type_array);
    response->names_adapters = length_of(list) > 0;
    for (int i = 0; i < length_of(list); i++) {
        const float scale = real(verdict, item(list, i), "scale");
        if (scale != 0 && response->adapter_scale != 0) {
            verdict_give(verdict, STATUS_ERROR, "the answer was made with several adapters; ask with one in \"lora\"");
        }
        response->adapter_scale += scale;
    }
}

static bool has_unknown_key(json_object *settings) {
#define NAME(name) #name " "
    static const char known[] = LS_LLAMA_SAMPLING_FLOATS(
        NAME) "seed top_k repeat_last_n dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat stop "
              "max_tokens n_predict n_keep n_discard ignore_eos stream logit_bias n_probs min_keep grammar "
              "grammar_lazy "
              "grammar_triggers preserved_tokens chat_format reasoning_format reasoning_in_content generation_prompt "
              "samplers speculative.types timings_per_token post_sampling_probs backend_sampling lora";
    bool found = false;
    json_object_iter entry;
    json_object_object_foreachC(settings, entry) {
        found |= !is_one_of(entry.key, known);
    }
    return found;
}

static void read_settings(struct verdict *verdict, json_object *settings, struct response *response) {
    if (json_object_get_boolean(member(verdict, settings, "stream", json_type_boolean))) {
        verdict_give(verdict, STATUS_ERROR, "the response is the end of a stream; ask with \"stream\": false");
    }
    if (span_of(verdict, get(settings, "grammar"), "grammar").size) {
        verdict_give(verdict, STATUS_ERROR,
                     "the answer was held to a grammar, which verify cannot replay; ask without \"grammar\", "
                     "\"json_schema\", \"response_format\" and \"tools\"");
    }
    read_sampling(verdict, settings, &response->sampling);
    response->is_greedy = is_greedy(&response->sampling);
    if (response->sampling.seed == LS_LLAMA_RANDOM_SEED && !response->is_greedy) {
        verdict_give(verdict, STATUS_ERROR,
                     "the server chose a random seed, which the response does not hold; ask with a \"seed\", or with "
                     "\"temperature\": 0");
    }
    response->backend_sampling = json_object_get_boolean(get(settings, "backend_sampling"));
    response->has_unknown_setting = settings && has_unknown_key(settings);
    response->most_tokens = whole(verdict, settings, "n_predict", INT32_MIN);
    response->preserved = read_tokens(verdict, settings, "preserved_tokens");
    response->stop_words = member(verdict, settings, "stop", json_type_array);
    for (int i = 0; i < length_of(response->stop_words); i++) {
        typed(verdict, item(response->stop_words, i), "stop", json_type_string);
    }
    read_adapters(verdict, settings, response);
}

static void read_completion(struct verdict *verdict, json_object *body, struct response *response) {
    read_settings(verdict, member(verdict, body, "generation_settings", json_type_object), response);
    if (!length_of(get(body, "tokens"))) {
        verdict_give(verdict, STATUS_ERROR, "the response has no tokens; ask with \"return_tokens\": true");
    }
    response->tokens = read_tokens(verdict, body, "tokens");
    if (json_object_get_boolean(member(verdict, body, "truncated", json_type_boolean))) {
        verdict_give(verdict, STATUS_ERROR,
                     "the response is marked \"truncated\": the server's context was full, and it may have dropped "
                     "tokens; give it a larger -c, or ask for fewer tokens");
    }
    if (length_of(get(body, "prompt"))) {
        response->prompt = read_tokens(verdict, body, "prompt");
    } else {
        response->prompt_text = span_of(verdict, get(body, "prompt"), "prompt");
        response->prompt.count = whole(verdict, body, "tokens_evaluated", 1);
    }
    response->content = span_of(verdict, get(body, "content"), "content");
    response->stopping_word = span_of(verdict, get(body, "stopping_word"), "stopping_word");
    response->stop_type = span_of(verdict, get(body, "stop_type"), "stop_type").bytes;
}

static void read_choice(struct verdict *verdict, json_object *root, struct response *response) {
    json_object *choice = item(get(root, "choices"), 0);
    json_object *message = get(choice, "message");
    if (length_of(get(root, "choices")) != 1) {
        verdict_give(verdict, STATUS_ERROR, "a response can be replayed only if it has one choice; ask with \"n\": 1");
    }
    if (!get(root, "__verbose")) {
        verdict_give(verdict, STATUS_ERROR,
                     "the response lacks \"__verbose\", which holds its prompt, tokens and settings; start "
                     "llama-server with --verbose, and ask with \"return_tokens\": true");
    }
    if (length_of(get(message, "tool_calls"))) {
        verdict_give(verdict, STATUS_ERROR, "verify cannot check tool calls; ask without \"tools\"");
    }
    response->is_chat = message != NULL;
    response->finish_reason = span_of(verdict, get(choice, "finish_reason"), "finish_reason").bytes;
    response->shown =
        message ? span_of(verdict, get(message, "content"), "content") : span_of(verdict, get(choice, "text"), "text");
    if (get(message, "reasoning_content")) {
        response->reasoning = span_of(verdict, get(message, "reasoning_content"), "reasoning_content");
    }
}

struct response response_read(const char *text, struct verdict *verdict) {
    const struct json_census census = json_census_of(text);
    json_object *root = parse(text, &census);
    struct response response = {.source = root, .reasoning.bytes = "", .prompt_text.bytes = ""};
    if (is_stream(text)) {
        verdict_give(verdict, STATUS_ERROR, "the response is a stream; ask with \"stream\": false");
    } else if (length_of(root)) {
        verdict_give(verdict, STATUS_ERROR, "this is a list of responses; verify each alone, as from jq '.[0]'");
    } else if (!json_object_is_type(root, json_type_object)) {
        verdict_give(verdict, STATUS_ERROR, "the response is not a JSON object");
    } else if (json_member_count(root) != census.members) {
        verdict_give(verdict, STATUS_ERROR, "the response repeats a key");
    } else if (get(root, "error")) {
        verdict_give(verdict, STATUS_ERROR, "the response is the server's error, not an answer: %.300s",
                     json_object_get_string(get(root, "error")));
    } else if (get(root, "output") || length_of(get(root, "content"))) {
        verdict_give(verdict, STATUS_ERROR, "this API gives no tokens; ask /completion or /v1/chat/completions");
    } else if (get(root, "choices")) {
        read_choice(verdict, root, &response);
    }
    read_completion(verdict, get(root, "choices") ? get(root, "__verbose") : root, &response);
    return response;
}

void response_free(struct response *response) {
    free(response->prompt.ids);
    free(response->tokens.ids);
    free(response->preserved.ids);
    free(response->sampling.biases);
    json_object_put(response->source);
}
