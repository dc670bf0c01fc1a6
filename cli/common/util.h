/* What every part of the command needs: exit statuses, memory, text, progress and hashing. */
#ifndef LS_CLI_UTIL_H
#define LS_CLI_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { STATUS_EQUAL = 0, STATUS_DIFFERENT = 1, STATUS_ERROR = 2 };

/* Prints the error and ends the process with STATUS_ERROR. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory and formatted text, which the caller frees. Neither returns NULL. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

bool starts_with(const char *text, const char *prefix);
/* Whether the text starts with UTF-16's byte order mark. */
bool is_utf16(const char *text);
bool is_utf8(const char *text);
/* A copy, which the caller frees, with U+FFFD in place of each byte that is not UTF-8. */
char *utf8_repaired(const char *text);
/* Whether word is one of the space-separated words. */
bool is_one_of(const char *word, const char *words);

/* Prints bytes that a NUL follows as a JSON string, with no control character and nothing that is not UTF-8. */
void print_quoted(const char *text, size_t size);
/* Fails if anything printed on stdout was lost. */
void flush_output(const char *what);

/* The cores that this process may use, up to the 16 beyond which more threads gain little. */
int core_count(void);

/* On a terminal one line that is rewritten, elsewhere a line every few seconds. */
void progress(const char *stage, int done, int total);
void progress_clear(void);

/* Not cryptographic. A change to any one 8-byte word always changes the result. */
uint64_t hash_word(uint64_t hash, uint64_t word);
uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size);

#endif
