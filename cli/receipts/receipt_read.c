#include "cli/receipts/receipt.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The largest receipt counts 1.7 million values. */
enum { MOST_VALUES = 1 << 21, MOST_NESTING = 2048 };

static const char *reading;

bool receipt_is_numerics1_family(const char *name) {
    return is_one_of(name, "hopper ampere turing");
}

bool receipt_is_family(const char *name) {
    return strcmp(name, "any") == 0 || receipt_is_numerics1_family(name);
}

/* The cause may quote the file, which must not get to steer a terminal. */
__attribute__((format(printf, 1, 2))) _Noreturn static void refuse(const char *format, ...) {
    char cause[512];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(args);
    for (char *c = cause; *c; c++) {
        *c = isprint((unsigned char)*c) ? *c : '?';
    }
    fail("%s: %s", reading, cause);
}

static char *syntax_problem(const char *text, const char *place, const char *cause) {
    int line = 1;
    for (const char *c = text; c < place; c++) {
        line += *c == '\n';
    }
    return text_of("it is %s (line %d: %s)", *place ? "not valid JSON" : "truncated, or not JSON", line, cause);
}

/* Returns NULL, or why the text is not one JSON value within the limits. The caller frees that and the value. */
static char *try_parse(const char *text, json_object **value) {
    const struct json_census census = json_census_of(text);
    if (!text[strspn(text, " \t\r\n")]) {
        return text_of("it is empty");
    }
    if (census.foreign) {
        return syntax_problem(text, census.foreign, json_foreign_cause(census.foreign));
    }
    if (census.values > MOST_VALUES) {
        return text_of("it holds too many values: the limit is %d", MOST_VALUES);
    }
    const char *end = text;
    const enum json_tokener_error error = json_read(&end, MOST_NESTING, value);
    if (error == json_tokener_error_depth) {
        return text_of("it is nested too deeply: the limit is %d", MOST_NESTING);
    }
    if (error != json_tokener_success || *end) {
        return syntax_problem(text, end, error ? json_tokener_error_desc(error) : "expected the end of the file");
    }
    /* Either could make another program read other values than this one checks. */
    if (census.has_nul || census.members != json_member_count(*value)) {
        return text_of(census.has_nul ? "a string in it holds \\u0000" : "it has a duplicate object key");
    }
    return is_utf8(text) ? NULL : text_of("it is not UTF-8 text");
}

static json_object *parse(const char *text) {
    json_object *value = NULL;
    const char *problem = try_parse(text, &value);
    if (problem) {
        refuse("%s", problem);
    }
    return value;
}

/* An unknown key is refused, since it could be a setting that changes the bits. */
static void allow_keys(json_object *object, const char *name, const char *keys) {
    if (!json_object_is_type(object, json_type_object)) {
        refuse("%s must be an object", name);
    }
    json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        if (!is_one_of(entry.key, keys)) {
            refuse("%s has the unknown key \"%.40s\"; your own go under \"notes\"", name, entry.key);
        }
    }
}

static json_object *member(const json_object *object, const char *name, const char *key) {
    json_object *value = NULL;
    if (!json_object_object_get_ex(object, key, &value)) {
        refuse("%s has no \"%s\"", name, key);
    }
    return value;
}

/* A value that is no number gives NaN, which is in no range. */
static double number_in(const json_object *value) {
    const bool is_number = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return is_number ? json_object_get_double(value) : NAN;
}

static const char *string_in(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

static int64_t whole_number(const json_object *value, const char *name, int64_t least, int64_t most) {
    const double number = number_in(value);
    if (!(number >= (double)least && number <= (double)most) || number != (double)(int64_t)number) {
        refuse("%s must be a whole number from %lld to %lld", name, (long long)least, (long long)most);
    }
    return (int64_t)number;
}

static double fraction(const json_object *value, const char *name, double most) {
    if (!sampler_takes(number_in(value), most)) {
        refuse("%s must be a number from %g to %g, of at most %d digits", name, LEAST_FRACTION, most, FRACTION_DIGITS);
    }
    return number_in(value);
}

static const char *word(json_object *value, const char *name, bool (*is_known)(const char *)) {
    const char *text = string_in(value);
    if (!text) {
        refuse("%s must be a string", name);
    }
    if (!is_known(text)) {
        refuse("%s is \"%.40s\", which this lockstep does not know", name, text);
    }
    return text;
}

static int list_length(const json_object *list, const char *name, size_t least, size_t most) {
    if (!json_object_is_type(list, json_type_array) || json_object_array_length(list) < least ||
        json_object_array_length(list) > most) {
        refuse("%s must be a list of %zu to %zu items", name, least, most);
    }
    return (int)json_object_array_length(list);
}

static struct digest read_digest(const json_object *object, const char *owner, const char *key) {
    const char *text = string_in(member(object, owner, key));
    struct digest digest = {0};
    if (!text || strspn(text, "0123456789abcdefABCDEF") != SHA256_DIGITS || text[SHA256_DIGITS]) {
        refuse("%s: \"%s\" must be %d hexadecimal digits", owner, key, SHA256_DIGITS);
    }
    for (int i = 0; i < SHA256_DIGITS; i++) {
        digest.text[i] = (char)tolower(text[i]);
    }
    return digest;
}

static struct fingerprints read_files(const json_object *list, const char *name, size_t least, size_t most) {
    struct fingerprints files = {.count = list_length(list, name, least, most)};
    files.list = allocate((size_t)files.count, sizeof *files.list);
    for (int i = 0; i < files.count; i++) {
        json_object *file = json_object_array_get_idx(list, i);
        allow_keys(file, name, "bytes sha256");
        files.list[i].bytes = whole_number(member(file, name, "bytes"), "\"bytes\"", 1, INT64_C(1) << 52);
        files.list[i].sha256 = read_digest(file, name, "sha256");
    }
    return files;
}

static struct tokens read_prompt(const json_object *list) {
    struct tokens prompt = {.count = list_length(list, "the prompt", 1, RECEIPT_MOST_CONTEXT)};
    prompt.ids = allocate((size_t)prompt.count, sizeof *prompt.ids);
    for (int i = 0; i < prompt.count; i++) {
        char name[32];
        snprintf(name, sizeof name, "prompt token %d", i + 1);
        prompt.ids[i] = (int32_t)whole_number(json_object_array_get_idx(list, i), name, 0, INT32_MAX);
    }
    return prompt;
}

static void read_steps(const json_object *list, struct receipt *receipt) {
    receipt->step_count = list_length(list, "\"steps\"", 1, MAX_STEPS);
    receipt->steps = allocate((size_t)receipt->step_count, sizeof *receipt->steps);
    for (int i = 0; i < receipt->step_count; i++) {
        char name[32];
        snprintf(name, sizeof name, "generated token %d", i + 1);
        json_object *step = json_object_array_get_idx(list, i);
        allow_keys(step, name, "token logits_sha256");
        receipt->steps[i].token = (int32_t)whole_number(member(step, name, "token"), name, 0, INT32_MAX);
        receipt->steps[i].logits = read_digest(step, name, "logits_sha256");
    }
}

/* The prompt and the steps must have been read. */
static void read_settings(json_object *object, int version, struct receipt *receipt) {
    static const char name[] = "\"settings\"";
    allow_keys(object, name,
               version == 1 ? "cache_type_k cache_type_v flash_attn context"
                            : "cache_type_k cache_type_v flash_attn context tokens");
    const json_object *flash = member(object, name, "flash_attn");
    if (!json_object_is_type(flash, json_type_boolean)) {
        refuse("\"flash_attn\" must be true or false");
    }
    receipt->cache_type_k = word(member(object, name, "cache_type_k"), "\"cache_type_k\"", model_is_cache_type);
    receipt->cache_type_v = word(member(object, name, "cache_type_v"), "\"cache_type_v\"", model_is_cache_type);
    receipt->flash_attention = json_object_get_boolean(flash);
    receipt->context = (int)whole_number(member(object, name, "context"), "\"context\"", 2, RECEIPT_MOST_CONTEXT);
    const int room = receipt->context - receipt->prompt.count;
    if (receipt->step_count > room) {
        refuse("its %d tokens do not fit its context of %d", receipt->prompt.count + receipt->step_count,
               receipt->context);
    }
    /* A limit that fills the context is written as version 1, so that a receipt has one digest. */
    receipt->most_steps =
        version == 1 ? room
                     : (int)whole_number(member(object, name, "tokens"), "\"tokens\"", receipt->step_count, room - 1);
}

static bool is_method(const char *name) {
    return is_one_of(name, "greedy seeded");
}

static struct sampling read_sampling(json_object *object) {
    static const char name[] = "\"sampling\"";
    if (strcmp(word(member(object, name, "method"), "the sampling method", is_method), "greedy") == 0) {
        allow_keys(object, name, "method");
        return (struct sampling){0};
    }
    allow_keys(object, name, "method seed temperature top_k top_p");
    return (struct sampling){.seed = (uint32_t)whole_number(member(object, name, "seed"), "\"seed\"", 0, UINT32_MAX),
                             .temperature =
                                 fraction(member(object, name, "temperature"), "\"temperature\"", MOST_TEMPERATURE),
                             .top_k = (int)whole_number(member(object, name, "top_k"), "\"top_k\"", 0, INT32_MAX),
                             .top_p = fraction(member(object, name, "top_p"), "\"top_p\"", 1)};
}

static bool has_format(const json_object *root) {
    const char *format = string_in(json_object_object_get(root, "format"));
    return format && strcmp(format, RECEIPT_FORMAT) == 0;
}

bool receipt_is_in(const char *text) {
    json_object *root = NULL;
    char *problem = try_parse(text, &root);
    const bool found = !problem && has_format(root);
    json_object_put(root);
    free(problem);
    return found;
}

/* The version is read first, because any other key may change its meaning in a later one. */
static int read_version(const json_object *root) {
    if (!has_format(root)) {
        refuse("it is not a receipt: it has no \"format\": \"" RECEIPT_FORMAT "\"");
    }
    const int version = (int)whole_number(member(root, "it", "version"), "\"version\"", 1, INT32_MAX);
    if (version > RECEIPT_VERSION) {
        refuse("it is a receipt of version %d, and lockstep " LS_VERSION
               " reads up to version %d; use a newer lockstep",
               version, RECEIPT_VERSION);
    }
    return version;
}

struct receipt receipt_parse(const char *path, const char *text) {
    reading = strcmp(path, "-") == 0 ? "standard input" : path;
    json_object *root = parse(text);
    const int version = read_version(root);
    allow_keys(root, "it",
               "format version numerics_version family model adapters settings sampling prompt steps digest notes");
    struct receipt receipt = {.source = root, .notes = json_object_get(json_object_object_get(root, "notes"))};
    receipt.numerics_version =
        (int)whole_number(member(root, "it", "numerics_version"), "\"numerics_version\"", 1, INT32_MAX);
    receipt.family = word(member(root, "it", "family"), "\"family\"", receipt_is_family);
    if ((receipt.numerics_version == 1) != receipt_is_numerics1_family(receipt.family)) {
        refuse("numerics version %d has no family \"%s\"", receipt.numerics_version, receipt.family);
    }
    receipt.model = read_files(member(root, "it", "model"), "\"model\"", 1, MAX_MODEL_PARTS);
    receipt.adapters = read_files(member(root, "it", "adapters"), "\"adapters\"", 0, 1);
    receipt.sampling = read_sampling(member(root, "it", "sampling"));
    receipt.prompt = read_prompt(member(root, "it", "prompt"));
    read_steps(member(root, "it", "steps"), &receipt);
    read_settings(member(root, "it", "settings"), version, &receipt);
    receipt.digest = read_digest(root, "the receipt", "digest");
    return receipt;
}

struct tokens receipt_parse_prompt(const char *text) {
    reading = "the prompt's token ids, as in [1, 2, 3]";
    char *bracketed = text_of(text[strspn(text, " \t\r\n")] == '[' ? "%s" : "[%s] ", text);
    json_object *list = parse(bracketed);
    const struct tokens prompt = read_prompt(list);
    json_object_put(list);
    free(bracketed);
    return prompt;
}

void receipt_free(struct receipt *receipt) {
    free(receipt->model.list);
    free(receipt->adapters.list);
    free(receipt->prompt.ids);
    free(receipt->steps);
    json_object_put(receipt->notes);
    json_object_put(receipt->source);
}
