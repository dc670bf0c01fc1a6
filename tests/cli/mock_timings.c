/* The plugin named by MOCK_PLUGIN, with made-up timings for `lockstep tune`. It is preloaded too, for its clock. Each
 * reading advances by MOCK_SECONDS, and under a setting's last option that is worth timing by MOCK_GAIN times less. With
 * MOCK_WRONG that option flips the last bit of each product. */
#include "backend/driver.h"
#include "include/tuner.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

static const struct ls_tuner *real;
static struct ls_tuner mock;
static void *(*real_lookup)(struct gg_registry *, const char *);
static const struct ls_driver *real_driver;
static struct ls_driver mock_driver;
static double gain = 1;
static bool is_wrong;

static double number_in(const char *variable) {
    const char *value = getenv(variable);
    return value ? strtod(value, NULL) : 1;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved */
EXPORT int clock_gettime(clockid_t clock, struct timespec *time) {
    static _Thread_local double now;
    (void)clock;
    now += number_in("MOCK_SECONDS") / gain;
    *time = (struct timespec){(time_t)now, (long)(1e9 * (now - (double)(time_t)now))};
    return 0;
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *how) {
    const int code = real_driver->launch(device, kernel, args, how);
    if (is_wrong && kernel == LS_KERNEL_matmul) {
        const struct ls_matmul_part *part = &args->matmul.parts[0];
        float *last = &part->dst[(int64_t)part->rows * args->matmul.tokens - 1];
        *last = ls_from_bits(ls_bits(*last) ^ 1);
    }
    return code;
}

static void choose(void *handle, int number, int option) {
    struct ls_setting setting;
    real->choose(handle, number, option);
    real->setting(handle, number, &setting);
    int last = setting.count - 1;
    while (!setting.options[last].is_worth_timing) {
        last--;
    }
    const bool is_marked = option && option == last;
    gain = is_marked ? number_in("MOCK_GAIN") : 1;
    is_wrong = is_marked && getenv("MOCK_WRONG");
}

static const struct ls_tuner *tuner(void) {
    return &mock;
}

static void *lookup(struct gg_registry *registry, const char *name) {
    return strcmp(name, "lockstep_tuner") == 0 ? (void *)tuner : real_lookup(registry, name);
}

EXPORT struct gg_registry *ggml_backend_init(void);

struct gg_registry *ggml_backend_init(void) {
    void *plugin = dlopen(getenv("MOCK_PLUGIN"), RTLD_NOW);
    struct gg_registry *registry = ((struct gg_registry * (*)(void)) dlsym(plugin, "ggml_backend_init"))();
    real_lookup = registry->vtable.get_proc_address;
    registry->vtable.get_proc_address = lookup;
    real = ((lockstep_tuner_t)real_lookup(registry, "lockstep_tuner"))();
    mock = *real;
    mock.choose = choose;
    struct ls_device *device = registry->vtable.get_device(registry, 0)->context;
    real_driver = device->driver;
    mock_driver = *real_driver;
    mock_driver.launch = launch;
    device->driver = &mock_driver;
    return registry;
}
