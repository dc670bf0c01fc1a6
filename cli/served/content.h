/* Holds a response's text and its ending against its tokens, by the server's rules. */
#ifndef LS_CLI_CONTENT_H
#define LS_CLI_CONTENT_H

#include "cli/served/response.h"

/* Gives a verdict unless the text is that of the tokens, and ends where and how the server would end it. */
void content_check(const struct model *model, const struct response *response, struct verdict *verdict);

/* Whether a budget for reasoning, of which a response says nothing, could have forced the token of this index. */
bool content_may_be_forced(const struct model *model, const struct response *response, int index);

#endif
