#include "cli/common/progress.h"

#include "env/log.h"

#include <stdbool.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static bool progress_on_screen;

double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void progress(const char *stage, int done, int total) {
    static double next;
    const double now = seconds_now();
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
