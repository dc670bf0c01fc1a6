/* One line of score's input, as it was written. docs/guide/scoring.md gives the format. */
#ifndef LS_CLI_REQUEST_H
#define LS_CLI_REQUEST_H

#include "cli/common/json.h"

#include <stddef.h>
#include <stdint.h>

struct request {
    char *id;            /* the JSON text of the object's "id", or NULL */
    json_object *tokens; /* the line's list, or the object's "tokens" */
    json_object *keys;   /* the object's other members that score knows. Both are NULL for a blank line. */
};

/* Returns NULL, or what is wrong with the line, which must have a NUL after its `length` bytes. The caller
 * frees that text, and in either case the request. */
char *request_parse(const char *line, size_t length, struct request *request);

void request_free(struct request *request);

#endif
