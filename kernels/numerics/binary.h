/* binary: dst = f(a) or f(a, b), element by element, with b repeated to a's shape. It also has the common activations.
 * Takes   f32, f16 and bf16 with any strides; computes in f32. */
#ifndef LS_NUMERICS_BINARY_H
#define LS_NUMERICS_BINARY_H

#include "kernels/numerics/view.h"

enum ls_activation { LS_IDENTITY, LS_SILU, LS_GELU, LS_RELU, LS_TANH };
enum ls_combine { LS_ALONE, LS_ADD, LS_SUB, LS_MUL, LS_DIV, LS_AFFINE };

struct ls_binary_args {
    struct ls_view dst, a, b;
    int activation;    /* applied to a first */
    int combine;       /* a gated unit is an activation followed by LS_MUL */
    float scale, bias; /* of LS_AFFINE */
};

/* The activations of a gated unit, as one run of instructions. */
LS_FN float ls_gate(int activation, float x) {
    const float argument = activation == LS_GELU ? 1.59576912F * x * fmaf(0.044715F * x, x, 1.0F) : x;
    const float smooth = x * ls_sigmoid(argument);
    return activation != LS_RELU ? smooth : x < 0.0F ? 0.0F : x;
}

LS_FN float ls_activate(int activation, float x) {
    return activation == LS_IDENTITY ? x : activation == LS_TANH ? ls_tanh(x) : ls_gate(activation, x);
}

LS_FN bool ls_binary_reads_b(const struct ls_binary_args *args) {
    return args->combine != LS_ALONE && args->combine != LS_AFFINE;
}

LS_FN float ls_binary_value(const struct ls_binary_args *args, float a, float b) {
    const float x = ls_activate(args->activation, a);
    if (!ls_binary_reads_b(args)) {
        return args->combine == LS_AFFINE ? fmaf(x, args->scale, args->bias) : x;
    }
    return args->combine == LS_ADD ? x + b : args->combine == LS_SUB ? x - b : args->combine == LS_MUL ? x * b : x / b;
}

LS_FN int64_t ls_binary_items(const struct ls_binary_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN bool ls_binary_item(const struct ls_binary_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const float a = ls_load_float((int)args->a.type, ls_element(&args->a, at));
    float b = 0.0F;
    if (ls_binary_reads_b(args)) {
        struct ls_index repeated;
        for (int d = 0; d < 4; d++) {
            repeated.i[d] = ls_wrap(at.i[d], args->b.ne[d]);
        }
        b = ls_load_float((int)args->b.type, ls_element(&args->b, repeated));
    }
    ls_store_float((int)args->dst.type, ls_element(&args->dst, at), ls_binary_value(args, a, b));
    return true;
}

#endif
