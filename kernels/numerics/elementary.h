/* The elementary functions that only the less common ops need, under the rules of scalar.h. */
#ifndef LS_NUMERICS_ELEMENTARY_H
#define LS_NUMERICS_ELEMENTARY_H

#include "kernels/numerics/scalar.h"

/* NaN passes through. Unlike with fminf and fmaxf, the sign of a zero does not depend on the hardware. */
LS_FN float ls_clamp(float x, float lowest, float highest) {
    x = x > highest ? highest : x;
    return x < lowest ? lowest : x;
}

/* ln(1 + x) for x in -0.5..1, as twice the inverse hyperbolic tangent of x / (2 + x). */
LS_FN float ls_log1p_near(float x) {
    const float twice = x / fmaf(x, 0.5F, 1.0F);
    const float s = twice * twice * 0.25F;
    float p = 1.0F / 15;
    p = fmaf(p, s, 1.0F / 13);
    p = fmaf(p, s, 1.0F / 11);
    p = fmaf(p, s, 1.0F / 9);
    p = fmaf(p, s, 1.0F / 7);
    p = fmaf(p, s, 1.0F / 5);
    p = fmaf(p, s, 1.0F / 3);
    return fmaf(p * s, twice, twice);
}

LS_FN float ls_logarithm(float x) {
    if (!(x > 0.0F && x < INFINITY)) {
        return x == 0.0F ? -INFINITY : x < 0.0F ? ls_nan() : x;
    }
    const bool subnormal = x < 0x1p-126F;
    const uint32_t bits = ls_bits(subnormal ? x * 0x1p24F : x);
    const int exponent = (int)((bits + 0x400000U) >> 23) - 127; /* leaves a mantissa in 0.75..1.5 */
    const float mantissa = ls_from_bits(bits - ((uint32_t)exponent << 23));
    return fmaf((float)(exponent - (subnormal ? 24 : 0)), LS_LN2, ls_log1p_near(mantissa - 1.0F));
}

LS_FN float ls_expm1(float x) {
    if (!(fabsf(x) < 0.5F)) {
        return ls_exp(x) - 1.0F;
    }
    float p = 1.0F / 40320;
    p = fmaf(p, x, 1.0F / 5040);
    p = fmaf(p, x, 1.0F / 720);
    p = fmaf(p, x, 1.0F / 120);
    p = fmaf(p, x, 1.0F / 24);
    p = fmaf(p, x, 1.0F / 6);
    p = fmaf(p, x, 0.5F);
    return fmaf(p * x, x, x);
}

/* ln(1 + e^x) */
LS_FN float ls_softplus(float x) {
    return (x > 0.0F ? x : 0.0F) + ls_log1p_near(ls_exp(-fabsf(x)));
}

/* The normal distribution function. Its tail over e^(-x^2 / 2) is smooth in t, and the polynomial meets it at
 * the Chebyshev nodes of |x| < 13. */
LS_FN float ls_normal_below(float x) {
    const float t = 1.0F / fmaf(fabsf(x), 0.3F, 1.0F);
    float p = -0.0207831067F;
    p = fmaf(p, t, 0.113336038F);
    p = fmaf(p, t, -0.230407903F);
    p = fmaf(p, t, 0.194808267F);
    p = fmaf(p, t, -0.0820119203F);
    p = fmaf(p, t, 0.0975796034F);
    p = fmaf(p, t, 0.0778891883F);
    p = fmaf(p, t, 0.110343701F);
    p = fmaf(p, t, 0.119558776F);
    p = fmaf(p, t, 0.119687354F);
    const float tail = p * t * ls_exp(-0.5F * x * x);
    return x < 0.0F ? tail : 1.0F - tail;
}

LS_FN float ls_sine_or_cosine(float radians, bool wants_cosine) {
    float sine;
    float cosine;
    ls_sincos_turns(radians * 0.15915494309189535, &sine, &cosine);
    return wants_cosine ? cosine : sine;
}

#endif
