#include "backend/host_trial.h"

#include "backend/device.h"
#include "compat/ggml/attempt.h"
#include "compat/ggml/host.h"
#include "compat/ggml/layouts.h"
#include "compat/ggml/param_check.h"
#include "compat/ggml/slot_check.h"

#include <string.h>

/* The numbers of a copy all differ, and in any order they stay inside a tensor. */
enum {
    FLOATS = 256,
    BYTES = FLOATS * sizeof(float),
    OFFSET = 5,
    SIZE = 7,
    ROWS = 3,
    TENSOR_PITCH = 13,
    DATA_PITCH = 11
};
enum { GRAPH_SIZE = 8 };

static struct ls_device device;
static struct gg_backend *backend;

/* The tensors are in host memory, so the trial sees them without the host's help. */
struct stage {
    struct gg_buffer *buffer;
    struct gg_tensor *a, *b;
    unsigned char source[BYTES], target[BYTES], expected[BYTES];
};

static void expect_bytes(const struct stage *stage, const void *bytes, const char *function) {
    LS_CALL(ggml_backend_synchronize, {backend});
    if (memcmp(bytes, stage->expected, BYTES) != 0) {
        ls_give_up("its %s gives other bytes than expected", function);
    }
}

/* A function of the backend takes that as an extra first argument. */
static void try_transfer(struct stage *stage, const char *function, bool writes, size_t rows, bool of_backend) {
    const union ls_word words[] = {{backend},
                                   {stage->a},
                                   {writes ? stage->source : stage->target},
                                   {.number = OFFSET},
                                   {.number = SIZE},
                                   {.number = ROWS},
                                   {.number = TENSOR_PITCH},
                                   {.number = DATA_PITCH}};
    struct ls_arguments arguments = {0};
    memcpy(arguments.words, &words[!of_backend], ((rows == 1 ? 4 : 7) + of_backend) * sizeof words[0]);
    unsigned char *to = writes ? stage->a->data : stage->target;
    memcpy(stage->a->data, stage->source, BYTES);
    memset(to, 0, BYTES);
    memset(stage->expected, 0, BYTES);
    for (size_t row = 0; row < rows; row++) {
        const size_t in_tensor = OFFSET + row * TENSOR_PITCH;
        const size_t in_data = row * DATA_PITCH;
        memcpy(stage->expected + (writes ? in_tensor : in_data), stage->source + (writes ? in_data : in_tensor), SIZE);
    }
    ls_call(function, arguments);
    expect_bytes(stage, to, function);
}

static void try_memory(struct stage *stage) {
    for (int i = 0; i < BYTES; i++) {
        stage->source[i] = (unsigned char)(i + 1);
    }
    LS_CALL(ggml_backend_buffer_clear, {stage->buffer}, {.number = 1});
    memset(stage->expected, 1, BYTES);
    expect_bytes(stage, stage->a->data, "ggml_backend_buffer_clear");
    LS_CALL(ggml_backend_tensor_memset, {stage->a}, {.number = 2}, {.number = OFFSET}, {.number = SIZE});
    memset(stage->expected + OFFSET, 2, SIZE);
    expect_bytes(stage, stage->a->data, "ggml_backend_tensor_memset");
    LS_CALL(ggml_backend_tensor_copy, {stage->a}, {stage->b});
    expect_bytes(stage, stage->b->data, "ggml_backend_tensor_copy");
    memset(stage->b->data, 0, BYTES);
    LS_CALL(ggml_backend_tensor_copy_async, {backend}, {backend}, {stage->a}, {stage->b});
    expect_bytes(stage, stage->b->data, "ggml_backend_tensor_copy_async");

    try_transfer(stage, "ggml_backend_tensor_set", true, 1, false);
    try_transfer(stage, "ggml_backend_tensor_get", false, 1, false);
    try_transfer(stage, "ggml_backend_tensor_set_2d", true, ROWS, false);
    try_transfer(stage, "ggml_backend_tensor_get_2d", false, ROWS, false);
    try_transfer(stage, "ggml_backend_tensor_set_async", true, 1, true);
    try_transfer(stage, "ggml_backend_tensor_get_async", false, 1, true);
    try_transfer(stage, "ggml_backend_tensor_set_2d_async", true, ROWS, true);
    try_transfer(stage, "ggml_backend_tensor_get_2d_async", false, ROWS, true);
}

/* The graph of (a - b) * (a - b) over a view of each one's second half. */
static struct gg_graph *build_graph(void *context, const struct stage *stage) {
    const union ls_word half = {.number = FLOATS / 2};
    const union ls_word offset = {.number = BYTES / 2};
    struct gg_tensor *a = LS_CALL(ggml_view_1d, {context}, {stage->a}, half, offset);
    struct gg_tensor *b = LS_CALL(ggml_view_1d, {context}, {stage->b}, half, offset);
    struct gg_tensor *difference = LS_CALL(ggml_sub, {context}, {a}, {b});
    struct gg_tensor *square = LS_CALL(ggml_mul, {context}, {difference}, {difference});
    struct gg_graph *graph = LS_CALL(ggml_new_graph_custom, {context}, {.number = GRAPH_SIZE});
    LS_CALL(ggml_set_name, {difference}, {"host trial"});
    LS_CALL(ggml_set_name, {square}, {"host trial"});
    LS_CALL(ggml_set_output, {square});
    LS_CALL(ggml_build_forward_expand, {graph}, {square});
    if (a->ne[0] != FLOATS / 2 || a->nb[1] != BYTES / 2 || a->view_src != stage->a || a->view_offs != BYTES / 2 ||
        difference->src[0] != a || difference->src[1] != b) {
        ls_give_up("its tensors have another layout");
    }
    if (square->flags != (GG_FLAG_OUTPUT | GG_FLAG_COMPUTE)) {
        ls_give_up("its tensors have other flags");
    }
    /* The nodes follow the struct, which shows its size. */
    if (graph->size != GRAPH_SIZE || graph->n_nodes != 4 || (void *)graph->nodes != graph + 1 ||
        graph->nodes[3] != square || graph->uid || ls_host_use_count(graph, difference) != 2) {
        ls_give_up("its graphs have another layout");
    }
    return graph;
}

static int nodes_shown;

static void note_graph(struct gg_backend *self, struct gg_graph *graph) {
    (void)self;
    nodes_shown = graph->n_nodes;
}

/* A scheduler wants its last device to be a CPU. */
static int claim_to_be_cpu(struct gg_device *handle) {
    (void)handle;
    return GG_DEVICE_TYPE_CPU;
}

static void try_graph(void *context, struct stage *stage) {
    struct gg_graph *graph = build_graph(context, stage);
    const struct gg_tensor *square = graph->nodes[graph->n_nodes - 1];
    struct gg_backend_vtable vtable = {0};
    ls_read_vtable(LS_BACKEND, backend, &vtable);
    vtable.graph_optimize = note_graph;
    ls_write_vtable(LS_BACKEND, backend, &vtable);
    nodes_shown = 0;
    for (int i = 0; i < FLOATS; i++) {
        ((float *)stage->a->data)[i] = (float)i;
        ((float *)stage->b->data)[i] = 1;
    }
    void *scheduler = LS_CALL(ggml_backend_sched_new, {&backend}, {NULL}, {.number = 1}, {.number = GRAPH_SIZE});
    const int status = (int)(intptr_t)LS_CALL(ggml_backend_sched_graph_compute, {scheduler}, {graph});
    bool is_right = status == GG_SUCCESS;
    for (int i = 0, root = FLOATS / 2 - 1; is_right && i < FLOATS / 2; i++, root++) {
        is_right = ((const float *)square->data)[i] == (float)(root * root);
    }
    LS_CALL(ggml_backend_sched_free, {scheduler});
    if (!is_right) {
        ls_give_up("a small graph does not give its known result");
    }
    if (nodes_shown != graph->n_nodes) {
        ls_give_up("its scheduler does not show a graph to graph_optimize");
    }
}

static void run(void *context, const void *unused) {
    (void)unused;
    static const int64_t shape[] = {FLOATS, 1, 1, 1};
    struct stage stage = {.a = ls_new_tensor(context, "f32", shape), .b = ls_new_tensor(context, "f32", shape)};
    backend = LS_CALL(ggml_backend_dev_init, {&device.handle});
    stage.buffer = LS_CALL(ggml_backend_alloc_ctx_tensors_from_buft, {context}, {&device.memory});
    if (!backend || !stage.buffer || stage.a->buffer != stage.buffer) {
        ls_give_up("it cannot allocate two small tensors");
    }
    try_memory(&stage);
    try_graph(context, &stage);
    LS_CALL(ggml_backend_buffer_free, {stage.buffer});
}

const char *ls_try_host(struct gg_registry *registry) {
    const char *difference = ls_check_slots();
    if (difference) {
        return difference;
    }
    device = (struct ls_device){.self_check = "not needed"};
    ls_make_reference_device(&device);
    ls_init_device(&device, registry, 0);
    device.handle.vtable.get_type = claim_to_be_cpu;
    backend = NULL;
    difference = ls_attempt(run, NULL);
    if (backend) { /* after a failure too, since an open backend steers the host's scheduler */
        struct gg_backend_vtable vtable = {0};
        ls_read_vtable(LS_BACKEND, backend, &vtable);
        vtable.free(backend);
    }
    if (!difference) {
        ls_check_params();
    }
    return difference;
}
