#include "compat/ggml/attempt.h"

#include "compat/ggml/host.h"

#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { CONTEXT_BYTES = 16 << 10 };

typedef void abort_callback(const char *message);

static sigjmp_buf way_out;
static pthread_t attempter;
static const char *last_called;
static char failure[256];

static const int signals[] = {SIGSEGV, SIGBUS, SIGFPE};
static struct sigaction host_actions[NSIG];
static abort_callback *host_callback;

void ls_give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure, sizeof failure, format, arguments); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(arguments);
    siglongjmp(way_out, 1);
}

/* Both handlers serve the whole process, so what happens on another thread is passed on. */
static void on_assertion(const char *message) {
    if (pthread_equal(pthread_self(), attempter)) {
        const char *text = strstr(message, ": "); /* after the file and the line */
        ls_give_up("its %s fails with %s", last_called, text ? text + 2 : message);
    }
    if (host_callback) {
        host_callback(message);
    } else {
        fprintf(stderr, "%s\n", message);
    }
}

static void on_fault(int number, siginfo_t *info, void *machine) {
    const struct sigaction *action = &host_actions[number];
    if (pthread_equal(pthread_self(), attempter)) {
        ls_give_up("its %s faults", last_called);
    }
    if (action->sa_flags & SA_SIGINFO) {
        action->sa_sigaction(number, info, machine);
    } else {
        sigaction(number, action, NULL); /* the instruction runs again, and meets that action */
    }
}

void ls_about_to_call(const char *function) {
    last_called = function;
}

static void *function_named(const char *name) {
    void *address = dlsym(ls_host.library, name);
    if (!address) {
        ls_give_up("it has no function %s", name);
    }
    ls_about_to_call(name);
    return address;
}

void *ls_call(const char *function, struct ls_arguments arguments) {
    typedef union ls_word word;
    typedef void *any(word, word, word, word, word, word, word, word, word, word, word, word, word, word, word, word,
                      float, float, float, float, float, float, float, float);
    const word *w = arguments.words;
    const float *f = arguments.floats;
    return ((any *)function_named(function))(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11],
                                             w[12], w[13], w[14], w[15], f[0], f[1], f[2], f[3], f[4], f[5], f[6],
                                             f[7]);
}

struct gg_tensor *ls_new_tensor(void *context, const char *type, const int64_t shape[4]) {
    for (int number = 0; number < GG_KNOWN_TYPES; number++) {
        const char *name = LS_CALL(ggml_type_name, {.number = number});
        if (name && strcmp(name, type) == 0) {
            return LS_CALL(ggml_new_tensor, {context}, {.number = number}, {.number = 4}, {shape});
        }
    }
    ls_give_up("it has no type %s", type);
}

static bool reaches_end(void (*work)(void *, const void *), const void *argument) {
    void *volatile context = NULL;
    volatile bool ended = false;
    if (sigsetjmp(way_out, 1) == 0) {
        void *(*init)(struct gg_context_params) = (void *(*)(struct gg_context_params))function_named("ggml_init");
        context = init((struct gg_context_params){.size = CONTEXT_BYTES, .allocates_no_data = true});
        work(context, argument);
        ended = true;
    }
    void *used = context;
    context = NULL; /* if freeing it fails, that is not tried again */
    if (used) {
        LS_CALL(ggml_free, {used});
    }
    return ended;
}

const char *ls_attempt(void (*work)(void *context, const void *argument), const void *argument) {
    abort_callback *(*set_callback)(abort_callback *) =
        (abort_callback * (*)(abort_callback *)) dlsym(ls_host.library, "ggml_set_abort_callback");
    if (!set_callback) {
        return "it has no function ggml_set_abort_callback";
    }
    const struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    attempter = pthread_self();
    host_callback = set_callback(on_assertion);
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++) {
        sigaction(signals[i], &ours, &host_actions[signals[i]]);
    }
    const bool ended = reaches_end(work, argument);
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++) {
        sigaction(signals[i], &host_actions[signals[i]], NULL);
    }
    set_callback(host_callback);
    return ended ? NULL : failure;
}
