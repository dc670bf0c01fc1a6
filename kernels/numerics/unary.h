/* unary: dst = f(a), or f(a) * b for a gated unit, for every f that the binary kernel leaves out so as to stay small.
 * Takes   f32, f16 and bf16 of one shape, with any strides; computes in f32. */
#ifndef LS_NUMERICS_UNARY_H
#define LS_NUMERICS_UNARY_H

#include "kernels/numerics/elementary.h"
#include "kernels/numerics/view.h"

enum ls_function {
    LS_ABS,
    LS_SGN,
    LS_NEG,
    LS_UNIT_STEP,
    LS_FLOOR,
    LS_CEIL,
    LS_ROUND,
    LS_TRUNC,
    LS_SQR,
    LS_SQRT,
    LS_LOG,
    LS_SIN,
    LS_COS,
    LS_EXP,
    LS_EXPM1,
    LS_ELU,
    LS_SIGMOID,
    LS_SOFTPLUS,
    LS_HARDSIGMOID,
    LS_HARDSWISH,
    LS_GELU_QUICK,
    LS_GELU_ERF,
    LS_LEAKY_RELU,   /* constants: the slope below zero */
    LS_CLAMPED_SILU, /* a limit that also holds for b */
    LS_CLAMP,        /* the lowest and the highest value */
    LS_LIMITED_SILU, /* the sigmoid's steepness, and a limit that also holds for b, to which 1 is added */
    LS_XIELU,        /* the factors below and above zero, the slope, and the exponent's limit */
    LS_SOFTCAP,      /* the scale and the bias before a tanh, and those after it */
};

/* Those that models apply to whole layers, for which the tuned kernels have loops of their own. */
#define LS_COMMON_FUNCTIONS(X)                                                                                         \
    X(SQR)                                                                                                             \
    X(EXP) X(SIGMOID) X(SOFTPLUS) X(GELU_QUICK) X(GELU_ERF) X(CLAMPED_SILU) X(CLAMP) X(XIELU) X(LIMITED_SILU) X(SOFTCAP)

enum { LS_FUNCTION_CONSTANTS = 4 };

struct ls_unary_args {
    struct ls_view dst, a, b;
    int function;
    int gated;
    float constants[LS_FUNCTION_CONSTANTS];
};

LS_FN int ls_constants_of(int function) {
    return function < LS_LEAKY_RELU ? 0 : function < LS_CLAMP ? 1 : function < LS_XIELU ? 2 : 4;
}

LS_FN float ls_hard_sigmoid(float x) {
    return ls_clamp((x + 3.0F) / 6.0F, 0.0F, 1.0F);
}

LS_FN float ls_xielu(float x, const float *constants) {
    const float curve =
        x > 0.0F ? constants[1] * x * x : constants[0] * (ls_expm1(ls_clamp(x, -INFINITY, constants[3])) - x);
    return fmaf(constants[2], x, curve);
}

LS_FN float ls_limited_silu(float x, float steepness, float limit) {
    x = ls_clamp(x, -INFINITY, limit);
    return x * ls_sigmoid(steepness * x);
}

LS_FN float ls_evaluate(int function, const float *constants, float x) {
    switch (function) {
    case LS_ABS: return fabsf(x);
    case LS_SGN: return x > 0.0F ? 1.0F : x < 0.0F ? -1.0F : 0.0F;
    case LS_NEG: return -x;
    case LS_UNIT_STEP: return x > 0.0F ? 1.0F : 0.0F;
    case LS_FLOOR: return floorf(x);
    case LS_CEIL: return ceilf(x);
    case LS_ROUND: return roundf(x);
    case LS_TRUNC: return truncf(x);
    case LS_SQR: return x * x;
    case LS_SQRT: return sqrtf(x);
    case LS_LOG: return ls_logarithm(x);
    case LS_SIN:
    case LS_COS: return ls_sine_or_cosine(x, function == LS_COS);
    case LS_EXP: return ls_exp(x);
    case LS_EXPM1: return ls_expm1(x);
    case LS_ELU: return x > 0.0F ? x : ls_expm1(x);
    case LS_SIGMOID: return ls_sigmoid(x);
    case LS_SOFTPLUS: return ls_softplus(x);
    case LS_HARDSIGMOID: return ls_hard_sigmoid(x);
    case LS_HARDSWISH: return x * ls_hard_sigmoid(x);
    case LS_GELU_QUICK: return x * ls_sigmoid(1.702F * x);
    case LS_GELU_ERF: return x * ls_normal_below(x);
    case LS_LEAKY_RELU: return x > 0.0F ? x : constants[0] * x;
    case LS_CLAMPED_SILU: return ls_limited_silu(x, 1.0F, constants[0]);
    case LS_CLAMP: return ls_clamp(x, constants[0], constants[1]);
    case LS_XIELU: return ls_xielu(x, constants);
    case LS_SOFTCAP: return fmaf(ls_tanh(fmaf(x, constants[0], constants[1])), constants[2], constants[3]);
    default: return ls_limited_silu(x, constants[0], constants[1]);
    }
}

/* Without a gate, b is 1. */
LS_FN float ls_unary_value(int function, const float *constants, float a, float b) {
    if (function == LS_LIMITED_SILU) {
        b = ls_clamp(b, -constants[1], constants[1]) + 1.0F;
    } else if (function == LS_CLAMPED_SILU) {
        b = ls_clamp(b, -constants[0], constants[0]);
    }
    return ls_evaluate(function, constants, a) * b;
}

LS_FN int64_t ls_unary_items(const struct ls_unary_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN bool ls_unary_item(const struct ls_unary_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const float a = ls_load_float((int)args->a.type, ls_element(&args->a, at));
    const float b = args->gated ? ls_load_float((int)args->b.type, ls_element(&args->b, at)) : 1.0F;
    ls_store_float((int)args->dst.type, ls_element(&args->dst, at),
                   ls_unary_value(args->function, args->constants, a, b));
    return true;
}

#endif
