/* The biases of experts, as part of a neighbouring launch and with the bits of add_rows.
 *
 * biased_unit:  dst = SWIGLU_OAI(gate + its bias, up + its bias)
 * Takes   contiguous rows of whole 16 bytes, one for each choice of each token.
 * Fails   on an id out of range, and its row reads as NaN. */
#ifndef LS_NUMERICS_EXPERT_BIAS_H
#define LS_NUMERICS_EXPERT_BIAS_H

#include "kernels/numerics/experts.h"
#include "kernels/numerics/unary.h"

struct ls_expert_bias {
    const float *table; /* a contiguous row for each expert; NULL for no bias */
    struct ls_experts experts;
};

/* The row to add, or if that is NULL the value to add in its place. */
struct ls_bias_row {
    const float *row;
    float otherwise;
    bool valid;
};

LS_FN struct ls_bias_row ls_bias_row_for(const struct ls_expert_bias *bias, int32_t id, int64_t length) {
    const enum ls_id_kind kind = ls_kind_of_id(&bias->experts, id);
    const struct ls_bias_row found = {kind == LS_ID_EXPERT ? bias->table + id * length : NULL,
                                      kind == LS_ID_OUT_OF_RANGE ? ls_nan() : -0.0F, kind != LS_ID_OUT_OF_RANGE};
    return found;
}

LS_FN struct ls_bias_row ls_bias_row_at(const struct ls_expert_bias *bias, int64_t choice, int64_t token,
                                        int64_t length) {
    const struct ls_bias_row none = {NULL, -0.0F, true};
    return bias->table ? ls_bias_row_for(bias, *ls_id_at(&bias->experts, choice, token), length) : none;
}

LS_FN float ls_biased(float x, struct ls_bias_row bias, int64_t i) {
    return x + (bias.row ? bias.row[i] : bias.otherwise);
}

struct ls_biased_unit_args {
    float *dst;
    const float *gate, *up;
    struct ls_expert_bias biases[2]; /* of the gate and the up product, with the same ids */
    int64_t length;
    float steepness, limit;
};

LS_FN float ls_limited_unit(float gate, float up, float steepness, float limit) {
    return ls_canonical(ls_limited_silu(gate, steepness, limit) * (ls_clamp(up, -limit, limit) + 1.0F));
}

LS_FN float ls_biased_unit(const struct ls_biased_unit_args *args, float gate, float up) {
    return ls_limited_unit(gate, up, args->steepness, args->limit);
}

#endif
