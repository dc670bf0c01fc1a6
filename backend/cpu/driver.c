/* The reference device: host memory, and kernels that have ended when their launch returns. */
#include "backend/driver.h"
#include "backend/cpu/simd.h"
#include "backend/host_memory.h"
#include "backend/pages.h"
#include "env/knobs.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

static const char *explain(int code) {
    return code == ENOMEM ? "out of memory" : strerror(code);
}

static void memory(const struct ls_device *device, size_t *available, size_t *total) {
    (void)device;
    *total = ls_physical_memory();
    *available = ls_available_memory(*total);
}

static int allocate(const struct ls_device *device, size_t size, void **block) {
    (void)device;
    /* With overcommit a hopeless request would succeed here and kill the process later. */
    return size > ls_physical_memory() ? ENOMEM : posix_memalign(block, LS_BUFFER_ALIGNMENT, size);
}

static void release(const struct ls_device *device, void *block) {
    (void)device;
    free(block);
}

static void *allocate_pinned(const struct ls_device *device, size_t size) {
    void *block = NULL;
    return allocate(device, size, &block) ? NULL : block;
}

static int fill(const struct ls_device *device, void *queue, void *block, uint8_t value, size_t size) {
    (void)device, (void)queue;
    memset(block, value, size);
    return 0;
}

static int transfer(const struct ls_device *device, void *queue, const struct ls_transfer *rows) {
    (void)device, (void)queue;
    for (size_t row = 0; row < rows->rows; row++) {
        memmove((char *)rows->to + row * rows->to_pitch, (const char *)rows->from + row * rows->from_pitch, rows->size);
    }
    return 0;
}

static int open_queue(const struct ls_device *device, void **queue) {
    (void)device;
    *queue = NULL;
    ls_pool_hold();
    return 0;
}

static void close_queue(const struct ls_device *device, void *queue) {
    (void)device, (void)queue;
    ls_pool_drop();
}

static int drain(const struct ls_device *device, void *queue) {
    (void)device, (void)queue;
    return 0;
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *how) {
    (void)device;
    how->trace->running = how->tag;
#define LAUNCH(name, type)                                                                                             \
    case LS_KERNEL_##name: return ls_simd()->name(&args->name, how);
    switch (kernel) {
        LS_KERNELS(LAUNCH)
    default: return EINVAL;
    }
}

static const struct ls_driver driver = {
    .explain = explain,
    .memory = memory,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = free,
    .map_pages = ls_map_host_pages,
    .unmap_pages = ls_unmap_host_pages,
    .fill = fill,
    .transfer = transfer,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .drain = drain,
    .launch = launch,
};

static int thread_count(void) {
    enum { MOST_BY_DEFAULT = 64 };
    cpu_set_t cores;
    if (ls_knobs()->threads) {
        return ls_knobs()->threads;
    }
    return sched_getaffinity(0, sizeof cores, &cores) ? 1 : (int)ls_min(CPU_COUNT(&cores), MOST_BY_DEFAULT);
}

void ls_make_reference_device(struct ls_device *device) {
    device->driver = &driver;
    device->target = (struct ls_target){.is_reference = true, .sm_count = thread_count()};
    snprintf(device->description, sizeof device->description, "Lockstep reference (CPU, %s, %d thread%s)",
             ls_simd()->name, device->target.sm_count, device->target.sm_count == 1 ? "" : "s");
}
