#include "cli/common/util.h"

#include "env/log.h"

#include <errno.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static bool progress_on_screen;

void fail(const char *format, ...) {
    progress_clear();
    fflush(stdout);
    va_list args;
    va_start(args, format);
    fputs("lockstep: error: ", stderr);
    vfprintf(stderr, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(args);
    fputc('\n', stderr);
    /* No exit handlers: a backend's destructors may not survive a context that is still alive. */
    _exit(STATUS_ERROR);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) {
        fail("out of host memory (%zu times %zu bytes)", count, size);
    }
    return memory;
}

char *text_of(const char *format, ...) {
    char *text = NULL;
    va_list args;
    va_start(args, format);
    const int length = vasprintf(&text, format, args);
    va_end(args);
    if (length < 0) {
        fail("out of host memory");
    }
    return text;
}

bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool is_utf16(const char *text) {
    return starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff");
}

bool is_one_of(const char *word, const char *words) {
    while (*words) {
        const size_t length = strcspn(words, " ");
        if (strlen(word) == length && strncmp(word, words, length) == 0) {
            return true;
        }
        words += length + (words[length] == ' ');
    }
    return false;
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

void flush_output(const char *what) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fail("cannot write %s: %s", what, strerror(errno));
    }
}

int core_count(void) {
    enum { MOST_CORES = 16 };
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) {
        return 1;
    }
    return CPU_COUNT(&cores) < MOST_CORES ? CPU_COUNT(&cores) : MOST_CORES;
}

void progress(const char *stage, int done, int total) {
    static double next;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    const double now = clock.tv_sec + clock.tv_nsec * 1e-9;
    if (now < next || !ls_log_enabled(LS_LOG_INFO)) {
        return;
    }
    progress_clear();
    progress_on_screen = isatty(STDERR_FILENO);
    next = now + (progress_on_screen ? 0.1 : 10);
    /* The cursor goes back to the start of the line, so that a backend's message replaces this one. */
    fprintf(stderr, "lockstep: %s: %d/%d%c", stage, done, total, progress_on_screen ? '\r' : '\n');
}

void progress_clear(void) {
    if (progress_on_screen) {
        fputs("\033[K", stderr);
    }
    progress_on_screen = false;
}

uint64_t hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    return hash ^ hash >> 32;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "hashes are defined on little-endian words");

uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size) {
    const unsigned char *next = bytes;
    uint64_t word = 0;
    for (; size >= sizeof word; size -= sizeof word, next += sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = hash_word(hash, word);
    }
    word = 0;
    memcpy(&word, next, size);
    return hash_word(hash, word);
}
