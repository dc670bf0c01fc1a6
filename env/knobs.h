/* The knobs: every environment variable that Lockstep reads, parsed once from one table. */
#ifndef LS_ENV_KNOBS_H
#define LS_ENV_KNOBS_H

#include <stdbool.h>
#include <stddef.h>

enum ls_device_choice { LS_DEVICE_AUTO, LS_DEVICE_CUDA, LS_DEVICE_REFERENCE };
enum ls_log_level { LS_LOG_ERROR, LS_LOG_WARN, LS_LOG_INFO, LS_LOG_PLAN };
enum ls_simd_choice { LS_SIMD_AUTO, LS_SIMD_BASELINE, LS_SIMD_AVX2, LS_SIMD_AVX512 };
enum ls_dispatch_choice { LS_DISPATCH_AUTO, LS_DISPATCH_SORTED, LS_DISPATCH_UNSORTED };
enum ls_guard_choice { LS_GUARD_OFF, LS_GUARD_AFTER, LS_GUARD_BEFORE, LS_GUARD_EXACT, LS_GUARD_NAN };

struct ls_knobs {
    int batch_invariant;
    int device;          /* enum ls_device_choice */
    int logical_devices; /* 0 counts as 1 */
    int log;             /* enum ls_log_level */
    int graphs;
    int fusion;
    int pdl;
    int stream_from; /* 0: the plugin chooses */
    int ptq1_mmvq_max;
    int experts; /* enum ls_dispatch_choice */
    int tiles;   /* 0: the GPU's own table, else one more than the table's place in kernels/cuda/config/tile_tables.h */
    int tuning;
    int guard;        /* enum ls_guard_choice */
    int threads;      /* 0: the host's thread count */
    int simd;         /* enum ls_simd_choice */
    const char *host; /* NULL when unset */
};

/* The knobs in force. The first call reads the environment. Prints nothing. Thread-safe. */
const struct ls_knobs *ls_knobs(void);

enum { LS_KNOB_NAMES = 3, LS_KNOB_CHOICES = 9, LS_KNOB_VALUE = 4096 };
enum ls_knob_kind { LS_KNOB_BOOLEAN, LS_KNOB_CHOICE, LS_KNOB_INTEGER, LS_KNOB_LIMIT, LS_KNOB_PATH };

struct ls_knob {
    const char *names[LS_KNOB_NAMES]; /* the first that holds a good value wins */
    const char *choices[LS_KNOB_CHOICES];
    const char *help; /* a phrase, for warnings and the manual */
    const char *more; /* sentences in Markdown that follow it in the manual, or NULL */
    size_t field;
    enum ls_knob_kind kind;
    int fallback;
    int max; /* an INTEGER lies in 0..max, and a LIMIT is clamped to that */
    bool for_testing;
};

struct ls_knob_setting {
    const struct ls_knob *knob;
    char value[LS_KNOB_VALUE];
    bool is_default;
};

/* A row of the table with the value in force, or false past the last row. */
bool ls_knob_in_force(int index, struct ls_knob_setting *setting);

typedef void ls_logger(enum ls_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Gives `say` one warning for each bad value and each unknown LOCKSTEP_ name, and one if BATCH_INVARIANT is off. */
void ls_knobs_check(ls_logger *say);

/* Another program's variable (PATH, LLAMA_ARG_DEVICE, ...), or NULL when it is unset or empty. */
const char *ls_env_foreign(const char *name);

#endif
