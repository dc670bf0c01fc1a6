#include "compat/ggml/scheduler.h"

#include "compat/ggml/host.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

typedef bool supports_op(struct gg_device *, const struct gg_tensor *);

enum { MOST_STEPS_FROM_WEIGHTS = 32 };

static atomic_int claims;
static struct gg_device *_Atomic claimant;
static supports_op *_Atomic cpu_supports, *_Atomic blas_supports;

static char offloaded; /* its address marks a node, in the field that ggml leaves to backends */

void ls_note_offload(const struct gg_tensor *node) {
    ((struct gg_tensor *)node)->extra = &offloaded;
}

/* A node without weights goes where its neighbours in the graph go. In a hybrid model, attention can stand between two
 * nodes that work on caches in host memory, and would go to the CPU. The mark shows that its scheduler has our
 * device. */
static bool follows_offload(const struct gg_tensor *node) {
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        if (gg_buffer_of(node) || (node->src[i] && node->src[i]->buffer)) {
            return false;
        }
    }
    for (int steps = 0; node && steps < MOST_STEPS_FROM_WEIGHTS; steps++) {
        const struct gg_tensor *next = NULL;
        for (int i = 0; i < GG_MAX_SOURCES && !next; i++) {
            const struct gg_tensor *source = node->src[i];
            next = source && source != node && source->src[0] && !gg_buffer_of(source) ? source : NULL;
        }
        if (next && next->extra == &offloaded) {
            return true;
        }
        node = next;
    }
    return false;
}

/* llama.cpp pins these nodes to their layer's device as it makes them, if the device supports them. The scheduler
 * asks again once they are in a graph, so a model with no other device still gets them computed. */
static bool decline_pins(struct gg_device *cpu, const struct gg_tensor *node) {
    const bool is_pin = !(node->flags & GG_FLAG_COMPUTE) && (strncmp(node->name, "norm-", strlen("norm-")) == 0 ||
                                                             strncmp(node->name, "l_last-", strlen("l_last-")) == 0);
    struct gg_device *device = claimant;
    const bool is_ours = claims > 0 && (is_pin || (follows_offload(node) && device->vtable.supports_op(device, node)));
    return !is_ours && cpu_supports(cpu, node);
}

/* The scheduler offers a device only the work that would go to the CPU, and BLAS comes before the CPU. */
static bool decline_products(struct gg_device *blas, const struct gg_tensor *node) {
    struct gg_device *device = claimant;
    return blas_supports(blas, node) && !(claims > 0 && node->src[1] && device->vtable.supports_op(device, node));
}

/* The wrapper stays for good, since another thread may be inside it. The plugin is never unloaded. */
static void wrap(const char *name, supports_op *wrapper, supports_op *_Atomic *original) {
    struct gg_device *device = ls_host.device_by_name ? ls_host.device_by_name(name) : NULL;
    if (device && device->vtable.supports_op != wrapper) {
        *original = device->vtable.supports_op;
        __atomic_store_n(&device->vtable.supports_op, wrapper, __ATOMIC_RELEASE);
    }
}

void ls_claim_work(struct gg_device *device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    claimant = device;
    claims++;
    pthread_mutex_lock(&lock);
    wrap("CPU", decline_pins, &cpu_supports);
    wrap("BLAS", decline_products, &blas_supports);
    pthread_mutex_unlock(&lock);
}

void ls_give_up_work(void) {
    claims--;
}

bool ls_is_in_host_memory(const struct gg_tensor *tensor) {
    struct gg_buffer *buffer = gg_buffer_of(tensor);
    return buffer && ls_host.is_host_buffer(buffer);
}

/* The nearest weight or cache that a tensor is computed from, or NULL. Before allocation only those have memory. */
static const struct gg_tensor *stored_behind(const struct gg_tensor *tensor) {
    while (tensor && !gg_buffer_of(tensor)) {
        const struct gg_tensor *next = NULL;
        for (int i = 0; i < GG_MAX_SOURCES; i++) {
            const struct gg_tensor *source = tensor->src[i];
            if (source && source != tensor && (gg_buffer_of(source) || (!next && source->src[0]))) {
                next = source;
            }
        }
        tensor = next;
    }
    return tensor;
}

/* A graph that will run is split from within ggml. Only the call stack tells a dry run from that. */
static bool is_dry_run(void) {
    void *frames[24];
    const int count = backtrace(frames, sizeof frames / sizeof frames[0]);
    for (int i = 0; i + 1 < count; i++) {
        Dl_info own;
        Dl_info caller;
        if (dladdr(frames[i], &own) && own.dli_sname && strcmp(own.dli_sname, "ggml_backend_sched_split_graph") == 0) {
            return dladdr(frames[i + 1], &caller) && caller.dli_fbase != own.dli_fbase;
        }
    }
    return false;
}

bool ls_is_dry_run_of_host_layer(const struct gg_tensor *node) {
    bool any = false;
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        const struct gg_tensor *stored = stored_behind(node->src[i]);
        if (stored && !ls_is_in_host_memory(stored)) {
            return false;
        }
        any |= stored != NULL;
    }
    return any && is_dry_run();
}

/* The scheduler's copy has no source, and is named as in "LOCKSTEP0#cache_v_l0 (view) (permuted)#0". ggml calls a
 * computed node "node_7", and llama.cpp as in "norm-3". */
bool ls_is_copied_view(const struct gg_tensor *tensor) {
    static const char *const signs[] = {" (view)", " (reshaped)", " (permuted)", " (transposed)", " (cont)", "#node_"};
    const char *mark = tensor->src[0] ? NULL : strchr(tensor->name, '#');
    for (size_t i = 0; mark && i < sizeof signs / sizeof signs[0]; i++) {
        if (strstr(mark, signs[i])) {
            return true;
        }
    }
    const char *dash = mark ? strrchr(mark, '-') : NULL;
    return dash && dash[1 + strspn(dash + 1, "0123456789")] == '#';
}
