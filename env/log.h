/* Messages to the user. They go to stderr, not to the host's logger, which most tools silence. */
#ifndef LS_ENV_LOG_H
#define LS_ENV_LOG_H

#include "env/knobs.h"

enum { LS_LOG_LINE = 1024 }; /* a longer message is cut */

static inline bool ls_log_enabled(enum ls_log_level level) {
    return (int)level <= ls_knobs()->log;
}

/* Prints one line, "lockstep: [error: |warning: ]...", if LOCKSTEP_LOG admits the level. */
void ls_log(enum ls_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Logs what ls_knobs_check finds, once per process. */
void ls_knobs_warn(void);

#endif
