#include "tests/ops/bounds/definition.h"

void defined_activations(const float x[LS_K_BLOCK], float refining_peak, struct ls_activation_block *out) {
    float unrounded[LS_K_BLOCK];
    ls_convert_activations(x, refining_peak, out, unrounded);
}

void defined_weights(int type, const int8_t *codebooks, const char *bytes, struct ls_weight_block *out) {
    ls_convert_weights(type, codebooks, bytes, LS_K_BLOCK, 0, out);
}

float defined_product(const struct ls_weight_block *w, const struct ls_activation_block *a) {
    return ls_block_product(w, a);
}

bool defined_multipliers(int type, const int8_t *codebooks, const char *bytes, int8_t codes[LS_K_BLOCK],
                         struct multiplier multipliers[LS_K_BLOCK / 16]) {
    const int rule = ls_rule_of(type);
    if (rule != LS_FACTORED && rule != LS_SCALED) {
        return false;
    }
    struct ls_group groups[LS_K_BLOCK / LS_GROUP];
    uint32_t largest = 0;
    for (int64_t group = 0; group < LS_K_BLOCK / LS_GROUP; group++) {
        ls_unpack(type, codebooks, bytes, group, &groups[group]);
        memcpy(codes + group * LS_GROUP, groups[group].q, LS_GROUP);
        largest = ls_larger_magnitude(ls_larger_magnitude(largest, groups[group].scale[0]), groups[group].scale[1]);
    }
    for (int half = 0; half < LS_K_BLOCK / 16; half++) {
        const struct ls_group *group = &groups[half / 2];
        multipliers[half].divisor = ls_divisor_of(type);
        multipliers[half].n = rule == LS_FACTORED ? ls_factored_n(type, group->factor[half % 2])
                                                  : ls_scaled_n(type, group->scale[half % 2],
                                                                ls_scaled_ratio(type, ls_weights_top(largest)));
    }
    return true;
}
