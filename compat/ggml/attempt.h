/* Calls into a host that may differ from every known one, without ending its process. */
#ifndef LS_COMPAT_GGML_ATTEMPT_H
#define LS_COMPAT_GGML_ATTEMPT_H

#include "compat/ggml/abi.h"

/* Runs `work`, which gets an empty ggml context that allocates no data. Returns NULL, or what went wrong (valid
 * until the next call): the work gave up, or the host lacks a function, fails an assertion or faults. What a failed
 * attempt has allocated is lost. Only one thread may be inside. */
const char *ls_attempt(void (*work)(void *context, const void *argument), const void *argument);

/* The rest are for the work. */
_Noreturn void ls_give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Names what a failure is blamed on, for a call that does not go through ls_call. */
void ls_about_to_call(const char *function);

union ls_word {
    const void *pointer;
    int64_t number;
};

/* On x86-64 and AArch64, pointers and integers are passed in one order and floats in another, and a function ignores
 * those beyond its own. So these serve for any signature, and an argument that a later host appends gets a zero. */
struct ls_arguments {
    union ls_word words[16];
    float floats[8];
};

/* Calls the host's function of that name. Of a result narrower than a pointer, only the low bits mean anything. */
void *ls_call(const char *function, struct ls_arguments arguments);
#define LS_CALL(function, ...) ls_call(#function, (struct ls_arguments){.words = {__VA_ARGS__}})

/* The type is named as the host names it. */
struct gg_tensor *ls_new_tensor(void *context, const char *type, const int64_t shape[4]);

#endif
