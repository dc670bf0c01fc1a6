/* The known ABIs of ggml's backend interface. Each is a list of named slots for each kind of object. */
#ifndef LS_COMPAT_GGML_LAYOUTS_H
#define LS_COMPAT_GGML_LAYOUTS_H

#include "compat/ggml/abi.h"

enum ls_object { LS_BUFFER_TYPE, LS_BUFFER, LS_BACKEND, LS_DEVICE, LS_REGISTRY, LS_OBJECTS };

/* Finds the bound host's ABI by the sizes of its tables. Returns NULL, or what differs from every known one.
 * The rest of this header is valid once it has succeeded. */
const char *ls_measure_layouts(void);

int ls_api_version(void);

/* The name of the host's slot at that index, or NULL past the last. */
const char *ls_slot_name(enum ls_object kind, int index);
const char *ls_object_name(enum ls_object kind);

/* These move each function of a `struct gg_*_vtable` to or from the slot of its name in a host's object. Other slots
 * stay as they are, and a function that the host has no slot for is skipped. */
void ls_write_vtable(enum ls_object kind, void *object, const void *vtable);
void ls_read_vtable(enum ls_object kind, const void *object, void *vtable);

/* Each takes an object that is all zeros. */
void ls_init_buffer_type(struct gg_buffer_type *type, const struct gg_buffer_type_vtable *vtable,
                         struct gg_device *device);
void ls_init_backend(struct gg_backend *backend, const struct gg_backend_vtable *vtable, struct gg_device *device);

struct gg_buffer *ls_new_buffer(struct gg_buffer_type *type, const struct gg_buffer_vtable *vtable, void *context,
                                size_t size);
struct gg_buffer_body *ls_body_of(struct gg_buffer *buffer);

/* A shallow copy, whose uid is 0 if the host has none. */
struct gg_graph ls_read_graph(const struct gg_graph *graph);

#endif
