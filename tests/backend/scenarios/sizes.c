/* Attention under a mask of 2^32 elements, which is too large for the op suite to keep a copy of. */
#include "tests/backend/scenarios/scenario.h"

#include <math.h>
#include <stdlib.h>

enum { QUERIES = 8192, CELLS = 524288, HEAD = 32 };

/* Repeats the tensor's first `period` bytes to its end, on the device. */
static void repeat(tensor *t, size_t period) {
    for (size_t done = period; done < ggml_nbytes(t); done *= 2) {
        const tensor from = host_window(t->buffer, t->data, done);
        tensor to = host_window(t->buffer, (char *)t->data + done, done);
        ggml_backend_tensor_copy(&from, &to);
    }
}

static int64_t cell_of(int64_t query) {
    return query * (CELLS / QUERIES) + query % 61;
}

static float value_of(int64_t query, int64_t channel) {
    return (float)(channel % 2 ? query / 128 : query % 128) + 1;
}

/* Each query sees one cell, so its result is that cell's value, which spells the query's number. */
void check_huge_mask(const struct stage *stage) {
    struct ggml_context *ctx = host_context(8);
    tensor *q = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, HEAD, QUERIES);
    tensor *cache = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, HEAD, CELLS);
    tensor *mask = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, CELLS, QUERIES);
    tensor *result = ggml_flash_attn_ext(ctx, q, cache, cache, mask, 1, 0, 0);
    struct ggml_cgraph *graph = graph_of(ctx, result);
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    ggml_backend_buffer_clear(buffer, 0);
    ggml_backend_tensor_set(mask, &(ggml_fp16_t){ggml_fp32_to_fp16(-INFINITY)}, 0, sizeof(ggml_fp16_t));
    repeat(mask, sizeof(ggml_fp16_t));
    for (int64_t query = 0; query < QUERIES; query++) {
        ggml_fp16_t values[HEAD];
        for (int i = 0; i < HEAD; i++) {
            values[i] = ggml_fp32_to_fp16(value_of(query, i));
        }
        ggml_backend_tensor_set(cache, values, (size_t)cell_of(query) * sizeof values, sizeof values);
        ggml_backend_tensor_memset(mask, 0, (size_t)(query * CELLS + cell_of(query)) * sizeof *values, sizeof *values);
    }
    EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_SUCCESS);
    float *got = download(result);
    for (int64_t i = 0; i < ggml_nelements(result); i++) {
        const float want = value_of(i / HEAD, i % HEAD);
        expect(fabsf(got[i] - want) < 0.1F, "query %d, channel %d: %g want %g", (int)(i / HEAD), (int)(i % HEAD),
               got[i], want);
    }
    free(got);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}
