/* JSON by json-c, with the limits and the checks for exhausted memory that it leaves to its caller. */
#ifndef LS_CLI_JSON_H
#define LS_CLI_JSON_H

#include <json-c/json.h>
#include <stdbool.h>
#include <stddef.h>

/* A parsed value takes about 100 bytes, and an object, with its hash table, this many times as much. */
enum { JSON_OBJECT_WEIGHT = 8 };

/* What can be known of a text before memory is spent on parsing it. */
struct json_census {
    size_t values;  /* each object counts as JSON_OBJECT_WEIGHT */
    size_t members; /* of all objects. json-c drops a repeated key without a word. */
    bool has_nul;   /* as an escape. json-c ends a key there. */
    /* The first place that is not JSON although json-c might take it, or NULL: single quotes, a comment, a number such
     * as 007, a bracket after a comma. The counts end there. */
    const char *foreign;
};
struct json_census json_census_of(const char *text);
const char *json_foreign_cause(const char *foreign);

/* Parses the value at *text, and moves *text past it and the spaces behind it, or to the error. As Python does, it
 * takes NaN, Infinity and integers of any size. The caller releases the value, which is NULL for null. */
enum json_tokener_error json_read(const char **text, int most_depth, json_object **value);

/* The members of all objects in a value. */
size_t json_member_count(json_object *value);

/* Returns what one of json-c's constructors gave, and fails if that is NULL. */
json_object *json_made(json_object *value);

/* A string in which U+FFFD stands for each byte that is not UTF-8. */
json_object *json_text(const char *text);
json_object *json_whole(int64_t number);
json_object *json_flag(bool flag);
/* The number in at most this many significant digits, with no point if it is whole. */
json_object *json_fraction(double number, int digits);

/* Both hand the value over to its new owner. NULL is null. */
void json_set(json_object *object, const char *key, json_object *value);
void json_append(json_object *list, json_object *value);

/* These give text that the caller frees. The first sorts the value's keys and has no spaces. The second has a line
 * for each key of the object and for each object in its lists, so that two files can be compared with diff. */
char *json_canonical(json_object *value);
char *json_by_lines(json_object *object);

#endif
