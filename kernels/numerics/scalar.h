/* Scalar maths that compiles as C and as CUDA and gives the same bits in both.
 * Everything is built from IEEE add, multiply, fused multiply-add, divide and square root. Both sides are
 * compiled with contraction off, so an operation is fused only where fmaf says so. */
#ifndef LS_NUMERICS_SCALAR_H
#define LS_NUMERICS_SCALAR_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define LS_FN static __host__ __device__ __forceinline__
#else
#define LS_FN static inline __attribute__((always_inline))
#endif

/* Limits the unrolling of the next loop on a GPU, where code that runs once costs more to fetch than to run. */
#ifdef __CUDA_ARCH__
#define LS_PRAGMA(text) _Pragma(#text)
#define LS_UNROLL(times) LS_PRAGMA(unroll times)
#else
#define LS_UNROLL(times)
#endif

/* Raised by any change to the bits of any result. */
#define LS_NUMERICS_VERSION 2

#define LS_LOG2E 1.44269504F
#define LS_LN2 0.693147181F
#define LS_INFINITY_BITS 0x7F800000U
#define LS_F16_MINUS_INFINITY 0xFC00U
/* Adding 1.5 * 2^23 rounds a float below 2^22 to an integer and leaves it in the low bits. */
#define LS_ROUNDER 12582912.0F
#define LS_ROUNDER_BITS 0x4B400000

LS_FN int64_t ls_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

LS_FN int64_t ls_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

LS_FN int64_t ls_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

LS_FN int64_t ls_round_up(int64_t a, int64_t b) {
    return ls_ceil_div(a, b) * b;
}

LS_FN uint32_t ls_bits(float x) {
#ifdef __CUDA_ARCH__
    return __float_as_uint(x);
#else
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
#endif
}

LS_FN float ls_from_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
#endif
}

/* Magnitudes order as their bits do, with infinity and then NaN on top. */
LS_FN uint32_t ls_magnitude_bits(float x) {
    return ls_bits(x) & 0x7FFFFFFFU;
}

LS_FN uint32_t ls_larger_magnitude(uint32_t bits, float x) {
    return ls_magnitude_bits(x) > bits ? ls_magnitude_bits(x) : bits;
}

LS_FN float ls_nan(void) {
    return ls_from_bits(0x7FFFFFFFU);
}

/* CPUs and GPUs differ in the NaN that they produce, so every stored result passes through here. */
LS_FN float ls_canonical(float x) {
    return ls_magnitude_bits(x) > LS_INFINITY_BITS ? ls_nan() : x;
}

/* 2^n for n in -126..127. */
LS_FN float ls_pow2(int n) {
    return ls_from_bits((uint32_t)(n + 127) << 23);
}

LS_FN float ls_from_f16(uint16_t h) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(h));
#else
    const uint32_t rest = (uint32_t)(h & 0x7FFF) << 13;
    const uint32_t normal = rest + (rest >= 0x0F800000U ? 0x70000000U : 0x38000000U);
    const uint32_t subnormal = ls_bits(ls_from_bits(rest + 0x38800000U) - 0x1p-14F);
    const uint32_t is_subnormal = -(uint32_t)(rest < 0x00800000U); /* a mask, so that loops vectorise */
    return ls_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) | (uint32_t)(h & 0x8000) << 16);
#endif
}

/* Rounds to nearest, ties to even. */
LS_FN uint16_t ls_to_f16(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    const uint32_t magnitude = ls_magnitude_bits(x);
    const uint32_t sign = ls_bits(x) >> 16 & 0x8000;
    if (magnitude > LS_INFINITY_BITS) {
        return 0x7FFF;
    }
    if (magnitude >= 0x47800000U) {
        return (uint16_t)(sign | 0x7C00);
    }
    if (magnitude < 0x38800000U) { /* beside 0.5, a float's last bit is f16's smallest step */
        return (uint16_t)(sign | (ls_bits(ls_from_bits(magnitude) + 0.5F) - 0x3F000000U));
    }
    return (uint16_t)(sign | (magnitude - 0x38000000U + 0xFFF + (magnitude >> 13 & 1)) >> 13);
#endif
}

LS_FN float ls_from_bf16(uint16_t h) {
    return ls_from_bits((uint32_t)h << 16);
}

LS_FN uint16_t ls_to_bf16(float x) {
    const uint32_t bits = ls_bits(x);
    return (uint16_t)(ls_magnitude_bits(x) > LS_INFINITY_BITS ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* e^x within 2 ulp. Zero below -104, infinity above 89. */
LS_FN float ls_exp(float x) {
    x = x < -104.0F ? -104.0F : x;
    x = x > 89.0F ? 89.0F : x;
    const float rounded = fmaf(x, LS_LOG2E, LS_ROUNDER);
    const float whole = rounded - LS_ROUNDER;
    const float r = fmaf(whole, -1.42860682e-6F, fmaf(whole, -0.693145752F, x)); /* ln 2 in two parts */
    float p = 1.0F / 5040;
    p = fmaf(p, r, 1.0F / 720);
    p = fmaf(p, r, 1.0F / 120);
    p = fmaf(p, r, 1.0F / 24);
    p = fmaf(p, r, 1.0F / 6);
    p = fmaf(p, r, 0.5F);
    p = fmaf(p, r, 1.0F);
    p = fmaf(p, r, 1.0F);
    const int n = (int)(ls_bits(rounded) - LS_ROUNDER_BITS);
    return p * ls_pow2(n >> 1) * ls_pow2(n - (n >> 1)); /* in two steps, to reach both ends of the range */
}

/* 1 / (1 + e^-x), without a division, which on a GPU branches. Two Newton steps refine a quadratic. */
LS_FN float ls_sigmoid(float x) {
    const float small = ls_exp(-fabsf(x));
    const float divisor = 1.0F + small;
    float inverse = fmaf(fmaf(32.0F / 99, divisor, -144.0F / 99), divisor, 210.0F / 99);
    inverse = fmaf(fmaf(-divisor, inverse, 1.0F), inverse, inverse);
    inverse = fmaf(fmaf(-divisor, inverse, 1.0F), inverse, inverse);
    return x < 0.0F ? small * inverse : inverse;
}

LS_FN float ls_tanh(float x) {
    const float a = fabsf(x);
    if (a < 0.3F) { /* the other form cancels here */
        const float s = x * x;
        float p = 62.0F / 2835;
        p = fmaf(p, s, -17.0F / 315);
        p = fmaf(p, s, 2.0F / 15);
        p = fmaf(p, s, -1.0F / 3);
        return fmaf(p * s, x, x);
    }
    return copysignf(1.0F - 2.0F / (ls_exp(2.0F * a) + 1.0F), x);
}

/* Sine and cosine of an angle given in turns, which makes the range reduction exact. */
LS_FN void ls_sincos_turns(double turns, float *sine, float *cosine) {
    const double quarters = rint(turns * 4);
    const float r = (float)((turns * 4 - quarters) * 1.5707963267948966);
    const float q = r * r;
    float s = 1.0F / 362880;
    s = fmaf(s, q, -1.0F / 5040);
    s = fmaf(s, q, 1.0F / 120);
    s = fmaf(s, q, -1.0F / 6);
    s = fmaf(s * q, r, r);
    float c = 1.0F / 40320;
    c = fmaf(c, q, -1.0F / 720);
    c = fmaf(c, q, 1.0F / 24);
    c = fmaf(c, q, -0.5F);
    c = fmaf(c, q, 1.0F);
    const int quadrant = fabs(quarters) < 0x1p62 ? (int)((int64_t)quarters & 3) : 0;
    const float odd_sine = quadrant & 1 ? c : s;
    const float odd_cosine = quadrant & 1 ? -s : c;
    *sine = quadrant & 2 ? -odd_sine : odd_sine;
    *cosine = quadrant & 2 ? -odd_cosine : odd_cosine;
}

/* The factor on the mask for one of `heads` attention heads: 1 without ALiBi. */
LS_FN float ls_alibi_slope(float max_bias, int64_t head, int64_t heads) {
    if (max_bias <= 0.0F) {
        return 1.0F;
    }
    int64_t whole = 1;
    while (whole * 2 <= heads) {
        whole *= 2;
    }
    const float steps = head < whole ? (float)(head + 1) : (float)(head - whole) + 0.5F;
    return ls_exp(-max_bias * steps / (float)whole * LS_LN2);
}

#endif
