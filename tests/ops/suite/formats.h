/* The types that weights can have, and random blocks of the quantized ones. */
#ifndef LS_TESTS_FORMATS_H
#define LS_TESTS_FORMATS_H

#include "tests/common/util.h"
#include "tests/ops/suite/fork.h"

/* The floats, the host's block formats, then the fork's where they can be added. */
int weight_type_count(void);
enum ggml_type weight_type(int index);

/* What the length of a row must be a multiple of, for the tensor cores to take it. */
int length_step(enum ggml_type type);

enum scales {
    SCALES_SANE, /* weights of about 0.1 */
    SCALES_WILD  /* every finite scale: zeros, subnormals, the largest, and each byte of the FP4 types */
};

/* Blocks of random bytes, which reach codes that a quantizer seldom or never writes. */
void draw_blocks(enum ggml_type type, enum scales scales, struct rng *rng, uint8_t *bytes, size_t size);

/* The FP4 types have scales of one byte, which cannot be infinite or NaN. */
bool has_half_scale(enum ggml_type type);
void set_half_scale(enum ggml_type type, uint8_t *block, ggml_fp16_t scale);

#endif
