#include "tests/backend/scenarios/faults.h"

#include "backend/driver.h"
#include "compat/ggml/host.h"
#include "tests/common/tables.h"

#include <string.h>

#define FAULTS(X)                                                                                                      \
    X(HOST_MEMORY, "host-memory")                                                                                      \
    X(ACCEPTS_ALL, "accepts-all")                                                                                      \
    X(MEMSET_OFFSET, "memset-offset")                                                                                  \
    X(LOST_PITCH, "lost-pitch")                                                                                        \
    X(SHORT_DOWNLOAD, "short-download")                                                                                \
    X(EARLY_EVENT, "early-event")                                                                                      \
    X(LOST_COPY, "lost-copy")                                                                                          \
    X(STALE_GRAPH, "stale-graph")                                                                                      \
    X(REFUSES_GRAPHS, "refuses-graphs")                                                                                \
    X(OTHER_FAMILY, "other-family")                                                                                    \
    X(LEAK, "leak")                                                                                                    \
    X(OVERCOMMIT, "overcommit")                                                                                        \
    X(QUIET_FAILURE, "quiet-failure")
#define ENUM_ITEM(item, name) item,
#define NAME_ITEM(item, name) name,
enum fault { FAULTS(ENUM_ITEM) FAULT_COUNT };
static const char *const names[] = {FAULTS(NAME_ITEM) NULL};

static enum fault planted;
static struct gg_registry_vtable real_registry;
static struct gg_device_vtable real_device;
static struct gg_buffer_type_vtable real_type;
static struct gg_buffer_vtable real_buffer;
static struct gg_backend_vtable real_backend;

static bool says_host(struct gg_buffer_type *type) {
    (void)type;
    return true;
}

static bool accepts(struct gg_device *device, const struct gg_tensor *node) {
    (void)device, (void)node;
    return true;
}

static void memset_at_start(struct gg_buffer *buffer, struct gg_tensor *tensor, uint8_t value, size_t offset,
                            size_t size) {
    (void)offset;
    real_buffer.memset_tensor(buffer, tensor, value, 0, size);
}

static struct gg_buffer *alloc_buffer(struct gg_buffer_type *type, size_t size) {
    struct gg_buffer *buffer = real_type.alloc_buffer(type, planted == OVERCOMMIT && size >> 40 ? 1 : size);
    if (!buffer && planted == LEAK) { /* only on the path of an error */
        real_type.alloc_buffer(type, 1);
    }
    if (buffer && planted == MEMSET_OFFSET) {
        ls_read_vtable(LS_BUFFER, buffer, &real_buffer);
        struct gg_buffer_vtable vtable = real_buffer;
        vtable.memset_tensor = memset_at_start;
        ls_write_vtable(LS_BUFFER, buffer, &vtable);
    }
    return buffer;
}

static void set_rows_densely(struct gg_backend *backend, struct gg_tensor *tensor, const void *data, size_t offset,
                             size_t size, size_t rows, size_t tensor_pitch, size_t data_pitch) {
    (void)data_pitch;
    real_backend.set_tensor_2d_async(backend, tensor, data, offset, size, rows, tensor_pitch, size);
}

static void get_short(struct gg_backend *backend, const struct gg_tensor *tensor, void *data, size_t offset,
                      size_t size) {
    real_backend.get_tensor_async(backend, tensor, data, offset, size - 1);
}

/* A download that no event waits for: it is held until the next synchronize. */
static struct download {
    const struct gg_tensor *tensor;
    void *data;
    size_t offset, size;
} held;

static void get_later(struct gg_backend *backend, const struct gg_tensor *tensor, void *data, size_t offset,
                      size_t size) {
    (void)backend;
    held = (struct download){tensor, data, offset, size};
}

static void synchronize_with_held(struct gg_backend *backend) {
    if (held.tensor) {
        real_backend.get_tensor_async(backend, held.tensor, held.data, held.offset, held.size);
    }
    held.tensor = NULL;
    real_backend.synchronize(backend);
}

static bool copy_nothing(struct gg_backend *from, struct gg_backend *to, const struct gg_tensor *src,
                         struct gg_tensor *dst) {
    (void)from, (void)to, (void)src, (void)dst;
    return true;
}

/* From the third run in a row of one graph, its last node keeps the result that it had. */
static enum gg_status compute_stale(struct gg_backend *backend, struct gg_graph *graph) {
    static _Thread_local const void *last;
    static _Thread_local int runs;
    runs = graph->nodes == last ? runs + 1 : 1;
    last = graph->nodes;
    struct gg_graph shorter = *graph;
    shorter.n_nodes -= runs > 2 && graph->n_nodes > 0;
    return real_backend.graph_compute(backend, &shorter);
}

static enum gg_status compute_untruthfully(struct gg_backend *backend, struct gg_graph *graph) {
    real_backend.graph_compute(backend, graph);
    return planted == QUIET_FAILURE ? GG_SUCCESS : GG_FAILED;
}

static struct gg_backend *init_backend(struct gg_device *device, const char *params) {
    struct gg_backend *backend = real_device.init_backend(device, params);
    if (!backend) {
        return NULL;
    }
    if (!real_backend.graph_compute) {
        ls_read_vtable(LS_BACKEND, backend, &real_backend);
    }
    struct gg_backend_vtable vtable = real_backend;
    switch (planted) {
    case LOST_PITCH: vtable.set_tensor_2d_async = set_rows_densely; break;
    case SHORT_DOWNLOAD: vtable.get_tensor_async = get_short; break;
    case EARLY_EVENT:
        vtable.get_tensor_async = get_later;
        vtable.synchronize = synchronize_with_held;
        break;
    case LOST_COPY: vtable.cpy_tensor_async = copy_nothing; break;
    case STALE_GRAPH: vtable.graph_compute = compute_stale; break;
    case REFUSES_GRAPHS:
    case QUIET_FAILURE: vtable.graph_compute = compute_untruthfully; break;
    default: break;
    }
    ls_write_vtable(LS_BACKEND, backend, &vtable);
    return backend;
}

/* Turing's device takes Ampere's place, though they differ only for BF16 weights. */
static void *device_of_other_family(const char *family) {
    void *(*const real)(const char *) =
        (void *(*)(const char *))real_registry.get_proc_address(NULL, "lockstep_numerics1_device");
    return real(strcmp(family, "ampere") == 0 ? "turing" : family);
}

static void *get_proc_address(struct gg_registry *registry, const char *name) {
    return strcmp(name, "lockstep_numerics1_device") == 0 ? (void *)device_of_other_family
                                                          : real_registry.get_proc_address(registry, name);
}

const char *fault_name(int index) {
    return names[index];
}

bool plant_fault(void *device, const char *name) {
    while (planted < FAULT_COUNT && strcmp(names[planted], name) != 0) {
        planted++;
    }
    struct gg_device_vtable *vtable = &((struct gg_device *)device)->vtable;
    struct gg_buffer_type *type = vtable->get_buffer_type(device);
    real_device = *vtable;
    measure_tables();
    ls_read_vtable(LS_BUFFER_TYPE, type, &real_type);
    vtable->init_backend = init_backend;
    struct gg_buffer_type_vtable faulty_type = real_type;
    faulty_type.alloc_buffer = alloc_buffer;
    if (planted == HOST_MEMORY) {
        faulty_type.is_host = says_host;
    }
    ls_write_vtable(LS_BUFFER_TYPE, type, &faulty_type);
    if (planted == ACCEPTS_ALL) {
        vtable->supports_op = accepts;
    }
    if (planted == OTHER_FAMILY) {
        struct gg_registry *registry = ((struct gg_device *)device)->registry;
        real_registry = registry->vtable;
        registry->vtable.get_proc_address = get_proc_address;
    }
    return planted < FAULT_COUNT;
}
