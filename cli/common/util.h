/* What every part of the command needs: exit statuses, errors, memory and text. */
#ifndef LS_CLI_UTIL_H
#define LS_CLI_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { STATUS_EQUAL = 0, STATUS_DIFFERENT = 1, STATUS_ERROR = 2 };

/* Prints the error and ends the process with STATUS_ERROR. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Runs the work, and returns NULL. If it calls fail, the process lives on, and the error is returned for the caller to
 * free. So the work must keep in `data` whatever has to be released. Attempts do not nest. */
char *attempt(void (*work)(void *data), void *data);

/* Zeroed memory and formatted text, which the caller frees. Neither returns NULL. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

bool starts_with(const char *text, const char *prefix);
/* Whether word is one of the space-separated words. */
bool is_one_of(const char *word, const char *words);

/* Adds the text's first line to a list in a buffer of this size. What does not fit is cut. */
void append_line(char *list, size_t size, const char *separator, const char *text);

/* Fails if anything printed on stdout was lost. */
void flush_output(const char *what);

/* The cores that this process may use, up to the 16 beyond which more threads gain little. */
int core_count(void);

#endif
