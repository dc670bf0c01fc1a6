/* The definition of products, compiled into a library of its own. A test can put in its place one built from changed headers. */
#ifndef LS_TESTS_DEFINITION_H
#define LS_TESTS_DEFINITION_H

#include "kernels/numerics/matmul.h"

/* Of 16 weights in a format whose rule is FACTORED or SCALED. */
struct multiplier {
    int n, divisor;
};

#pragma GCC visibility push(default)

void defined_activations(const float x[LS_K_BLOCK], float refining_peak, struct ls_activation_block *out);
void defined_weights(int type, const int8_t *codebooks, const char *bytes, struct ls_weight_block *out);
float defined_product(const struct ls_weight_block *w, const struct ls_activation_block *a);

/* Returns false, and gives nothing, under the other rules. */
bool defined_multipliers(int type, const int8_t *codebooks, const char *bytes, int8_t codes[LS_K_BLOCK],
                         struct multiplier multipliers[LS_K_BLOCK / 16]);

#pragma GCC visibility pop

#endif
