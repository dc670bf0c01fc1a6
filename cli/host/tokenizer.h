/* Text to tokens, by the model's own tokenizer. */
#ifndef LS_CLI_TOKENIZER_H
#define LS_CLI_TOKENIZER_H

#include "cli/host/model.h"

/* llama-server sets both flags for a prompt. */
struct tokenizing {
    bool add_special;   /* such as BOS, if the model wants it */
    bool parse_special; /* the text of a special token becomes that token */
    int most_tokens;    /* a text with far more is refused early; the caller checks the exact count */
};

/* The text must be UTF-8, with a NUL behind it. Returns NULL, or a problem. The caller frees that or else the ids. */
char *tokenize(const struct model *model, const char *text, size_t length, struct tokenizing how, int32_t **ids,
               int *count);

/* Returns NULL if the model has no tokenizer, since llama.cpp would abort on using it. */
void *tokenizer_of(const struct model *model);

#endif
