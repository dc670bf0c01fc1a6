#include "cli/served/verdict.h"

#include "cli/common/util.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void verdict_give(struct verdict *verdict, int status, const char *format, ...) {
    enum { MOST_BYTES = 1024 };
    if (verdict->message) {
        return;
    }
    verdict->status = status;
    verdict->message = allocate(MOST_BYTES, 1);
    va_list args;
    va_start(args, format);
    vsnprintf(verdict->message, MOST_BYTES, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(args);
    for (char *c = verdict->message; *c; c++) {
        *c = isprint((unsigned char)*c) ? *c : '?';
    }
}

void verdict_free(struct verdict *verdict) {
    free(verdict->message);
    verdict->message = NULL;
}
