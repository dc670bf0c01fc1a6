/* Planted stray accesses, which LOCKSTEP_GUARD must expose. A caught overrun fails the graph on a GPU, and ends
 * the process with SIGSEGV on the reference device. */
#include "tests/backend/scenarios/spy.h"

#include <math.h>
#include <sys/prctl.h>

/* No tensor's size is a multiple of 32 bytes, so any padding beyond 16 would swallow the overrun. */
enum { LENGTH = 100, K = 256, ROWS = 5, TOKENS = 4 };

/* One node, with each of its tensors in a buffer of its own. */
struct victim {
    struct ggml_context *ctx;
    struct ggml_cgraph *graph;
    tensor *a, *b, *result;
};

static void place_alone(const struct stage *stage, tensor *t) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(stage->device);
    const size_t padded = GGML_PAD(ggml_nbytes(t), ggml_backend_buft_get_alignment(type)); /* as hosts do */
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, padded);
    if (!buffer || ggml_backend_tensor_alloc(buffer, t, ggml_backend_buffer_get_base(buffer)) != GGML_STATUS_SUCCESS) {
        die("no memory in %s", ggml_backend_buft_name(type));
    }
}

static struct victim victim_new(const struct stage *stage, enum ggml_op op) {
    struct ggml_context *ctx = host_context(4);
    struct victim victim = {.ctx = ctx, .graph = ggml_new_graph_custom(ctx, 4, false)};
    if (op == GGML_OP_MUL_MAT) {
        victim.a = ggml_new_tensor_2d(ctx, GGML_TYPE_Q8_0, K, ROWS);
        victim.b = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, K, TOKENS);
        victim.result = ggml_mul_mat(ctx, victim.a, victim.b);
    } else {
        victim.a = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, LENGTH);
        victim.b = ggml_dup_tensor(ctx, victim.a);
        victim.result = ggml_add(ctx, victim.a, victim.b);
    }
    ggml_build_forward_expand(victim.graph, ggml_set_name(victim.result, "stray"));
    place_alone(stage, victim.a);
    place_alone(stage, victim.b);
    place_alone(stage, victim.result);
    return victim;
}

static void victim_free(const struct victim *victim) {
    ggml_backend_buffer_free(victim->a->buffer);
    ggml_backend_buffer_free(victim->b->buffer);
    ggml_backend_buffer_free(victim->result->buffer);
    ggml_free(victim->ctx);
}

static bool computes(const struct stage *stage, const struct victim *victim) {
    return ggml_backend_graph_compute(stage->backend, victim->graph) == GGML_STATUS_SUCCESS;
}

/* Shows that the node is sound until it is tampered with. */
static struct victim sound_victim(const struct stage *stage, enum ggml_op op) {
    const struct victim victim = victim_new(stage, op);
    ggml_backend_buffer_clear(victim.a->buffer, 0);
    ggml_backend_buffer_clear(victim.b->buffer, 0);
    if (EXPECT(computes(stage, &victim))) {
        puts("  the sound graph ran");
    }
    if (!stage->on_gpu) {
        prctl(PR_SET_DUMPABLE, 0); /* the crash to come needs no core file */
    }
    return victim;
}

static void expect_caught(const struct stage *stage, const struct victim *victim) {
    expect(!computes(stage, victim), "the stray access went unnoticed");
    victim_free(victim);
}

static void shift_by_one_float(const struct stage *stage, bool result, int direction) {
    const struct victim victim = sound_victim(stage, GGML_OP_ADD);
    tensor *moved = result ? victim.result : victim.b;
    moved->data = (float *)moved->data + direction;
    expect_caught(stage, &victim);
}

void check_read_past_end(const struct stage *stage) {
    shift_by_one_float(stage, false, 1);
}

void check_write_past_end(const struct stage *stage) {
    shift_by_one_float(stage, true, 1);
}

void check_read_before_start(const struct stage *stage) {
    shift_by_one_float(stage, false, -1);
}

void check_write_before_start(const struct stage *stage) {
    shift_by_one_float(stage, true, -1);
}

/* The tile loader's last unit lies outside. */
void check_weights_past_end(const struct stage *stage) {
    const struct victim victim = sound_victim(stage, GGML_OP_MUL_MAT);
    victim.a->data = (char *)victim.a->data + 16;
    expect_caught(stage, &victim);
}

static char *last_unit(char *scratch, size_t size) {
    return scratch + (size - 1) / 16 * 16;
}

static char *one_unit_early(char *scratch, size_t size) {
    (void)size;
    return scratch - 16;
}

static void misplace_scratch(const struct stage *stage, spy_hook *hook) {
    const struct victim victim = sound_victim(stage, GGML_OP_MUL_MAT);
    spy_begin(stage->device, hook);
    expect_caught(stage, &victim);
    EXPECT(spy_end() == 1);
}

void check_scratch_past_end(const struct stage *stage) {
    misplace_scratch(stage, last_unit);
}

void check_scratch_before_start(const struct stage *stage) {
    misplace_scratch(stage, one_unit_early);
}

/* Half of an operand is never written, in memory that the allocator has probably just taken back. */
void check_unwritten(const struct stage *stage) {
    struct victim victim = sound_victim(stage, GGML_OP_ADD);
    victim_free(&victim);
    victim = victim_new(stage, GGML_OP_ADD);
    ggml_backend_buffer_clear(victim.a->buffer, 0);
    ggml_backend_tensor_memset(victim.b, 0, 0, ggml_nbytes(victim.b) / 2);
    EXPECT(computes(stage, &victim));
    float sums[LENGTH];
    ggml_backend_tensor_get(victim.result, sums, 0, sizeof sums);
    for (int i = 0; i < LENGTH; i++) {
        expect(i < LENGTH / 2 ? sums[i] == 0 : isnan(sums[i]), "element %d is %g", i, sums[i]);
    }
    victim_free(&victim);
}
