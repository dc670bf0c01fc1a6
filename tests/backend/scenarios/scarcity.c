#include "tests/backend/scenarios/scarcity.h"

#include "backend/driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CUDA_OUT_OF_MEMORY = 2 };

static struct {
    struct ls_device *device;
    const struct ls_driver *real;
    struct ls_driver driver;
    bool on_gpu;
    atomic_int countdown, held;
    _Atomic(const char *) refused;
} scarcity;

static bool refuses(const char *function) {
    const bool due = atomic_fetch_sub(&scarcity.countdown, 1) == 1;
    if (due) {
        scarcity.refused = function;
        errno = ENOMEM;
    }
    return due;
}

static int refusal_code(void) {
    return scarcity.on_gpu ? CUDA_OUT_OF_MEMORY : ENOMEM;
}

static void *hold(void *thing) {
    scarcity.held += thing != NULL;
    return thing;
}

static int hold_unless(int code) {
    scarcity.held += code == 0;
    return code;
}

static void *scarce_malloc(size_t size) {
    return refuses("malloc") ? NULL : hold(malloc(size));
}

static void *scarce_calloc(size_t count, size_t size) {
    return refuses("calloc") ? NULL : hold(calloc(count, size));
}

static int scarce_posix_memalign(void **block, size_t alignment, size_t size) {
    return refuses("posix_memalign") ? ENOMEM : hold_unless(posix_memalign(block, alignment, size));
}

static void scarce_free(void *block) {
    scarcity.held -= block != NULL;
    free(block);
}

static void *scarce_mmap(void *address, size_t size, int access, int flags, int file, off_t offset) {
    void *pages = refuses("mmap") ? MAP_FAILED : mmap(address, size, access, flags, file, offset);
    hold_unless(pages == MAP_FAILED);
    return pages;
}

static int scarce_mprotect(void *pages, size_t size, int access) {
    return refuses("mprotect") ? -1 : mprotect(pages, size, access);
}

static int scarce_munmap(void *pages, size_t size) {
    scarcity.held--;
    return munmap(pages, size);
}

static int scarce_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) {
    return refuses("pthread_create") ? EAGAIN : hold_unless(pthread_create(thread, how, run, argument));
}

static int scarce_pthread_join(pthread_t thread, void **result) {
    scarcity.held--;
    return pthread_join(thread, result);
}

#define IMPORT(name)                                                                                                   \
    { #name, (void *)(name), (void *)scarce_##name }
static const struct import {
    const char *name;
    void *real, *scarce;
} imports[] = {IMPORT(malloc),   IMPORT(calloc), IMPORT(posix_memalign), IMPORT(free),        IMPORT(mmap),
               IMPORT(mprotect), IMPORT(munmap), IMPORT(pthread_create), IMPORT(pthread_join)};

static uintptr_t dynamic_entry(const struct link_map *library, int64_t tag) {
    const Elf64_Dyn *entry = library->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) {
        entry++;
    }
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

static void redirect_table(const struct link_map *library, int64_t table_tag, int64_t size_tag, bool scarce) {
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic_entry(library, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(library, DT_STRTAB);
    const Elf64_Rela *table = (const Elf64_Rela *)dynamic_entry(library, table_tag);
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; symbols && names && table && i < dynamic_entry(library, size_tag) / sizeof *table; i++) {
        const uintptr_t slot = library->l_addr + table[i].r_offset;
        for (const struct import *import = imports; import < imports + COUNT(imports); import++) {
            if (strcmp(names + symbols[ELF64_R_SYM(table[i].r_info)].st_name, import->name) != 0) {
                continue;
            }
            if (mprotect((void *)(slot / page * page), page, PROT_READ | PROT_WRITE) != 0) {
                die("cannot redirect the plugin's %s: %s", import->name, strerror(errno));
            }
            *(void **)slot = scarce ? import->scarce : import->real;
        }
    }
}

/* Rewrites the addresses that the loader gave the plugin, so that no other library's calls are touched, and the
 * sanitizers still see them all. */
static void redirect_imports(bool scarce) {
    Dl_info info;
    struct link_map *library = NULL;
    if (!dladdr1(scarcity.real, &info, (void **)&library, RTLD_DL_LINKMAP)) {
        die("cannot find the plugin among the loaded libraries");
    }
    redirect_table(library, DT_JMPREL, DT_PLTRELSZ, scarce);
    redirect_table(library, DT_RELA, DT_RELASZ, scarce);
}

static int allocate_memory(const struct ls_device *device, size_t size, void **memory) {
    return refuses("allocate") ? refusal_code() : hold_unless(scarcity.real->allocate(device, size, memory));
}

static void release(const struct ls_device *device, void *memory) {
    scarcity.held--;
    scarcity.real->release(device, memory);
}

static void *allocate_pinned(const struct ls_device *device, size_t size) {
    return refuses("allocate_pinned") ? NULL : hold(scarcity.real->allocate_pinned(device, size));
}

static void release_pinned(void *memory) {
    scarcity.held--;
    scarcity.real->release_pinned(memory);
}

static int map_pages(const struct ls_device *device, size_t *size, void **pages) {
    return refuses("map_pages") ? refusal_code() : hold_unless(scarcity.real->map_pages(device, size, pages));
}

static void unmap_pages(const struct ls_device *device, void *pages, size_t size) {
    scarcity.held--;
    scarcity.real->unmap_pages(device, pages, size);
}

static int open_queue(const struct ls_device *device, void **queue) {
    return refuses("open_queue") ? refusal_code() : hold_unless(scarcity.real->open_queue(device, queue));
}

static void close_queue(const struct ls_device *device, void *queue) {
    scarcity.held--;
    scarcity.real->close_queue(device, queue);
}

static void *new_event(const struct ls_device *device) {
    return refuses("new_event") ? NULL : hold(scarcity.real->new_event(device));
}

static void free_event(void *event) {
    scarcity.held--;
    scarcity.real->free_event(event);
}

static void *end_capture(void *queue) {
    void *cuda_graph = scarcity.real->end_capture(queue);
    if (cuda_graph && refuses("end_capture")) {
        scarcity.real->free_cuda_graph(cuda_graph);
        return NULL;
    }
    return hold(cuda_graph);
}

static void free_cuda_graph(void *cuda_graph) {
    scarcity.held--;
    scarcity.real->free_cuda_graph(cuda_graph);
}

void scarcity_begin(const struct stage *stage, int number) {
    scarcity.device = ((struct gg_device *)stage->device)->context;
    scarcity.on_gpu = stage->on_gpu;
    scarcity.countdown = number;
    scarcity.held = 0;
    scarcity.refused = NULL;
    scarcity.real = scarcity.device->driver;
    struct ls_driver *driver = &scarcity.driver;
    *driver = *scarcity.real;
    driver->allocate = allocate_memory;
    driver->release = release;
    driver->allocate_pinned = allocate_pinned;
    driver->release_pinned = release_pinned;
    driver->map_pages = map_pages;
    driver->unmap_pages = unmap_pages;
    driver->open_queue = open_queue;
    driver->close_queue = close_queue;
    if (stage->on_gpu) {
        driver->new_event = new_event;
        driver->free_event = free_event;
        driver->end_capture = end_capture;
        driver->free_cuda_graph = free_cuda_graph;
    } else { /* on a GPU the CUDA runtime, which is linked into the plugin, makes the same calls */
        redirect_imports(true);
    }
    scarcity.device->driver = driver;
}

const char *scarcity_refused(void) {
    return scarcity.refused;
}

struct scarcity_outcome scarcity_end(void) {
    if (!scarcity.on_gpu) {
        redirect_imports(false);
    }
    scarcity.device->driver = scarcity.real;
    return (struct scarcity_outcome){scarcity.refused, scarcity.held};
}
