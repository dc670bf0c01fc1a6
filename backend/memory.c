#include "backend/memory.h"

#include "env/knobs.h"

static bool is_fenced(void) {
    return ls_knobs()->guard == LS_GUARD_AFTER || ls_knobs()->guard == LS_GUARD_BEFORE;
}

static int place(const struct ls_device *device, size_t size, struct ls_memory *memory) {
    void *start = NULL;
    size_t mapped = size;
    const int code = is_fenced() ? device->driver->map_pages(device, &mapped, &start)
                                 : device->driver->allocate(device, size, &start);
    if (!code) {
        const size_t offset = ls_knobs()->guard == LS_GUARD_AFTER ? mapped - size : 0;
        *memory = (struct ls_memory){
            .data = (char *)start + offset, .size = size, .pages = is_fenced() ? start : NULL, .mapped = mapped};
    }
    return code;
}

/* How many bytes at the end of fresh memory are filled. Under `exact` they are those that may be padding,
 * which a kernel reads and ignores, and which initcheck would report. ggml counts the last tensor's padding
 * into the size, so where it begins is not known here. */
static size_t filled_tail(size_t size) {
    const int guard = ls_knobs()->guard;
    return guard == LS_GUARD_NAN ? size : guard == LS_GUARD_EXACT ? LS_VEC16 - 1 : 0;
}

int ls_acquire(const struct ls_device *device, size_t size, struct ls_memory *memory) {
    const size_t vec16s = size > SIZE_MAX - LS_VEC16 ? SIZE_MAX / LS_VEC16 : (size + LS_VEC16 - 1) / LS_VEC16;
    *memory = (struct ls_memory){0};
    int code = place(device, (vec16s ? vec16s : 1) * LS_VEC16, memory);
    const size_t tail = filled_tail(memory->size);
    if (!code && tail) {
        code = device->driver->fill(device, NULL, memory->data + memory->size - tail, LS_NAN_BYTE, tail);
    }
    if (code) {
        ls_release(device, memory);
    }
    return code;
}

void ls_release(const struct ls_device *device, struct ls_memory *memory) {
    if (memory->pages) {
        device->driver->unmap_pages(device, memory->pages, memory->mapped);
    } else if (memory->data && !memory->is_borrowed) {
        device->driver->release(device, memory->data);
    }
    *memory = (struct ls_memory){0};
}

/* ggml pads each tensor to the alignment, and an overrun of the last one must not hide in that padding. */
size_t ls_tensor_alignment(void) {
    return ls_knobs()->guard == LS_GUARD_OFF ? LS_BUFFER_ALIGNMENT : LS_VEC16;
}

const char *ls_fence_note(void) {
    return is_fenced() ? " between unmapped pages (LOCKSTEP_GUARD)" : "";
}
