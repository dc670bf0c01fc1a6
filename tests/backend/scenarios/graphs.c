/* Graphs that come again. A GPU records one on its second run and replays it from the third. */
#include "tests/backend/scenarios/chain.h"
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/placement.h"

#include <ggml-cpu.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { RUNS_TO_REPLAY = 4 };

#define CHANGES(X)                                                                                                     \
    X(NOTHING, "no change")                                                                                            \
    X(NEW_INPUT, "new input")                                                                                          \
    X(NEW_WEIGHTS, "new weights")                                                                                      \
    X(NEW_PARAMETER, "a new parameter")                                                                                \
    X(MOVED_INPUT, "a moved input")                                                                                    \
    X(MOVED_WEIGHTS, "moved weights")                                                                                  \
    X(MOVED_RESULT, "a moved result")                                                                                  \
    X(OTHER_SOURCE, "another source")                                                                                  \
    X(FEWER_TOKENS, "fewer tokens")                                                                                    \
    X(BROADCAST, "a source of one row")                                                                                \
    X(OLD_PARAMETER, "the old parameter")
enum change { CHANGES(ENUM_ITEM) CHANGE_COUNT };
static const char *const change_names[] = {CHANGES(NAME_ITEM)};

static void exchange_data(tensor *a, tensor *b) {
    void *data = a->data;
    a->data = b->data;
    b->data = data;
}

static void set_tokens(tensor *t, int64_t tokens) {
    t->ne[1] = tokens;
    t->nb[2] = t->nb[3] = t->nb[1] * (size_t)tokens;
}

static void apply(struct chain *chain, enum change change) {
    tensor *const by_token[] = {chain->x,      chain->b,   chain->c,       chain->spare_x,
                                chain->scaled, chain->sum, chain->product, chain->y};
    switch (change) {
    case NEW_INPUT: chain_draw(chain, chain->x); break;
    case NEW_WEIGHTS: chain_draw(chain, chain->w); break;
    case NEW_PARAMETER: memcpy(chain->scaled->op_params, &(float){3}, sizeof(float)); break;
    case OLD_PARAMETER: memcpy(chain->scaled->op_params, &(float){2}, sizeof(float)); break;
    case MOVED_INPUT: exchange_data(chain->x, chain->spare_x); break;
    case MOVED_WEIGHTS: exchange_data(chain->w, chain->spare_w); break;
    case MOVED_RESULT: exchange_data(chain->y, chain->spare_y); break;
    case OTHER_SOURCE: chain->sum->src[1] = chain->spare_x; break;
    case FEWER_TOKENS:
        for (int64_t i = 0; i < COUNT(by_token); i++) {
            set_tokens(by_token[i], by_token[i]->ne[1] - 1);
        }
        break;
    case BROADCAST: set_tokens(chain->c, 1); break;
    default: break;
    }
}

/* ggml's scheduler marks a graph as the same one until it is reset, whatever has changed in it. */
static void run_changes(const struct stage *stage, int64_t tokens, ggml_backend_sched_t sched) {
    struct chain chain = chain_new(stage->device, tokens, 8);
    for (enum change change = NOTHING; change < CHANGE_COUNT; change++) {
        apply(&chain, change);
        if (sched && change == NOTHING) {
            ggml_backend_sched_reset(sched);
        }
        for (int run = 1; run <= RUNS_TO_REPLAY; run++) {
            char what[96];
            snprintf(what, sizeof what, "%d tokens%s, run %d after %s", (int)tokens, sched ? ", scheduled" : "", run,
                     change_names[change]);
            if (!sched) {
                chain_run(&chain, stage->backend, what);
                continue;
            }
            ggml_backend_tensor_memset(chain.y, 0xff, 0, ggml_nbytes(chain.y));
            EXPECT(ggml_backend_sched_graph_compute(sched, chain.graph) == GGML_STATUS_SUCCESS);
            chain_check(&chain, what);
        }
    }
    chain_free(&chain);
}

/* Sinks follow the mask among the sources, so with no mask they lie behind a gap. A row of three zeros shares its
 * weight evenly with a sink of 0, and loses all of it to a sink of 200. */
static void move_sinks(const struct stage *stage, ggml_backend_sched_t sched) {
    struct ggml_context *ctx = host_context(16);
    tensor *sinks[] = {ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1), ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1)};
    tensor *weights = ggml_soft_max(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 3));
    ggml_soft_max_add_sinks(weights, sinks[0]);
    struct ggml_cgraph *graph = graph_of(ctx, weights);
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    ggml_backend_buffer_clear(buffer, 0);
    ggml_backend_tensor_set(sinks[1], &(float){200}, 0, sizeof(float));
    ggml_backend_sched_reset(sched);
    for (int run = 0; run < RUNS_TO_REPLAY; run++) {
        EXPECT(ggml_backend_sched_graph_compute(sched, graph) == GGML_STATUS_SUCCESS);
        float first = -1;
        ggml_backend_tensor_get(weights, &first, 0, sizeof first);
        expect(first == (run % 2 ? 0 : 0.25F), "run %d with moved sinks gives a weight of %g", run, first);
        exchange_data(sinks[0], sinks[1]);
    }
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

/* A product that only its bias reads is never written. Then the same nodes come again, and the CPU reads it too. */
static void gain_reader(const struct stage *stage, ggml_backend_sched_t sched, ggml_backend_t cpu) {
    enum { ROWS = 2048, K = 32 };
    struct ggml_context *ctx = host_context(16);
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, K, ROWS);
    tensor *product = ggml_mul_mat(ctx, w, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, K));
    struct ggml_cgraph *graph = graph_of(ctx, ggml_add(ctx, product, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, ROWS)));
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    ggml_backend_buffer_clear(buffer, 0);
    ggml_backend_tensor_memset(product, 0xff, 0, ggml_nbytes(product));
    ggml_backend_sched_reset(sched);
    EXPECT(ggml_backend_sched_graph_compute(sched, graph) == GGML_STATUS_SUCCESS);
    tensor *total = ggml_sum(ctx, product);
    ggml_build_forward_expand(graph, total);
    ggml_backend_sched_reset(sched);
    ggml_backend_sched_set_tensor_backend(sched, total, cpu);
    EXPECT(ggml_backend_sched_alloc_graph(sched, graph));
    EXPECT(ggml_backend_sched_graph_compute(sched, graph) == GGML_STATUS_SUCCESS);
    float got = -1;
    ggml_backend_tensor_get(total, &got, 0, sizeof got);
    expect(got == 0, "a product of zeros that gained a reader sums to %g", got);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

/* A product whose activations need more scratch than a backend starts with. */
static void outgrow_scratch(const struct stage *stage) {
    struct ggml_context *ctx = host_context(4);
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 4096, 1);
    tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 4096, stage->on_gpu ? 16384 : 64);
    struct ggml_cgraph *graph = graph_of(ctx, ggml_mul_mat(ctx, w, x));
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    ggml_backend_buffer_clear(buffer, 0);
    EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

void check_replay(const struct stage *stage) {
    ggml_backend_t backends[] = {stage->backend, ggml_backend_cpu_init()};
    ggml_backend_sched_t sched = ggml_backend_sched_new(backends, NULL, 2, 64, false, true);
    for (int64_t tokens = 3; tokens <= 33; tokens += 30) {
        run_changes(stage, tokens, NULL);
        run_changes(stage, tokens, sched);
    }
    move_sinks(stage, sched);
    gain_reader(stage, sched, backends[1]);
    ggml_backend_sched_free(sched);
    ggml_backend_free(backends[1]);

    struct chain chain = chain_new(stage->device, 20, 9);
    for (int run = 0; run < 2 * RUNS_TO_REPLAY; run++) {
        if (run == RUNS_TO_REPLAY) {
            outgrow_scratch(stage);
        }
        chain_draw(&chain, chain.x);
        chain_run(&chain, stage->backend, run < RUNS_TO_REPLAY ? "before scratch grew" : "after scratch grew");
    }
    chain_free(&chain);
}

/* More graphs than a backend keeps, in bursts; and graphs made anew where freed ones lay. */
void check_rotation(const struct stage *stage) {
    enum { GRAPHS = 1100, BURSTS = 160 }; /* more than a backend keeps plans for */
    static struct chain chains[GRAPHS];
    struct rng rng = {10};
    for (int i = 0; i < GRAPHS; i++) {
        chains[i] = chain_new(stage->device, 1 + i % 3, (uint64_t)i);
        EXPECT(ggml_backend_graph_compute(stage->backend, chains[i].graph) == GGML_STATUS_SUCCESS);
    }
    for (int burst = 0; burst < BURSTS; burst++) {
        struct chain *chain = &chains[rng_below(&rng, burst % 2 ? GRAPHS : 4)];
        if (burst % 5 == 0) {
            chain_free(chain);
            *chain = chain_new(stage->device, 1 + burst % 3, (uint64_t)burst + GRAPHS);
            apply(chain, burst % 2 ? NEW_PARAMETER : NOTHING);
        }
        for (int64_t run = rng_below(&rng, RUNS_TO_REPLAY); run >= 0; run--) {
            chain_draw(chain, chain->x);
            chain_run(chain, stage->backend, "one graph among many");
        }
    }
    for (int i = 0; i < GRAPHS; i++) {
        chain_free(&chains[i]);
    }
}

static void *run_own_backend(void *arg) {
    static atomic_uint seed;
    const struct stage *stage = arg;
    for (int64_t tokens = 1; tokens <= 27; tokens *= 3) {
        ggml_backend_t backend = host_start(stage->device);
        struct chain chain = chain_new(stage->device, tokens, atomic_fetch_add(&seed, 1));
        for (int run = 0; run < 2 * RUNS_TO_REPLAY; run++) {
            chain_draw(&chain, chain.x);
            chain_run(&chain, backend, "one backend among four threads");
        }
        chain_free(&chain);
        ggml_backend_free(backend);
    }
    return NULL;
}

void check_threads(const struct stage *stage) {
    pthread_t threads[4];
    for (int64_t i = 0; i < COUNT(threads); i++) {
        if (pthread_create(&threads[i], NULL, run_own_backend, (void *)stage) != 0) {
            die("cannot start a thread");
        }
    }
    for (int64_t i = 0; i < COUNT(threads); i++) {
        pthread_join(threads[i], NULL);
    }
}

/* A batch that asks for no logits gives the last nodes no rows. */
void check_empty(const struct stage *stage) {
    struct ggml_context *ctx = host_context(16);
    struct ggml_cgraph *graph = ggml_new_graph_custom(ctx, 16, false);
    EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_SUCCESS);
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 256, 16);
    tensor *rows = ggml_get_rows(ctx, w, ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 0));
    ggml_build_forward_expand(graph, ggml_silu(ctx, ggml_mul_mat(ctx, w, ggml_rms_norm(ctx, rows, 1e-6F))));
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        EXPECT(ggml_backend_supports_op(stage->backend, ggml_graph_node(graph, i)));
    }
    for (int run = 0; run < RUNS_TO_REPLAY; run++) {
        EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_SUCCESS);
    }
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

enum { VARIANTS = 7 };

/* Queues `rounds` batches of tokens, variant after variant, and returns their logits. The caller frees them. */
static uint8_t *run_batches(struct problem *p, ggml_backend_dev_t device, int rounds) {
    ggml_backend_t backend = host_start(device);
    struct placement placement;
    if (!placement_open(&placement, p, backend, PLACE_ALL)) {
        die("no memory for a small model");
    }
    const tensor *lookup = ggml_graph_node(p->graph, 0);
    tensor *tokens = lookup->src[1];
    const size_t in = ggml_nbytes(tokens);
    const size_t out = ggml_nbytes(p->outputs[0]);
    ggml_backend_buffer_t buffer = pinned_buffer(device, VARIANTS * in + rounds * out);
    uint8_t *ids = ggml_backend_buffer_get_base(buffer);
    uint8_t *logits = ids + VARIANTS * in;
    struct rng rng = {11};
    for (int64_t i = 0; i < VARIANTS * tokens->ne[0]; i++) {
        ((int32_t *)ids)[i] = (int32_t)rng_below(&rng, lookup->src[0]->ne[1]);
    }
    for (int i = 0; i < rounds; i++) {
        ggml_backend_tensor_set_async(backend, tokens, ids + i % VARIANTS * in, 0, in);
        EXPECT(ggml_backend_graph_compute_async(backend, p->graph) == GGML_STATUS_SUCCESS);
        ggml_backend_tensor_get_async(backend, p->outputs[0], logits + i * out, 0, out);
    }
    ggml_backend_synchronize(backend);
    uint8_t *results = duplicate(logits, rounds * out);
    ggml_backend_buffer_free(buffer);
    placement_close(&placement);
    ggml_backend_free(backend);
    return results;
}

/* A kernel that starts early and reads ahead of its producer finds the last batch's values there. */
void check_launches(const struct stage *stage) {
    const int rounds = stage->on_gpu ? 1000 : 2 * VARIANTS;
    int count = 0;
    int models = 0;
    const struct test_case *cases = all_cases(&count);
    for (const struct test_case *c = cases; c < cases + count; c++) {
        if (!(c->flags & SMALL) || !strstr(c->name, "model/llama/")) {
            continue;
        }
        struct problem *p = build_case(c, FOR_TEST);
        problem_finish(p);
        const size_t size = ggml_nbytes(p->outputs[0]);
        uint8_t *want = run_batches(p, host_reference_device(stage->reg), VARIANTS);
        uint8_t *got = run_batches(p, stage->device, rounds);
        EXPECT(memcmp(want, want + size, size) != 0);
        for (int i = 0; i < rounds; i++) {
            char what[160];
            snprintf(what, sizeof what, "%s batch %d", c->name, i);
            expect_bytes(what, got + i * size, want + i % VARIANTS * size, size);
        }
        EXPECT(memcmp(got + (rounds - 1) * size, got + (rounds - 2) * size, size) != 0);
        free(got);
        free(want);
        problem_free(p);
        models++;
    }
    EXPECT(models > 0);
}
