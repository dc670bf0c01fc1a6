/* A backend's whole life, again and again, each time with a later allocation failing. The call that meets the failure
 * reports it and succeeds when it is repeated, the result is the same, and in the end nothing is held. */
#include "tests/backend/scenarios/scarcity.h"

#include <ggml-alloc.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 64, TOKENS = 300, FEW = 2, CELLS = 8, EXPERTS = 4, USED = 2, RUNS = 3, MOST_ALLOCATIONS = 1000 };

struct life {
    const struct stage *stage;
    struct ggml_context *ctx;
    struct ggml_cgraph *graph;
    tensor *result, *copy;
    ggml_backend_t backends[2];
    ggml_backend_buffer_t buffer, pinned;
    ggml_backend_event_t event;
};

/* It has every kernel that allocates or takes scratch: a product, attention and a router. The router's tokens are enough
 * for the pool to start a thread. The others get few, since the plain reference allocates for each row. */
static void build_graph(struct life *life) {
    struct ggml_context *ctx = life->ctx = host_context(32);
    tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH, FEW);
    tensor *cache = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, WIDTH, CELLS);
    x = ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F16, WIDTH, WIDTH), x);
    x = ggml_reshape_2d(ctx, ggml_flash_attn_ext(ctx, x, cache, cache, NULL, 0.01F, 0, 0), WIDTH, FEW);
    x = ggml_add(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH, TOKENS), x);
    x = ggml_soft_max(ctx, ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH, EXPERTS), x));
    life->result = ggml_get_rows(ctx, ggml_reshape_3d(ctx, x, 1, EXPERTS, TOKENS), ggml_top_k(ctx, x, USED));
    life->copy = ggml_dup_tensor(ctx, life->result);
    life->graph = graph_of(ctx, life->result);
}

static bool start_backends(struct life *life) {
    for (int64_t i = 0; i < COUNT(life->backends); i++) {
        life->backends[i] = life->backends[i] ? life->backends[i] : ggml_backend_dev_init(life->stage->device, NULL);
    }
    return life->backends[0] && life->backends[1];
}

static bool place_tensors(struct life *life) {
    life->buffer = ggml_backend_alloc_ctx_tensors(life->ctx, life->backends[0]);
    struct rng rng = {17};
    for (tensor *t = ggml_get_first_tensor(life->ctx); t && life->buffer; t = ggml_get_next_tensor(life->ctx, t)) {
        ggml_fp16_t halves[2 * WIDTH * TOKENS]; /* two of them also make a modest f32 */
        for (size_t i = 0; i < ggml_nbytes(t) / sizeof *halves; i++) {
            halves[i] = ggml_fp32_to_fp16(rng_normal(&rng) / 2);
        }
        ggml_backend_tensor_set(t, halves, 0, ggml_nbytes(t));
    }
    return life->buffer;
}

static bool pin(struct life *life) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_host_buffer_type(life->stage->device);
    return (life->pinned = ggml_backend_buft_alloc_buffer(type, ggml_nbytes(life->copy)));
}

static bool make_event(struct life *life) {
    return (life->event = ggml_backend_event_new(life->stage->device));
}

static bool compute(struct life *life) {
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int run = 0; run < RUNS && status == GGML_STATUS_SUCCESS; run++) {
        status = ggml_backend_graph_compute(life->backends[0], life->graph);
    }
    expect(status == GGML_STATUS_SUCCESS || status == GGML_STATUS_ALLOC_FAILED, "without %s: %s", scarcity_refused(),
           ggml_status_to_string(status));
    return status == GGML_STATUS_SUCCESS;
}

static bool hand_over(struct life *life) {
    ggml_backend_tensor_copy_async(life->backends[0], life->backends[1], life->result, life->copy);
    ggml_backend_tensor_get_async(life->backends[1], life->copy, ggml_backend_buffer_get_base(life->pinned), 0,
                                  ggml_nbytes(life->copy));
    ggml_backend_event_record(life->event, life->backends[1]);
    ggml_backend_event_synchronize(life->event);
    return true;
}

/* `spares` names the allocations that an action does without, at some cost in speed. */
static const struct action {
    const char *name;
    bool (*take)(struct life *);
    const char *spares;
} actions[] = {
    {"starting", start_backends, ""},
    {"placing", place_tensors, ""},
    {"pinning", pin, "allocate_pinned posix_memalign"},
    {"making an event", make_event, ""},
    {"computing", compute, "pthread_create end_capture"},
    {"handing over", hand_over, "new_event"},
};

static bool take_action(struct life *life, const struct action *action) {
    const bool earlier = scarcity_refused();
    const bool taken = action->take(life);
    const char *refused = earlier ? NULL : scarcity_refused();
    if (refused) {
        printf("  %s without %s: %s\n", action->name, refused, taken ? "spared" : "an error");
    }
    expect(taken == (!refused || strstr(action->spares, refused)), "%s %s", action->name, taken ? "hid it" : "failed");
    return taken || expect(action->take(life), "%s failed again", action->name);
}

/* Returns a hash of the result. */
static uint64_t live(const struct stage *stage) {
    struct life life = {.stage = stage};
    build_graph(&life);
    int64_t taken = 0;
    while (taken < COUNT(actions) && take_action(&life, &actions[taken])) {
        taken++;
    }
    const uint64_t hash =
        taken < COUNT(actions) ? 0 : hash_bytes(0, ggml_backend_buffer_get_base(life.pinned), ggml_nbytes(life.copy));
    ggml_backend_event_free(life.event);
    ggml_backend_free(life.backends[0]);
    ggml_backend_free(life.backends[1]);
    ggml_backend_buffer_free(life.pinned);
    ggml_backend_buffer_free(life.buffer);
    ggml_free(life.ctx);
    return hash;
}

void check_allocations(const struct stage *stage) {
    const uint64_t usual = live(stage);
    struct scarcity_outcome outcome = {.refused = ""};
    for (int number = 1; outcome.refused && EXPECT(number < MOST_ALLOCATIONS); number++) {
        scarcity_begin(stage, number);
        const uint64_t hash = live(stage);
        outcome = scarcity_end();
        expect(hash == usual, "allocation %d changed the result", number);
        expect(outcome.held == 0, "allocation %d left %d things held", number, outcome.held);
    }
}
