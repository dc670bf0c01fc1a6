#include "tools/cli/lines.h"

#include "tools/cli/util.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FIRST_CAPACITY = 1 << 16 };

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
    return (struct lines){
        .name = name, .descriptor = descriptor, .buffer = allocate(FIRST_CAPACITY, 1), .capacity = FIRST_CAPACITY};
}

/* Leaves at least half of the buffer free. */
static void make_room(struct lines *lines) {
    memmove(lines->buffer, lines->buffer + lines->start, lines->end - lines->start);
    lines->scanned -= lines->start;
    lines->end -= lines->start;
    lines->start = 0;
    if (lines->end > lines->capacity / 2) {
        lines->capacity *= 2;
        char *larger = memcpy(allocate(lines->capacity, 1), lines->buffer, lines->end);
        free(lines->buffer);
        lines->buffer = larger;
    }
}

/* False if nothing has arrived. */
static bool read_more(struct lines *lines, bool wait) {
    if (poll(&(struct pollfd){.fd = lines->descriptor, .events = POLLIN}, 1, wait ? -1 : 0) == 0) {
        return false;
    }
    make_room(lines);
    const ssize_t count = read(lines->descriptor, lines->buffer + lines->end, lines->capacity - lines->end);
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

void lines_close(struct lines *lines) {
    if (lines->descriptor != STDIN_FILENO) {
        close(lines->descriptor);
    }
    free(lines->buffer);
}
