/* The two halves of the search for worst cases. Each checks the properties of every block that it draws. */
#ifndef LS_TESTS_BOUNDS_H
#define LS_TESTS_BOUNDS_H

#include "tests/ops/bounds/definition.h"
#include "tests/ops/suite/formats.h"

/* Ends the program with status 1 and the property's name, unless it holds. */
void require(bool holds, const char *subject, const char *property);

bool is_f16(double value);

/* The extremes of one K block of weights. */
struct weight_extremes {
    int highest, lowest; /* with zero between them */
    int low_limb, minimum;
};

/* Of the block whose weights span the widest interval, with the largest low limb and minimum of any. */
struct weight_extremes worst_weights(enum ggml_type type, struct rng *rng, int trials);

/* Draws a block that is hard on the bound, on rounding or on the range. */
void draw_activations(struct rng *rng, struct ls_activation_block *block);

#endif
