#include "cli/score/task.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/host/tokenizer.h"
#include "cli/logits/sampler.h"
#include "compat/llama/abi.h"
#include "env/log.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_QUOTED = 24, MOST_TOP = 1024, MOST_CHOICES = 4096, MOST_SCALE = 1000, MOST_NUMBERS = 1 << 26 };

/* Every function that takes one returns false once it has set `problem`. */
struct reader {
    const struct model *model;
    json_object *keys;
    struct tokenizing how;
    char *problem;
};

struct ids {
    int32_t *of;
    int count;
};

static bool refuse(struct reader *reader, char *problem) {
    reader->problem = problem;
    return false;
}

/* Says which part of the line has the problem. It frees the name. */
static bool blame(struct reader *reader, char *name) {
    char *problem = text_of("%s: %s", name, reader->problem);
    free(name);
    free(reader->problem);
    return refuse(reader, problem);
}

/* NULL if the key is absent or null. */
static json_object *member(const struct reader *reader, const char *key) {
    return json_object_object_get(reader->keys, key);
}

static bool is_string(json_object *value) {
    return json_object_is_type(value, json_type_string);
}

static bool read_flag(struct reader *reader, const char *key, bool *flag) {
    json_object *value = member(reader, key);
    *flag = value ? json_object_get_boolean(value) : *flag;
    return !value || json_object_is_type(value, json_type_boolean) ||
           refuse(reader, text_of("\"%s\" must be true or false", key));
}

static bool read_number(struct reader *reader, const char *key, double least, double most, double *number) {
    json_object *value = member(reader, key);
    *number = value ? json_object_get_double(value) : *number;
    const bool is_number = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return !value || (is_number && *number >= least && *number <= most) ||
           refuse(reader, text_of("\"%s\" must be a number from %g to %g", key, least, most));
}

static bool read_adapter(struct reader *reader, struct task *task) {
    json_object *path = NULL;
    if (json_object_object_get_ex(reader->keys, "adapter", &path)) {
        task->adapter = json_object_get_string(path);
    }
    if (path && (!is_string(path) || strlen(task->adapter) != (size_t)json_object_get_string_len(path))) {
        return refuse(reader, text_of("\"adapter\" must be a file's path, or null for none"));
    }
    double scale = 1;
    if (!read_number(reader, "scale", -MOST_SCALE, MOST_SCALE, &scale)) {
        return false;
    }
    task->scale = (float)scale;
    return task->adapter || scale == 1 || refuse(reader, text_of("\"scale\" has no effect without an adapter"));
}

static bool read_settings(struct reader *reader, struct task *task) {
    double top = 0;
    if (!read_adapter(reader, task) || !read_number(reader, "top_logprobs", 0, MOST_TOP, &top) ||
        !read_number(reader, "temperature", LEAST_FRACTION, MOST_TEMPERATURE, &task->scoring.temperature) ||
        !read_flag(reader, "entropy", &task->scoring.wants_entropy) ||
        !read_flag(reader, "add_special", &reader->how.add_special) ||
        !read_flag(reader, "parse_special", &reader->how.parse_special)) {
        return false;
    }
    task->scoring.top_count = (int)top;
    return task->scoring.top_count == top || refuse(reader, text_of("\"top_logprobs\" must be a whole number"));
}

static void append(struct ids *ids, const int32_t *more, int count) {
    int32_t *all = allocate((size_t)ids->count + (size_t)count, sizeof *all);
    for (int i = 0; i < ids->count + count; i++) {
        all[i] = i < ids->count ? ids->of[i] : more[i - ids->count];
    }
    free(ids->of);
    *ids = (struct ids){all, ids->count + count};
}

static bool read_list(struct reader *reader, json_object *list, struct ids *ids) {
    if (!json_object_is_type(list, json_type_array)) {
        return refuse(reader, text_of("expected a string or a list of token ids"));
    }
    const int count = (int)json_object_array_length(list);
    for (ids->of = allocate((size_t)count, sizeof *ids->of); ids->count < count; ids->count++) {
        json_object *item = json_object_array_get_idx(list, (size_t)ids->count);
        const int64_t token = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
        if (token < 0 || token >= reader->model->vocabulary) {
            const bool is_clamped = token == INT64_MAX || token == INT64_MIN;
            const char *text =
                is_clamped ? "out of range" : json_object_to_json_string_ext(item, JSON_C_TO_STRING_PLAIN);
            return refuse(reader, text_of("item %d is %.*s%s, but this model's token ids are the whole numbers 0 to %d",
                                          ids->count + 1, MOST_QUOTED, text, strlen(text) > MOST_QUOTED ? "..." : "",
                                          reader->model->vocabulary - 1));
        }
        ids->of[ids->count] = (int32_t)token;
    }
    return true;
}

/* Takes the first `length` bytes of two strings joined. The second may be NULL. */
static bool read_strings(struct reader *reader, json_object *head, json_object *tail, size_t length, bool add_special,
                         struct ids *ids) {
    const size_t head_length = tail ? (size_t)json_object_get_string_len(head) : length;
    char *text = allocate(length + 1, 1);
    memcpy(text, json_object_get_string(head), head_length);
    memcpy(text + head_length, tail ? json_object_get_string(tail) : "", length - head_length);
    for (size_t at = 0; at < length && !reader->problem; at += strlen(text + at) + 1) {
        reader->problem = is_utf8(text + at) ? NULL : text_of("the text is not UTF-8; save the file as UTF-8");
    }
    struct tokenizing how = reader->how;
    how.add_special = add_special;
    if (!reader->problem) {
        reader->problem = tokenize(reader->model, text, length, how, &ids->of, &ids->count);
    }
    free(text);
    return !reader->problem;
}

static bool read_ids(struct reader *reader, json_object *value, bool add_special, struct ids *ids) {
    return is_string(value)
               ? read_strings(reader, value, NULL, (size_t)json_object_get_string_len(value), add_special, ids)
               : read_list(reader, value, ids);
}

/* The length without the white space at the end, which is what Python's str.rstrip takes for it. */
static size_t trimmed_length(json_object *string) {
    static const char *const wide[] = {"\xc2\x85", "\u00a0", "\u1680", "\u2000", "\u2001", "\u2002", "\u2003",
                                       "\u2004",   "\u2005", "\u2006", "\u2007", "\u2008", "\u2009", "\u200a",
                                       "\u2028",   "\u2029", "\u202f", "\u205f", "\u3000"};
    const char *text = json_object_get_string(string);
    size_t length = (size_t)json_object_get_string_len(string);
    for (size_t cut = 1; cut && length > 0; length -= cut) {
        cut = text[length - 1] && strchr(" \t\n\v\f\r\x1c\x1d\x1e\x1f", text[length - 1]);
        for (int i = 0; i < COUNT(wide) && !cut; i++) {
            const size_t size = strlen(wide[i]);
            cut = size <= length && starts_with(text + length - size, wide[i]) ? size : 0;
        }
    }
    return length;
}

/* A context gets BOS as a prompt does, but no EOS, since a choice follows. An empty one is BOS, or else EOS, as in
 * lm-evaluation-harness: a model gives no probability to a token that has none before it. */
static bool open_context(struct reader *reader, bool is_text, const struct ids *body, struct ids *ids) {
    void *vocabulary = tokenizer_of(reader->model);
    int32_t token = vocabulary ? ls_llama.llama_vocab_bos(vocabulary) : -1;
    if (body->count == 0 || (is_text && reader->how.add_special && ls_llama.llama_vocab_get_add_bos(vocabulary))) {
        token = token < 0 && vocabulary ? ls_llama.llama_vocab_eos(vocabulary) : token;
        if (token < 0) {
            return refuse(reader, text_of("the context is empty, and the model has no BOS or EOS to stand for it"));
        }
        append(ids, &token, 1);
    }
    append(ids, body->of, body->count);
    return true;
}

static bool add_passage(struct reader *reader, struct task *task, struct ids *ids, int first) {
    const int context = reader->how.most_tokens;
    struct passage *passage = &task->passages[task->count++];
    *passage = (struct passage){.task = task, .tokens = ids->of, .count = ids->count, .first = first};
    *ids = (struct ids){0};
    return passage->count <= context ||
           refuse(reader,
                  text_of("it has %d tokens and the context holds %d; raise --context", passage->count, context));
}

/* The rule is lm-evaluation-harness's. The context's last spaces count as the choice's, whose tokens are those of
 * the whole text less as many as the context has. `body` has the context's tokens without those spaces. */
static bool read_joined_choice(struct reader *reader, json_object *choice, const struct ids *body, struct ids *ids) {
    json_object *context = member(reader, "context");
    const size_t length = (size_t)json_object_get_string_len(context) + (size_t)json_object_get_string_len(choice);
    if (!read_strings(reader, context, choice, length, false, ids)) {
        return false;
    }
    if (ids->count <= body->count && json_object_get_string_len(choice) > 0) {
        return refuse(reader, text_of("it has no token of its own, since it merges with the end of the context; "
                                      "start it with a space, or give token ids"));
    }
    const int skipped = body->count < ids->count ? body->count : ids->count;
    ids->count -= skipped;
    memmove(ids->of, ids->of + skipped, (size_t)ids->count * sizeof *ids->of);
    return true;
}

/* `bodies` keeps the context's tokens, whole and trimmed, once a choice has needed them. */
static bool read_choice(struct reader *reader, json_object *choice, struct ids bodies[2], struct task *task) {
    json_object *context = member(reader, "context");
    const bool joins = is_string(context) && is_string(choice);
    struct ids *body = &bodies[joins];
    if (!body->of && !(joins ? read_strings(reader, context, NULL, trimmed_length(context), false, body)
                             : read_ids(reader, context, false, body))) {
        return blame(reader, text_of("\"context\""));
    }
    struct ids own = {0};
    struct ids all = {0};
    if ((joins ? read_joined_choice(reader, choice, body, &own) : read_ids(reader, choice, false, &own)) &&
        open_context(reader, is_string(context), body, &all)) {
        const int first = all.count;
        append(&all, own.of, own.count);
        add_passage(reader, task, &all, first);
    }
    free(own.of);
    return !reader->problem;
}

static void read_choices(struct reader *reader, struct task *task) {
    json_object *choices = member(reader, "choices");
    const size_t count = json_object_is_type(choices, json_type_array) ? json_object_array_length(choices) : 0;
    if (count == 0 || count > MOST_CHOICES) {
        refuse(reader, text_of("\"choices\" must be a list of 1 to %d strings or lists of token ids", MOST_CHOICES));
        return;
    }
    struct ids bodies[2] = {{0}};
    int64_t numbers = 0;
    task->passages = allocate(count, sizeof *task->passages);
    for (size_t i = 0; i < count && !reader->problem; i++) {
        if (!read_choice(reader, json_object_array_get_idx(choices, i), bodies, task)) {
            if (!starts_with(reader->problem, "\"context\"")) {
                blame(reader, text_of("choice %zu", i + 1));
            }
            break;
        }
        const struct passage *passage = &task->passages[i];
        numbers += passage->count + (int64_t)(passage->count - passage->first) * task->scoring.top_count;
        if (numbers > MOST_NUMBERS) {
            refuse(reader, text_of("its choices, each with the context, come to more than %d tokens and top tokens; "
                                   "spread them over several lines",
                                   MOST_NUMBERS));
        }
    }
    free(bodies[0].of);
    free(bodies[1].of);
}

static void read_text(struct reader *reader, json_object *text, struct task *task) {
    struct ids ids = {0};
    task->passages = allocate(1, sizeof *task->passages);
    if (read_ids(reader, text, reader->how.add_special, &ids)) {
        add_passage(reader, task, &ids, 1);
    } else if (task->kind == TASK_TEXT) {
        blame(reader, text_of("\"text\""));
    }
    free(ids.of);
}

static bool read_kind(struct reader *reader, struct task *task) {
    const bool has_text = member(reader, "text"), has_context = member(reader, "context");
    const bool has_choices = member(reader, "choices");
    task->kind = has_text ? TASK_TEXT : TASK_CHOICES;
    if (has_text) {
        return (!has_context && !has_choices) ||
               refuse(reader, text_of("give either \"text\", or \"context\" with \"choices\""));
    }
    if (!has_context && member(reader, "messages")) {
        return refuse(reader, text_of("\"messages\" needs a Jinja engine, which only the lockstep command that pip "
                                      "installs has; run \"pip install .\" in the checkout, or give \"text\""));
    }
    if (!has_context && !has_choices) {
        return refuse(reader, text_of("the object has no \"tokens\", \"text\" or \"choices\""));
    }
    return has_context || refuse(reader, text_of("\"choices\" needs a \"context\", which may be empty"));
}

/* Logs of rollouts have such keys as notes, so they are no error. */
static void warn_of_ignored_settings(const struct reader *reader, long line) {
    static const char *const settings[] = {"adapter", "scale", "temperature", "top_logprobs", "entropy"};
    static bool has_warned;
    for (int i = 0; i < COUNT(settings) && !has_warned; i++) {
        if (member(reader, settings[i])) {
            ls_log(LS_LOG_WARN, "line %ld: \"%s\" is ignored beside \"tokens\"; to apply it, give the ids as \"text\"",
                   line, settings[i]);
            has_warned = true;
        }
    }
}

char *task_read(struct task *task, const struct request *request, const struct model *model, int context) {
    struct reader reader = {.model = model, .keys = request->keys, .how = {true, true, context}};
    task->scoring.temperature = task->scale = 1;
    task->adapter = model->options->lora;
    if (request->tokens) {
        warn_of_ignored_settings(&reader, task->line);
        read_text(&reader, request->tokens, task);
    } else if (read_kind(&reader, task) && read_settings(&reader, task)) {
        if (task->kind == TASK_TEXT) {
            read_text(&reader, member(&reader, "text"), task);
        } else {
            read_choices(&reader, task);
        }
    }
    return reader.problem;
}

void task_free(struct task *task) {
    for (int i = 0; i < task->count; i++) {
        free(task->passages[i].tokens);
        free(task->passages[i].scores);
        free(task->passages[i].top);
    }
    free(task->passages);
    free(task->id);
    free(task);
}
