#include "env/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

void ls_log(enum ls_log_level level, const char *format, ...) {
    static const char *const labels[] = {"error: ", "warning: ", "", "plan: "};
    if (!ls_log_enabled(level)) {
        return;
    }
    char text[LS_LOG_LINE];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(args);
    fprintf(stderr, "lockstep: %s%s\n", labels[level], text);
}

static void warn(void) {
    ls_knobs_check(ls_log);
}

void ls_knobs_warn(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, warn);
}
