/* Failures reach the host as a status, and the message names the cause. The tests read the messages. */
#include "tests/backend/scenarios/chain.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define HOPELESS ((size_t)1 << 50)

/* One row of activations stands for 2^29 tokens, which would take terabytes of scratch. */
static enum ggml_status compute_hopeless_product(const struct stage *stage) {
    struct ggml_context *ctx = host_context(4);
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 16384, 1);
    tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 16384, 1);
    tensor *y = ggml_mul_mat(ctx, w, x);
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    x->ne[1] = y->ne[1] = 1 << 29;
    x->nb[1] = 0;
    const enum ggml_status status = ggml_backend_graph_compute(stage->backend, graph_of(ctx, y));
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
    return status;
}

void check_out_of_memory(const struct stage *stage) {
    ggml_backend_buffer_type_t types[] = {ggml_backend_dev_buffer_type(stage->device),
                                          ggml_backend_dev_host_buffer_type(stage->device)};
    struct chain chain = chain_new(stage->device, 5, 12);
    for (int run = 0; run < 3; run++) {
        chain_run(&chain, stage->backend, "before memory ran out");
    }
    for (int64_t i = 0; i < COUNT(types); i++) {
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(types[i], HOPELESS);
        expect(!buffer, "%s gave a buffer of 2^50 bytes", ggml_backend_buft_name(types[i]));
        ggml_backend_buffer_free(buffer);
        chain_run(&chain, stage->backend, "after a buffer was refused");
    }
    EXPECT(compute_hopeless_product(stage) == GGML_STATUS_ALLOC_FAILED);
    chain_run(&chain, stage->backend, "after scratch was refused");
    chain_free(&chain);
    chain = chain_new(stage->device, 40, 13);
    chain_run(&chain, stage->backend, "a new graph after memory ran out");
    chain_free(&chain);
}

enum { ROW = 64, TABLE_ROWS = 8, TOKENS = 3 };
enum lookup { READ, WRITE, ROTATE_AND_WRITE };

/* Runs the graph and one more with nothing in it, since a GPU reports at the next call. */
static int count_failures(ggml_backend_t backend, struct ggml_context *ctx, struct ggml_cgraph *graph) {
    const int failed = ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS;
    return failed + (ggml_backend_graph_compute(backend, ggml_new_graph_custom(ctx, 1, false)) != GGML_STATUS_SUCCESS);
}

/* The table is the middle of a larger tensor, so an index just outside it would land in the margins. */
static void check_bad_index(const struct stage *stage, enum lookup lookup, int64_t bad) {
    struct ggml_context *ctx = host_context(16);
    tensor *whole = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, ROW, TABLE_ROWS + 2);
    tensor *table = ggml_view_2d(ctx, whole, ROW, TABLE_ROWS, whole->nb[1], whole->nb[1]);
    tensor *indices = ggml_new_tensor_1d(ctx, lookup == READ ? GGML_TYPE_I32 : GGML_TYPE_I64, TOKENS);
    tensor *rows = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, ROW, 1, TOKENS);
    if (lookup == ROTATE_AND_WRITE) {
        rows = ggml_rope(ctx, rows, ggml_new_tensor_1d(ctx, GGML_TYPE_I32, TOKENS), ROW, GGML_ROPE_TYPE_NORMAL);
    }
    tensor *node = lookup == READ ? ggml_get_rows(ctx, table, indices)
                                  : ggml_set_rows(ctx, table, ggml_reshape_2d(ctx, rows, ROW, TOKENS), indices);
    struct ggml_cgraph *graph = graph_of(ctx, ggml_set_name(node, "lookup"));
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    ggml_backend_buffer_clear(buffer, 0);
    ggml_fp16_t want[TABLE_ROWS + 2][ROW];
    ggml_fp16_t got[TABLE_ROWS + 2][ROW];
    ggml_backend_tensor_set(whole, memset(want, 0x3c, sizeof want), 0, sizeof want);

    for (int good = 0; good <= 1; good++) {
        const int64_t wide[TOKENS] = {2, good ? 3 : bad, 5};
        const int32_t narrow[TOKENS] = {2, (int32_t)wide[1], 5};
        ggml_backend_tensor_set(indices, lookup == READ ? (const void *)narrow : wide, 0, ggml_nbytes(indices));
        const int failed = count_failures(stage->backend, ctx, graph);
        expect(failed == !good, "%s of row %lld: %d calls failed", ggml_op_desc(node), (long long)wide[1], failed);
        for (int i = 0; i < TOKENS && lookup != READ; i++) {
            if (good || i != 1) {
                memset(want[1 + wide[i]], 0, sizeof want[0]);
            }
        }
        ggml_backend_tensor_get(whole, got, 0, sizeof got);
        expect_bytes("the table and its margins", got, want, sizeof got);
    }
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

void check_bad_indices(const struct stage *stage) {
    static const int64_t bad[] = {-1, TABLE_ROWS, INT32_MAX, ((int64_t)1 << 32) + 1 /* row 1, in 32 bits */};
    for (enum lookup lookup = READ; lookup <= ROTATE_AND_WRITE; lookup++) {
        for (int64_t i = 0; i < COUNT(bad) - (lookup == READ); i++) {
            check_bad_index(stage, lookup, bad[i]);
        }
    }
    struct chain chain = chain_new(stage->device, 2, 14);
    chain_run(&chain, stage->backend, "after bad indices");
    chain_free(&chain);
}

/* The third of four kernels reads unmapped memory. The result must not pass for a good one. */
void check_wild_pointer(const struct stage *stage) {
    struct chain chain = chain_new(stage->device, 3, 15);
    ggml_backend_buffer_t buffer = pinned_buffer(stage->device, ggml_nbytes(chain.y));
    float *y = memset(ggml_backend_buffer_get_base(buffer), 0, ggml_nbytes(chain.y));
    chain_run(&chain, stage->backend, "before the fault");
    ggml_set_name(chain.product, "wild");
    chain.c->data = (void *)(uintptr_t)0x1000;
    ggml_backend_graph_compute_async(stage->backend, chain.graph);
    ggml_backend_tensor_get_async(stage->backend, chain.y, y, 0, ggml_nbytes(chain.y));
    ggml_backend_synchronize(stage->backend);
    fputs("synchronized\n", stderr);
    EXPECT(isnan(y[0]));
    EXPECT(ggml_backend_graph_compute(stage->backend, chain.graph) == GGML_STATUS_FAILED);
    ggml_backend_buffer_free(buffer);
    chain_free(&chain);
}
