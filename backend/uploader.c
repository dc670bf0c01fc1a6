#include "backend/uploader.h"

#include "env/log.h"
#include "kernels/cpu/runtime.h"

enum { CHUNK = 8 << 20, PINNED_CHUNKS = 4, BYTES_A_TASK = 128 << 10 };

static void release_memory_and_events(struct ls_uploader *uploader, const struct ls_device *device) {
    for (int i = 0; i < LS_RING_CHUNKS; i++) {
        if (uploader->arrived[i]) {
            device->driver->free_event(uploader->arrived[i]);
        }
        if (uploader->taken[i]) {
            device->driver->free_event(uploader->taken[i]);
        }
    }
    if (uploader->pinned) {
        device->driver->release_pinned(uploader->pinned);
    }
    ls_release(device, &uploader->ring);
}

/* Returns NULL, or what it lacks. */
static const char *acquire(struct ls_uploader *uploader, const struct ls_device *device) {
    const struct ls_driver *driver = device->driver;
    uploader->pinned = driver->allocate_pinned(device, (size_t)PINNED_CHUNKS * CHUNK);
    if (!uploader->pinned) {
        return "pinned host memory";
    }
    if (ls_acquire(device, (size_t)LS_RING_CHUNKS * CHUNK, &uploader->ring)) {
        return "device memory";
    }
    for (int i = 0; driver->new_event && i < LS_RING_CHUNKS; i++) {
        uploader->arrived[i] = driver->new_event(device);
        uploader->taken[i] = driver->new_event(device);
        if (!uploader->arrived[i] || !uploader->taken[i]) {
            return "events";
        }
    }
    return driver->open_queue(device, &uploader->queue) ? "queues" : NULL;
}

bool ls_uploader_open(struct ls_uploader *uploader, const struct ls_device *device) {
    if (!uploader->is_tried) {
        const char *lacking = acquire(uploader, device);
        uploader->is_tried = true;
        uploader->is_open = !lacking;
        if (lacking) {
            ls_log(LS_LOG_WARN, "%s: out of %s, so weights in host memory are copied by a slower route", device->name,
                   lacking);
            release_memory_and_events(uploader, device);
        }
    }
    return uploader->is_open;
}

void ls_uploader_close(struct ls_uploader *uploader, const struct ls_device *device) {
    if (uploader->is_open) {
        device->driver->close_queue(device, uploader->queue);
        release_memory_and_events(uploader, device);
    }
}

static int copy_bytes(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_transfer *copy = args;
    memcpy((char *)copy->to + first, (const char *)copy->from + first, (size_t)(end - first));
    return 0;
}

/* One thread copies far slower than the bus, which is why the driver's own copy from mapped memory is slow. */
static int pin(const struct ls_uploader *uploader, const struct ls_device *device, struct ls_transfer *chunk,
               int threads) {
    void *last_use = uploader->arrived[(uploader->sent - PINNED_CHUNKS) % LS_RING_CHUNKS];
    const int code = last_use ? device->driver->await(device, NULL, last_use) : 0;
    const struct ls_transfer copy = {.to = uploader->pinned + (size_t)(uploader->sent % PINNED_CHUNKS) * CHUNK,
                                     .from = chunk->from};
    chunk->from = copy.to;
    const struct ls_launch_config how = {.sm_count = threads};
    return code ? code : ls_pool_run(copy_bytes, &copy, &how, (int64_t)chunk->size, BYTES_A_TASK);
}

/* A device that finishes each call before it returns has no events. */
static int move(const struct ls_device *device, void *queue, void *after, const struct ls_transfer *chunk, void *done) {
    const struct ls_driver *driver = device->driver;
    int code = after ? driver->await(device, queue, after) : 0;
    if (!code) {
        code = driver->transfer(device, queue, chunk);
    }
    return code || !done ? code : driver->signal(device, queue, done);
}

int ls_uploader_send(struct ls_uploader *uploader, const struct ls_executor *executor, const struct ls_transfer *upload,
                     int threads) {
    const struct ls_device *device = executor->device;
    const bool is_pinned = device->driver->is_pinned && device->driver->is_pinned(upload->from);
    uploader->reads_source |= is_pinned;
    int code = 0;
    for (size_t at = 0; at < upload->size && !code; at += CHUNK, uploader->sent++) {
        const unsigned place = uploader->sent % LS_RING_CHUNKS;
        const size_t size = (size_t)ls_min((int64_t)(upload->size - at), CHUNK);
        char *in_ring = uploader->ring.data + (size_t)place * CHUNK;
        struct ls_transfer inward = {.to = in_ring, .from = (const char *)upload->from + at, .size = size, .rows = 1};
        const struct ls_transfer onward = {.to = (char *)upload->to + at, .from = in_ring, .size = size, .rows = 1};
        code = is_pinned ? 0 : pin(uploader, device, &inward, threads);
        if (!code) {
            code = move(device, uploader->queue, uploader->taken[place], &inward, uploader->arrived[place]);
        }
        if (!code) {
            code = move(device, executor->queue, uploader->arrived[place], &onward, uploader->taken[place]);
        }
    }
    return code;
}

int ls_uploader_let_go(struct ls_uploader *uploader, const struct ls_device *device) {
    const bool waits = uploader->reads_source;
    uploader->reads_source = false;
    return waits ? device->driver->drain(device, uploader->queue) : 0;
}
