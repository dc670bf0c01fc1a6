#include "backend/guard.h"

#include "env/knobs.h"

static int hand_out(const struct ls_device *device, struct ls_memory *scratch, size_t size,
                    struct ls_launch_config *how) {
    int code = 0;
    size_t offset = 0;
    switch (ls_knobs()->guard) {
    case LS_GUARD_AFTER: offset = scratch->size - size; break;
    case LS_GUARD_EXACT:
        ls_release(device, scratch);
        code = ls_acquire(device, size, scratch);
        break;
    case LS_GUARD_NAN:
        code = device->driver->fill(device, how->queue, scratch->data, LS_NAN_BYTE, size);
        how->opens_graph = true; /* the fill is not a kernel, so no PDL after it */
        break;
    default: break;
    }
    how->scratch = code ? NULL : scratch->data + offset;
    return code;
}

int ls_launch_guarded(const struct ls_device *device, struct ls_memory *scratch, const struct ls_launch *launch,
                      struct ls_launch_config how) {
    /* A kernel can fault before it has written its tag. So where faults are sought, launches run one at a time and the
     * tag is written for them. */
    const bool alone = ls_knobs()->guard != LS_GUARD_NAN;
    if (alone) {
        how.trace->running = how.tag;
    }
    const size_t size = (size_t)ls_round_up(launch->scratch, LS_VEC16);
    how.scratch = NULL;
    int code = size ? hand_out(device, scratch, size, &how) : 0;
    if (code) {
        return code;
    }
    code = device->driver->launch(device, launch->kernel, &launch->args, &how);
    if (code || !alone) {
        return code;
    }
    return device->driver->drain(device, how.queue);
}
