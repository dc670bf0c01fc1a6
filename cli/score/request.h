/* One line of score's input: a JSON list of token ids, or an object that has one as "tokens". */
#ifndef LS_CLI_REQUEST_H
#define LS_CLI_REQUEST_H

#include <stddef.h>
#include <stdint.h>

struct request {
    int32_t *tokens; /* NULL for a blank line */
    size_t count;
    char *id; /* the JSON text of the object's "id", or NULL */
};

/* Returns NULL, or what is wrong with the line, which must have a NUL after its `length` bytes. The caller
 * frees that text, and in either case the request. */
char *request_parse(const char *line, size_t length, int vocabulary, struct request *request);

void request_free(struct request *request);

#endif
