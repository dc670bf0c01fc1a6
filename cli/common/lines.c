#include "cli/common/lines.h"

#include "cli/common/util.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { READ_SIZE = 1 << 16 };

struct lines lines_open(const char *path) {
    const bool standard = !path || strcmp(path, "-") == 0;
    const char *name = standard ? "standard input" : path;
    const int descriptor = standard ? STDIN_FILENO : open(path, O_RDONLY);
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0) {
        fail("cannot read %s: %s", name, strerror(errno));
    }
    if (S_ISDIR(status.st_mode)) {
        fail("cannot read %s: it is a directory", name);
    }
    /* Only the pages that a line reaches take memory. */
    return (struct lines){
        .name = name, .descriptor = descriptor, .buffer = allocate(LINES_MOST_BYTES + READ_SIZE + 1, 1)};
}

static void drop_lines_read(struct lines *lines) {
    memmove(lines->buffer, lines->buffer + lines->start, lines->end - lines->start);
    lines->scanned -= lines->start;
    lines->end -= lines->start;
    lines->start = 0;
}

/* Returns false if nothing has arrived. */
static bool read_more(struct lines *lines, bool wait) {
    if (poll(&(struct pollfd){.fd = lines->descriptor, .events = POLLIN}, 1, wait ? -1 : 0) == 0) {
        return false;
    }
    if (lines->start > 0) {
        drop_lines_read(lines);
    }
    const ssize_t count =
        lines->end > LINES_MOST_BYTES ? 0 : read(lines->descriptor, lines->buffer + lines->end, READ_SIZE);
    if (count < 0 && errno != EINTR && errno != EAGAIN) {
        fail("cannot read %s: %s", lines->name, strerror(errno));
    }
    lines->ended = count == 0;
    lines->end += count > 0 ? (size_t)count : 0;
    if (lines->ended && lines->end > 0) {
        lines->buffer[lines->end++] = '\n'; /* the last line lacks its own */
    }
    return true;
}

const char *lines_next(struct lines *lines, bool wait, size_t *length) {
    do {
        char *newline = memchr(lines->buffer + lines->scanned, '\n', lines->end - lines->scanned);
        if (newline) {
            const char *line = lines->buffer + lines->start;
            *newline = '\0';
            *length = (size_t)(newline - line);
            lines->scanned = lines->start += *length + 1;
            lines->number++;
            return line;
        }
        lines->scanned = lines->end;
    } while (!lines->ended && read_more(lines, wait));
    return NULL;
}

long lines_count(const struct lines *lines) {
    struct stat status;
    if (fstat(lines->descriptor, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > 1 << 30) {
        return 0;
    }
    char piece[READ_SIZE];
    char last = '\n';
    long count = 0;
    ssize_t size = 0;
    for (off_t at = 0; (size = pread(lines->descriptor, piece, sizeof piece, at)) > 0; at += size) {
        for (ssize_t i = 0; i < size; i++) {
            count += piece[i] == '\n';
        }
        last = piece[size - 1];
    }
    return count + (last != '\n');
}

void lines_close(struct lines *lines) {
    if (lines->descriptor != STDIN_FILENO) {
        close(lines->descriptor);
    }
    free(lines->buffer);
}
