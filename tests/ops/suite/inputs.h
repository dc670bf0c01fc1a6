/* Random inputs. They are the same bits on every machine, because hashes of the results are recorded. */
#ifndef LS_TESTS_INPUTS_H
#define LS_TESTS_INPUTS_H

#include "tests/ops/suite/formats.h"
#include "tests/ops/suite/problem.h"

/* One row of a leaf, drawn with variance 1, for a case to reshape before it is stored. */
struct draft {
    float *values;
    int64_t length;
    int64_t row;
    struct row_index at;
    struct rng *rng;
};
typedef void shaper(const struct draft *draft, const void *arg);

/* For timing, fill draws only the first rows and repeats them. That would not do for a mask. */
void fill(struct problem *p, tensor *leaf, shaper *shape, const void *arg);
void fill_whole(struct problem *p, tensor *leaf, shaper *shape, const void *arg);
void scale_draft(const struct draft *draft, float factor);
void spread_exponents(const struct draft *draft, int low, int high); /* each value by a power of two */

/* A leaf of values with variance 1. */
tensor *random_input(struct problem *p, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3);

/* How an operand lies in memory. */
#define FORMS(X)                                                                                                       \
    X(FORM_DENSE, "")                                                                                                  \
    X(FORM_PADDED, "/padded")     /* rows with gaps between them, off every alignment but their type's */              \
    X(FORM_PERMUTED, "/permuted") /* dimensions 1 and 2 exchanged */                                                   \
    X(FORM_TRANSPOSED, "/transposed")
enum form { FORMS(ENUM_ITEM) };
extern const char *const form_names[];

/* A leaf, or a view of one, filled by `shape` (which may be NULL). */
tensor *formed_input(struct problem *p, enum ggml_type type, const int64_t ne[4], enum form form, shaper *shape,
                     const void *arg);

/* "5x3x2", for a case's name. Lasts until the end of the statement. */
struct shape_name {
    char text[48];
};
struct shape_name shape_name(const int64_t ne[4]);

/* Shapers. Rows that differ in size by 2^24, a few of them zeros; and elements at the edges of f16 and f32:
 * zeros, subnormals, ties, the largest values and infinities. Their argument is unused. */
void shape_varied_rows(const struct draft *draft, const void *unused);
void shape_edges(const struct draft *draft, const void *unused);
void shape_edges_and_nan(const struct draft *draft, const void *unused);

/* Weights, or a view of some, in the buffer of weights. Quantized ones are drawn as blocks. */
tensor *formed_weights(struct problem *p, enum ggml_type type, const int64_t ne[4], enum form form, enum scales scales);
tensor *random_weights(struct problem *p, enum ggml_type type, int64_t k, int64_t rows);

/* Makes one weight, scale or offset infinite or NaN in every fifth row. */
void spoil_rows(struct problem *p, const tensor *weights);

/* Row numbers below `limit`, I32 or I64, distinct within each run of ne0 while the limit allows. */
tensor *random_indices(struct problem *p, enum ggml_type type, int64_t limit, int64_t ne0, int64_t ne1, int64_t ne2);

/* The positions of consecutive tokens. */
tensor *positions_from(struct problem *p, int32_t first, int64_t count);

/* Bytes that read as NaN, infinity or a huge value in each float type and as a block's scale. */
void fill_junk(struct rng *rng, uint8_t *bytes, size_t size);

#endif
