#include "cli/score/request.h"

#include "cli/common/json.h"
#include "cli/common/lines.h"
#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_VALUES = 1 << 22, MOST_NESTING = 64, MOST_QUOTED = 24 };

/* Every function that takes one returns false once it has set `problem`. */
struct reader {
    const char *line;
    const char *at;
    int vocabulary;
    char *problem;
};

static bool refuse(struct reader *reader, char *problem) {
    reader->problem = problem;
    return false;
}

static bool refuse_syntax(struct reader *reader, const char *cause) {
    return refuse(reader, *reader->at
                              ? text_of("it is not valid JSON at column %td: %s", reader->at - reader->line + 1, cause)
                              : text_of("the line ends within a value; each list must be on one line"));
}

static bool take_mark(struct reader *reader, const char *mark) {
    reader->at += strspn(reader->at, " \t\r");
    const bool found = starts_with(reader->at, mark);
    reader->at += found ? strlen(mark) : 0;
    reader->at += strspn(reader->at, " \t\r");
    return found;
}

static bool read_value(struct reader *reader, json_object **value) {
    const enum json_tokener_error error = json_read(&reader->at, MOST_NESTING, value);
    if (error == json_tokener_error_depth) {
        return refuse(reader, text_of("values are nested more than %d deep", MOST_NESTING));
    }
    return error == json_tokener_success || refuse_syntax(reader, json_tokener_error_desc(error));
}

static bool skip_value(struct reader *reader) {
    json_object *value = NULL;
    const bool parsed = read_value(reader, &value);
    json_object_put(value);
    return parsed;
}

static bool take_token(struct reader *reader, json_object *item, struct request *request) {
    const int64_t token = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
    if (token >= 0 && token < reader->vocabulary) {
        request->tokens[request->count++] = (int32_t)token;
        return true;
    }
    const bool is_clamped = token == INT64_MAX || token == INT64_MIN;
    const char *text = is_clamped ? "out of range" : json_object_to_json_string_ext(item, JSON_C_TO_STRING_PLAIN);
    return refuse(reader, text_of("item %zu is %.*s%s, but this model's token ids are the whole numbers 0 to %d",
                                  request->count + 1, MOST_QUOTED, text, strlen(text) > MOST_QUOTED ? "..." : "",
                                  reader->vocabulary - 1));
}

static bool read_tokens(struct reader *reader, struct request *request) {
    json_object *list = NULL;
    if (request->tokens) {
        return refuse(reader, text_of("\"tokens\" is given twice"));
    }
    if (*reader->at != '[') {
        return refuse(reader, text_of("expected a list of token ids at column %td", reader->at - reader->line + 1));
    }
    if (!read_value(reader, &list)) {
        return false;
    }
    const size_t count = json_object_array_length(list);
    request->tokens = allocate(count, sizeof(int32_t));
    while (request->count < count && take_token(reader, json_object_array_get_idx(list, request->count), request)) {
    }
    json_object_put(list);
    return !reader->problem;
}

/* json-c gets the members one by one, because the id is copied as it was written, and json-c keeps no spelling. */
static bool read_member(struct reader *reader, struct request *request) {
    const char *name = reader->at;
    if (*name != '"') {
        return refuse_syntax(reader, "expected a name in double quotes");
    }
    if (!skip_value(reader) || !(take_mark(reader, ":") || refuse_syntax(reader, "expected ':'"))) {
        return false;
    }
    const char *value = reader->at;
    if (starts_with(name, "\"tokens\"")) {
        return read_tokens(reader, request);
    }
    if (!skip_value(reader)) {
        return false;
    }
    if (starts_with(name, "\"id\"")) {
        int length = (int)(reader->at - value);
        while (strchr(" \t\r", value[length - 1])) {
            length--;
        }
        free(request->id);
        request->id = text_of("%.*s", length, value);
    }
    return true;
}

static bool read_object(struct reader *reader, struct request *request) {
    for (bool more = *reader->at != '}'; more; more = take_mark(reader, ",")) {
        if (!read_member(reader, request)) {
            return false;
        }
    }
    if (!take_mark(reader, "}")) {
        return refuse_syntax(reader, "expected ',' or '}'");
    }
    return request->tokens || refuse(reader, text_of("the object has no \"tokens\""));
}

static bool check_text(struct reader *reader, size_t length) {
    if (length > LINES_MOST_BYTES) {
        return refuse(reader, text_of("it is too long: the limit is %d MiB a line", LINES_MOST_BYTES >> 20));
    }
    if (is_utf16(reader->line)) {
        return refuse(reader, text_of("the text is UTF-16; save it as UTF-8"));
    }
    if (strlen(reader->line) < length) {
        return refuse(reader, text_of("it is not text: byte %zu is zero", strlen(reader->line) + 1));
    }
    const struct json_census census = json_census_of(reader->at);
    if (census.foreign) {
        reader->at = census.foreign;
        return refuse_syntax(reader, json_foreign_cause(census.foreign));
    }
    return census.values <= MOST_VALUES ||
           refuse(reader, text_of("it holds too many values: the limit is %d a line", MOST_VALUES));
}

char *request_parse(const char *line, size_t length, int vocabulary, struct request *request) {
    struct reader reader = {.line = line, .at = line, .vocabulary = vocabulary};
    *request = (struct request){0};
    take_mark(&reader, BYTE_ORDER_MARK); /* joined files have one on later lines too */
    if (!check_text(&reader, length) || !*reader.at) {
        return reader.problem;
    }
    const bool parsed = take_mark(&reader, "{") ? read_object(&reader, request) : read_tokens(&reader, request);
    if (parsed && *reader.at) {
        refuse_syntax(&reader, "expected the end of the line");
    }
    return reader.problem;
}

void request_free(struct request *request) {
    free(request->tokens);
    free(request->id);
    *request = (struct request){0};
}
