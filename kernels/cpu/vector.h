/* Vectors of the instruction set that this file is compiled for. The baseline build has none, and no LS_VECTOR_BYTES.
 * Arithmetic, shifts, comparisons and casts are C's operators. Each header in vector/ defines the rest:
 *
 *   v_lane_numbers()             Lane i is i.
 *   v_fma(a, b, c), v_floor(x)   As fmaf and floorf.
 *   v_max(a, b), v_min(a, b)     Of 32-bit integers. v_max_16 takes those of 16 bits.
 *   v_sum(x), v_largest(x)       Across the lanes of 32-bit integers.
 *   v_max_i16(a, b)              Of 16-bit integers.
 *   v_float_sum(x)               Across the lanes, in an order that differs between instruction sets.
 *   v_sums(x)                    Lane i is the sum of x[i], for LS_LANES vectors.
 *   v_load_f16(at)               LS_LANES numbers, as floats. v_load_u16 and v_load_i8 give integers.
 *   v_store_f16(at, x)           The way back, rounding to nearest.
 *   v_from_f16(x)                The f16 in the low half of each lane.
 *   v_round_to_f16(x)            The nearest float that an f16 holds.
 *   v_gather(at, pitch)          Lane i is the 4 bytes at `at + i * pitch`. 16 pitches must fit an int.
 *   v_scale(a, b)                a * b / 2^15 in 16 bits, with halves rounded up.
 *   v_dot(sums, a, b)            Adds each product of 16-bit lanes to some lane of the sums.
 *   v_transpose(x)               Takes a vector of floats from each of LS_LANES rows. Then x[i] has their float i.
 *   v_transpose_pairs(x)         Takes a vector from each of LS_LANES rows. Then x[i] has pair i of all the rows.
 *   v_pairs(a, b)                Such an x[i], from the low halves of the lanes: row i's pair is a[i] and b[i].
 *   v_dot_pair(sums, x, pair)    Adds to lane i the product of row i's pair in such an x and the pair in memory.
 *
 * A piece is 16 bytes of a vector:
 *
 *   v_load_pieces(at, offsets)   Loads each piece from its own offset. Constant offsets take the fewest loads.
 *   v_transpose_pieces(at, x)    Loads four vectors of floats. Each piece of x[i] has float i of that piece of them.
 *   v_spread(at, pitch)          Repeats 4 bytes over each two pieces, taking the next 4 from `pitch` further on.
 *   v_look_up(table, indices)    Each byte under 16 picks one from the same piece of the table, and 128 gives 0.
 *   v_widen(x, half)             Bytes 0 to 7, or 8 to 15, of each piece, as the high bytes of 16-bit lanes.
 *   v_narrow(x, halves)          Brings four vectors of integers to 16 bits, in the order that v_widen gives. */
#ifndef LS_CPU_VECTOR_H
#define LS_CPU_VECTOR_H

#include "kernels/numerics/scalar.h"

#ifdef LS_VECTOR_BYTES

enum { LS_LANES = LS_VECTOR_BYTES / 4, LS_PIECES = LS_VECTOR_BYTES / 16 };

#define LS_VECTOR __attribute__((vector_size(LS_VECTOR_BYTES)))
typedef float f32v LS_VECTOR;
typedef int32_t i32v LS_VECTOR;
typedef uint32_t u32v LS_VECTOR;
typedef int16_t i16v LS_VECTOR;
typedef uint16_t u16v LS_VECTOR;
typedef int8_t i8v LS_VECTOR;
typedef uint8_t u8v LS_VECTOR;

/* Unrolls the next loop whole, so that its arrays of vectors are registers and its index is a constant. */
#define LS_UNROLLED _Pragma("GCC unroll 64")

/* These take any address. Cast the vector to the type that is meant. */
LS_FN u8v v_load(const void *at) {
    u8v x;
    memcpy(&x, at, sizeof x);
    return x;
}

LS_FN void v_store(void *at, u8v x) {
    memcpy(at, &x, sizeof x);
}

LS_FN int32_t ls_load_i32(const void *at) {
    int32_t x;
    memcpy(&x, at, sizeof x);
    return x;
}

#if defined(__aarch64__)
#include "kernels/cpu/vector/neon.h"
#elif LS_VECTOR_BYTES == 64
#include "kernels/cpu/vector/avx512.h"
#else
#include "kernels/cpu/vector/avx2.h"
#endif

LS_FN f32v v_splat(float x) {
    return x - (f32v){0};
}

LS_FN i32v v_splat_int(int32_t x) {
    return x + (i32v){0};
}

/* Takes the result of a comparison. */
LS_FN i32v v_select(i32v mask, i32v yes, i32v no) {
    return (mask & yes) | (~mask & no);
}

LS_FN f32v v_to_float(i32v x) {
    return __builtin_convertvector(x, f32v);
}

LS_FN i32v v_truncate(f32v x) {
    return __builtin_convertvector(x, i32v);
}

LS_FN i32v v_magnitude_bits(f32v x) {
    return (i32v)x & 0x7FFFFFFF;
}

LS_FN f32v v_canonical(f32v x) {
    return (f32v)v_select(v_magnitude_bits(x) > (int32_t)LS_INFINITY_BITS, v_splat_int(INT32_MAX), (i32v)x);
}

/* Rounds the exact product to an integer, which must be under 2^22. */
LS_FN i32v v_product_to_int(f32v a, f32v b) {
    return (i32v)((u32v)v_fma(a, b, v_splat(LS_ROUNDER)) - LS_ROUNDER_BITS);
}

#endif
#endif
