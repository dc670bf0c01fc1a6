#include "cli/receipts/text.h"

#include "cli/common/util.h"
#include "cli/host/tokenizer.h"
#include "compat/llama/abi.h"

#include <stdlib.h>
#include <string.h>

static char *as_users_turn(const struct model *model, const char *text) {
    const char *const message[] = {"user", text};
    const char *template = ls_llama.llama_model_chat_template(model->handle, NULL);
    const int size = template ? ls_llama.llama_chat_apply_template(template, message, 1, true, NULL, 0) : -1;
    if (size < 0) {
        fail("%s has %s; leave out --chat, and write the turn's special tokens into the prompt", model->options->model,
             template ? "a chat template that libllama does not know" : "no chat template");
    }
    if (size > TEXT_MOST_BYTES) {
        fail("the prompt is too large with its chat template: the limit is %d MiB", TEXT_MOST_BYTES >> 20);
    }
    char *turn = allocate((size_t)size + 1, 1);
    ls_llama.llama_chat_apply_template(template, message, 1, true, turn, size + 1);
    return turn;
}

struct tokens text_to_tokens(const struct model *model, const char *text, bool chat, int most_tokens) {
    if (!tokenizer_of(model)) {
        fail("%s has no tokenizer; give token ids, with --ids", model->options->model);
    }
    char *whole = chat ? as_users_turn(model, text) : text_of("%s", text);
    struct tokens tokens = {0};
    if (tokenize(model, whole, strlen(whole), (struct tokenizing){true, true, most_tokens}, &tokens.ids,
                 &tokens.count)) {
        fail("the prompt is too long: the limit for this model is %d tokens", most_tokens);
    }
    if (tokens.count == 0) {
        fail("the prompt has no tokens");
    }
    free(whole);
    return tokens;
}

bool text_ends_with(const struct model *model, int32_t token) {
    return ls_llama.llama_vocab_is_eog(ls_llama.llama_model_get_vocab(model->handle), token);
}

char *text_of_token(const struct model *model, int32_t token, bool special, size_t *size) {
    void *vocabulary = tokenizer_of(model);
    if (!vocabulary) {
        char *number = text_of("[%d]", token);
        *size = strlen(number);
        return number;
    }
    char none = 0;
    *size = (size_t)-ls_llama.llama_token_to_piece(vocabulary, token, &none, 0, 0, special);
    char *piece = allocate(*size + 1, 1);
    ls_llama.llama_token_to_piece(vocabulary, token, piece, (int32_t)*size, 0, special);
    return piece;
}
