/* Weights, a convolution's windows and other computed operands have different arithmetic. Each keeps its own across a
 * split, whatever its name. */
#include "tests/backend/scenarios/scenario.h"

#include <ggml-cpu.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 256, ROWS = 32, TOKENS = 3, RESULTS = ROWS * TOKENS };

enum kind { WEIGHTS, VIEW, WINDOWS, INPUT };

static void fill(tensor *t, uint64_t seed) {
    const int64_t count = ggml_nelements(t);
    uint8_t *bytes = random_bytes(seed, (size_t)count * 2);
    float values[LENGTH * ROWS];
    ggml_fp16_t halves[LENGTH * ROWS];
    for (int64_t i = 0; i < count; i++) {
        values[i] = (float)(bytes[2 * i] - 128) / (float)(1 + bytes[2 * i + 1]);
    }
    ggml_fp32_to_fp16_row(values, halves, count);
    ggml_fp16_to_fp32_row(halves, values, count); /* so that results differ by their arithmetic alone */
    ggml_backend_tensor_set(t, t->type == GGML_TYPE_F16 ? (void *)halves : (void *)values, 0, ggml_nbytes(t));
    free(bytes);
}

/* The product runs on the device, through a scheduler that copies the operand if that lies in host memory. */
static void schedule(const struct stage *stage, enum kind kind, const char *name, bool in_host_memory, float *results) {
    struct ggml_context *stored = host_context(4);
    struct ggml_context *ctx = host_context(32);
    struct ggml_context *beside = host_context(4);
    tensor *source =
        ggml_new_tensor_2d(kind == INPUT ? ctx : stored, kind == WINDOWS ? GGML_TYPE_F32 : GGML_TYPE_F16, LENGTH, ROWS);
    tensor *x = ggml_new_tensor_2d(beside, GGML_TYPE_F32, LENGTH, TOKENS);
    ggml_backend_buffer_type_t on_device = ggml_backend_dev_buffer_type(stage->device);
    ggml_backend_buffer_t buffers[] = {
        place_all(beside, on_device),
        kind == INPUT ? NULL : place_all(stored, in_host_memory ? ggml_backend_cpu_buffer_type() : on_device)};
    ggml_backend_buffer_set_usage(buffers[0], GGML_BACKEND_BUFFER_USAGE_WEIGHTS); /* it draws the product there */
    if (kind == INPUT) {
        ggml_set_input(source);
    }
    tensor *operand = kind == VIEW ? ggml_view_2d(ctx, source, LENGTH, ROWS, source->nb[1], 0) : source;
    tensor *windows = NULL;
    if (kind == WINDOWS) { /* each row is a signal that is one window long */
        windows = ggml_im2col(ctx, ggml_view_1d(ctx, source, LENGTH, 0), ggml_reshape_3d(ctx, source, LENGTH, 1, ROWS),
                              1, 0, 0, 0, 1, 0, false, GGML_TYPE_F32);
        operand = ggml_reshape_2d(ctx, windows, LENGTH, ROWS);
    }
    tensor *product = ggml_mul_mat(ctx, ggml_set_name(operand, name), x);
    ggml_backend_t backends[] = {stage->backend, ggml_backend_cpu_init()};
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, COUNT(backends), 64, false, true);
    struct ggml_cgraph *graph = graph_of(ctx, product);
    if (!in_host_memory && kind == INPUT) {
        ggml_backend_sched_set_tensor_backend(scheduler, source, stage->backend);
    }
    if (windows) {
        ggml_backend_sched_set_tensor_backend(scheduler, windows, backends[in_host_memory]);
    }
    EXPECT(ggml_backend_sched_alloc_graph(scheduler, graph));
    EXPECT(ggml_backend_sched_get_tensor_backend(scheduler, product) == stage->backend);
    EXPECT((product->src[0] != operand) == in_host_memory);
    fill(source, 1);
    fill(x, 2);
    EXPECT(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_tensor_get(product, results, 0, ggml_nbytes(product));
    ggml_backend_sched_free(scheduler);
    ggml_backend_free(backends[1]);
    ggml_backend_buffer_free(buffers[0]);
    ggml_backend_buffer_free(buffers[1]);
    ggml_free(beside);
    ggml_free(ctx);
    ggml_free(stored);
}

/* What an RPC server is given: buffers of no stated usage, and nodes that it was never asked about. */
static void serve(const struct stage *stage, const char *name, bool is_copy, float *results) {
    struct ggml_context *stored = host_context(4);
    struct ggml_context *ctx = host_context(32);
    tensor *operand = ggml_set_name(ggml_new_tensor_2d(is_copy ? ctx : stored, GGML_TYPE_F16, LENGTH, ROWS), name);
    tensor *x = ggml_new_tensor_2d(stored, GGML_TYPE_F32, LENGTH, TOKENS);
    tensor *product = ggml_mul_mat(ctx, operand, x);
    struct ggml_cgraph *graph = graph_of(ctx, product);
    ggml_backend_buffer_t buffers[] = {place_all(stored, ggml_backend_dev_buffer_type(stage->device)),
                                       place_all(ctx, ggml_backend_dev_buffer_type(stage->device))};
    fill(operand, 1);
    fill(x, 2);
    EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_tensor_get(product, results, 0, ggml_nbytes(product));
    ggml_backend_buffer_free(buffers[0]);
    ggml_backend_buffer_free(buffers[1]);
    ggml_free(ctx);
    ggml_free(stored);
}

void check_operands(const struct stage *stage) {
    static const char *const names[] = {"blk.0.w.weight", "w (view)", "w-3", "node_7", "a#w-3#0", ""};
    float expected[INPUT + 1][RESULTS];
    float results[RESULTS];
    for (enum kind kind = WEIGHTS; kind <= INPUT; kind++) {
        schedule(stage, kind, "w", false, expected[kind]);
        for (int64_t i = 0; i < COUNT(names); i++) {
            schedule(stage, kind, names[i], true, results);
            expect_bytes(names[i], results, expected[kind], sizeof results);
        }
    }
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): bits are compared
    EXPECT(memcmp(expected[WEIGHTS], expected[VIEW], sizeof results) != 0);
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): bits are compared
    EXPECT(memcmp(expected[WINDOWS], expected[VIEW], sizeof results) != 0);
    expect_bytes("an input", expected[INPUT], expected[VIEW], sizeof results);
    for (int64_t i = 0; i < COUNT(names); i++) {
        char copy[64];
        snprintf(copy, sizeof copy, "RPC0[127.0.0.1:50052]#%s#0", names[i]);
        serve(stage, copy, true, results);
        expect_bytes(copy, results, expected[VIEW], sizeof results);
        serve(stage, names[i], false, results);
        expect_bytes(names[i], results, expected[WEIGHTS], sizeof results);
    }
}
