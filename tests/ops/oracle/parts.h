/* What the definitions of the ops share. */
#ifndef LS_TESTS_ORACLE_PARTS_H
#define LS_TESTS_ORACLE_PARTS_H

#include "tests/ops/oracle/oracle.h"

#include <string.h>

/* One rounding costs an NMSE of about 6e-16 in f32, 4e-8 in f16 and 3e-6 in bf16. */
#define BOUND_ONE_ROUNDING 4e-15
#define BOUND_F32 1e-13
#define BOUND_SUM 1e-12

/* A convolution of at least so many terms takes integer sums, with low limbs. */
enum { FEWEST_INTEGER_TERMS = 64 };
#define BOUND_REFINED 1e-8

enum {
    ROPE_DIMS = 1,
    ROPE_MODE,
    ROPE_UNROUNDED,
    ROPE_CONTEXT,
    ROPE_BASE,
    ROPE_SCALE,
    ROPE_EXT,
    ROPE_GAIN,
    ROPE_FAST,
    ROPE_SLOW,
    ROPE_SECTIONS,
    ROPE_OFFSET = ROPE_SECTIONS + GGML_MROPE_SECTIONS
};

static inline struct row_oracle costing(void (*evaluate)(const struct row_query *), double bound, int64_t cost) {
    return (struct row_oracle){.evaluate = evaluate, .bound = bound, .cost = cost};
}

static inline double float_parameter(const tensor *node, int index) {
    float value = 0;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

static inline const void *element_of(const struct problem *p, const tensor *t, int64_t i0, int64_t i1, int64_t i2,
                                     int64_t i3) {
    return slot_of(p, t)->now + row_offset(t, (struct row_index){i1, i2, i3}) + (size_t)i0 * t->nb[0];
}

static inline double f32_at(const struct problem *p, const tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    return *(const float *)element_of(p, t, i0, i1, i2, i3);
}

/* Works out the whole result at once. The rows that it serves last until the next call. */
struct row_oracle recurrence_oracle(const struct problem *p, const tensor *node, double bound);

struct row_oracle hyper_oracle_for(const tensor *node);
struct row_oracle encoder_oracle_for(const tensor *node);

/* The indexer's scores, and the mask of the cells that are picked by them. */
struct row_oracle indexer_oracle_for(const tensor *node);
void top_k_mask_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes);

#endif
