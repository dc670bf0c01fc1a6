#include "cli/common/utf8.h"

#include "cli/common/util.h"

#include <stdio.h>
#include <string.h>

bool is_utf16(const char *text) {
    return starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff");
}

/* The length of the UTF-8 character at text, or 0 if the bytes are not one. */
static int character_length(const unsigned char *text) {
    const int length = *text < 0x80 ? 1 : *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : *text < 0xf5 ? 4 : 0;
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) {
            return 0;
        }
    }
    const bool is_overlong = (*text == 0xe0 && text[1] < 0xa0) || (*text == 0xf0 && text[1] < 0x90);
    const bool is_surrogate = *text == 0xed && text[1] >= 0xa0;
    const bool is_past_unicode = *text == 0xf4 && text[1] >= 0x90;
    return is_overlong || is_surrogate || is_past_unicode ? 0 : length;
}

bool is_utf8(const char *text) {
    for (int length = 1; *text && length; text += length) {
        length = character_length((const unsigned char *)text);
    }
    return !*text;
}

char *utf8_repaired(const char *text) {
    static const char replacement[] = "\xef\xbf\xbd";
    char *copy = allocate(strlen(text) + 1, strlen(replacement));
    for (char *end = copy; *text;) {
        const int length = character_length((const unsigned char *)text);
        end = length ? mempcpy(end, text, (size_t)length) : stpcpy(end, replacement);
        text += length ? length : 1;
    }
    return copy;
}

void print_quoted(const char *text, size_t size) {
    putchar('"');
    for (const unsigned char *c = (const unsigned char *)text; c < (const unsigned char *)text + size;) {
        const int length = character_length(c);
        const bool is_control = *c < ' ' || *c == 0x7f || (length && *c == 0xc2 && c[1] < 0xa0);
        if (*c == '\n' || *c == '"' || *c == '\\') {
            printf("\\%c", *c == '\n' ? 'n' : *c);
        } else if (length == 0 || is_control) {
            printf("\\u%04x", length ? c[length - 1] : 0xfffd);
        } else {
            fwrite(c, 1, (size_t)length, stdout);
        }
        c += length ? length : 1;
    }
    putchar('"');
}
