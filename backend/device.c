#include "backend/device.h"

#include "backend/buffer.h"
#include "backend/stream.h"
#include "compat/ggml/dry_runs.h"
#include "compat/ggml/scheduler.h"
#include "compat/llama/varying_graphs.h"
#include "env/log.h"
#include "ops/ops.h"

#include <pthread.h>
#include <stdio.h>

/* About where 14 cores take as long to compute a batch as PCIe takes to bring its weights to an H100. */
enum { NARROWEST_STREAMED = 12 };

static struct ls_device *device_of(struct gg_device *handle) {
    return handle->context;
}

static const char *get_name(struct gg_device *handle) {
    return device_of(handle)->name;
}

static const char *get_description(struct gg_device *handle) {
    return device_of(handle)->description;
}

static void get_memory(struct gg_device *handle, size_t *available, size_t *total) {
    device_of(handle)->driver->memory(device_of(handle), available, total);
}

/* The reference device too: llama.cpp puts layers on no other type. */
static int get_type(struct gg_device *handle) {
    (void)handle;
    return GG_DEVICE_TYPE_GPU;
}

static void get_props(struct gg_device *handle, struct gg_device_props *props) {
    const struct ls_device *device = device_of(handle);
    *props = (struct gg_device_props){.name = device->name,
                                      .description = device->description,
                                      .type = handle->vtable.get_type(handle),
                                      .device_id = device->bus_id[0] ? device->bus_id : NULL,
                                      .async = true,
                                      .host_buffer = handle->vtable.get_host_buffer_type != NULL,
                                      .buffer_from_host_ptr = handle->vtable.buffer_from_host_ptr != NULL,
                                      .events = true,
                                      .mmap = true};
    get_memory(handle, &props->memory_free, &props->memory_total);
}

static struct gg_buffer_type *get_buffer_type(struct gg_device *handle) {
    return &device_of(handle)->memory;
}

static struct gg_buffer_type *get_host_buffer_type(struct gg_device *handle) {
    return &device_of(handle)->pinned;
}

/* Both strings are literals, so their addresses identify them. */
static bool is_news(const char *op, const char *why) {
    enum { REMEMBERED = 256 };
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const char *told[REMEMBERED][2];
    static int count;
    pthread_mutex_lock(&lock);
    int at = 0;
    while (at < count && (told[at][0] != op || told[at][1] != why)) {
        at++;
    }
    const bool news = at == count && count < REMEMBERED;
    if (news) {
        told[count][0] = op;
        told[count++][1] = why;
    }
    pthread_mutex_unlock(&lock);
    return news;
}

bool ls_can_compute(const struct ls_device *device, const struct gg_tensor *node) {
    const char *why = ls_why_declined(&device->target, node);
    if (why && is_news(ls_host.op_name(node), why)) {
        const struct ls_subject subject = ls_subject_of(node);
        char text[LS_DESCRIPTION_SIZE];
        ls_log(LS_LOG_WARN, "declined %s: %s. If the host runs it elsewhere, logits may depend on the batch.",
               ls_describe(&subject, text, sizeof text), why);
    }
    const char *varies = ls_warning_for_node(node->name);
    if (!varies && node->src[0]) {
        varies = ls_warning_for_node(node->src[0]->name);
    }
    if (varies && is_news("any", varies)) {
        ls_log(LS_LOG_WARN, "%s", varies);
    }
    ls_note_operands(node);
    return !why;
}

static bool supports_op(struct gg_device *handle, const struct gg_tensor *node) {
    ls_note_pin(handle, node);
    const bool accepts = ls_can_compute(device_of(handle), node) && !ls_is_tried_elsewhere(handle, node);
    if (accepts) {
        ls_note_accepted(node);
    }
    return accepts;
}

static bool supports_buffer_type(struct gg_device *handle, struct gg_buffer_type *type) {
    return type == get_buffer_type(handle);
}

int64_t ls_narrowest_streamed(const struct ls_device *card) {
    if (ls_knobs()->stream_from) {
        return ls_knobs()->stream_from;
    }
    return card->target.is_reference ? INT64_MAX : NARROWEST_STREAMED;
}

static _Thread_local const struct gg_tensor *last_offered;

bool ls_was_just_offered(const struct gg_tensor *node) {
    return node == last_offered;
}

/* The scheduler asks only about what the ACCEL device has passed on, or about all work on weights in host memory if it
 * has no such device. llama.cpp's expert cache asks with a node that has no sources, to learn whether the CPU's share
 * of a batch would stay there. */
static bool offload_op(struct gg_device *handle, const struct gg_tensor *node) {
    if (!node->src[0]) {
        return node->ne[2] >= ls_narrowest_streamed(device_of(handle));
    }
    last_offered = node;
    return ls_can_stream(node) && !ls_is_tried_out(node);
}

void ls_init_device(struct ls_device *device, struct gg_registry *registry, int number) {
    snprintf(device->name, sizeof device->name, "LOCKSTEP%d", number);
    device->handle = (struct gg_device){.vtable = {.get_name = get_name,
                                                   .get_description = get_description,
                                                   .get_memory = get_memory,
                                                   .get_type = get_type,
                                                   .get_props = get_props,
                                                   .init_backend = ls_open_stream,
                                                   .get_buffer_type = get_buffer_type,
                                                   .get_host_buffer_type = get_host_buffer_type,
                                                   .supports_op = supports_op,
                                                   .supports_buft = supports_buffer_type,
                                                   .offload_op = offload_op,
                                                   .event_new = ls_new_event,
                                                   .event_free = ls_free_event,
                                                   .event_synchronize = ls_await_event},
                                        .registry = registry,
                                        .context = device};
    /* A guard needs memory of its own to put fences around. */
    if (device->target.is_reference && !ls_knobs()->guard) {
        device->handle.vtable.buffer_from_host_ptr = ls_borrow_memory;
    }
    ls_init_buffer_types(device);
}
