#include "cli/served/content.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <stdlib.h>
#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"
#define END_OF_REASONING "</think>"

/* The text that the server makes of the tokens, up to where it would stop. */
struct writing {
    char *bytes;
    size_t size;
    int count;             /* of the tokens taken */
    const char *stop_type; /* NULL if it would go on */
    const char *stopping_word;
};

static bool is_preserved(const struct response *response, int32_t token) {
    bool found = false;
    for (int i = 0; i < response->preserved.count; i++) {
        found |= response->preserved.ids[i] == token;
    }
    return found;
}

static size_t append_token(const struct model *model, struct writing *writing, int32_t token, bool special) {
    size_t size = 0;
    char *piece = text_of_token(model, token, special, &size);
    char *bytes = realloc(writing->bytes, writing->size + size + 1);
    if (!bytes) {
        fail("out of host memory");
    }
    memcpy(bytes + writing->size, piece, size + 1);
    writing->bytes = bytes;
    writing->size += size;
    free(piece);
    return size;
}

static bool ends_within_character(const struct writing *writing) {
    for (size_t back = 1; back <= 3 && back <= writing->size; back++) {
        const unsigned char byte = (unsigned char)writing->bytes[writing->size - back];
        if (byte >= 0xc0 && byte < 0xf8 && back < 2U + (byte >= 0xe0) + (byte >= 0xf0)) {
            return true;
        }
    }
    return false;
}

/* The server looks only as far back as a word that reaches the last token can start, and cuts at the earliest. */
static void cut_at_stop_word(const struct response *response, struct writing *writing, size_t last_size) {
    const size_t size = writing->size;
    for (size_t i = 0; i < json_object_array_length(response->stop_words); i++) {
        json_object *word = json_object_array_get_idx(response->stop_words, i);
        const size_t length = (size_t)json_object_get_string_len(word);
        const size_t from = size > length + last_size ? size - length - last_size : 0;
        const char *place = memmem(writing->bytes + from, size - from, json_object_get_string(word), length);
        if (place && (!writing->stopping_word || place < writing->bytes + writing->size)) {
            writing->size = (size_t)(place - writing->bytes);
            writing->stopping_word = json_object_get_string(word);
            writing->stop_type = "word";
        }
    }
    writing->bytes[writing->size] = '\0';
}

static struct writing write_tokens(const struct model *model, const struct response *response, bool special) {
    struct writing writing = {.bytes = allocate(1, 1)};
    while (writing.count < response->tokens.count && !writing.stop_type) {
        const int32_t token = response->tokens.ids[writing.count++];
        const size_t size = append_token(model, &writing, token, special || is_preserved(response, token));
        if (!ends_within_character(&writing)) {
            cut_at_stop_word(response, &writing, size);
        }
        if (text_ends_with(model, token)) {
            writing.stop_type = "eos";
        } else if (!writing.stop_type && response->most_tokens >= 0 && writing.count >= response->most_tokens) {
            writing.stop_type = "limit";
        }
    }
    return writing;
}

/* The server writes U+FFFD for bytes that are not UTF-8, and one may stand for several. So a run counts as one. */
static char *comparable(const char *text) {
    const size_t mark = strlen(REPLACEMENT);
    char *repaired = utf8_repaired(text);
    char *end = repaired;
    for (const char *c = repaired; *c;) {
        if (starts_with(c, REPLACEMENT REPLACEMENT)) {
            c += mark;
        } else {
            *end++ = *c++;
        }
    }
    *end = '\0';
    return repaired;
}

static bool same_text(struct span a, struct span b) {
    bool same = true;
    size_t i = 0;
    size_t j = 0;
    for (; same && i <= a.size && j <= b.size; i += strlen(a.bytes + i) + 1, j += strlen(b.bytes + j) + 1) {
        char *first = comparable(a.bytes + i);
        char *second = comparable(b.bytes + j);
        same = strcmp(first, second) == 0;
        free(first);
        free(second);
    }
    return same && i > a.size && j > b.size;
}

static void check_writing(const struct model *model, const struct response *response, bool special,
                          struct verdict *verdict) {
    const struct writing writing = write_tokens(model, response, special);
    const char *word = writing.stopping_word ? writing.stopping_word : "";
    const bool may_be_cut = response->most_tokens < 0 || memchr(writing.bytes, '\n', writing.size);
    if (writing.count < response->tokens.count) {
        verdict->token = writing.count + 1;
        verdict_give(verdict, STATUS_DIFFERENT, "generated token %d of %d comes after the answer's end (\"%s\")",
                     verdict->token, response->tokens.count, writing.stop_type);
    } else if (!writing.stop_type && may_be_cut && strcmp(response->stop_type, "limit") == 0) {
        verdict_give(verdict, STATUS_ERROR,
                     "the tokens are the model's, but they stop at a limit that the response does not hold; ask with "
                     "\"n_predict\", and without \"t_max_predict_ms\" and \"n_indent\"");
    } else if (!writing.stop_type) {
        verdict_give(verdict, STATUS_DIFFERENT, "the answer stops after %d tokens, but the model would go on",
                     writing.count);
    } else if (strcmp(writing.stop_type, response->stop_type) != 0 ||
               strcmp(word, response->stopping_word.bytes) != 0) {
        verdict_give(verdict, STATUS_DIFFERENT,
                     "the tokens end with the \"stop_type\" \"%s\" and the \"stopping_word\" \"%.40s\", and the "
                     "response says otherwise",
                     writing.stop_type, word);
    } else if (!same_text((struct span){writing.bytes, writing.size}, response->content)) {
        verdict_give(verdict, STATUS_DIFFERENT, "the tokens are the model's, but \"content\" is not their text");
    }
    free(writing.bytes);
}

static const char *past_spaces(const char *text) {
    return text + strspn(text, " \t\r\n");
}

/* Moves past the part if the text goes on with it. Spaces around it do not count. */
static bool take(const char **text, const char *part) {
    part = past_spaces(part);
    const bool found = starts_with(past_spaces(*text), part);
    *text = found ? past_spaces(past_spaces(*text) + strlen(part)) : *text;
    return found;
}

static bool is_split_at_tags(const struct response *response) {
    const char *rest = response->content.bytes;
    const bool has_nul = strlen(rest) < response->content.size ||
                         strlen(response->shown.bytes) < response->shown.size ||
                         strlen(response->reasoning.bytes) < response->reasoning.size;
    take(&rest, "<think>");
    const bool reasons = take(&rest, response->reasoning.bytes);
    const bool ends = take(&rest, END_OF_REASONING) || !response->reasoning.size || !response->shown.size;
    return !has_nul && reasons && ends && take(&rest, response->shown.bytes) && !*rest;
}

/* A chat's message is what the template's parser makes of the text, and may start in the prompt. */
static void check_choice(const struct response *response, struct verdict *verdict) {
    const bool is_whole = !response->reasoning.size && same_text(response->shown, response->content);
    const char *reason = strcmp(response->stop_type, "limit") == 0 ? "length" : "stop";
    if (strcmp(response->finish_reason, reason) != 0) {
        verdict_give(verdict, STATUS_DIFFERENT, "the tokens end with the \"finish_reason\" \"%s\", not \"%.40s\"",
                     reason, response->finish_reason);
    }
    if (is_whole || (response->is_chat && is_split_at_tags(response))) {
        return;
    }
    char *all = text_of("%s%s", response->prompt_text.bytes, response->content.bytes);
    if (response->is_chat && strstr(all, response->shown.bytes) && strstr(all, response->reasoning.bytes)) {
        verdict_give(verdict, STATUS_ERROR,
                     "the tokens are the model's, but the message holds only parts of their text, and verify cannot "
                     "tell whether they are the right ones; verify the \"__verbose\" object alone, and read its text");
    }
    verdict_give(verdict, STATUS_DIFFERENT, "the tokens are the model's, but the choice does not hold their text");
    free(all);
}

void content_check(const struct model *model, const struct response *response, struct verdict *verdict) {
    struct verdict with_special = {0}; /* a response does not say whether the server has --special */
    check_writing(model, response, true, &with_special);
    if (with_special.status != STATUS_EQUAL) {
        check_writing(model, response, false, verdict);
    }
    verdict_free(&with_special);
    if (response->finish_reason) {
        check_choice(response, verdict);
    }
}

/* A budget that runs out forces a message and the tag that ends the reasoning. */
bool content_may_be_forced(const struct model *model, const struct response *response, int index) {
    struct writing rest = {.bytes = allocate(1, 1)};
    for (int i = index; i < response->tokens.count; i++) {
        append_token(model, &rest, response->tokens.ids[i], true);
    }
    const bool has_other_end = response->reasoning.size && !strstr(response->content.bytes, END_OF_REASONING);
    const bool forced =
        strstr(rest.bytes, END_OF_REASONING) || has_other_end || is_preserved(response, response->tokens.ids[index]);
    free(rest.bytes);
    return forced && response->preserved.count + response->is_chat > 0;
}
