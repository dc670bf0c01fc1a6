#include "tests/backend/scenarios/spy.h"

#include "backend/driver.h"
#include "ops/ops.h"

#include <stdlib.h>

static struct {
    struct ls_device *device;
    const struct ls_driver *real;
    struct ls_driver driver;
    spy_hook *hook;
    void *queue, *allocated;
    size_t allocated_size;
    int launches;
} spy;

static int note_allocation(const struct ls_device *device, size_t size, void **memory) {
    const int code = spy.real->allocate(device, size, memory);
    spy.allocated = code ? NULL : *memory;
    spy.allocated_size = size;
    return code;
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *how) {
    const struct ls_launch *planned = (const void *)((const char *)args - offsetof(struct ls_launch, args));
    struct ls_launch_config changed = *how;
    spy.launches += planned->scratch > 0;
    if (planned->scratch && spy.hook) {
        spy.queue = how->queue;
        changed.scratch = spy.hook(how->scratch, (size_t)planned->scratch);
        spy.queue = NULL;
    }
    return spy.real->launch(device, kernel, args, &changed);
}

void spy_begin(ggml_backend_dev_t device, spy_hook *hook) {
    spy.device = ((struct gg_device *)device)->context;
    spy.real = spy.device->driver;
    spy.driver = *spy.real;
    spy.driver.allocate = note_allocation;
    spy.driver.launch = launch;
    spy.device->driver = &spy.driver;
    spy.hook = hook;
    spy.launches = 0;
}

int spy_end(void) {
    spy.device->driver = spy.real;
    return spy.launches;
}

bool spy_saw_allocation(const void *memory, size_t size) {
    return memory == spy.allocated && size == spy.allocated_size;
}

bool spy_reads_nan(const void *memory, size_t size) {
    uint8_t *bytes = allocate(size);
    const struct ls_transfer download = {.to = bytes, .from = memory, .size = size, .rows = 1};
    bool all =
        !(spy.queue && spy.real->drain(spy.device, spy.queue)) && !spy.real->transfer(spy.device, NULL, &download);
    for (size_t i = 0; i < size; i++) {
        all &= bytes[i] == 0xFF;
    }
    free(bytes);
    return all;
}
