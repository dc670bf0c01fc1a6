/* The plugin named by LAZY_CARD_PLUGIN, with its reference devices turned into cards that are as late as a GPU may be:
 * work on a queue is done only when something waits for it. So a missing wait changes a result on every run.
 *
 * LAZY_CARD_LACKS=pinned or =memory refuses the uploader's allocation of that kind, and =all-pinned every large one.
 * With =steering the plugin cannot change what the host's own devices answer.
 * LAZY_CARD_BYTES is the memory that a card reports, and its largest allocation. At exit it prints how many uploads began while a kernel was still queued. */
#include "backend/driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_PINNED = 64, LARGE = 4096, UPLOADER = 32 << 20 };

/* A place in a queue. */
struct event {
    struct queue *queue;
    size_t count;
};

struct command {
    enum { COPY, LAUNCH, WAIT } kind;
    struct ls_transfer copy;
    int kernel;
    union ls_kernel_args args;
    struct ls_launch_config how;
    struct event event;
    struct command *next;
};

struct queue {
    const struct ls_device *device;
    struct command *first, *last;
    size_t given, done;
    struct queue *older;
};

static const struct ls_driver *eager;
static struct ls_driver lazy;
static struct gg_backend *(*open_backend)(struct gg_device *, const char *);
static struct queue *newest;
static struct ls_bytes pinned[MOST_PINNED];
static int queued_kernels, overlaps;

static bool lacks(const char *what) {
    const char *lacking = getenv("LAZY_CARD_LACKS");
    return lacking && strcmp(lacking, what) == 0;
}

// NOLINTNEXTLINE(misc-no-recursion): a queue can wait only for what was queued earlier
static int reach(struct event event) {
    int code = 0;
    for (struct queue *queue = event.queue; queue && queue->done < event.count && !code; queue->done++) {
        struct command *command = queue->first;
        queue->first = command->next;
        queued_kernels -= command->kind == LAUNCH;
        code = command->kind == WAIT   ? reach(command->event)
               : command->kind == COPY ? eager->transfer(queue->device, NULL, &command->copy)
                                       : eager->launch(queue->device, command->kernel, &command->args, &command->how);
        free(command);
    }
    return code;
}

static int push(struct queue *queue, const struct command *command) {
    struct command *kept = aligned_alloc(_Alignof(struct command), sizeof *kept);
    if (!kept) {
        return ENOMEM;
    }
    *kept = *command;
    *(queue->first ? &queue->last->next : &queue->first) = kept;
    queue->last = kept;
    queue->given++;
    return 0;
}

static bool is_pinned(const void *memory) {
    for (int i = 0; i < MOST_PINNED; i++) {
        if ((uintptr_t)memory - (uintptr_t)pinned[i].data < (uintptr_t)pinned[i].size) {
            return true;
        }
    }
    return false;
}

static void *allocate_pinned(const struct ls_device *device, size_t size) {
    const bool refuses = (lacks("pinned") && size >= UPLOADER) || (lacks("all-pinned") && size >= LARGE);
    for (int i = 0; i < MOST_PINNED && !refuses; i++) {
        if (!pinned[i].data) {
            void *block = eager->allocate_pinned(device, size);
            pinned[i] = (struct ls_bytes){block, block ? (int64_t)size : 0};
            return block;
        }
    }
    return NULL;
}

/* llama.cpp frees its logits with their download pending, and relies on cudaFreeHost to wait. */
static void release_pinned(void *block) {
    for (struct queue *queue = newest; queue; queue = queue->older) {
        reach((struct event){queue, queue->given});
    }
    for (int i = 0; i < MOST_PINNED; i++) {
        pinned[i] = pinned[i].data == block ? (struct ls_bytes){0} : pinned[i];
    }
    eager->release_pinned(block);
}

static void memory(const struct ls_device *device, size_t *available, size_t *total) {
    const char *bytes = getenv("LAZY_CARD_BYTES");
    eager->memory(device, available, total);
    if (bytes) {
        *available = *total = strtoull(bytes, NULL, 10);
    }
}

static int allocate(const struct ls_device *device, size_t size, void **block) {
    size_t available = 0;
    size_t total = 0;
    memory(device, &available, &total);
    return size > available || (lacks("memory") && size >= UPLOADER) ? ENOMEM : eager->allocate(device, size, block);
}

static int transfer(const struct ls_device *device, void *queue, const struct ls_transfer *copy) {
    overlaps += queue && queued_kernels && is_pinned(copy->from);
    return queue ? push(queue, &(struct command){.kind = COPY, .copy = *copy}) : eager->transfer(device, NULL, copy);
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *how) {
    (void)device;
    queued_kernels++;
    return push(how->queue, &(struct command){.kind = LAUNCH, .kernel = kernel, .args = *args, .how = *how});
}

static int open_queue(const struct ls_device *device, void **opened) {
    struct queue *queue = calloc(1, sizeof *queue);
    if (!queue) {
        return ENOMEM;
    }
    *queue = (struct queue){.device = device, .older = newest};
    newest = queue;
    const int code = eager->open_queue(device, opened);
    *opened = queue;
    return code;
}

static int signal_event(const struct ls_device *device, void *queue, void *event) {
    (void)device;
    *(struct event *)event = (struct event){queue, ((struct queue *)queue)->given};
    return 0;
}

static int await_event(const struct ls_device *device, void *queue, void *event) {
    (void)device;
    const struct event place = *(struct event *)event;
    return queue ? push(queue, &(struct command){.kind = WAIT, .event = place}) : reach(place);
}

static int drain(const struct ls_device *device, void *queue) {
    (void)device;
    return reach((struct event){queue, ((struct queue *)queue)->given});
}

/* The queue stays, since an event may outlive it. */
static void close_queue(const struct ls_device *device, void *queue) {
    drain(device, queue);
    eager->close_queue(device, NULL);
}

static void *new_event(const struct ls_device *device) {
    (void)device;
    return calloc(1, sizeof(struct event));
}

/* Gives the host's own devices their answers back, so that a test can see what the plugin steers around. */
static struct gg_backend *open_unsteered(struct gg_device *handle, const char *params) {
    struct gg_device *(*named)(const char *) =
        (struct gg_device * (*)(const char *)) dlsym(RTLD_DEFAULT, "ggml_backend_dev_by_name");
    struct gg_device *hosts[] = {named("CPU"), named("BLAS")};
    const struct gg_device cpu = *hosts[0];
    const struct gg_device blas = hosts[1] ? *hosts[1] : cpu;
    struct gg_backend *backend = open_backend(handle, params);
    *hosts[0] = cpu;
    if (hosts[1]) {
        *hosts[1] = blas;
    }
    return backend;
}

static void report(void) {
    fprintf(stderr, "lazy card: %d uploads overlapped\n", overlaps);
}

__attribute__((visibility("default"))) struct gg_registry *ggml_backend_init(void);

struct gg_registry *ggml_backend_init(void) {
    void *plugin = dlopen(getenv("LAZY_CARD_PLUGIN"), RTLD_NOW);
    struct gg_registry *(*init)(void) = plugin ? (struct gg_registry * (*)(void)) dlsym(plugin, __func__) : NULL;
    struct gg_registry *registry = init ? init() : NULL;
    for (size_t i = 0; registry && i < registry->vtable.get_device_count(registry); i++) {
        struct ls_device *device = registry->vtable.get_device(registry, i)->context;
        if (!device->is_accel) {
            eager = device->driver;
            device->driver = &lazy;
            device->handle.vtable.buffer_from_host_ptr = NULL;
            open_backend = device->handle.vtable.init_backend;
            device->handle.vtable.init_backend = lacks("steering") ? open_unsteered : open_backend;
        }
    }
    if (!eager) {
        return NULL;
    }
    lazy = *eager;
    lazy.memory = memory;
    lazy.allocate = allocate;
    lazy.allocate_pinned = allocate_pinned;
    lazy.release_pinned = release_pinned;
    lazy.is_pinned = is_pinned;
    lazy.transfer = transfer;
    lazy.launch = launch;
    lazy.open_queue = open_queue;
    lazy.close_queue = close_queue;
    lazy.drain = drain;
    lazy.new_event = new_event;
    lazy.free_event = free;
    lazy.signal = signal_event;
    lazy.await = await_event;
    atexit(report);
    return registry;
}
