#include "cli/served/prompt.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/host/tokenizer.h"

#include <stdlib.h>
#include <string.h>

/* The text already holds BOS, so none is added. One with far more than `most` tokens gives none. */
static struct tokens tokens_of(const struct model *model, const char *text, int most) {
    const struct tokenizing how = {.parse_special = true, .most_tokens = most};
    struct tokens tokens = {0};
    free(tokenize(model, text, strlen(text), how, &tokens.ids, &tokens.count));
    return tokens;
}

/* Whether the server would write these tokens as this text. */
static bool spell(void *vocabulary, struct tokens tokens, struct span text) {
    const size_t room = 2 * text.size + 16; /* for the spaces that are dropped afterwards */
    char *found = allocate(room, 1);
    const int size =
        ls_llama_samplers.llama_detokenize(vocabulary, tokens.ids, tokens.count, found, (int32_t)room, false, true);
    const bool same = size >= 0 && (size_t)size == text.size && memcmp(found, text.bytes, text.size) == 0;
    free(found);
    return same;
}

/* SentencePiece adds a space behind each special token, and would add it again to a text that already has it. */
static char *without_added_spaces(const struct model *model, void *vocabulary, const char *text, struct tokens tokens) {
    char *copy = allocate(strlen(text) + 1, 1);
    char *end = copy;
    for (int i = 0; i < tokens.count; i++) {
        if (ls_llama_samplers.llama_vocab_get_attr(vocabulary, tokens.ids[i]) & LS_LLAMA_TOKEN_SPECIAL) {
            size_t size = 0;
            char *name = text_of_token(model, tokens.ids[i], true, &size);
            const char *place = strstr(text, name);
            if (place) {
                end = mempcpy(end, text, (size_t)(place - text) + size);
                text = place + size + (place[size] == ' ');
            }
            free(name);
        }
    }
    memcpy(end, text, strlen(text) + 1);
    return copy;
}

void prompt_recover(const struct model *model, struct response *response, struct verdict *verdict) {
    void *vocabulary = tokenizer_of(model);
    const struct span text = response->prompt_text;
    const int most = 2 * response->prompt.count; /* each special token may gain a space */
    if (!is_utf8(text.bytes)) {
        verdict_give(verdict, STATUS_ERROR, "the response's prompt is not UTF-8; save the response as it was sent");
        return;
    }
    struct tokens tokens = tokens_of(model, text.bytes, most);
    if (!spell(vocabulary, tokens, text)) {
        char *shorter = without_added_spaces(model, vocabulary, text.bytes, tokens);
        free(tokens.ids);
        tokens = tokens_of(model, shorter, most);
        free(shorter);
    }
    if (tokens.count != response->prompt.count || !spell(vocabulary, tokens, text)) {
        verdict_give(verdict, STATUS_ERROR,
                     "the prompt's text does not give back its %d tokens. If it had images or audio, it cannot be "
                     "replayed. Otherwise check that this is the server's model, and " PROMPT_REMEDY,
                     response->prompt.count);
    }
    response->prompt = tokens;
}

bool prompt_is_ambiguous(const struct model *model, const struct response *response) {
    void *vocabulary = tokenizer_of(model);
    const struct tokens spaced = tokens_of(model, "a .", 0);
    const bool drops_spaces = spell(vocabulary, spaced, (struct span){"a.", 2});
    free(spaced.ids);
    return drops_spaces && strpbrk(response->prompt_text.bytes, "?!.,'");
}
