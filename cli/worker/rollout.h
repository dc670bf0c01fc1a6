/* One prompt and what is generated after it. It knows nothing of batches, so they cannot change it. */
#ifndef LS_CLI_ROLLOUT_H
#define LS_CLI_ROLLOUT_H

#include "cli/common/json.h"
#include "cli/logits/sampler.h"
#include "cli/receipts/text.h"

enum { MOST_DRAFTS = 64 };

/* Everything that it points to is its own, but for the two JSON lists. */
struct rollout {
    struct tokens all; /* the prompt and then the generated tokens, with room for the rest */
    int prompt_count;
    int most_tokens;
    struct sampling sampling;
    struct tokens draft; /* the caller's guess at the generated tokens */
    int draft_length;    /* the most drafts in a step */
    json_object *stop_texts;
    json_object *stop_tokens;
    bool ignores_end;

    float *logprobs;
    char *text;
    size_t text_size;
    const char *finish; /* why it ended, or NULL */
    int drafted;
    int accepted;
};

/* Fills a zeroed rollout, or fails with the cause. In either case the caller frees it. */
void rollout_read(struct rollout *rollout, json_object *request, const struct model *model, int context);

/* Adds a token, and sets `finish` if it is the last. */
void rollout_append(struct rollout *rollout, const struct model *model, int32_t token);

/* Guesses at the next tokens, at most `most`. The ids lie within the rollout. */
struct tokens rollout_drafts(const struct rollout *rollout, int most);

json_object *rollout_as_json(const struct rollout *rollout);

void rollout_free(struct rollout *rollout);

#endif
