#include "tests/backend/scenarios/chain.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct chain chain_new(ggml_backend_dev_t device, int64_t tokens, uint64_t seed) {
    struct ggml_context *ctx = host_context(16);
    struct chain chain = {.ctx = ctx, .graph = ggml_new_graph_custom(ctx, 16, false), .rng = {seed}};
    chain.x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, CHAIN_WIDTH, tokens);
    chain.b = ggml_dup_tensor(ctx, chain.x);
    chain.c = ggml_dup_tensor(ctx, chain.x);
    chain.w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, CHAIN_WIDTH, CHAIN_ROWS);
    chain.scaled = ggml_scale(ctx, chain.x, 2);
    chain.sum = ggml_add(ctx, chain.scaled, chain.b);
    chain.product = ggml_mul(ctx, chain.sum, chain.c);
    chain.y = ggml_mul_mat(ctx, chain.w, chain.product);
    chain.spare_x = ggml_dup_tensor(ctx, chain.x);
    chain.spare_w = ggml_dup_tensor(ctx, chain.w);
    chain.spare_y = ggml_dup_tensor(ctx, chain.y);
    ggml_build_forward_expand(chain.graph, chain.y);
    chain.buffer = place_all(ctx, ggml_backend_dev_buffer_type(device));
    tensor *const inputs[] = {chain.x, chain.b, chain.c, chain.w, chain.spare_x, chain.spare_w};
    for (int64_t i = 0; i < COUNT(inputs); i++) {
        chain_draw(&chain, inputs[i]);
    }
    return chain;
}

void chain_free(struct chain *chain) {
    ggml_backend_buffer_free(chain->buffer);
    ggml_free(chain->ctx);
}

void chain_draw(struct chain *chain, tensor *input) {
    void *bytes = allocate(ggml_nbytes(input));
    for (int64_t i = 0; i < ggml_nelements(input); i++) {
        const float value = (float)rng_below(&chain->rng, 9) - 4;
        if (input->type == GGML_TYPE_F16) {
            ((ggml_fp16_t *)bytes)[i] = ggml_fp32_to_fp16(value);
        } else {
            ((float *)bytes)[i] = value;
        }
    }
    ggml_backend_tensor_set(input, bytes, 0, ggml_nbytes(input));
    free(bytes);
}

static float element(const tensor *t, const char *bytes, int64_t i, int64_t row) {
    const char *at = bytes + (size_t)i * t->nb[0] + (size_t)(row % t->ne[1]) * t->nb[1];
    return t->type == GGML_TYPE_F16 ? ggml_fp16_to_fp32(*(const ggml_fp16_t *)at) : *(const float *)at;
}

float *chain_expected(const struct chain *chain) {
    enum { X, B, C, W, SOURCES };
    const tensor *const sources[SOURCES] = {chain->scaled->src[0], chain->sum->src[1], chain->product->src[1],
                                            chain->y->src[0]};
    char *bytes[SOURCES];
    for (int i = 0; i < SOURCES; i++) {
        bytes[i] = download(sources[i]);
    }
    float scale[2];
    memcpy(scale, chain->scaled->op_params, sizeof scale);
    float *y = allocate(ggml_nbytes(chain->y));
    for (int64_t token = 0; token < chain->y->ne[1]; token++) {
        for (int64_t i = 0; i < CHAIN_WIDTH; i++) {
            const float sum =
                element(sources[X], bytes[X], i, token) * scale[0] + scale[1] + element(sources[B], bytes[B], i, token);
            const float product = sum * element(sources[C], bytes[C], i, token);
            for (int64_t row = 0; row < CHAIN_ROWS; row++) {
                y[token * CHAIN_ROWS + row] += product * element(sources[W], bytes[W], i, row);
            }
        }
    }
    for (int i = 0; i < SOURCES; i++) {
        free(bytes[i]);
    }
    return y;
}

/* The product rounds its activations. That moves a result by far less than any stale operand would. */
void chain_compare(const struct chain *chain, const char *what, const float *got, const float *want) {
    const int64_t count = ggml_nelements(chain->y);
    float largest = 0;
    for (int64_t i = 0; i < count; i++) {
        largest = fmaxf(largest, fabsf(want[i]));
    }
    for (int64_t i = 0; i < count; i++) {
        expect(fabsf(got[i] - want[i]) <= largest / 100, "%s: result %lld is %g, not %g", what, (long long)i,
               (double)got[i], (double)want[i]);
    }
}

void chain_check(const struct chain *chain, const char *what) {
    float *want = chain_expected(chain);
    float *got = download(chain->y);
    chain_compare(chain, what, got, want);
    free(got);
    free(want);
}

void chain_run(const struct chain *chain, ggml_backend_t backend, const char *what) {
    ggml_backend_tensor_memset(chain->y, 0xff, 0, ggml_nbytes(chain->y));
    const enum ggml_status status = ggml_backend_graph_compute(backend, chain->graph);
    if (expect(status == GGML_STATUS_SUCCESS, "%s: %s", what, ggml_status_to_string(status))) {
        chain_check(chain, what);
    }
}
