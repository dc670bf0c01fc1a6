/* Reads a file or a pipe by lines, and can tell whether the next one has arrived. */
#ifndef LS_CLI_LINES_H
#define LS_CLI_LINES_H

#include <stdbool.h>
#include <stddef.h>

enum { LINES_MOST_BYTES = 64 << 20 };

struct lines {
    const char *name; /* for messages */
    long number;      /* of the line returned last */
    int descriptor;
    bool ended;
    char *buffer;
    size_t start;   /* of the next line */
    size_t scanned; /* no line ends between start and here */
    size_t end;
};

/* NULL and "-" mean standard input. Fails with the cause. */
struct lines lines_open(const char *path);

/* Returns the next line without its newline, and with a NUL after its `length` bytes. It is valid until the
 * next call. Returns NULL at the end of the input or, unless `wait` is set, when no whole line is there yet.
 * A line above LINES_MOST_BYTES comes cut short, though still above it, and is the last. */
const char *lines_next(struct lines *lines, bool wait, size_t *length);

/* The number of lines in a regular file of up to 1 GiB, or else 0. It leaves the reading where it is. */
long lines_count(const struct lines *lines);

void lines_close(struct lines *lines);

#endif
