#include "compat/ggml/slot_check.h"

#include "compat/ggml/attempt.h"
#include "compat/ggml/host.h"
#include "compat/ggml/layouts.h"

#include <string.h>

enum { NO_SLOT = -1 };

static const void *watched;
static int called; /* the first slot of the watched object that the host has called */

/* Every stub returns this address, which is harmless as any result: an empty string or object, a large size, or,
 * with its low byte of zero, false. */
static _Alignas(256) char answer[1024];

static void *note_call(const void *object, int slot) {
    called = object == watched && called == NO_SLOT ? slot : called;
    return answer;
}

/* clang-format off */
#define SLOTS(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) X(16) X(17) \
                 X(18) X(19) X(20) X(21) X(22) X(23)
#define DEFINE_STUB(slot) static void *stub_##slot(const void *object) { return note_call(object, slot); }
#define STUB(slot) (void *)stub_##slot,
SLOTS(DEFINE_STUB)
static void *const stubs[] = {SLOTS(STUB)};
/* clang-format on */

/* No slot stays empty, so a host with another order calls a stub too. */
static void fill_with_stubs(enum ls_object kind, void *table) {
    for (int slot = 0; ls_slot_name(kind, slot); slot++) {
        ((void **)table)[slot] = stubs[slot];
    }
}

/* An object of each kind. */
struct stubbed {
    struct gg_registry registry;
    struct gg_device device;
    struct gg_buffer_type type;
    struct gg_backend backend;
    struct gg_event event;
    struct gg_buffer *buffer;
};

static void make_objects(struct stubbed *objects) {
    struct gg_table table = {0};
    fill_with_stubs(LS_REGISTRY, &objects->registry.vtable);
    fill_with_stubs(LS_DEVICE, &objects->device.vtable);
    objects->device.registry = &objects->registry;
    objects->event.device = &objects->device;
    ls_init_buffer_type(&objects->type, &(struct gg_buffer_type_vtable){0}, &objects->device);
    fill_with_stubs(LS_BUFFER_TYPE, &objects->type.table);
    objects->backend.guid = (const uint8_t *)answer;
    ls_init_backend(&objects->backend, &(struct gg_backend_vtable){0}, &objects->device);
    fill_with_stubs(LS_BACKEND, &objects->backend.table);
    fill_with_stubs(LS_BUFFER, &table);
    ls_about_to_call("ggml_backend_buffer_init");
    objects->buffer = ls_host.buffer_init(&objects->type, table, objects, sizeof answer);
    const struct gg_buffer_body *body = ls_body_of(objects->buffer);
    if (body->type != &objects->type || body->context != objects || body->size != sizeof answer) {
        ls_give_up("its buffers have other members");
    }
}

static struct gg_tensor *tensor_in(struct gg_buffer *buffer, void *context) {
    struct gg_tensor *tensor = ls_new_tensor(context, "f32", (const int64_t[]){16, 1, 1, 1});
    tensor->buffer = buffer;
    tensor->data = answer;
    return tensor;
}

/* The host clears the properties before it asks the device for them, which shows their size. */
static void check_props(struct gg_device *device) {
    char props[sizeof answer];
    memset(props, 1, sizeof props);
    LS_CALL(ggml_backend_dev_get_props, {device}, {props});
    size_t size = 0;
    while (size < sizeof props && !props[size]) {
        size++;
    }
    if (size != sizeof(struct gg_device_props)) {
        ls_give_up("a device's properties take %zu bytes, not %zu", size, sizeof(struct gg_device_props));
    }
}

static void check(void *context, const void *unused) {
    (void)unused;
    struct stubbed objects = {0};
    make_objects(&objects);
    const union ls_word type = {&objects.type}, buffer = {objects.buffer}, backend = {&objects.backend};
    const union ls_word device = {&objects.device}, registry = {&objects.registry}, event = {&objects.event};
    const union ls_word tensor = {tensor_in(objects.buffer, context)}, other = {tensor_in(objects.buffer, context)};
    const union ls_word graph = {LS_CALL(ggml_new_graph_custom, {context}, {.number = 4})};
    const union ls_word data = {answer}, four = {.number = 4};
    const union ls_word owners[LS_OBJECTS] = {type, buffer, backend, device, registry};
    /* clang-format off */
    const struct {
        enum ls_object kind;
        const char *slot, *function;
        union ls_word arguments[8];
    } calls[] = {
        {LS_REGISTRY,    "get_name",             "ggml_backend_reg_name",             {registry}},
        {LS_REGISTRY,    "get_device_count",     "ggml_backend_reg_dev_count",        {registry}},
        {LS_REGISTRY,    "get_device",           "ggml_backend_reg_dev_get",          {registry}},
        {LS_REGISTRY,    "get_proc_address",     "ggml_backend_reg_get_proc_address", {registry, data}},
        {LS_DEVICE,      "get_name",             "ggml_backend_dev_name",             {device}},
        {LS_DEVICE,      "get_description",      "ggml_backend_dev_description",      {device}},
        {LS_DEVICE,      "get_memory",           "ggml_backend_dev_memory",           {device, data, data}},
        {LS_DEVICE,      "get_type",             "ggml_backend_dev_type",             {device}},
        {LS_DEVICE,      "get_props",            "ggml_backend_dev_get_props",        {device, data}},
        {LS_DEVICE,      "init_backend",         "ggml_backend_dev_init",             {device}},
        {LS_DEVICE,      "get_buffer_type",      "ggml_backend_dev_buffer_type",      {device}},
        {LS_DEVICE,      "get_host_buffer_type", "ggml_backend_dev_host_buffer_type", {device}},
        {LS_DEVICE,      "supports_op",          "ggml_backend_dev_supports_op",      {device, tensor}},
        {LS_DEVICE,      "supports_buft",        "ggml_backend_dev_supports_buft",    {device, type}},
        {LS_DEVICE,      "offload_op",           "ggml_backend_dev_offload_op",       {device, tensor}},
        {LS_DEVICE,      "event_new",            "ggml_backend_event_new",            {device}},
        {LS_DEVICE,      "event_synchronize",    "ggml_backend_event_synchronize",    {event}},
        {LS_DEVICE,      "event_free",           "ggml_backend_event_free",           {event}},
        {LS_BUFFER_TYPE, "get_name",             "ggml_backend_buft_name",            {type}},
        {LS_BUFFER_TYPE, "alloc_buffer",         "ggml_backend_buft_alloc_buffer",    {type, four}},
        {LS_BUFFER_TYPE, "get_alignment",        "ggml_backend_buft_get_alignment",   {type}},
        {LS_BUFFER_TYPE, "is_host",              "ggml_backend_buft_is_host",         {type}},
        {LS_BACKEND,     "get_name",             "ggml_backend_name",                 {backend}},
        {LS_BACKEND,     "set_tensor_async",     "ggml_backend_tensor_set_async",
         {backend, tensor, data, four, four}},
        {LS_BACKEND,     "get_tensor_async",     "ggml_backend_tensor_get_async",
         {backend, tensor, data, four, four}},
        {LS_BACKEND,     "set_tensor_2d_async",  "ggml_backend_tensor_set_2d_async",
         {backend, tensor, data, four, four, four, four, four}},
        {LS_BACKEND,     "get_tensor_2d_async",  "ggml_backend_tensor_get_2d_async",
         {backend, tensor, data, four, four, four, four, four}},
        {LS_BACKEND,     "cpy_tensor_async",     "ggml_backend_tensor_copy_async",
         {backend, backend, tensor, other}},
        {LS_BACKEND,     "synchronize",          "ggml_backend_synchronize",          {backend}},
        {LS_BACKEND,     "graph_compute",        "ggml_backend_graph_compute_async",  {backend, graph}},
        {LS_BACKEND,     "event_record",         "ggml_backend_event_record",         {event, backend}},
        {LS_BACKEND,     "event_wait",           "ggml_backend_event_wait",           {backend, event}},
        {LS_BACKEND,     "free",                 "ggml_backend_free",                 {backend}},
        {LS_BUFFER,      "get_base",             "ggml_backend_buffer_get_base",      {buffer}},
        {LS_BUFFER,      "memset_tensor",        "ggml_backend_tensor_memset",        {tensor, four, four, four}},
        {LS_BUFFER,      "set_tensor",           "ggml_backend_tensor_set",           {tensor, data, four, four}},
        {LS_BUFFER,      "get_tensor",           "ggml_backend_tensor_get",           {tensor, data, four, four}},
        {LS_BUFFER,      "set_tensor_2d",        "ggml_backend_tensor_set_2d",
         {tensor, data, four, four, four, four, four}},
        {LS_BUFFER,      "get_tensor_2d",        "ggml_backend_tensor_get_2d",
         {tensor, data, four, four, four, four, four}},
        {LS_BUFFER,      "cpy_tensor",           "ggml_backend_tensor_copy",          {tensor, other}},
        {LS_BUFFER,      "clear",                "ggml_backend_buffer_clear",         {buffer}},
        {LS_BUFFER,      "free_buffer",          "ggml_backend_buffer_free",          {buffer}},
    };
    /* clang-format on */
    for (size_t i = 0; i < sizeof calls / sizeof calls[0]; i++) {
        struct ls_arguments arguments = {0};
        memcpy(arguments.words, calls[i].arguments, sizeof calls[i].arguments);
        watched = owners[calls[i].kind].pointer;
        called = NO_SLOT;
        ls_call(calls[i].function, arguments);
        const char *slot = called == NO_SLOT ? "none" : ls_slot_name(calls[i].kind, called);
        if (strcmp(slot, calls[i].slot) != 0) {
            ls_give_up("its %s have another order of slots: %s calls %s, not %s", ls_object_name(calls[i].kind),
                       calls[i].function, slot, calls[i].slot);
        }
    }
    check_props(&objects.device);
}

const char *ls_check_slots(void) {
    return ls_attempt(check, NULL);
}
