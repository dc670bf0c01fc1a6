/* What the definitions behind model_oracle_for share. */
#ifndef LS_TESTS_ORACLE_MODEL_H
#define LS_TESTS_ORACLE_MODEL_H

#include "tests/ops/oracle.h"

#include <string.h>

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

#endif
