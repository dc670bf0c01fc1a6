#include "backend/accel.h"

#include "backend/device.h"
#include "backend/stream.h"
#include "compat/ggml/dry_runs.h"
#include "compat/ggml/marks.h"
#include "compat/ggml/scheduler.h"
#include "env/log.h"
#include "ops/ops.h"

#include <stdio.h>
#include <stdlib.h>

struct accel {
    struct ls_device device;      /* first, so that its backend frees all of this */
    const struct ls_device *card; /* NULL if it is idle */
    int64_t narrowest_streamed;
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

/* No node is declined twice, so none that the plugin can compute is left to the host's CPU backend. */
static bool supports_op(struct gg_device *handle, const struct gg_tensor *node) {
    struct accel *accel = accel_of(handle);
    if (!accel->card || !ls_can_compute(&accel->device, node) || ls_is_tried_out(node)) {
        return false;
    }
    if (gg_buffer_of(node)) {
        return true;
    }
    if (ls_has_mark(node, LS_MARK_PASSED)) {
        const struct gg_tensor *weights = ls_reuse_of(node).operand;
        /* No GPU has taken this product, as under --no-op-offload. That shows while the context reserves memory. */
        if (weights && ls_is_host_weight(weights)) {
            accel->narrowest_streamed = INT64_MAX;
        }
        return true;
    }
    if (!passes_on(accel, node)) {
        return true;
    }
    ls_mark(node, LS_MARK_PASSED);
    return !ls_has_mark(node, LS_MARK_PASSED);
}

static bool supports_buffer_type(struct gg_device *handle, struct gg_buffer_type *type) {
    (void)handle;
    return ls_host.is_host_type(type);
}

/* llama.cpp gives its CPU backend the card's pinned type too, and the two then share one buffer. It puts no weights in
 * the listed device's type, since that is the CPU's own. */
static struct gg_buffer_type *get_buffer_type(struct gg_device *handle) {
    const struct ls_device *card = accel_of(handle)->card;
    return card ? card->host_type : ls_host.cpu_buffer_type();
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

static struct gg_backend *open_backend(struct gg_device *handle, const char *params) {
    (void)handle;
    const struct ls_device *card = ls_take_last_card();
    struct accel *accel = malloc(sizeof *accel);
    if (!accel) {
        ls_log(LS_LOG_ERROR, "%s: cannot start: out of host memory", listed.device.name);
        return NULL;
    }
    *accel = listed;
    accel->device.handle.context = accel;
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
