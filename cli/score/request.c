#include "cli/score/request.h"

#include "cli/common/lines.h"
#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_VALUES = 1 << 22, MOST_NESTING = 64 };

static const char known_keys[] =
    "text messages context choices adapter scale temperature top_logprobs entropy add_special parse_special";

/* Every function that takes one returns false once it has set `problem`. */
struct reader {
    const char *line;
    const char *at;
    char repeated[16]; /* a known key that came twice */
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

static bool read_tokens(struct reader *reader, struct request *request) {
    if (request->tokens) {
        return refuse(reader, text_of("\"tokens\" is given twice"));
    }
    if (*reader->at != '[') {
        return refuse(reader, text_of("expected a list of token ids at column %td", reader->at - reader->line + 1));
    }
    return read_value(reader, &request->tokens);
}

static bool read_other(struct reader *reader, const char *key, struct request *request) {
    const char *text = reader->at;
    json_object *value = NULL;
    if (!read_value(reader, &value)) {
        return false;
    }
    if (strcmp(key, "id") == 0) {
        int length = (int)(reader->at - text);
        while (strchr(" \t\r", text[length - 1])) {
            length--;
        }
        free(request->id);
        request->id = text_of("%.*s", length, text);
    }
    if (!is_one_of(key, known_keys)) {
        json_object_put(value);
        return true;
    }
    if (json_object_object_get_ex(request->keys, key, NULL)) {
        snprintf(reader->repeated, sizeof reader->repeated, "%s", key);
    }
    json_set(request->keys, key, value);
    return true;
}

/* json-c gets the members one by one, because the id is copied as it was written, and json-c keeps no spelling. */
static bool read_member(struct reader *reader, struct request *request) {
    const char *name = reader->at;
    if (*name != '"') {
        return refuse_syntax(reader, "expected a name in double quotes");
    }
    json_object *parsed = NULL;
    const bool has_name =
        read_value(reader, &parsed) && (take_mark(reader, ":") || refuse_syntax(reader, "expected ':'"));
    json_object_put(parsed);
    char *key = text_of("%.*s", (int)strcspn(name + 1, "\""), name + 1);
    const bool has_value =
        has_name && (strcmp(key, "tokens") == 0 ? read_tokens(reader, request) : read_other(reader, key, request));
    free(key);
    return has_value;
}

static bool read_object(struct reader *reader, struct request *request) {
    request->keys = json_made(json_object_new_object());
    for (bool more = *reader->at != '}'; more; more = take_mark(reader, ",")) {
        if (!read_member(reader, request)) {
            return false;
        }
    }
    if (!take_mark(reader, "}")) {
        return refuse_syntax(reader, "expected ',' or '}'");
    }
    return request->tokens || !*reader->repeated || refuse(reader, text_of("\"%s\" is given twice", reader->repeated));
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

char *request_parse(const char *line, size_t length, struct request *request) {
    struct reader reader = {.line = line, .at = line};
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
    json_object_put(request->tokens);
    json_object_put(request->keys);
    free(request->id);
    *request = (struct request){0};
}
