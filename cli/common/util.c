#include "cli/common/util.h"

#include "cli/common/progress.h"

#include <errno.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Thread_local struct {
    bool is_open;
    jmp_buf start;
    char *error;
} current_attempt;

char *attempt(void (*work)(void *data), void *data) {
    current_attempt.error = NULL;
    if (setjmp(current_attempt.start) == 0) {
        current_attempt.is_open = true;
        work(data);
    }
    current_attempt.is_open = false;
    return current_attempt.error;
}

void fail(const char *format, ...) {
    progress_clear();
    fflush(stdout);
    va_list args;
    va_start(args, format);
    if (current_attempt.is_open && vasprintf(&current_attempt.error, format, args) >= 0) {
        va_end(args);
        longjmp(current_attempt.start, 1);
    }
    va_end(args);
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

void append_line(char *list, size_t size, const char *separator, const char *text) {
    const size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%.*s", used ? separator : "", (int)strcspn(text, "\n"), text);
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
