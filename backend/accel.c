#include "backend/accel.h"

#include "backend/device.h"
#include "backend/stream.h"
#include "compat/ggml/dry_runs.h"
#include "compat/ggml/marks.h"
#include "compat/ggml/scheduler.h"
#include "env/knobs.h"
#include "env/log.h"
#include "ops/ops.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

struct accel {
    struct ls_device device; /* first, so that its backend frees all of this */
    struct ls_device *card;  /* the context's first; NULL if it is idle */
    int64_t narrowest_streamed;
    const struct gg_tensor *first_passed; /* of the nodes with weights, until the next question */
    bool is_alone;                        /* it has no card, and takes every node of an encoder */
    bool is_settled;
    bool is_wide; /* what the last product or lookup in host memory has shown of the batch */
};

static struct accel listed;

static struct accel *accel_of(struct gg_device *handle) {
    return handle->context;
}

static bool has_host_weights(const struct gg_tensor *node) {
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        if (node->src[i] && ls_is_host_weight(node->src[i])) {
            return true;
        }
    }
    return false;
}

/* The scheduler asks about nodes with weights first, in the graph's order, and offers a GPU those that are declined. A
 * node's shape does not say how many tokens it has, so a norm's weights or a bias go where the last product went.
 * Any other node follows its neighbours: declining it once gives it to a GPU on either side. */
static bool passes_on(struct accel *accel, const struct gg_tensor *node) {
    const struct ls_reuse reuse = ls_reuse_of(node);
    const bool is_wide = ls_max(reuse.width, ls_rows_looked_up(node)) >= accel->narrowest_streamed && !ls_in_dry_run();
    if (!has_host_weights(node)) {
        return is_wide || !reuse.operand || !ls_is_in_host_memory(reuse.operand);
    }
    if (reuse.operand || ls_rows_looked_up(node)) {
        accel->is_wide = is_wide;
    }
    return accel->is_wide && ls_can_stream(node);
}

/* Under --no-op-offload no GPU is offered what is passed on. That shows while the context reserves memory for its
 * widest graph, and so before any graph runs. */
static void settle_streaming(struct accel *accel) {
    if (accel->first_passed) {
        accel->narrowest_streamed = ls_was_just_offered(accel->first_passed) ? accel->narrowest_streamed : INT64_MAX;
        accel->first_passed = NULL;
        accel->is_settled = true;
    }
}

/* No node is declined twice, so none that the plugin can compute is left to the host's CPU backend. */
static bool supports_op(struct gg_device *handle, const struct gg_tensor *node) {
    static atomic_bool has_warned;
    struct accel *accel = accel_of(handle);
    if (accel == &listed && !atomic_exchange(&has_warned, true)) { /* llama.cpp asks it only if the user names it */
        ls_log(LS_LOG_WARN,
               "%s takes no layers, so llama.cpp's CPU backend computes those that are meant for it. Use --device "
               "LOCKSTEP0 with -ngl 0, or LOCKSTEP_DEVICE=reference.",
               listed.device.name);
    }
    if (accel->is_alone) {
        return ls_can_compute(&accel->device, node);
    }
    if (!accel->card || !ls_can_compute(&accel->device, node) || ls_is_tried_out(node)) {
        return false;
    }
    settle_streaming(accel);
    if (gg_buffer_of(node) || ls_has_mark(node, LS_MARK_PASSED) || !passes_on(accel, node)) {
        return true;
    }
    if (!accel->is_settled && has_host_weights(node) && ls_is_placed_by_weights(node)) {
        accel->first_passed = node;
    }
    ls_mark(node, LS_MARK_PASSED);
    return !ls_has_mark(node, LS_MARK_PASSED); /* a node that cannot be marked would be declined for ever */
}

static bool supports_buffer_type(struct gg_device *handle, struct gg_buffer_type *type) {
    (void)handle;
    return ls_host.is_host_type(type);
}

/* llama.cpp gives its CPU backend the first card's pinned type too, and the two then share one buffer. It puts no
 * weights in the listed device's type, since that is the CPU's own. */
static struct gg_buffer_type *get_buffer_type(struct gg_device *handle) {
    struct ls_device *card = accel_of(handle)->card;
    return card ? &card->pinned : ls_host.cpu_buffer_type();
}

static int get_type(struct gg_device *handle) {
    (void)handle;
    return GG_DEVICE_TYPE_ACCEL;
}

/* llama.cpp frees its events after its backends, so they belong to the device that lasts. */
static struct gg_event *new_event(struct gg_device *handle) {
    (void)handle;
    return ls_new_event(&listed.device.handle);
}

/* llama.cpp opens an encoder's device as it opens every ACCEL device, so only this variable tells the two apart. */
static bool is_chosen_for_encoders(void) {
    const char *name = ls_env_foreign("MTMD_BACKEND_DEVICE");
    return name && strcasecmp(name, listed.device.name) == 0;
}

static struct gg_backend *open_backend(struct gg_device *handle, const char *params) {
    (void)handle;
    struct ls_device *card = ls_take_first_card();
    struct accel *accel = malloc(sizeof *accel);
    if (!accel) {
        ls_log(LS_LOG_ERROR, "%s: cannot start: out of host memory", listed.device.name);
        return NULL;
    }
    *accel = listed;
    accel->device.handle.context = accel;
    accel->is_alone = !card && is_chosen_for_encoders();
    struct gg_backend *backend = ls_open_stream(&accel->device.handle, params);
    if (!backend) {
        free(accel);
    } else if (card && card->target.numerics == accel->device.target.numerics) {
        accel->card = card;
        accel->narrowest_streamed = ls_narrowest_streamed(card);
        ls_begin_dry_runs();
    }
    return backend;
}

struct gg_device *ls_make_accel(const struct ls_device *reference) {
    listed.device = *reference;
    listed.device.is_accel = true;
    snprintf(listed.device.name, sizeof listed.device.name, "LOCKSTEP_CPU");
    snprintf(listed.device.description, sizeof listed.device.description, "Lockstep, for weights in host memory");
    struct gg_device *handle = &listed.device.handle;
    handle->context = &listed;
    handle->vtable.get_type = get_type;
    handle->vtable.init_backend = open_backend;
    handle->vtable.get_buffer_type = get_buffer_type;
    handle->vtable.get_host_buffer_type = NULL;
    handle->vtable.buffer_from_host_ptr = NULL;
    handle->vtable.supports_op = supports_op;
    handle->vtable.supports_buft = supports_buffer_type;
    handle->vtable.offload_op = NULL;
    handle->vtable.event_new = new_event;
    return handle;
}
