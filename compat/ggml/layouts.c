#include "compat/ggml/layouts.h"

#include "compat/ggml/host.h"

#include <stdio.h>
#include <string.h>

/* A bit for each ABI, named after the first host that has it. */
enum { GGML_0_9 = 1, GGML_0_10 = 2, API_3 = 4, GGML_1_0 = 8 };
enum {
    SINCE_1_0 = GGML_1_0,
    SINCE_API_3 = API_3 | SINCE_1_0,
    SINCE_0_10 = GGML_0_10 | SINCE_API_3,
    ANY = GGML_0_9 | SINCE_0_10,
};
enum { NO_FUNCTION = -1, LARGEST_OBJECT = 512 };

struct slot {
    const char *name;
    int member; /* its function's offset in the plugin's vtable */
    int abis;
};

/* clang-format off */
#define FILLED(object, name, abis) {#name, offsetof(struct gg_##object##_vtable, name), abis}
#define EMPTY(name, abis) {#name, NO_FUNCTION, abis}

static const struct slot buffer_type_slots[] = {
    FILLED(buffer_type, get_name,            ANY),
    FILLED(buffer_type, alloc_buffer,        ANY),
    EMPTY(              alloc_buffer_n,      SINCE_API_3),
    FILLED(buffer_type, get_alignment,       ANY),
    EMPTY(              get_max_size,        ANY),
    EMPTY(              get_alloc_size,      ANY),
    EMPTY(              get_alloc_size_n,    SINCE_API_3),
    FILLED(buffer_type, is_host,             ANY),
    {0},
};

static const struct slot buffer_slots[] = {
    FILLED(buffer,      free_buffer,         ANY),
    FILLED(buffer,      get_base,            ANY),
    EMPTY(              init_tensor,         ANY),
    FILLED(buffer,      memset_tensor,       ANY),
    FILLED(buffer,      set_tensor,          ANY),
    FILLED(buffer,      get_tensor,          ANY),
    FILLED(buffer,      set_tensor_2d,       SINCE_0_10),
    FILLED(buffer,      get_tensor_2d,       SINCE_0_10),
    FILLED(buffer,      cpy_tensor,          ANY),
    FILLED(buffer,      clear,               ANY),
    EMPTY(              reset,               ANY),
    EMPTY(              set_tensor_n,        SINCE_1_0),
    EMPTY(              get_tensor_n,        SINCE_1_0),
    EMPTY(              cpy_tensor_n,        SINCE_1_0),
    {0},
};

static const struct slot backend_slots[] = {
    FILLED(backend,     get_name,            ANY),
    FILLED(backend,     free,                ANY),
    FILLED(backend,     set_tensor_async,    ANY),
    FILLED(backend,     get_tensor_async,    ANY),
    FILLED(backend,     set_tensor_2d_async, SINCE_0_10),
    FILLED(backend,     get_tensor_2d_async, SINCE_0_10),
    FILLED(backend,     cpy_tensor_async,    ANY),
    FILLED(backend,     synchronize,         ANY),
    EMPTY(              graph_plan_create,   ANY),
    EMPTY(              graph_plan_free,     ANY),
    EMPTY(              graph_plan_update,   ANY),
    EMPTY(              graph_plan_compute,  ANY),
    FILLED(backend,     graph_compute,       ANY),
    FILLED(backend,     event_record,        ANY),
    FILLED(backend,     event_wait,          ANY),
    FILLED(backend,     graph_optimize,      ANY),
    {0},
};

static const struct slot device_slots[] = {
    FILLED(device,      get_name,             ANY),
    FILLED(device,      get_description,      ANY),
    FILLED(device,      get_memory,           ANY),
    FILLED(device,      get_type,             ANY),
    FILLED(device,      get_props,            ANY),
    FILLED(device,      init_backend,         ANY),
    FILLED(device,      get_buffer_type,      ANY),
    FILLED(device,      get_host_buffer_type, ANY),
    EMPTY(              buffer_from_host_ptr, ANY),
    FILLED(device,      supports_op,          ANY),
    FILLED(device,      supports_buft,        ANY),
    FILLED(device,      offload_op,           ANY),
    FILLED(device,      event_new,            ANY),
    FILLED(device,      event_free,           ANY),
    FILLED(device,      event_synchronize,    ANY),
    {0},
};

static const struct slot registry_slots[] = {
    FILLED(registry,    get_name,             ANY),
    FILLED(registry,    get_device_count,     ANY),
    FILLED(registry,    get_device,           ANY),
    FILLED(registry,    get_proc_address,     ANY),
    {0},
};
/* clang-format on */

static const struct {
    const char *name;
    const struct slot *slots;
    size_t table;               /* its offset in the object */
    void *(**accessor)(void *); /* returns the member that follows the table */
} objects[LS_OBJECTS] = {
    [LS_BUFFER_TYPE] = {"buffer types", buffer_type_slots, 0, &ls_host.device_of_type},
    [LS_BUFFER] = {"buffers", buffer_slots, 0, &ls_host.type_of_buffer},
    [LS_BACKEND] = {"backends", backend_slots, offsetof(struct gg_backend, table), &ls_host.device_of_backend},
    [LS_DEVICE] = {"devices", device_slots, 0, &ls_host.registry_of_device},
    [LS_REGISTRY] = {"registries", registry_slots, offsetof(struct gg_registry, vtable), NULL},
};

static int abi;
static int lengths[LS_OBJECTS]; /* of the host's tables */

/* The offset of the pointer that an accessor returns: it is given an object whose pointers point to themselves. */
static size_t offset_read_by(void *(*accessor)(void *)) {
    void *object[LARGEST_OBJECT / sizeof(void *)];
    for (size_t i = 0; i < sizeof object / sizeof object[0]; i++) {
        object[i] = (void *)&object[i];
    }
    return (uintptr_t)accessor((void *)object) - (uintptr_t)object;
}

static int length_in(int layout, enum ls_object kind) {
    int length = 0;
    for (const struct slot *slot = objects[kind].slots; slot->name; slot++) {
        length += (slot->abis & layout) != 0;
    }
    return length;
}

const char *ls_measure_layouts(void) {
    static char difference[128];
    int candidates = ANY;
    for (enum ls_object kind = 0; kind < LS_OBJECTS && objects[kind].accessor; kind++) {
        lengths[kind] = (int)((offset_read_by(*objects[kind].accessor) - objects[kind].table) / sizeof(void *));
        int fitting = 0;
        for (int layout = 1; layout & ANY; layout *= 2) {
            abi = candidates & layout ? layout : abi;
            fitting |= candidates & layout && length_in(layout, kind) == lengths[kind] ? layout : 0;
        }
        if (!fitting) {
            snprintf(difference, sizeof difference, "its %s have %d slots, not %d", objects[kind].name, lengths[kind],
                     length_in(abi, kind));
            return difference;
        }
        abi = candidates = fitting;
    }
    return offset_read_by(ls_host.name_of_tensor) == offsetof(struct gg_tensor, name)
               ? NULL
               : "its tensors have another layout";
}

int ls_api_version(void) {
    return abi & SINCE_API_3 ? 3 : 2;
}

static const struct slot *slot_at(enum ls_object kind, int index) {
    const struct slot *slot = objects[kind].slots;
    while (slot->name && !(slot->abis & abi && index-- == 0)) {
        slot++;
    }
    return slot;
}

const char *ls_slot_name(enum ls_object kind, int index) {
    return slot_at(kind, index)->name;
}

const char *ls_object_name(enum ls_object kind) {
    return objects[kind].name;
}

static void move_functions(enum ls_object kind, void *to, const void *from, bool to_host) {
    size_t at = objects[kind].table;
    for (const struct slot *slot = objects[kind].slots; slot->name; slot++) {
        if (slot->abis & abi && slot->member != NO_FUNCTION) {
            const size_t member = (size_t)slot->member;
            memcpy((char *)to + (to_host ? at : member), (const char *)from + (to_host ? member : at), sizeof(void *));
        }
        at += slot->abis & abi ? sizeof(void *) : 0;
    }
}

void ls_write_vtable(enum ls_object kind, void *object, const void *vtable) {
    move_functions(kind, object, vtable, true);
}

void ls_read_vtable(enum ls_object kind, const void *object, void *vtable) {
    move_functions(kind, vtable, object, false);
}

void ls_init_buffer_type(struct gg_buffer_type *type, const struct gg_buffer_type_vtable *vtable,
                         struct gg_device *device) {
    ls_write_vtable(LS_BUFFER_TYPE, type, vtable);
    type->table.words[lengths[LS_BUFFER_TYPE]] = device;
}

void ls_init_backend(struct gg_backend *backend, const struct gg_backend_vtable *vtable, struct gg_device *device) {
    ls_write_vtable(LS_BACKEND, backend, vtable);
    backend->table.words[lengths[LS_BACKEND]] = device;
}

struct gg_buffer *ls_new_buffer(struct gg_buffer_type *type, const struct gg_buffer_vtable *vtable, void *context,
                                size_t size) {
    struct gg_table table = {0};
    ls_write_vtable(LS_BUFFER, &table, vtable);
    return ls_host.buffer_init(type, table, context, size);
}

struct gg_buffer_body *ls_body_of(struct gg_buffer *buffer) {
    return (struct gg_buffer_body *)((void **)buffer + lengths[LS_BUFFER]);
}

struct gg_graph ls_read_graph(const struct gg_graph *graph) {
    struct gg_graph copy = {0};
    memcpy(&copy, graph, ls_host.release >= LS_GGML_0_10 ? sizeof copy : offsetof(struct gg_graph, uid));
    return copy;
}
