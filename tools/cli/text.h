/* Text to tokens and back, by the model's own tokenizer. */
#ifndef LS_CLI_TEXT_H
#define LS_CLI_TEXT_H

#include "tools/cli/model.h"

#include <stddef.h>

/* Tokenizing takes up to a hundred times the memory of the text. */
enum { TEXT_MOST_BYTES = 8 << 20, TEXT_MOST_BYTES_A_TOKEN = 32 };

struct tokens {
    int32_t *ids;
    int count;
};

/* With the tokens that the model puts around a text, such as BOS, and as a user's turn if `chat` is set.
 * Special tokens are recognised by their names. The text must be UTF-8. The caller frees the ids.
 * Fails if the text is above TEXT_MOST_BYTES, or TEXT_MOST_BYTES_A_TOKEN for each token of the trained context. */
struct tokens text_to_tokens(const struct model *model, const char *text, bool chat);

/* Whether the model ends a text with this token. */
bool text_ends_with(const struct model *model, int32_t token);

/* A token's bytes, which the caller frees; its id if the model has no tokenizer. A special token has none unless
 * `special` is set. */
char *text_of_token(const struct model *model, int32_t token, bool special, size_t *size);

#endif
