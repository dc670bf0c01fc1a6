#include "cli/served/prompt.h"

#include "cli/common/util.h"
#include "compat/llama/abi.h"

#include <stdlib.h>
#include <string.h>

/* The text already holds BOS, so none is added. */
static struct tokens tokenize(void *vocabulary, const char *text) {
    const int size = (int)strlen(text);
    struct tokens tokens = {.count = -ls_llama.llama_tokenize(vocabulary, text, size, NULL, 0, false, true)};
    tokens.ids = allocate((size_t)tokens.count + 1, sizeof *tokens.ids);
    ls_llama.llama_tokenize(vocabulary, text, size, tokens.ids, tokens.count, false, true);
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
    void *vocabulary = ls_llama.llama_model_get_vocab(model->handle);
    const struct span text = response->prompt_text;
    if (text.size > TEXT_MOST_BYTES) {
        verdict_give(verdict, STATUS_ERROR, "the prompt's text is over %d MiB; " PROMPT_REMEDY, TEXT_MOST_BYTES >> 20);
        return;
    }
    struct tokens tokens = tokenize(vocabulary, text.bytes);
    if (!spell(vocabulary, tokens, text)) {
        char *shorter = without_added_spaces(model, vocabulary, text.bytes, tokens);
        free(tokens.ids);
        tokens = tokenize(vocabulary, shorter);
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
    void *vocabulary = ls_llama.llama_model_get_vocab(model->handle);
    const struct tokens spaced = tokenize(vocabulary, "a .");
    const bool drops_spaces = spell(vocabulary, spaced, (struct span){"a.", 2});
    free(spaced.ids);
    return drops_spaces && strpbrk(response->prompt_text.bytes, "?!.,'");
}
