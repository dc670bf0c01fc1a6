/* A response of llama-server: that of /completion, or one in OpenAI's form with that under "__verbose". */
#ifndef LS_CLI_RESPONSE_H
#define LS_CLI_RESPONSE_H

#include "cli/common/json.h"
#include "cli/receipts/text.h"
#include "cli/served/verdict.h"
#include "compat/llama/sampler.h"

/* A NUL follows the bytes, and may be among them. */
struct span {
    const char *bytes;
    size_t size;
};

/* Its strings and JSON values lie in `source`. */
struct response {
    struct span prompt_text;
    struct tokens prompt; /* no ids until the text is tokenized, unless the response lists them */
    struct tokens tokens;
    struct span content;
    struct ls_llama_sampling sampling;
    bool is_greedy;
    bool backend_sampling;
    bool has_unknown_setting;
    int most_tokens;           /* negative: no limit */
    json_object *stop_words;   /* strings */
    struct tokens preserved;   /* special tokens that appear in the content */
    const char *stop_type;     /* "eos", "word" or "limit" */
    struct span stopping_word; /* empty unless one was met */
    bool names_adapters;       /* otherwise the server's own setting held */
    float adapter_scale;       /* of the one in use, or 0 */
    const char *finish_reason; /* this and the rest are set for OpenAI's form only */
    struct span shown;
    struct span reasoning;
    bool is_chat;
    json_object *source;
};

bool response_is_in(const char *text);

/* Gives a verdict if the response is damaged or lacks something. The caller frees it either way. */
struct response response_read(const char *text, struct verdict *verdict);
void response_free(struct response *response);

#endif
