/* Element types. The byte layouts are ggml's. A block type has a dequantizer in unpack.h, and one for tensor cores in
 * kernels/cuda/dequant/. */
#ifndef LS_NUMERICS_FORMATS_H
#define LS_NUMERICS_FORMATS_H

#include "kernels/numerics/scalar.h"

#ifdef __cplusplus
#define LS_CONSTANT_FN LS_FN constexpr
#else
#define LS_CONSTANT_FN LS_FN
#endif

/* clang-format off */
/* The types of a type group are compiled into one kernel, so only they can share a launch.
 *    name     in the host elements bytes group    codebook */
#define LS_FLOAT_TYPES(X)                          \
    X(F32,     "f32",       1,   4, SINGLES, NONE) \
    X(F16,     "f16",       1,   2, HALVES,  NONE) \
    X(BF16,    "bf16",      1,   2, HALVES,  NONE) \
    X(F8,      "f8_e4m3",   1,   1, SMALL,   NONE)
#define LS_INDEX_TYPES(X)                          \
    X(I32,     "i32",       1,   4, NONE,    NONE) \
    X(I64,     "i64",       1,   8, NONE,    NONE)
#define LS_BLOCK_TYPES(X)                             \
    X(Q4_0,    "q4_0",     32,  18, COMMON,  NONE)    \
    X(Q5_0,    "q5_0",     32,  22, COMMON,  NONE)    \
    X(Q8_0,    "q8_0",     32,  34, COMMON,  NONE)    \
    X(Q4_K,    "q4_K",    256, 144, COMMON,  NONE)    \
    X(Q5_K,    "q5_K",    256, 176, COMMON,  NONE)    \
    X(Q6_K,    "q6_K",    256, 210, COMMON,  NONE)    \
    X(Q4_1,    "q4_1",     32,  20, SMALL,   NONE)    \
    X(Q5_1,    "q5_1",     32,  24, SMALL,   NONE)    \
    X(Q2_K,    "q2_K",    256,  84, SMALL,   NONE)    \
    X(Q3_K,    "q3_K",    256, 110, SMALL,   NONE)    \
    X(IQ4_NL,  "iq4_nl",   32,  18, NIBBLES, IQ4)     \
    X(IQ4_XS,  "iq4_xs",  256, 136, NIBBLES, IQ4)     \
    X(MXFP4,   "mxfp4",    32,  17, NIBBLES, FP4)     \
    X(NVFP4,   "nvfp4",    64,  36, NIBBLES, FP4)     \
    X(IQ1_S,   "iq1_s",   256,  50, GRID,    IQ1)     \
    X(IQ1_M,   "iq1_m",   256,  56, GRID,    IQ1)     \
    X(IQ2_XXS, "iq2_xxs", 256,  66, GRID,    IQ2_XXS) \
    X(IQ2_XS,  "iq2_xs",  256,  74, GRID,    IQ2_XS)  \
    X(IQ2_S,   "iq2_s",   256,  82, GRID,    IQ2_S)   \
    X(IQ3_XXS, "iq3_xxs", 256,  98, GRID,    IQ3_XXS) \
    X(IQ3_S,   "iq3_s",   256, 110, GRID,    IQ3_S)   \
    X(Q1_0,    "q1_0",    128,  18, TERNARY, NONE)    \
    X(Q2_0,    "q2_0",     64,  18, TERNARY, NONE)    \
    X(PQ2_0,   "pq2_0",   128,  34, TERNARY, NONE)    \
    X(PTQ1_0,  "ptq1_0",  128,  28, TERNARY, NONE)    \
    X(TQ1_0,   "tq1_0",   256,  54, TERNARY, NONE)    \
    X(TQ2_0,   "tq2_0",   256,  66, TERNARY, NONE)
#define LS_MATMUL_TYPES(X) LS_FLOAT_TYPES(X) LS_BLOCK_TYPES(X)
#define LS_TYPES(X)        LS_FLOAT_TYPES(X) LS_INDEX_TYPES(X) LS_BLOCK_TYPES(X)

#define LS_TYPE_GROUPS(X) X(SINGLES) X(HALVES) X(COMMON) X(SMALL) X(NIBBLES) X(GRID) X(TERNARY)

/* Lookup tables of signed bytes. They are read from the host at run time, by compat/ggml/codebooks.c.
 *    name   entries values in each */
#define LS_CODEBOOKS(X) \
    X(IQ4,       16, 1) \
    X(FP4,       16, 1) \
    X(IQ1,     2048, 8) \
    X(IQ2_XXS,  256, 8) \
    X(IQ2_XS,   512, 8) \
    X(IQ2_S,   1024, 8) \
    X(IQ3_XXS,  256, 4) \
    X(IQ3_S,    512, 4)
/* clang-format on */

#define LS_TYPE_ENUM(name, ...) LS_##name,
enum ls_type { LS_TYPES(LS_TYPE_ENUM) LS_TYPE_UNKNOWN };

#define LS_TYPE_GROUP_ENUM(name) LS_TYPE_GROUP_##name,
enum ls_type_group { LS_TYPE_GROUP_NONE, LS_TYPE_GROUPS(LS_TYPE_GROUP_ENUM) };

#define LS_CODEBOOK_ENUM(name, ...) LS_CODEBOOK_##name,
enum ls_codebook { LS_CODEBOOK_NONE, LS_CODEBOOKS(LS_CODEBOOK_ENUM) LS_CODEBOOK_END };

#define LS_TYPE_SIZES(name, host, elements, bytes, ...) LS_##name##_ELEMENTS = (elements), LS_##name##_BYTES = (bytes),
enum { LS_TYPES(LS_TYPE_SIZES) LS_GROUP = 32 };

/* NOLINTBEGIN(bugprone-branch-clone, bugprone-macro-parentheses) */
LS_CONSTANT_FN int ls_block_elements(int type) {
#define LS_TYPE_ELEMENTS(name, host, elements, ...) type == LS_##name ? (elements):
    return LS_TYPES(LS_TYPE_ELEMENTS) 1;
}

LS_CONSTANT_FN int ls_block_bytes(int type) {
#define LS_TYPE_BYTES(name, host, elements, bytes, ...) type == LS_##name ? (bytes):
    return LS_TYPES(LS_TYPE_BYTES) 0;
}

LS_CONSTANT_FN int ls_type_group_of(int type) {
#define LS_GROUP_OF_TYPE(name, host, elements, bytes, type_group, codebook)                                            \
    type == LS_##name ? LS_TYPE_GROUP_##type_group:
    return LS_TYPES(LS_GROUP_OF_TYPE) LS_TYPE_GROUP_NONE;
}

LS_CONSTANT_FN int ls_codebook_of(int type) {
#define LS_TYPE_CODEBOOK(name, host, elements, bytes, type_group, codebook) type == LS_##name ? LS_CODEBOOK_##codebook:
    return LS_TYPES(LS_TYPE_CODEBOOK) LS_CODEBOOK_NONE;
}

/* The codebooks lie one after another, each at a multiple of 16 bytes. LS_CODEBOOK_END gives their size. */
LS_CONSTANT_FN int ls_codebook_at(int codebook) {
#define LS_CODEBOOK_BEFORE(name, entries, values) +(LS_CODEBOOK_##name < codebook ? (entries) * (values) : 0)
    return 0 LS_CODEBOOKS(LS_CODEBOOK_BEFORE);
}
/* NOLINTEND(bugprone-branch-clone, bugprone-macro-parentheses) */

LS_CONSTANT_FN int ls_codebook_bytes(int codebook) {
    return ls_codebook_at(codebook + 1) - ls_codebook_at(codebook);
}

LS_FN bool ls_is_float(int type) {
    return type == LS_F32 || type == LS_F16 || type == LS_BF16;
}

LS_FN bool ls_is_quantized(int type) {
    return type > LS_I64 && type < LS_TYPE_UNKNOWN;
}

LS_FN float ls_load_float(int type, const char *at) {
    if (type == LS_F32) {
#ifdef __CUDA_ARCH__
        return *(const float *)at;
#else /* GCC's vectoriser would make this load for the other types too, past the end of their rows */
        return *(const volatile float *)at;
#endif
    }
    return type == LS_F16 ? ls_from_f16(*(const uint16_t *)at) : ls_from_bf16(*(const uint16_t *)at);
}

LS_FN void ls_store_float(int type, char *at, float x) {
    if (type == LS_F32) {
        *(float *)at = ls_canonical(x);
    } else {
        *(uint16_t *)at = type == LS_F16 ? ls_to_f16(x) : ls_to_bf16(x);
    }
}

LS_FN int64_t ls_load_index(int type, const char *at) {
    return type == LS_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

#endif
