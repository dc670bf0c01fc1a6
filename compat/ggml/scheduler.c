#include "compat/ggml/scheduler.h"

#include "compat/ggml/dry_runs.h"
#include "compat/ggml/host.h"
#include "compat/ggml/layouts.h"
#include "compat/ggml/marks.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

typedef bool supports_op(struct gg_device *, const struct gg_tensor *);

static atomic_int claims;
static struct gg_device *_Atomic claimant;
static supports_op *_Atomic cpu_supports, *_Atomic blas_supports;

void ls_note_accepted(const struct gg_tensor *node) {
    bool reads_inputs = node->src[0] && !gg_buffer_of(node);
    for (int i = 0; reads_inputs && i < GG_MAX_SOURCES; i++) {
        const struct gg_tensor *source = node->src[i] && node->src[i]->view_src ? node->src[i]->view_src : node->src[i];
        reads_inputs = !source || (source->flags & GG_FLAG_INPUT);
    }
    if (reads_inputs) {
        ls_mark(node, LS_MARK_WANTED);
    }
}

/* A graph without weights, such as a sound's spectrogram, stays on the CPU with its inputs unless there is an ACCEL
 * device. Its first node draws the others to the card. It is declined only once, so that it cannot be left over. */
static bool leaves_to_card(const struct gg_tensor *node) {
    if (!ls_has_mark(node, LS_MARK_WANTED) || ls_has_mark(node, LS_MARK_PASSED)) {
        return false;
    }
    ls_mark(node, LS_MARK_PASSED);
    return true;
}

/* llama.cpp pins a norm to its layer's device if that supports it, and the scheduler would move it to the ACCEL device
 * only if its source lay in host memory. It asks again once the node is in a graph, so a model with no other device
 * still gets it computed. */
static bool decline_pins(struct gg_device *cpu, const struct gg_tensor *node) {
    ls_note_pin(cpu, node);
    return !(claims > 0 && ls_is_pin(node)) && !ls_is_tried_elsewhere(cpu, node) && !leaves_to_card(node) &&
           cpu_supports(cpu, node);
}

/* BLAS comes before the plugin's ACCEL device, and a GPU is offered only the work that would go to the CPU. */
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

bool ls_is_host_weight(const struct gg_tensor *tensor) {
    return tensor->buffer && ls_body_of(tensor->buffer)->usage == GG_USAGE_WEIGHTS && ls_is_in_host_memory(tensor);
}

/* A copy has no source, is allocated with the node, and is named as in "LOCKSTEP0#cache_v_l0 (view)#0". The usage of
 * its buffer would not do, since an RPC server is not told that. */
bool ls_has_copied_operand(const struct gg_tensor *node) {
    const struct gg_tensor *operand = node->src[0];
    return !operand->src[0] && operand->buffer == node->buffer && strchr(operand->name, '#');
}

/* ggml calls a computed node "node_7", and llama.cpp as in "norm-3". */
bool ls_is_named_as_copied_view(const struct gg_tensor *tensor) {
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
