#include "cli/worker/rollout.h"

#include "cli/common/util.h"
#include "cli/worker/fields.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

enum { SHORTEST_NGRAM = 2, LONGEST_NGRAM = 8 };

void rollout_read(struct rollout *rollout, json_object *request, const struct model *model, int context) {
    rollout->most_tokens = (int)field_whole(request, "max_tokens", 1, context);
    rollout->all = field_tokens(request, "prompt", model, rollout->most_tokens);
    rollout->prompt_count = rollout->all.count;
    if (rollout->prompt_count == 0) {
        fail("the prompt has no tokens");
    }
    if (rollout->prompt_count + rollout->most_tokens > context) {
        fail("%d prompt tokens and %d more do not fit the context of %d; raise the context", rollout->prompt_count,
             rollout->most_tokens, context);
    }
    rollout->sampling = field_sampling(request);
    rollout->draft = field_tokens(request, "draft", model, 0);
    rollout->draft_length = (int)field_whole(request, "draft_length", 0, MOST_DRAFTS);
    rollout->ignores_end = field_flag(request, "ignore_eos");
    rollout->stop_tokens = field_token_list(request, "stop_tokens", model);
    rollout->stop_texts = field_of(request, "stop", json_type_array);
    for (size_t i = 0; i < json_object_array_length(rollout->stop_texts); i++) {
        if (json_object_get_string_len(json_object_array_get_idx(rollout->stop_texts, i)) == 0) {
            fail("item %zu of stop must be a text that is not empty", i + 1);
        }
    }
    rollout->logprobs = allocate((size_t)rollout->most_tokens, sizeof *rollout->logprobs);
}

static bool is_stop_token(const struct rollout *rollout, int32_t token) {
    for (size_t i = 0; i < json_object_array_length(rollout->stop_tokens); i++) {
        if (json_object_get_int(json_object_array_get_idx(rollout->stop_tokens, i)) == token) {
            return true;
        }
    }
    return false;
}

/* Cuts the text before the first stop text, if there is one. None lies within the first `known` bytes. */
static bool cut_at_stop(struct rollout *rollout, size_t known) {
    const size_t whole = rollout->text_size;
    for (size_t i = 0; i < json_object_array_length(rollout->stop_texts); i++) {
        json_object *stop = json_object_array_get_idx(rollout->stop_texts, i);
        const size_t size = (size_t)json_object_get_string_len(stop);
        const size_t start = known > size ? known - size : 0;
        const char *found = memmem(rollout->text + start, whole - start, json_object_get_string(stop), size);
        if (found && found < rollout->text + rollout->text_size) {
            rollout->text_size = (size_t)(found - rollout->text);
        }
    }
    return rollout->text_size < whole;
}

static void append_text(struct rollout *rollout, const struct model *model, int32_t token) {
    size_t size = 0;
    char *piece = text_of_token(model, token, false, &size);
    char *longer = realloc(rollout->text, rollout->text_size + size + 1);
    if (!longer) {
        fail("out of host memory");
    }
    memcpy(longer + rollout->text_size, piece, size);
    rollout->text = longer;
    rollout->text_size += size;
    free(piece);
}

void rollout_append(struct rollout *rollout, const struct model *model, int32_t token) {
    rollout->all.ids[rollout->all.count++] = token;
    if (!rollout->ignores_end && text_ends_with(model, token)) {
        rollout->finish = "eos";
        return;
    }
    if (is_stop_token(rollout, token)) {
        rollout->finish = "stop";
        return;
    }
    const size_t known = rollout->text_size;
    append_text(rollout, model, token);
    if (cut_at_stop(rollout, known)) {
        rollout->finish = "stop";
    } else if (rollout->all.count == rollout->prompt_count + rollout->most_tokens) {
        rollout->finish = "length";
    }
}

/* What follows the longest n-gram of the source with which the text ends; of several, the last. */
static struct tokens after_ngram(struct tokens source, struct tokens text) {
    struct tokens found = {0};
    int longest = SHORTEST_NGRAM - 1;
    for (int end = source.count - 1; end > 0 && longest < LONGEST_NGRAM; end--) {
        int length = 0;
        while (length < LONGEST_NGRAM && length < end && length < text.count &&
               source.ids[end - 1 - length] == text.ids[text.count - 1 - length]) {
            length++;
        }
        if (length > longest) {
            longest = length;
            found = (struct tokens){source.ids + end, source.count - end};
        }
    }
    return found;
}

struct tokens rollout_drafts(const struct rollout *rollout, int most) {
    const struct tokens draft = rollout->draft;
    const struct tokens all = rollout->all;
    const int done = all.count - rollout->prompt_count;
    if (rollout->draft_length == 0) {
        return (struct tokens){0};
    }
    const bool is_in_step = done < draft.count && (done == 0 || draft.ids[done - 1] == all.ids[all.count - 1]);
    struct tokens next = is_in_step ? (struct tokens){draft.ids + done, draft.count - done} : after_ngram(draft, all);
    if (next.count == 0) {
        next = after_ngram(all, all);
    }
    const int limits[] = {most, rollout->draft_length, rollout->most_tokens - done - 1};
    for (int i = 0; i < COUNT(limits); i++) {
        next.count = next.count < limits[i] ? next.count : limits[i];
    }
    return next;
}

json_object *rollout_as_json(const struct rollout *rollout) {
    json_object *tokens = json_made(json_object_new_array());
    json_object *logprobs = json_made(json_object_new_array());
    for (int i = rollout->prompt_count; i < rollout->all.count; i++) {
        json_append(tokens, json_whole(rollout->all.ids[i]));
        json_append(logprobs, json_fraction(rollout->logprobs[i - rollout->prompt_count], FLT_DECIMAL_DIG));
    }
    json_object *answer = json_made(json_object_new_object());
    json_set(answer, "tokens", tokens);
    json_set(answer, "logprobs", logprobs);
    /* The bytes go out as they are, and the reader replaces those that are not UTF-8. */
    json_set(answer, "text",
             json_made(json_object_new_string_len(rollout->text ? rollout->text : "", (int)rollout->text_size)));
    json_set(answer, "finish", json_text(rollout->finish));
    json_set(answer, "drafted", json_whole(rollout->drafted));
    json_set(answer, "accepted", json_whole(rollout->accepted));
    return answer;
}

void rollout_free(struct rollout *rollout) {
    free(rollout->all.ids);
    free(rollout->draft.ids);
    free(rollout->logprobs);
    free(rollout->text);
}
