/* The host's memory layouts, declared here so that the plugin builds with no ggml present. Where the tables of
 * functions differ between hosts, a vtable here holds only what the plugin provides, and compat/ggml/layouts.c puts
 * each function in the host's slot of that name. Op and type numbers are not part of this: they are bound by name. */
#ifndef LS_COMPAT_GGML_ABI_H
#define LS_COMPAT_GGML_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GG_MAX_SOURCES = 10,
    GG_MAX_PARAMS = 16,
    GG_MAX_NAME = 64,
    GG_KNOWN_TYPES = 40, /* every host has these; it does not say how many more, and reads past the last */
    GG_DEVICE_TYPE_CPU = 0,
    GG_DEVICE_TYPE_GPU = 1,
    GG_DEVICE_TYPE_ACCEL = 3,
    GG_USAGE_WEIGHTS = 1,
    GG_USAGE_COMPUTE = 2,
    GG_FLAG_INPUT = 1,
    GG_FLAG_OUTPUT = 2,
    GG_FLAG_COMPUTE = 16,
    GG_KNOWN_FLAGS = 31, /* those three, and trainable and loss, which change no result */
};

enum gg_status { GG_ALLOC_FAILED = -2, GG_FAILED = -1, GG_SUCCESS = 0 };

/* The least precision that a node allows for its sums or an operand. 0 leaves it open. */
enum { GG_PRECISION_F32 = 10, GG_PRECISION_BF16 = 15, GG_PRECISION_F16 = 20, GG_PRECISION_Q4 = 40 };
static inline bool gg_f32_sums_suffice(int precision) {
    return !precision || precision == GG_PRECISION_F32 || precision == GG_PRECISION_BF16 ||
           precision == GG_PRECISION_F16;
}

struct gg_backend;
struct gg_buffer;
struct gg_buffer_type;
struct gg_device;
struct gg_registry;

struct gg_context_params {
    size_t size;
    void *memory;
    bool allocates_no_data;
};

struct gg_type_traits {
    const char *name;
    int64_t block_size, interleave;
    size_t type_size;
    bool is_quantized;
    void (*to_float)(const void *blocks, float *values, int64_t count);
    void (*from_float)(const float *values, void *blocks, int64_t count);
};

struct gg_tensor {
    int type;
    struct gg_buffer *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[GG_MAX_PARAMS];
    int32_t flags;
    struct gg_tensor *src[GG_MAX_SOURCES];
    struct gg_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[GG_MAX_NAME];
    void *extra;
    char padding[8];
};

static inline struct gg_buffer *gg_buffer_of(const struct gg_tensor *t) {
    return t->view_src ? t->view_src->buffer : t->buffer;
}

struct gg_graph {
    int size, n_nodes, n_leafs;
    struct gg_tensor **nodes, **grads, **grad_accs, **leafs;
    int32_t *use_counts; /* by slot of the set below, which a slice of a graph shares with the whole */
    size_t slots;
    uint32_t *slot_used;
    struct gg_tensor **slot_keys;
    int order;
    uint64_t uid; /* equal and not zero: the same graph, with the same allocation */
};

struct gg_event {
    struct gg_device *device;
    void *context;
};

/* Room for any host's table and the members after it. A struct of this size is passed in memory, so a function that
 * takes a shorter table by value reads only the start. */
struct gg_table {
    void *words[32];
};

struct gg_buffer_type_vtable {
    const char *(*get_name)(struct gg_buffer_type *);
    struct gg_buffer *(*alloc_buffer)(struct gg_buffer_type *, size_t size);
    size_t (*get_alignment)(struct gg_buffer_type *);
    bool (*is_host)(struct gg_buffer_type *);
};

struct gg_buffer_type {
    struct gg_table table;
};

struct gg_buffer_vtable {
    void (*free_buffer)(struct gg_buffer *);
    void *(*get_base)(struct gg_buffer *);
    void (*memset_tensor)(struct gg_buffer *, struct gg_tensor *, uint8_t value, size_t offset, size_t size);
    void (*set_tensor)(struct gg_buffer *, struct gg_tensor *, const void *data, size_t offset, size_t size);
    void (*get_tensor)(struct gg_buffer *, const struct gg_tensor *, void *data, size_t offset, size_t size);
    void (*set_tensor_2d)(struct gg_buffer *, struct gg_tensor *, const void *data, size_t offset, size_t size,
                          size_t rows, size_t tensor_pitch, size_t data_pitch);
    void (*get_tensor_2d)(struct gg_buffer *, const struct gg_tensor *, void *data, size_t offset, size_t size,
                          size_t rows, size_t tensor_pitch, size_t data_pitch);
    bool (*cpy_tensor)(struct gg_buffer *, const struct gg_tensor *src, struct gg_tensor *dst);
    void (*clear)(struct gg_buffer *, uint8_t value);
};

/* What follows a buffer's table. */
struct gg_buffer_body {
    struct gg_buffer_type *type;
    void *context;
    size_t size;
    int usage;
};

struct gg_backend_vtable {
    const char *(*get_name)(struct gg_backend *);
    void (*free)(struct gg_backend *);
    void (*set_tensor_async)(struct gg_backend *, struct gg_tensor *, const void *data, size_t offset, size_t size);
    void (*get_tensor_async)(struct gg_backend *, const struct gg_tensor *, void *data, size_t offset, size_t size);
    void (*set_tensor_2d_async)(struct gg_backend *, struct gg_tensor *, const void *data, size_t offset, size_t size,
                                size_t rows, size_t tensor_pitch, size_t data_pitch);
    void (*get_tensor_2d_async)(struct gg_backend *, const struct gg_tensor *, void *data, size_t offset, size_t size,
                                size_t rows, size_t tensor_pitch, size_t data_pitch);
    bool (*cpy_tensor_async)(struct gg_backend *from, struct gg_backend *to, const struct gg_tensor *src,
                             struct gg_tensor *dst);
    void (*synchronize)(struct gg_backend *);
    enum gg_status (*graph_compute)(struct gg_backend *, struct gg_graph *);
    void (*event_record)(struct gg_backend *, struct gg_event *);
    void (*event_wait)(struct gg_backend *, struct gg_event *);
    void (*graph_optimize)(struct gg_backend *, struct gg_graph *); /* ggml 1.0 passes more, unread */
};

struct gg_backend {
    const uint8_t *guid; /* 16 bytes */
    struct gg_table table;
};

struct gg_device_props {
    const char *name, *description;
    size_t memory_free, memory_total;
    int type;
    const char *device_id;
    bool async, host_buffer, buffer_from_host_ptr, events;
    bool mmap; /* padding before ggml 0.20 */
};

/* Devices and registries are laid out as here in every accepted host, so any code may use their vtables. */
struct gg_device_vtable {
    const char *(*get_name)(struct gg_device *);
    const char *(*get_description)(struct gg_device *);
    void (*get_memory)(struct gg_device *, size_t *available, size_t *total);
    int (*get_type)(struct gg_device *);
    void (*get_props)(struct gg_device *, struct gg_device_props *);
    struct gg_backend *(*init_backend)(struct gg_device *, const char *params);
    struct gg_buffer_type *(*get_buffer_type)(struct gg_device *);
    struct gg_buffer_type *(*get_host_buffer_type)(struct gg_device *);
    struct gg_buffer *(*buffer_from_host_ptr)(struct gg_device *, void *, size_t size, size_t largest_tensor);
    bool (*supports_op)(struct gg_device *, const struct gg_tensor *);
    bool (*supports_buft)(struct gg_device *, struct gg_buffer_type *);
    bool (*offload_op)(struct gg_device *, const struct gg_tensor *);
    struct gg_event *(*event_new)(struct gg_device *);
    void (*event_free)(struct gg_device *, struct gg_event *);
    void (*event_synchronize)(struct gg_device *, struct gg_event *);
};

struct gg_device {
    struct gg_device_vtable vtable;
    struct gg_registry *registry;
    void *context;
};

struct gg_registry_vtable {
    const char *(*get_name)(struct gg_registry *);
    size_t (*get_device_count)(struct gg_registry *);
    struct gg_device *(*get_device)(struct gg_registry *, size_t index);
    void *(*get_proc_address)(struct gg_registry *, const char *name);
};

struct gg_registry {
    int api_version;
    struct gg_registry_vtable vtable;
    void *context;
};

struct gg_feature {
    const char *name, *value;
};

#endif
