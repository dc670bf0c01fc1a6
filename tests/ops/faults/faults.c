#include "tests/ops/faults/faults.h"

#include "tests/common/host.h"
#include "tests/common/tables.h"
#include "tests/ops/suite/placement.h"

#include <stdlib.h>

/* The bits that an error flips in the lowest byte of an element make a number from 1 to this prime. */
enum { LARGEST_ERROR = 251 };

static enum check planted;
static struct gg_device_vtable real_device;
static struct gg_backend_vtable real_backend;

static uint8_t byte_at(const tensor *t, size_t offset) {
    uint8_t byte = 0;
    ggml_backend_tensor_get(t, &byte, offset, 1);
    return byte;
}

static void set_byte(tensor *t, size_t offset, int value) {
    ggml_backend_tensor_set(t, &(uint8_t){(uint8_t)value}, offset, 1);
}

static int error_for(uint64_t cause) {
    return (int)(cause % LARGEST_ERROR) + 1;
}

static bool holds_indices(const tensor *t) {
    return t->type == GGML_TYPE_I32 || t->type == GGML_TYPE_I64;
}

/* Changes the low bits of a result, as another order of a sum would. Indices that later nodes read are spared, since
 * a wrong one may fail the graph. A view may have gaps, so only its first element changes. */
static void round_otherwise(tensor *node, uint64_t cause) {
    if (holds_indices(node) && !(node->flags & GGML_TENSOR_FLAG_OUTPUT)) {
        return;
    }
    const size_t size = ggml_nbytes(node);
    const size_t stride = ggml_is_contiguous(node) ? ggml_type_size(node->type) : size;
    uint8_t *bytes = download(node);
    for (size_t i = 0; i < size; i += stride) {
        bytes[i] ^= error_for(cause);
    }
    ggml_backend_tensor_set(node, bytes, 0, size);
    free(bytes);
}

static void round_always(tensor *node) {
    round_otherwise(node, 0);
}

/* The size of a result grows with the number of tokens, whichever dimension counts them. */
static void round_by_batch_size(tensor *node) {
    round_otherwise(node, (uint64_t)ggml_nelements(node));
}

/* The hash of the keys, or of another op's first operand, changes when their cells move. */
static void round_by_cell_order(tensor *node) {
    const tensor *cells = node->src[node->op == GGML_OP_FLASH_ATTN_EXT];
    uint8_t *bytes = cells ? download(cells) : NULL;
    round_otherwise(node, bytes ? hash_bytes(0, bytes, ggml_nbytes(cells)) : 0);
    free(bytes);
}

/* The highest byte of a float holds most of its exponent. */
static void miscompute_one_element(tensor *node) {
    const size_t offset = ggml_type_size(node->type) - 1;
    set_byte(node, offset, byte_at(node, offset) ^ 0x40);
}

/* Past the end of the buffer lies memory of the process, unless LOCKSTEP_GUARD has put an unmapped page there. */
static void write_past_end(tensor *node) {
    const tensor *owner = node->view_src ? node->view_src : node;
    char *end = (char *)owner->data + ggml_backend_buffer_get_alloc_size(owner->buffer, owner);
    const char *limit =
        (char *)ggml_backend_buffer_get_base(owner->buffer) + ggml_backend_buffer_get_size(owner->buffer);
    if (end < limit || plugin_guards_buffers()) {
        tensor beyond = host_window(owner->buffer, end, 1);
        set_byte(&beyond, 0, 0);
    }
}

static void write_to_inputs(tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        tensor *src = node->src[i];
        if (src && (src->view_src ? src->view_src : src)->op == GGML_OP_NONE && !holds_indices(src) &&
            !ggml_is_empty(src)) {
            set_byte(src, 0, byte_at(src, 0) + 1);
        }
    }
}

/* These are faults of every kernel. Each follows its node at once, so that later nodes read what it did. */
static void (*const kernel_faults[CHECK_COUNT])(tensor *node) = {
    [CHECK_ORACLE] = miscompute_one_element, [CHECK_ALONE] = round_by_batch_size, [CHECK_ORDER] = round_by_cell_order,
    [CHECK_GUARD] = write_past_end,          [CHECK_INPUT] = write_to_inputs,     [CHECK_REFERENCE] = round_always,
    [CHECK_GOLDEN] = round_always,
};

static tensor *node_at(const struct gg_graph *graph, int index) {
    return (tensor *)graph->nodes[index];
}

static enum gg_status compute_and_wait(struct gg_backend *backend, struct gg_graph *graph) {
    const enum gg_status status = real_backend.graph_compute(backend, graph);
    ggml_backend_synchronize((ggml_backend_t)backend);
    return status;
}

static enum gg_status compute_with_faulty_kernels(struct gg_backend *backend, struct gg_graph *graph) {
    enum gg_status status = graph->n_nodes > 0 ? GG_SUCCESS : compute_and_wait(backend, graph);
    for (int i = 0; i < graph->n_nodes; i++) {
        struct gg_graph one = ls_read_graph(graph);
        one.nodes += i;
        one.n_nodes = 1;
        one.uid = 0;
        if (compute_and_wait(backend, &one) != GG_SUCCESS) {
            status = GG_FAILED;
        }
        if (computes(node_at(graph, i)) && !ggml_is_empty(node_at(graph, i))) {
            kernel_faults[planted](node_at(graph, i));
        }
    }
    return status;
}

/* These are faults of a whole graph: in its replay, in a fusion, or in the memory of ggml's allocator. Returns 0 if the
 * graph is spared, and otherwise a number that decides the error in its first output element. */
static int graph_fault(const struct gg_graph *graph) {
    static const struct gg_graph *last;
    static int replays;
    int kernels = 0;
    bool is_allocated_by_ggml = false;
    for (int i = 0; i < graph->n_nodes; i++) {
        const tensor *node = node_at(graph, i);
        kernels += computes(node);
        is_allocated_by_ggml |=
            node->buffer && ggml_backend_buffer_get_usage(node->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    }
    replays = graph == last ? replays + 1 : 0;
    last = graph;
    switch (planted) {
    case CHECK_REPEAT: return replays;
    case CHECK_FUSION: return kernels > 1;
    case CHECK_ALLOCATOR: return is_allocated_by_ggml;
    default: return 0;
    }
}

static tensor *last_output(const struct gg_graph *graph) {
    for (int i = graph->n_nodes - 1; i >= 0; i--) {
        if (node_at(graph, i)->flags & GGML_TENSOR_FLAG_OUTPUT && !ggml_is_empty(node_at(graph, i))) {
            return node_at(graph, i);
        }
    }
    return NULL;
}

/* The suite asks a device to scale one number, to tell a failed case from a lost device. That goes on working. */
static bool is_sign_of_life(const struct gg_graph *graph) {
    return graph->n_nodes == 1 && node_at(graph, 0)->op == GGML_OP_SCALE && ggml_is_scalar(node_at(graph, 0));
}

static enum gg_status compute_faultily(struct gg_backend *backend, struct gg_graph *graph) {
    if (is_sign_of_life(graph)) {
        return real_backend.graph_compute(backend, graph);
    }
    if (kernel_faults[planted]) {
        return compute_with_faulty_kernels(backend, graph);
    }
    const enum gg_status status = compute_and_wait(backend, graph);
    const int cause = graph_fault(graph);
    tensor *output = last_output(graph);
    if (cause && output) {
        set_byte(output, 0, byte_at(output, 0) ^ error_for((uint64_t)cause - 1));
    }
    return planted == CHECK_RUN ? GG_FAILED : status;
}

static bool answer_untruthfully(struct gg_device *device, const struct gg_tensor *node) {
    return !real_device.supports_op(device, node);
}

void plant_fault_for(enum check check, ggml_backend_t backend) {
    planted = check;
    if (check == CHECK_SUPPORT) {
        struct gg_device *device = (struct gg_device *)ggml_backend_get_device(backend);
        real_device = device->vtable;
        device->vtable.supports_op = answer_untruthfully;
    } else if (check != CHECK_COUNT) {
        measure_tables();
        ls_read_vtable(LS_BACKEND, backend, &real_backend);
        struct gg_backend_vtable vtable = real_backend;
        vtable.graph_compute = compute_faultily;
        ls_write_vtable(LS_BACKEND, backend, &vtable);
    }
}
