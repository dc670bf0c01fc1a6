/* Where LOCKSTEP_GUARD puts each launch's scratch, and what it holds. */
#include "tests/backend/scenarios/spy.h"

#include <unistd.h>

/* Each launch but the first finds scratch that a launch of another size has used. */
static void watch_products(const struct stage *stage, spy_hook *hook) {
    static const int64_t tokens[] = {7, 1, 40, 3};
    struct ggml_context *ctx = host_context(16);
    struct ggml_cgraph *graph = ggml_new_graph_custom(ctx, 16, false);
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 256, 16);
    for (int64_t i = 0; i < COUNT(tokens); i++) {
        ggml_build_forward_expand(graph, ggml_mul_mat(ctx, w, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, tokens[i])));
    }
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    ggml_backend_buffer_clear(buffer, 0);
    enum { RUNS = 3 }; /* a replayed graph would get past the hook */
    spy_begin(stage->device, hook);
    for (int run = 0; run < RUNS; run++) {
        EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_SUCCESS);
    }
    EXPECT(spy_end() == RUNS * COUNT(tokens));
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

static bool starts_page(const char *address) {
    return (uintptr_t)address % (uintptr_t)sysconf(_SC_PAGESIZE) == 0;
}

static char *expect_at_end(char *scratch, size_t size) {
    expect(starts_page(scratch + GGML_PAD(size, 16)), "%zu bytes at %p end inside a page", size, (void *)scratch);
    return scratch;
}

static char *expect_at_start(char *scratch, size_t size) {
    expect(starts_page(scratch), "%zu bytes at %p start inside a page", size, (void *)scratch);
    return scratch;
}

static char *expect_nan(char *scratch, size_t size) {
    expect(spy_reads_nan(scratch, size), "%zu bytes of scratch are not all NaN", size);
    return scratch;
}

static char *expect_own_allocation(char *scratch, size_t size) {
    expect(spy_saw_allocation(scratch, GGML_PAD(size, 16)), "%zu bytes of scratch are no allocation of their own",
           size);
    return scratch;
}

void check_scratch_at_end(const struct stage *stage) {
    watch_products(stage, expect_at_end);
}

void check_scratch_at_start(const struct stage *stage) {
    watch_products(stage, expect_at_start);
}

void check_scratch_unwritten(const struct stage *stage) {
    watch_products(stage, expect_nan);
}

/* A buffer is rounded up to 16 bytes and no further, and whatever may be padding has been written. */
void check_exact_sizes(const struct stage *stage) {
    watch_products(stage, expect_own_allocation);
    spy_begin(stage->device, NULL);
    for (size_t size = 97; size <= 112; size += 5) {
        ggml_backend_buffer_t buffer = ggml_backend_alloc_buffer(stage->backend, size);
        const char *base = buffer ? ggml_backend_buffer_get_base(buffer) : NULL;
        EXPECT(base && spy_saw_allocation(base, 112) && spy_reads_nan(base + 97, 15));
        ggml_backend_buffer_free(buffer);
    }
    spy_end();
}
