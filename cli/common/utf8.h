/* Checks, repairs and prints text that should be UTF-8. */
#ifndef LS_CLI_UTF8_H
#define LS_CLI_UTF8_H

#include <stdbool.h>
#include <stddef.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Whether the text starts with UTF-16's byte order mark. */
bool is_utf16(const char *text);
bool is_utf8(const char *text);
/* A copy, which the caller frees, with U+FFFD in place of each byte that is not UTF-8. */
char *utf8_repaired(const char *text);

/* Prints the bytes as a JSON string, with no control character and nothing that is not UTF-8. A NUL must follow
 * them. */
void print_quoted(const char *text, size_t size);

#endif
