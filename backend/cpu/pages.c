/* The reference device's fenced pages. */
#include "backend/pages.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

/* A whole row of a tensor can be longer than a page, and must not step over the fence. */
#define FENCE ((size_t)2 << 20)

int ls_map_host_pages(const struct ls_device *device, size_t *size, void **pages) {
    size_t available = 0;
    size_t total = 0;
    device->driver->memory(device, &available, &total);
    if (*size > total) {
        return ENOMEM;
    }
    *size = (size_t)ls_round_up((int64_t)*size, sysconf(_SC_PAGESIZE));
    char *range = mmap(NULL, *size + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (range == MAP_FAILED) {
        return errno;
    }
    *pages = range + FENCE;
    if (mprotect(*pages, *size, PROT_READ | PROT_WRITE)) {
        const int code = errno;
        ls_unmap_host_pages(device, *pages, *size);
        return code;
    }
    return 0;
}

void ls_unmap_host_pages(const struct ls_device *device, void *pages, size_t size) {
    (void)device;
    munmap((char *)pages - FENCE, size + 2 * FENCE);
}
