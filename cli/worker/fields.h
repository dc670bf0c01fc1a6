/* The fields of a request to the worker. Each function fails with the cause if one is absent or wrong. */
#ifndef LS_CLI_FIELDS_H
#define LS_CLI_FIELDS_H

#include "cli/common/json.h"
#include "cli/logits/sampler.h"
#include "cli/receipts/text.h"

json_object *field_of(json_object *request, const char *key, enum json_type type);
bool field_flag(json_object *request, const char *key);
int64_t field_whole(json_object *request, const char *key, int64_t least, int64_t most);
double field_number(json_object *request, const char *key);

/* Returns NULL for null. */
const char *field_path(json_object *request, const char *key);

/* A list of the model's token ids. */
json_object *field_token_list(json_object *request, const char *key, const struct model *model);
/* A copy of such a list, with room for more. The caller frees the ids. */
struct tokens field_tokens(json_object *request, const char *key, const struct model *model, int room);

/* "temperature", "top_k", "top_p" and "seed". */
struct sampling field_sampling(json_object *request);

#endif
