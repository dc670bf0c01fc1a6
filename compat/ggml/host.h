/* The ggml that loaded the plugin: its functions, and its ops and types by name. */
#ifndef LS_COMPAT_GGML_HOST_H
#define LS_COMPAT_GGML_HOST_H

#include "compat/ggml/abi.h"
#include "kernels/numerics/formats.h"

/* Releases of ggml, as 1,000,000 * major + 1,000 * minor + patch. */
enum { LS_GGML_0_9_11 = 9011, LS_GGML_0_10 = 10000, LS_GGML_0_22 = 22000, LS_GGML_1_0 = 1000000 };

struct ls_host {
    void *library; /* for dlsym */
    long release;
    const char *(*version)(void);
    const char *(*op_name)(const struct gg_tensor *); /* of a unary or gated op, the function's name */
    const char *(*type_name)(int type);
    size_t (*type_size)(int type);
    int64_t (*block_size)(int type);
    const struct gg_type_traits *(*type_traits)(int type); /* NULL if the host lacks it */
    size_t (*tensor_bytes)(const struct gg_tensor *);
    struct gg_buffer *(*buffer_init)(struct gg_buffer_type *, struct gg_table, void *context, size_t size);
    struct gg_buffer *(*alloc_buffer)(struct gg_buffer_type *, size_t size);
    struct gg_buffer_type *(*cpu_buffer_type)(void);
    struct gg_buffer *(*cpu_buffer_from_ptr)(void *memory, size_t size);
    bool (*is_host_buffer)(struct gg_buffer *);
    bool (*is_host_type)(struct gg_buffer_type *);
    /* Each returns one member of an object. */
    void *(*type_of_buffer)(void *), *(*device_of_type)(void *), *(*device_of_backend)(void *),
        *(*registry_of_device)(void *), *(*name_of_tensor)(void *);
    struct gg_device *(*device_by_name)(const char *name); /* NULL if the host keeps no list of devices */
    bool skips_experts; /* an expert id of -1 stands for none; before ggml 1.0 it is out of range */
};

/* Valid once ls_host_bind has succeeded. */
extern struct ls_host ls_host;

/* The type that the host numbers so, by its name and its sizes. */
enum ls_type ls_match_type(int number);

/* How many nodes of the whole graph read the tensor, or -1 when the graph does not say. */
int ls_host_use_count(const struct gg_graph *graph, const struct gg_tensor *tensor);

#endif
