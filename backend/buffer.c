#include "backend/buffer.h"

#include "backend/deferral.h"
#include "backend/memory.h"
#include "compat/ggml/host.h"
#include "compat/ggml/layouts.h"
#include "env/log.h"

#include <stdio.h>
#include <stdlib.h>

bool ls_succeeded(struct ls_device *device, int code, const char *action, const char *name) {
    if (code && !atomic_exchange(&device->broken, true)) {
        ls_log(LS_LOG_ERROR, "%s: %s \"%s\" failed: %s", device->name, action, name, device->driver->explain(code));
    }
    return !code;
}

void ls_spoil(const struct ls_transfer *download) {
    for (size_t row = 0; row < download->rows; row++) {
        memset((char *)download->to + row * download->to_pitch, LS_NAN_BYTE, download->size);
    }
}

struct ls_transfer ls_upload(struct gg_tensor *tensor, const void *data, size_t offset, size_t size, size_t rows,
                             size_t tensor_pitch, size_t data_pitch) {
    return (struct ls_transfer){(char *)tensor->data + offset, data, size, rows, tensor_pitch, data_pitch};
}

struct ls_transfer ls_download(const struct gg_tensor *tensor, void *data, size_t offset, size_t size, size_t rows,
                               size_t tensor_pitch, size_t data_pitch) {
    return (struct ls_transfer){data, (char *)tensor->data + offset, size, rows, data_pitch, tensor_pitch};
}

struct ls_transfer ls_tensor_to_tensor(const struct gg_tensor *src, struct gg_tensor *dst) {
    return ls_upload(dst, src->data, 0, ls_host.tensor_bytes(src), 1, 0, 0);
}

static struct ls_device *device_of(struct gg_buffer_type *type) {
    return ((struct gg_device *)ls_host.device_of_type(type))->context;
}

static struct ls_device *owner(struct gg_buffer *buffer) {
    return device_of(ls_body_of(buffer)->type);
}

/* The owner, once it has done all that the host believes done. */
static struct ls_device *settled_owner(struct gg_buffer *buffer) {
    ls_finish_deferred(owner(buffer), NULL);
    return owner(buffer);
}

static void free_buffer(struct gg_buffer *buffer) {
    ls_release(settled_owner(buffer), ls_body_of(buffer)->context);
    free(ls_body_of(buffer)->context);
}

static void *get_base(struct gg_buffer *buffer) {
    return ((struct ls_memory *)ls_body_of(buffer)->context)->data;
}

static void memset_tensor(struct gg_buffer *buffer, struct gg_tensor *tensor, uint8_t value, size_t offset,
                          size_t size) {
    struct ls_device *device = settled_owner(buffer);
    ls_succeeded(device, device->driver->fill(device, NULL, (char *)tensor->data + offset, value, size), "filling",
                 tensor->name);
}

static void clear(struct gg_buffer *buffer, uint8_t value) {
    struct ls_device *device = settled_owner(buffer);
    ls_succeeded(device, device->driver->fill(device, NULL, get_base(buffer), value, ls_body_of(buffer)->size),
                 "clearing a buffer of", device->name);
}

static void set_rows(struct gg_buffer *buffer, struct gg_tensor *tensor, const void *data, size_t offset, size_t size,
                     size_t rows, size_t tensor_pitch, size_t data_pitch) {
    struct ls_device *device = settled_owner(buffer);
    const struct ls_transfer upload = ls_upload(tensor, data, offset, size, rows, tensor_pitch, data_pitch);
    if (!device->driver->post || !device->driver->post(device, &upload)) {
        ls_succeeded(device, device->driver->transfer(device, NULL, &upload), "writing", tensor->name);
    }
}

static void get_rows(struct gg_buffer *buffer, const struct gg_tensor *tensor, void *data, size_t offset, size_t size,
                     size_t rows, size_t tensor_pitch, size_t data_pitch) {
    struct ls_device *device = settled_owner(buffer);
    const struct ls_transfer download = ls_download(tensor, data, offset, size, rows, tensor_pitch, data_pitch);
    if (!ls_succeeded(device, device->driver->transfer(device, NULL, &download), "reading", tensor->name)) {
        ls_spoil(&download);
    }
}

static void set_tensor(struct gg_buffer *buffer, struct gg_tensor *tensor, const void *data, size_t offset,
                       size_t size) {
    set_rows(buffer, tensor, data, offset, size, 1, 0, 0);
}

static void get_tensor(struct gg_buffer *buffer, const struct gg_tensor *tensor, void *data, size_t offset,
                       size_t size) {
    get_rows(buffer, tensor, data, offset, size, 1, 0, 0);
}

static bool copy_tensor(struct gg_buffer *buffer, const struct gg_tensor *src, struct gg_tensor *dst) {
    struct ls_device *device = settled_owner(buffer);
    struct ls_device *source = ls_device_holding(src);
    if (!source || source->driver != device->driver) {
        return false;
    }
    ls_finish_deferred(source, NULL);
    const struct ls_transfer copy = ls_tensor_to_tensor(src, dst);
    ls_succeeded(device, device->driver->transfer(device, NULL, &copy), "copying", src->name);
    return true;
}

struct ls_device *ls_device_holding(const struct gg_tensor *tensor) {
    struct gg_buffer *buffer = gg_buffer_of(tensor);
    struct gg_buffer_vtable vtable = {0};
    if (buffer) {
        ls_read_vtable(LS_BUFFER, buffer, &vtable);
    }
    return vtable.free_buffer == free_buffer ? owner(buffer) : NULL;
}

static struct gg_buffer *new_buffer(struct gg_buffer_type *type, struct ls_memory memory, size_t size) {
    static const struct gg_buffer_vtable vtable = {
        .free_buffer = free_buffer,
        .get_base = get_base,
        .memset_tensor = memset_tensor,
        .set_tensor = set_tensor,
        .get_tensor = get_tensor,
        .set_tensor_2d = set_rows,
        .get_tensor_2d = get_rows,
        .cpy_tensor = copy_tensor,
        .clear = clear,
    };
    struct ls_memory *kept = malloc(sizeof *kept);
    if (!kept) {
        ls_log(LS_LOG_ERROR, "%s: cannot make a buffer: out of host memory", device_of(type)->name);
        ls_release(device_of(type), &memory);
        return NULL;
    }
    *kept = memory;
    return ls_new_buffer(type, &vtable, kept, size);
}

struct gg_buffer *ls_borrow_memory(struct gg_device *handle, void *data, size_t size, size_t largest_tensor) {
    (void)largest_tensor;
    struct ls_device *device = handle->context;
    return new_buffer(&device->memory, (struct ls_memory){.data = data, .size = size, .is_borrowed = true}, size);
}

static struct gg_buffer *allocate(struct gg_buffer_type *type, size_t size) {
    struct ls_device *device = device_of(type);
    struct ls_memory memory;
    const int code = ls_acquire(device, size, &memory);
    if (code) {
        size_t available = 0;
        size_t total = 0;
        device->driver->memory(device, &available, &total);
        ls_log(LS_LOG_ERROR, "%s: cannot allocate %.1f MiB%s, with %zu of %zu MiB free: %s", device->name,
               (double)size / (1 << 20), ls_fence_note(), available >> 20, total >> 20, device->driver->explain(code));
        return NULL;
    }
    return new_buffer(type, memory, size);
}

static void free_pinned(struct gg_buffer *buffer) {
    owner(buffer)->driver->release_pinned(ls_body_of(buffer)->context);
}

/* The host's own buffer functions serve for the rest, since this is ordinary memory. */
static struct gg_buffer *allocate_pinned(struct gg_buffer_type *type, size_t size) {
    struct ls_device *device = device_of(type);
    void *block = device->driver->allocate_pinned(device, size);
    if (!block) {
        ls_log(LS_LOG_WARN, "%s: cannot pin %.1f MiB of host memory; trying ordinary memory, which copies slower",
               device->name, (double)size / (1 << 20));
        return ls_host.alloc_buffer(ls_host.cpu_buffer_type(), size);
    }
    struct gg_buffer *buffer = ls_host.cpu_buffer_from_ptr(block, size);
    ls_body_of(buffer)->type = type;
    struct gg_buffer_vtable vtable = {0};
    ls_read_vtable(LS_BUFFER, buffer, &vtable);
    vtable.free_buffer = free_pinned;
    ls_write_vtable(LS_BUFFER, buffer, &vtable);
    return buffer;
}

static const char *type_name(struct gg_buffer_type *type) {
    const struct ls_device *device = device_of(type);
    return type == &device->pinned ? device->pinned_name : device->name;
}

/* The reference device's memory says no too, or other backends would take over work on it. */
static bool is_host(struct gg_buffer_type *type) {
    return type == &device_of(type)->pinned;
}

static size_t alignment(struct gg_buffer_type *type) {
    return is_host(type) ? LS_BUFFER_ALIGNMENT : ls_tensor_alignment();
}

void ls_init_buffer_types(struct ls_device *device) {
    struct gg_buffer_type_vtable vtable = {
        .get_name = type_name, .alloc_buffer = allocate, .get_alignment = alignment, .is_host = is_host};
    ls_init_buffer_type(&device->memory, &vtable, &device->handle);
    vtable.alloc_buffer = allocate_pinned;
    ls_init_buffer_type(&device->pinned, &vtable, &device->handle);
    snprintf(device->pinned_name, sizeof device->pinned_name, "%s_Host", device->name);
}
