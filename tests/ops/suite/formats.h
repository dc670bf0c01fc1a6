/* The types that weights can have, and random blocks of the quantized ones. */
#ifndef LS_TESTS_FORMATS_H
#define LS_TESTS_FORMATS_H

#include "tests/common/util.h"
#include "tests/ops/suite/fork.h"

/* The floats, the host's block formats, then FP8 and the fork's types where they can be added. */
int weight_type_count(void);
enum ggml_type weight_type(int index);

/* What the length of a row must be a multiple of, for the tensor cores to take it. */
int length_step(enum ggml_type type);

/* F32 weights of no more rows are taken for a router's, and keep f32 arithmetic. */
enum { MOST_ROUTER_ROWS = 1024 };

/* Stores floats as ggml's reference conversions do. I32 is only ever moved, so it takes their bits. */
void encode(enum ggml_type type, const float *values, void *bytes, int64_t count);
void decode(enum ggml_type type, const uint8_t *bytes, float *values, int64_t count);

enum scales {
    SCALES_SANE, /* weights of about 0.1 */
    SCALES_WILD  /* every finite scale: zeros, subnormals, the largest, and each byte of the FP4 types */
};

/* Blocks of random bytes, which reach codes that a quantizer seldom or never writes. */
void draw_blocks(enum ggml_type type, enum scales scales, struct rng *rng, uint8_t *bytes, size_t size);

/* Weights that are nearly all as large as their format's scales allow, as bytes and as values. */
void draw_heavy_weights(enum ggml_type type, struct rng *rng, uint8_t *bytes, float *values, int64_t count);

/* The FP4 types have scales of one byte, which cannot be infinite or NaN. */
bool has_half_scale(enum ggml_type type);
void set_half_scale(enum ggml_type type, uint8_t *block, ggml_fp16_t scale);

/* Returns false for a format that has no f16 offset, or scale of offsets. */
bool set_half_offset(enum ggml_type type, uint8_t *block, ggml_fp16_t offset);

#endif
