#include "cli/common/json.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <ctype.h>
#include <errno.h>
#include <json-c/json_visit.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPACES " \t\r\n"

static void require_memory(bool had_enough) {
    if (!had_enough) {
        fail("out of host memory");
    }
}

/* Whether JSON, or Python's json module, spells a number or a constant like this. */
static bool is_literal(const char *text, size_t length) {
    static const char pattern[] = "^(true|false|null|NaN|-?Infinity|-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+-]?[0-9]+)?)$";
    static regex_t literal;
    static bool is_compiled;
    if (*text != '0' && strspn(text, "0123456789") == length) {
        return true; /* a line may hold millions of these */
    }
    is_compiled = is_compiled || regcomp(&literal, pattern, REG_EXTENDED | REG_NOSUB) == 0;
    char *word = strndup(text, length);
    require_memory(is_compiled && word);
    const bool matches = regexec(&literal, word, 0, NULL, 0) == 0;
    free(word);
    return matches;
}

/* Takes a character outside a string, and returns the last character of the word that starts there. */
static const char *count_outside_string(const char *c, struct json_census *census) {
    const size_t length = strcspn(c, "\"{}[],:" SPACES);
    const bool may_be_cut = !c[length] && (*c == '-' || isalnum((unsigned char)*c)); /* json-c reports a truncation */
    if (length > 0 && !may_be_cut && !is_literal(c, length)) {
        census->foreign = c;
    } else if (*c == ',') {
        const char *next = c + 1 + strspn(c + 1, SPACES);
        census->foreign = *next == ']' || *next == '}' ? next : NULL;
    }
    census->values += *c == '{' ? JSON_OBJECT_WEIGHT : *c == '[' || *c == ',';
    census->members += *c == ':';
    return length > 0 ? c + length - 1 : c;
}

struct json_census json_census_of(const char *text) {
    struct json_census census = {.values = 1};
    bool in_string = false;
    for (const char *c = text; *c && !census.foreign; c++) {
        if (*c == '"') {
            in_string = !in_string;
        } else if (!in_string) {
            c = count_outside_string(c, &census);
        } else if (*c == '\\' && c[1]) {
            census.has_nul = census.has_nul || starts_with(c, "\\u0000");
            c++;
        } else if ((unsigned char)*c < ' ') {
            census.foreign = c;
        }
    }
    return census;
}

const char *json_foreign_cause(const char *foreign) {
    if (*foreign == '\'') {
        return "expected double quotes";
    }
    if (*foreign == ']' || *foreign == '}') {
        return "expected a value after the comma";
    }
    return *foreign == '-' || isdigit((unsigned char)*foreign) ? "malformed number" : "unexpected character";
}

/* The strict mode cannot replace the census. In json-c 0.16 it takes 1., 00 and -01, and in 0.18 it refuses big
 * integers and every string that is not ASCII. */
enum json_tokener_error json_read(const char **text, int most_depth, json_object **value) {
    json_tokener *tokener = json_tokener_new_ex(most_depth + 1);
    require_memory(tokener);
    errno = 0;
    *value = json_tokener_parse_ex(tokener, *text, -1);
    require_memory(*value || errno != ENOMEM);
    const enum json_tokener_error error = json_tokener_get_error(tokener);
    *text += strnlen(*text, json_tokener_get_parse_end(tokener));
    json_tokener_free(tokener);
    return error;
}

static int count_member(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                        void *count) {
    (void)value, (void)parent, (void)index;
    *(size_t *)count += key && flags != JSON_C_VISIT_SECOND;
    return JSON_C_VISIT_RETURN_CONTINUE;
}

size_t json_member_count(json_object *value) {
    size_t count = 0;
    json_c_visit(value, 0, count_member, &count);
    return count;
}

json_object *json_made(json_object *value) {
    require_memory(value);
    return value;
}

json_object *json_text(const char *text) {
    char *repaired = utf8_repaired(text);
    json_object *string = json_made(json_object_new_string(repaired));
    free(repaired);
    return string;
}

json_object *json_whole(int64_t number) {
    return json_made(json_object_new_int64(number));
}

json_object *json_flag(bool flag) {
    return json_made(json_object_new_boolean(flag));
}

json_object *json_fraction(double number, int digits) {
    char text[32];
    snprintf(text, sizeof text, "%.*g", digits, number);
    return json_made(json_object_new_double_s(number, text));
}

void json_set(json_object *object, const char *key, json_object *value) {
    require_memory(json_object_object_add(object, key, value) == 0);
}

void json_append(json_object *list, json_object *value) {
    require_memory(json_object_array_add(list, value) == 0);
}

static const char *spelled(json_object *value, int flags) {
    const char *text = json_object_to_json_string_ext(value, flags | JSON_C_TO_STRING_NOSLASHESCAPE);
    require_memory(text);
    return text;
}

/* json-c writes keys in the order of their adding, so the least of those not yet moved goes to the end each time. */
static int sort_keys(json_object *value, int flags, json_object *parent, const char *key, size_t *index, void *data) {
    (void)parent, (void)key, (void)index, (void)data;
    const bool is_due = flags == JSON_C_VISIT_SECOND && json_object_is_type(value, json_type_object);
    for (int left = is_due ? json_object_object_length(value) : 0; left > 0; left--) {
        struct json_object_iterator entry = json_object_iter_begin(value);
        const char *least = json_object_iter_peek_name(&entry);
        for (int i = 1; i < left; i++) {
            json_object_iter_next(&entry);
            const char *name = json_object_iter_peek_name(&entry);
            least = strcmp(name, least) < 0 ? name : least;
        }
        char *name = text_of("%s", least);
        json_object *member = json_object_get(json_object_object_get(value, name));
        json_object_object_del(value, name);
        json_set(value, name, member);
        free(name);
    }
    return JSON_C_VISIT_RETURN_CONTINUE;
}

char *json_canonical(json_object *value) {
    json_c_visit(value, 0, sort_keys, NULL);
    return text_of("%s", spelled(value, JSON_C_TO_STRING_PLAIN));
}

static void write_value(FILE *out, json_object *value) {
    if (!json_object_is_type(value, json_type_array) ||
        !json_object_is_type(json_object_array_get_idx(value, 0), json_type_object)) {
        fputs(spelled(value, JSON_C_TO_STRING_SPACED), out);
        return;
    }
    for (size_t i = 0; i < json_object_array_length(value); i++) {
        fputs(i ? ",\n    " : "[\n    ", out);
        fputs(spelled(json_object_array_get_idx(value, i), JSON_C_TO_STRING_SPACED), out);
    }
    fputs("\n  ]", out);
}

char *json_by_lines(json_object *object) {
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    require_memory(out);
    char before = '{';
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        fprintf(out, "%c\n  \"%s\": ", before, member.key);
        write_value(out, member.val);
        before = ',';
    }
    require_memory(fputs("\n}\n", out) >= 0 && !ferror(out) && fclose(out) == 0);
    return text;
}
