/* The devices of numerics 1 give the released bits for products that no test model has: every format with any scale,
 * operands at the ends of their range, and F32 weights of many rows. */
#include "include/lockstep.h"
#include "tests/backend/scenarios/scenario.h"

#include <inttypes.h>
#include <stdlib.h>

enum { ROWS = 20, COLUMNS = 3, LONG_ROW = 2560 };

/* The reference device of Lockstep 0.1.0 gave these. Never record them again. */
static const struct family {
    const char *name;
    uint64_t hash;
} families[] = {{"hopper", 0x091C9CC967A4837C}, {"ampere", 0x0C43F0B7D2A1E4DD}, {"turing", 0x6CC2B7EC733927CF}};

static const enum ggml_type formats[] = {
    GGML_TYPE_Q4_0,   GGML_TYPE_Q4_1,  GGML_TYPE_Q5_0,    GGML_TYPE_Q5_1,  GGML_TYPE_Q8_0,    GGML_TYPE_Q2_K,
    GGML_TYPE_Q3_K,   GGML_TYPE_Q4_K,  GGML_TYPE_Q5_K,    GGML_TYPE_Q6_K,  GGML_TYPE_IQ1_S,   GGML_TYPE_IQ1_M,
    GGML_TYPE_IQ2_XS, GGML_TYPE_IQ2_S, GGML_TYPE_IQ2_XXS, GGML_TYPE_IQ3_S, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ4_NL,
    GGML_TYPE_IQ4_XS, GGML_TYPE_TQ1_0, GGML_TYPE_TQ2_0,   GGML_TYPE_MXFP4, GGML_TYPE_NVFP4,   GGML_TYPE_F16,
};

/* The exponents of floats lie in lowest..highest. */
struct product {
    enum ggml_type type;
    int64_t length, rows;
    int lowest, highest;
};

static const struct product floats[] = {
    {GGML_TYPE_BF16, LONG_ROW, ROWS, -3, 3},  {GGML_TYPE_BF16, 264, ROWS, -80, -64},
    {GGML_TYPE_BF16, 264, ROWS, -127, 3},     {GGML_TYPE_BF16, 264, ROWS, 55, 62},
    {GGML_TYPE_F16, LONG_ROW, ROWS, -26, 14}, {GGML_TYPE_F32, 64, 1040, -3, 3},
    {GGML_TYPE_F16, 60, ROWS, -3, 3},
};

/* These hashes outlive any change to the other tests' generators, so they have one of their own. */
static uint32_t next(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1;
    return (uint32_t)(*state >> 32);
}

static void fill(tensor *t, const struct product *product, bool any_bytes, uint64_t *state) {
    uint8_t *bytes = allocate(ggml_nbytes(t));
    for (size_t i = 0; any_bytes && i < ggml_nbytes(t); i++) {
        bytes[i] = (uint8_t)next(state);
    }
    for (int64_t i = 0; !any_bytes && i < ggml_nelements(t); i++) {
        const uint32_t field = 127 + product->lowest + next(state) % (product->highest - product->lowest + 1);
        const union {
            uint32_t bits;
            float value;
        } x = {(next(state) & 0x807FFFFF) | field << 23};
        if (t->type == GGML_TYPE_F32) {
            ((float *)bytes)[i] = x.value;
        } else {
            ((uint16_t *)bytes)[i] = t->type == GGML_TYPE_F16 ? ggml_fp32_to_fp16(x.value) : (uint16_t)(x.bits >> 16);
        }
    }
    ggml_backend_tensor_set(t, bytes, 0, ggml_nbytes(t));
    free(bytes);
}

/* Folds the results into the state, and so into all later operands. */
static void multiply(ggml_backend_t backend, struct product product, bool any_bytes, uint64_t *state) {
    struct ggml_context *ctx = host_context(4);
    tensor *w = ggml_new_tensor_2d(ctx, product.type, product.length, product.rows);
    tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, product.length, COLUMNS);
    tensor *y = ggml_mul_mat(ctx, w, x);
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_get_default_buffer_type(backend));
    fill(w, &product, any_bytes, state);
    fill(x, &product, false, state);
    EXPECT(ggml_backend_graph_compute(backend, graph_of(ctx, y)) == GGML_STATUS_SUCCESS);
    uint32_t *results = download(y);
    for (int64_t i = 0; i < ggml_nelements(y); i++) {
        *state ^= results[i];
        next(state);
    }
    free(results);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

/* The release left these ops to the host's CPU, so its receipts have that backend's bits for them. */
static int encoder_ops_taken(ggml_backend_dev_t device) {
    struct ggml_context *ctx = host_context(16);
    tensor *x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 8, 8, 1);
    tensor *positions = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, GGML_MROPE_SECTIONS);
    tensor *const nodes[] = {
        ggml_im2col(ctx, x, x, 1, 1, 0, 0, 1, 1, true, GGML_TYPE_F16),
        ggml_upscale(ctx, x, 2, GGML_SCALE_MODE_NEAREST),
        ggml_timestep_embedding(ctx, x, 8, 100),
        ggml_sum(ctx, ggml_transpose(ctx, x)),
        ggml_rope_multi(ctx, x, positions, NULL, 4, (int[GGML_MROPE_SECTIONS]){2, 2}, GGML_ROPE_TYPE_VISION, 0, 100, 1,
                        0, 1, 0, 0),
    };
    int taken = 0;
    for (int64_t i = 0; i < COUNT(nodes); i++) {
        taken += ggml_backend_dev_supports_op(device, nodes[i]);
    }
    ggml_free(ctx);
    return taken;
}

void check_numerics1(const struct stage *stage) {
    const lockstep_numerics1_device_t device_of = LOCKSTEP_FUNCTION(stage->reg, lockstep_numerics1_device);
    EXPECT(!device_of("any"));
    EXPECT(encoder_ops_taken(device_of("hopper")) == 0 && encoder_ops_taken(stage->device) == 5);
    for (const struct family *family = families; family < families + COUNT(families); family++) {
        ggml_backend_t backend = host_start(device_of(family->name));
        uint64_t state = 1;
        /* Random scales often overflow, so there are many short rows. */
        for (int64_t i = 0; i < COUNT(formats); i++) {
            const int64_t length = max64(ggml_blck_size(formats[i]), 32);
            multiply(backend, (struct product){formats[i], length, 100, -8, 8}, true, &state);
        }
        for (int64_t i = 0; i < COUNT(floats); i++) {
            multiply(backend, floats[i], false, &state);
        }
        expect(state == family->hash, "%s: the hash is 0x%016" PRIX64, family->name, state);
        ggml_backend_free(backend);
    }
}
