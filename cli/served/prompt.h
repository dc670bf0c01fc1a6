/* Finds the tokens of a response's prompt, which the server gives only as text and a count. */
#ifndef LS_CLI_PROMPT_H
#define LS_CLI_PROMPT_H

#include "cli/served/response.h"

#define PROMPT_REMEDY "replace the response's \"prompt\" with the list of its token ids, which /tokenize gives"

/* Sets the prompt's ids, or gives a verdict if no tokens of that count have that text. */
void prompt_recover(const struct model *model, struct response *response, struct verdict *verdict);

/* Whether another prompt has the same text, because llama.cpp drops the space before punctuation for this model. */
bool prompt_is_ambiguous(const struct model *model, const struct response *response);

#endif
