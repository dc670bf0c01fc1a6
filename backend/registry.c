/* The plugin's entry point, and the choice of devices. */
#include "backend/accel.h"
#include "backend/device.h"
#include "backend/host_trial.h"
#include "backend/numerics1.h"
#include "backend/self_check.h"
#include "backend/stream.h"
#include "backend/tuning/file.h"
#include "compat/ggml/bind.h"
#include "compat/ggml/host.h"
#include "compat/ggml/layouts.h"
#include "compat/ggml/marks.h"
#include "env/log.h"
#include "include/lockstep.h"

#include <pthread.h>
#include <stdio.h>

/* The listed devices, which are the GPUs if there are any. After GPUs comes the reference device, unlisted. */
static struct ls_device devices[LS_MAX_DEVICES + 1];
static size_t listed;
static struct ls_device *reference;
static struct gg_device *accel; /* listed last, if any other is */

static const char *get_name(struct gg_registry *registry) {
    (void)registry;
    return LOCKSTEP_REGISTRY;
}

static size_t get_device_count(struct gg_registry *registry) {
    (void)registry;
    return listed + (accel != NULL);
}

static struct gg_device *get_device(struct gg_registry *registry, size_t index) {
    (void)registry;
    return index < listed ? &devices[index].handle : index == listed ? accel : NULL;
}

static int numerics_version(void) {
    return LS_NUMERICS_VERSION;
}

static struct ggml_backend_device *reference_device(void) {
    return (struct ggml_backend_device *)&reference->handle;
}

static struct ggml_backend_device *numerics1_device(const char *family) {
    struct ls_device *device = ls_numerics1_device(family);
    return device ? (struct ggml_backend_device *)&device->handle : NULL;
}

static const char *device_family(struct ggml_backend_device *handle) {
    const char *family = ls_numerics1_family(((struct gg_device *)handle)->context);
    return family ? family : "any";
}

static const char *device_self_check(struct ggml_backend_device *handle) {
    struct ls_device *device = ((struct gg_device *)handle)->context;
    return ls_self_check(device) ? device->self_check : "it failed, or could not run";
}

static const char *device_tuning(struct ggml_backend_device *handle) {
    struct ls_device *device = ((struct gg_device *)handle)->context;
    return ls_self_check(device) && *device->tuning ? device->tuning : "none";
}

static int computes_in_host_memory(const struct ggml_tensor *node) {
    return ls_has_mark((const struct gg_tensor *)node, LS_MARK_ON_ACCEL);
}

static const struct gg_feature *get_features(struct gg_registry *registry) {
    (void)registry;
    static const struct gg_feature features[2][2] = {{{"BATCH_INVARIANT", "0"}}, {{"BATCH_INVARIANT", "1"}}};
    return features[ls_knobs()->batch_invariant];
}

/* llama.cpp looks for these functions only under a split mode other than layers. */
static void warn_of_split(const char *function) {
    static atomic_bool told_of_rows;
    static atomic_bool told_of_tensors;
    if (strcmp(function, "ggml_backend_split_buffer_type") == 0 && !atomic_exchange(&told_of_rows, true)) {
        ls_log(LS_LOG_WARN, "--split-mode row is not offered, so llama.cpp splits by layers or stops. Use "
                            "--split-mode layer.");
    }
    if (strcmp(function, "ggml_backend_comm_init") == 0 && !atomic_exchange(&told_of_tensors, true)) {
        ls_log(LS_LOG_WARN, "--split-mode tensor cuts sums between the devices, so logits depend on the split and "
                            "are outside the guarantee. Use --split-mode layer.");
    }
}

/* The compiler holds each function to its type in include/lockstep.h. */
#define ENTRY_POINT(name, function)                                                                                    \
    {                                                                                                                  \
#name, (void *)(name##_t) {                                                                                    \
            function                                                                                                   \
        }                                                                                                              \
    }

static void *get_proc_address(struct gg_registry *registry, const char *name) {
    (void)registry;
    const struct {
        const char *name;
        void *function;
    } offered[] = {
        ENTRY_POINT(lockstep_numerics_version, numerics_version),
        ENTRY_POINT(lockstep_reference_device, reference_device),
        ENTRY_POINT(lockstep_numerics1_device, numerics1_device),
        ENTRY_POINT(lockstep_device_family, device_family),
        ENTRY_POINT(lockstep_device_self_check, device_self_check),
        ENTRY_POINT(lockstep_device_tuning, device_tuning),
        ENTRY_POINT(lockstep_tuner, ls_tuner),
        ENTRY_POINT(lockstep_computes_in_host_memory, computes_in_host_memory),
        ENTRY_POINT(lockstep_backends_opened, ls_streams_opened),
        {"ggml_backend_set_n_threads", (void *)ls_set_threads},
        {"ggml_backend_get_features", (void *)get_features},
    };
    warn_of_split(name);
    for (size_t i = 0; i < sizeof offered / sizeof offered[0]; i++) {
        if (strcmp(name, offered[i].name) == 0) {
            return offered[i].function;
        }
    }
    return NULL;
}

static struct gg_registry registry = {
    .vtable = {get_name, get_device_count, get_device, get_proc_address},
};

#ifdef LS_WITH_CUDA
static const bool has_cuda = true;
#else
static const bool has_cuda = false;
#endif

static int find_gpus(const char **why) {
    if (ls_knobs()->device == LS_DEVICE_REFERENCE) {
        *why = "LOCKSTEP_DEVICE=reference";
        return 0;
    }
#ifdef LS_WITH_CUDA
    return ls_find_cuda_devices(devices, why);
#else
    *why = "this build has no CUDA";
    return 0;
#endif
}

/* The reference device plans Hopper's tiles, so that its log shows what the GPU would run. A GPU has the table
 * that fits them all until its self-check. */
static void choose_kernels(struct ls_target *target) {
    const struct ls_knobs *knobs = ls_knobs();
    target->numerics = LS_NUMERICS_VERSION;
    target->table = !target->is_reference ? LS_TABLE_sm_75 : knobs->tiles ? knobs->tiles - 1 : LS_TABLE_sm_90;
    target->dispatch = knobs->experts == LS_DISPATCH_SORTED     ? LS_SORTED
                       : knobs->experts == LS_DISPATCH_UNSORTED ? LS_UNSORTED
                                                                : LS_DENSE;
    target->ptq1_mmvq_max = knobs->ptq1_mmvq_max;
    target->may_vary = !knobs->batch_invariant;
}

/* Lists each of the first `count` devices as often as the knob asks. llama.cpp drops a device whose id it has seen. */
static int repeat_devices(int count) {
    const int wanted = count * (int)ls_max(ls_knobs()->logical_devices, 1);
    if (wanted > LS_MAX_DEVICES) {
        ls_log(LS_LOG_WARN, "LOCKSTEP_LOGICAL_DEVICES asks for %d devices. Only %d are offered, llama.cpp's most.",
               wanted, LS_MAX_DEVICES);
    }
    const int total = (int)ls_min(wanted, LS_MAX_DEVICES);
    for (int i = count; i < total; i++) {
        devices[i] = devices[i % count];
        devices[i].bus_id[0] = '\0';
    }
    return total;
}

static void find_devices(void) {
    const char *why = NULL;
    const int gpus = repeat_devices(find_gpus(&why));
    reference = &devices[gpus];
    ls_make_reference_device(reference);
    snprintf(reference->self_check, sizeof reference->self_check, "not needed: this device has no tensor cores");
    const int offered = gpus ? gpus : repeat_devices(1);
    for (int i = 0; i < (gpus ? gpus + 1 : offered); i++) {
        choose_kernels(&devices[i].target);
        ls_init_device(&devices[i], &registry, i);
    }
    ls_make_numerics1_devices(reference);
    if (!gpus && ls_knobs()->device == LS_DEVICE_CUDA) {
        ls_log(LS_LOG_ERROR, "LOCKSTEP_DEVICE=cuda, but no GPU can be used: %s. No device is offered.", why);
        return;
    }
    listed = (size_t)offered;
    for (int i = 0; !gpus && i < offered; i++) { /* a GPU reads its own after its self-check */
        ls_read_tuning(&devices[i]);
    }
    accel = ls_make_accel(reference);
    if (!gpus && has_cuda && ls_knobs()->device != LS_DEVICE_REFERENCE) {
        ls_log(LS_LOG_WARN,
               "no GPU can be used, so %s is the reference device, on the CPU: %s. It gives the same bits, at a "
               "CPU's speed. Set LOCKSTEP_DEVICE=cuda to stop instead, or LOCKSTEP_DEVICE=reference to choose it.",
               reference->name, why);
    } else if (!gpus) {
        ls_log(LS_LOG_INFO, "%s is the reference device, on the CPU: %s", reference->name, why);
    }
}

/* The headers and ops of every release before 0.22 are known. Since then, a version can cover several layouts. */
static bool passes_trial(void) {
    const char *difference = ls_host.release >= LS_GGML_0_22 ? ls_try_host(&registry) : NULL;
    if (difference) {
        ls_refuse_host(difference);
    }
    return !difference;
}

__attribute__((visibility("default"))) struct gg_registry *ggml_backend_init(void);

struct gg_registry *ggml_backend_init(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    ls_knobs_warn();
    pthread_mutex_lock(&lock);
    if (!reference && ls_host_bind(__builtin_return_address(0)) && passes_trial()) {
        registry.api_version = ls_api_version();
        find_devices();
    }
    pthread_mutex_unlock(&lock);
    return reference ? &registry : NULL;
}
