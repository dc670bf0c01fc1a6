#include "cli/receipts/text.h"

#include "cli/common/util.h"
#include "compat/llama/abi.h"

#include <stdlib.h>
#include <string.h>

/* Returns NULL if the model has no tokenizer, since llama.cpp would abort on using it. */
static void *vocabulary_of(const struct model *model) {
    void *vocabulary = ls_llama.llama_model_get_vocab(model->handle);
    return ls_llama.llama_vocab_type(vocabulary) ? vocabulary : NULL;
}

/* llama.cpp's tokenizer takes about 70 bytes of memory for each of the text's, and time that grows with the square of
 * the number of special tokens. So a text that is far too long is found out piece by piece. */
static void check_length(void *vocabulary, const char *text, int length, int most_tokens) {
    enum { PIECE = 1 << 14, MOST_ADDED_BY_A_CUT = 64 };
    int count = 0;
    for (int start = 0, end = PIECE; end < length; start = end, end += PIECE) {
        while ((text[end] & 0xc0) == 0x80) { /* within a character */
            end++;
        }
        count += -ls_llama.llama_tokenize(vocabulary, text + start, end - start, NULL, 0, false, true);
        count -= MOST_ADDED_BY_A_CUT;
        if (count > most_tokens) {
            fail("the prompt is too long: the limit for this model is %d tokens, and its first %d bytes have more",
                 most_tokens, end);
        }
    }
}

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
    void *vocabulary = vocabulary_of(model);
    if (!vocabulary) {
        fail("%s has no tokenizer; give token ids, with --ids", model->options->model);
    }
    char *whole = chat ? as_users_turn(model, text) : text_of("%s", text);
    const int length = (int)strlen(whole);
    check_length(vocabulary, whole, length, most_tokens);
    struct tokens tokens = {.count = -ls_llama.llama_tokenize(vocabulary, whole, length, NULL, 0, true, true)};
    if (tokens.count <= 0) {
        fail("the prompt has no tokens");
    }
    tokens.ids = allocate((size_t)tokens.count, sizeof *tokens.ids);
    ls_llama.llama_tokenize(vocabulary, whole, length, tokens.ids, tokens.count, true, true);
    free(whole);
    return tokens;
}

bool text_ends_with(const struct model *model, int32_t token) {
    return ls_llama.llama_vocab_is_eog(ls_llama.llama_model_get_vocab(model->handle), token);
}

char *text_of_token(const struct model *model, int32_t token, bool special, size_t *size) {
    void *vocabulary = vocabulary_of(model);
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
