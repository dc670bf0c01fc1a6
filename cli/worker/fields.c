#include "cli/worker/fields.h"

#include "cli/common/util.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const char *spelling(json_object *value) {
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN);
}

static bool is_within(json_object *value, int64_t least, int64_t most) {
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= least &&
           json_object_get_int64(value) <= most;
}

json_object *field_of(json_object *request, const char *key, enum json_type type) {
    json_object *value = json_object_object_get(request, key);
    if (!json_object_is_type(value, type)) {
        fail("%s must be of the type %s, not %.40s", key, json_type_to_name(type), spelling(value));
    }
    return value;
}

bool field_flag(json_object *request, const char *key) {
    return json_object_get_boolean(field_of(request, key, json_type_boolean));
}

int64_t field_whole(json_object *request, const char *key, int64_t least, int64_t most) {
    json_object *value = json_object_object_get(request, key);
    if (!is_within(value, least, most)) {
        fail("%s must be a whole number from %" PRId64 " to %" PRId64 ", not %.40s", key, least, most, spelling(value));
    }
    return json_object_get_int64(value);
}

double field_number(json_object *request, const char *key) {
    json_object *value = json_object_object_get(request, key);
    const bool is_number = json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
    if (!is_number || !isfinite((float)json_object_get_double(value))) {
        fail("%s must be a finite number, not %.40s", key, spelling(value));
    }
    return json_object_get_double(value);
}

const char *field_path(json_object *request, const char *key) {
    if (!json_object_object_get(request, key)) {
        return NULL;
    }
    json_object *value = field_of(request, key, json_type_string);
    if (strlen(json_object_get_string(value)) != (size_t)json_object_get_string_len(value)) {
        fail("the path of the %s holds a zero byte", key);
    }
    return json_object_get_string(value);
}

json_object *field_token_list(json_object *request, const char *key, const struct model *model) {
    json_object *list = field_of(request, key, json_type_array);
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        if (!is_within(item, 0, model->vocabulary - 1)) {
            fail("item %zu of %s is %.40s, but this model's token ids are 0 to %d", i + 1, key, spelling(item),
                 model->vocabulary - 1);
        }
    }
    return list;
}

struct tokens field_tokens(json_object *request, const char *key, const struct model *model, int room) {
    json_object *list = field_token_list(request, key, model);
    struct tokens tokens = {.count = (int)json_object_array_length(list)};
    tokens.ids = allocate((size_t)tokens.count + (size_t)room, sizeof *tokens.ids);
    for (int i = 0; i < tokens.count; i++) {
        tokens.ids[i] = json_object_get_int(json_object_array_get_idx(list, (size_t)i));
    }
    return tokens;
}

struct sampling field_sampling(json_object *request) {
    const struct sampling sampling = {.temperature = field_number(request, "temperature"),
                                      .top_p = field_number(request, "top_p"),
                                      .top_k = (int)field_whole(request, "top_k", 0, INT32_MAX),
                                      .seed = (uint32_t)field_whole(request, "seed", 0, UINT32_MAX)};
    const double temperature = sampling.temperature;
    if (temperature != 0 && (temperature < LEAST_FRACTION || temperature > MOST_TEMPERATURE)) {
        fail("temperature must be 0, or from %g to %g, not %g", LEAST_FRACTION, MOST_TEMPERATURE, temperature);
    }
    if (sampling.top_p < LEAST_FRACTION || sampling.top_p > 1) {
        fail("top_p must be from %g to 1, not %g", LEAST_FRACTION, sampling.top_p);
    }
    return sampling;
}
