/* Misuses that make the plugin's own code commit a fault, to show that a sanitizer watches it. */
#include "tests/backend/scenarios/chain.h"

#include <pthread.h>

void misuse_freed_buffer(const struct stage *stage) {
    struct chain chain = chain_new(stage->device, 1, 18);
    struct chain other = chain_new(stage->device, 1, 19);
    chain.w->data = other.w->data;
    chain_free(&other);
    ggml_backend_graph_compute(stage->backend, chain.graph);
    chain_free(&chain);
}

void misuse_odd_address(const struct stage *stage) {
    struct chain chain = chain_new(stage->device, 1, 20);
    chain.product->data = (char *)chain.product->data + 1;
    ggml_backend_graph_compute(stage->backend, chain.graph);
    chain_free(&chain);
}

void misuse_lost_backends(const struct stage *stage) {
    for (int i = 0; i < 4; i++) { /* the address of the last may linger on the stack */
        host_start(stage->device);
    }
}

static void *compute_nothing(void *backend) {
    struct ggml_context *ctx = host_context(1);
    ggml_backend_graph_compute(backend, graph_of(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1)));
    ggml_free(ctx);
    return NULL;
}

void misuse_shared_backend(const struct stage *stage) {
    pthread_t thread;
    if (EXPECT(pthread_create(&thread, NULL, compute_nothing, stage->backend) == 0)) {
        compute_nothing(stage->backend);
        pthread_join(thread, NULL);
    }
}
