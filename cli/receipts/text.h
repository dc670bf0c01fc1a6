/* Text to tokens and back, by the model's own tokenizer. */
#ifndef LS_CLI_TEXT_H
#define LS_CLI_TEXT_H

#include "cli/host/model.h"

#include <stddef.h>

enum { TEXT_MOST_BYTES = 8 << 20 };

struct tokens {
    int32_t *ids;
    int count;
};

/* Adds the tokens that the model puts around a text, such as BOS. With `chat`, the text becomes a user's turn.
 * Special tokens are recognised by their names. The text must be UTF-8. The caller frees the ids.
 * Fails early on a text that has far more than `most_tokens`. */
struct tokens text_to_tokens(const struct model *model, const char *text, bool chat, int most_tokens);

/* Whether the model ends a text with this token. */
bool text_ends_with(const struct model *model, int32_t token);

/* A token's bytes, which the caller frees; its id if the model has no tokenizer. A special token has none unless
 * `special` is set. */
char *text_of_token(const struct model *model, int32_t token, bool special, size_t *size);

#endif
