#include "tests/common/host.h"

#include "tests/common/util.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

/* ggml's own backends export ggml_backend_init only when they were built as plugins. */
static const char *const entry_points[] = {"ggml_backend_init", "ggml_backend_cuda_reg", "ggml_backend_cpu_reg"};

/* ggml-cuda reports each graph capture at the debug level, which would bury the results. */
static void log_warnings(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

static const char *plugin_beside_program(void) {
    static char beside[PATH_MAX + 32];
    char self[PATH_MAX] = "";
    const char *slash = readlink("/proc/self/exe", self, sizeof self - 1) > 0 ? strrchr(self, '/') : NULL;
    if (!slash) {
        die("cannot tell where this program is: give --plugin");
    }
    snprintf(beside, sizeof beside, "%.*s/libggml-lockstep.so", (int)(slash - self), self);
    return beside;
}

ggml_backend_reg_t host_load(const char *path) {
    path = path ? path : plugin_beside_program();
    ggml_log_set(log_warnings, NULL);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        die("cannot load %s", dlerror());
    }
    for (int64_t i = 0; i < COUNT(entry_points); i++) {
        ggml_backend_reg_t (*init)(void) = (ggml_backend_reg_t(*)(void))dlsym(library, entry_points[i]);
        if (init) {
            ggml_backend_reg_t reg = init();
            if (!reg) {
                die("%s did not start", path);
            }
            return reg;
        }
    }
    die("%s is not a ggml backend: it has no ggml_backend_init", path);
}

ggml_backend_dev_t host_device(ggml_backend_reg_t reg, const char *name) {
    for (size_t i = 0; i < ggml_backend_reg_dev_count(reg); i++) {
        ggml_backend_dev_t device = ggml_backend_reg_dev_get(reg, i);
        if (!name || strcmp(name, ggml_backend_dev_name(device)) == 0) {
            return device;
        }
    }
    if (name && strcmp(name, "reference") == 0 && host_reference_device(reg)) {
        return host_reference_device(reg);
    }
    die("%s has no device%s%s", ggml_backend_reg_name(reg), name ? " named " : "", name ? name : "");
}

ggml_backend_t host_start(ggml_backend_dev_t device) {
    ggml_backend_t backend = ggml_backend_dev_init(device, NULL);
    if (!backend) {
        die("device %s did not start", ggml_backend_dev_name(device));
    }
    return backend;
}

struct ggml_context *host_context(size_t tensors) {
    const struct ggml_init_params params = {.mem_size = tensors * ggml_tensor_overhead() + MIB, .no_alloc = true};
    struct ggml_context *ctx = ggml_init(params);
    if (!ctx) {
        die("no memory for a ggml context");
    }
    return ctx;
}

ggml_backend_dev_t host_reference_device(ggml_backend_reg_t reg) {
    void *address = ggml_backend_reg_get_proc_address(reg, "lockstep_reference_device");
    return address ? ((ggml_backend_dev_t(*)(void))address)() : NULL;
}

int host_numerics_version(ggml_backend_reg_t reg) {
    void *address = ggml_backend_reg_get_proc_address(reg, "lockstep_numerics_version");
    return address ? ((int (*)(void))address)() : 0;
}

bool host_may_vary(ggml_backend_reg_t reg) {
    void *address = ggml_backend_reg_get_proc_address(reg, "ggml_backend_get_features");
    const struct ggml_backend_feature *feature = address ? ((ggml_backend_get_features_t)address)(reg) : NULL;
    for (; feature && feature->name; feature++) {
        if (strcmp(feature->name, "BATCH_INVARIANT") == 0) {
            return strcmp(feature->value, "0") == 0;
        }
    }
    return false;
}

bool host_is_reference(ggml_backend_dev_t device) {
    static const char prefix[] = "Lockstep reference";
    return strncmp(ggml_backend_dev_description(device), prefix, sizeof prefix - 1) == 0;
}

struct ggml_tensor host_window(ggml_backend_buffer_t buffer, void *address, size_t size) {
    return (struct ggml_tensor){.type = GGML_TYPE_I8,
                                .buffer = buffer,
                                .ne = {(int64_t)size, 1, 1, 1},
                                .nb = {1, size, size, size},
                                .data = address};
}

void *download(const struct ggml_tensor *t) {
    void *bytes = allocate(ggml_nbytes(t));
    ggml_backend_tensor_get(t, bytes, 0, ggml_nbytes(t));
    return bytes;
}
