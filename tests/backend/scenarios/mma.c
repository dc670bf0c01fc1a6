/* A product of one K block is one chain of ls_emulate_mma in the device's family, with each element in its slot. */
#include "kernels/numerics/mma.h"
#include "include/lockstep.h"
#include "tests/backend/scenarios/scenario.h"

#include <stdlib.h>

enum { ROWS = 64, TOKENS = 5, FRAGMENTS = LS_K_BLOCK / LS_K_FRAGMENT, BLOCK = 32 };

/* The range of the operands' exponents. The reference device takes extreme ones by another path. */
static const struct trial {
    enum ggml_type type;
    int lowest, highest;
} trials[] = {
    {GGML_TYPE_F16, 10, 14},    {GGML_TYPE_F16, -26, 14},  {GGML_TYPE_Q8_0, 10, 14},
    {GGML_TYPE_Q8_0, -26, 14},  {GGML_TYPE_BF16, -3, 3},   {GGML_TYPE_BF16, -39, 39},
    {GGML_TYPE_BF16, -80, -64}, {GGML_TYPE_BF16, -135, 3}, {GGML_TYPE_BF16, 55, 62},
};

static int family_of(const struct stage *stage) {
    const char *name = LOCKSTEP_FUNCTION(stage->reg, lockstep_device_family)(stage->device);
    int family = 0;
    while (family < LS_ARITHMETIC_COUNT && strcmp(name, ls_arithmetic_name(family)) != 0) {
        family++;
    }
    return family;
}

static uint16_t draw_operand(const struct trial *trial, struct rng *rng) {
    const int exponent = trial->lowest + (int)rng_below(rng, trial->highest - trial->lowest + 1);
    const float value = rng_below(rng, 16) ? ldexpf(rng_normal(rng) / 2, exponent) : 0;
    return trial->type == GGML_TYPE_BF16 ? ls_to_bf16(value) : ls_to_f16(value);
}

/* A Q8_0 block's scale is a power of two, so its weights are exact in f16. */
static void draw_weights(const struct trial *trial, struct rng *rng, tensor *w, uint16_t operands[ROWS * LS_K_BLOCK]) {
    struct {
        uint16_t scale;
        int8_t q[BLOCK];
    } blocks[ROWS * LS_K_BLOCK / BLOCK];
    const bool quantized = trial->type == GGML_TYPE_Q8_0;
    for (int64_t b = 0; b < COUNT(blocks); b++) {
        const float scale = ls_pow2(-(int)rng_below(rng, 6));
        blocks[b].scale = ls_to_f16(scale);
        for (int i = 0; i < BLOCK; i++) {
            blocks[b].q[i] = (int8_t)(rng_below(rng, 256) - 128);
            operands[b * BLOCK + i] = quantized ? ls_to_f16(scale * (float)blocks[b].q[i]) : draw_operand(trial, rng);
        }
    }
    ggml_backend_tensor_set(w, quantized ? (const void *)blocks : operands, 0, ggml_nbytes(w));
}

/* In mma.m16n8k16, thread t of four holds slots 2t and 2t + 1 in one register, and those 8 later in another. With a
 * block format the thread has a K fragment, and the registers hold its elements (0, 2) and (1, 3). */
static int element_in(const struct trial *trial, int mma, int slot) {
    const int thread = slot % 8 / 2;
    return trial->type == GGML_TYPE_Q8_0 ? thread * LS_K_FRAGMENT + mma * FRAGMENTS + slot % 2 * 2 + slot / 8
                                         : mma * LS_MMA_K + slot;
}

static float chain_of_mmas(const struct trial *trial, int family, const uint16_t *row, const uint16_t *token) {
    float sum = 0;
    for (int mma = 0; mma < LS_K_BLOCK / LS_MMA_K; mma++) {
        uint16_t a[LS_MMA_K];
        uint16_t b[LS_MMA_K];
        for (int slot = 0; slot < LS_MMA_K; slot++) {
            a[slot] = row[element_in(trial, mma, slot)];
            b[slot] = token[element_in(trial, mma, slot)];
        }
        sum = ls_emulate_mma(family, trial->type == GGML_TYPE_BF16, a, b, sum);
    }
    return sum;
}

static void run_trial(const struct stage *stage, const struct trial *trial, struct rng *rng) {
    struct ggml_context *ctx = host_context(4);
    tensor *w = ggml_new_tensor_2d(ctx, trial->type, LS_K_BLOCK, ROWS);
    tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, LS_K_BLOCK, TOKENS);
    tensor *y = ggml_mul_mat(ctx, w, x);
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    uint16_t weights[ROWS * LS_K_BLOCK];
    uint16_t tokens[TOKENS * LS_K_BLOCK];
    float values[TOKENS * LS_K_BLOCK];
    const bool bf16 = trial->type == GGML_TYPE_BF16;
    draw_weights(trial, rng, w, weights);
    for (int64_t i = 0; i < COUNT(tokens); i++) {
        /* With 2^14 in it, a row's scale is 1. */
        tokens[i] = !bf16 && i % LS_K_BLOCK == 0 ? ls_to_f16(0x1p14F) : draw_operand(trial, rng);
        values[i] = bf16 ? ls_from_bf16(tokens[i]) : ls_from_f16(tokens[i]);
    }
    ggml_backend_tensor_set(x, values, 0, sizeof values);
    EXPECT(ggml_backend_graph_compute(stage->backend, graph_of(ctx, y)) == GGML_STATUS_SUCCESS);
    float got[TOKENS * ROWS];
    float want[TOKENS * ROWS];
    ggml_backend_tensor_get(y, got, 0, sizeof got);
    for (int64_t i = 0; i < COUNT(want); i++) {
        want[i] =
            chain_of_mmas(trial, family_of(stage), weights + i % ROWS * LS_K_BLOCK, tokens + i / ROWS * LS_K_BLOCK);
    }
    char what[64];
    snprintf(what, sizeof what, "%s from 2^%d to 2^%d", ggml_type_name(trial->type), trial->lowest, trial->highest);
    expect_bytes(what, got, want, sizeof got);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

void check_mma(const struct stage *stage) {
    struct rng rng = {16};
    for (int64_t i = 0; i < COUNT(trials) * 4; i++) {
        run_trial(stage, &trials[i % COUNT(trials)], &rng);
    }
}
