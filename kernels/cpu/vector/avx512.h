/* kernels/cpu/vector.h for AVX-512, with BW, DQ, VL and VNNI. */
#ifndef LS_CPU_VECTOR_AVX512_H
#define LS_CPU_VECTOR_AVX512_H

#include <immintrin.h>

LS_FN i32v v_lane_numbers(void) {
    return (i32v){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

LS_FN f32v v_fma(f32v a, f32v b, f32v c) {
    return _mm512_fmadd_ps(a, b, c);
}

LS_FN f32v v_floor(f32v x) {
    return _mm512_floor_ps(x);
}

LS_FN i32v v_max(i32v a, i32v b) {
    return (i32v)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

LS_FN i32v v_min(i32v a, i32v b) {
    return (i32v)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

LS_FN i16v v_max_16(i16v a, i16v b) {
    return (i16v)_mm512_max_epi16((__m512i)a, (__m512i)b);
}

LS_FN i16v v_max_i16(i16v a, i16v b) {
    return (i16v)_mm512_max_epi16((__m512i)a, (__m512i)b);
}

LS_FN float v_float_sum(f32v x) {
    return _mm512_reduce_add_ps(x);
}

LS_FN int32_t v_sum(i32v x) {
    return _mm512_reduce_add_epi32((__m512i)x);
}

LS_FN int32_t v_largest(i32v x) {
    return _mm512_reduce_max_epi32((__m512i)x);
}

/* The even pieces of a and then of b, or the odd ones. */
LS_FN __m512i v_alternate_pieces(__m512i a, __m512i b, int odd) {
    return odd ? _mm512_shuffle_i32x4(a, b, 0xDD) : _mm512_shuffle_i32x4(a, b, 0x88);
}

LS_FN i32v v_sums(const i32v x[LS_LANES]) {
    __m512i y[8];
    LS_UNROLLED
    for (int64_t i = 0; i < 8; i++) {
        const __m512i a = (__m512i)x[2 * i];
        const __m512i b = (__m512i)x[2 * i + 1];
        y[i] = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    }
    LS_UNROLLED
    for (int64_t i = 0; i < 4; i++) {
        y[i] = _mm512_add_epi32(_mm512_unpacklo_epi64(y[2 * i], y[2 * i + 1]),
                                _mm512_unpackhi_epi64(y[2 * i], y[2 * i + 1]));
    }
    LS_UNROLLED
    for (int64_t i = 0; i < 2; i++) {
        y[i] = _mm512_add_epi32(v_alternate_pieces(y[2 * i], y[2 * i + 1], 0),
                                v_alternate_pieces(y[2 * i], y[2 * i + 1], 1));
    }
    return (i32v)_mm512_add_epi32(v_alternate_pieces(y[0], y[1], 0), v_alternate_pieces(y[0], y[1], 1));
}

LS_FN f32v v_load_f16(const void *at) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(at));
}

LS_FN void v_store_f16(void *at, f32v x) {
    _mm256_storeu_si256(at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LS_FN i32v v_load_u16(const void *at) {
    return (i32v)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at));
}

LS_FN i32v v_load_i8(const void *at) {
    return (i32v)_mm512_cvtepi8_epi32(_mm_loadu_si128(at));
}

LS_FN f32v v_from_f16(i32v x) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x));
}

LS_FN f32v v_round_to_f16(f32v x) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LS_FN i32v v_gather(const uint8_t *at, int64_t pitch) {
    return (i32v)_mm512_i32gather_epi32((__m512i)(v_lane_numbers() * (int32_t)pitch), at, 1);
}

LS_FN i16v v_scale(i16v a, i16v b) {
    return (i16v)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
}

/* With the intrinsic, GCC 12 copies each sum to another register and back. */
LS_FN i32v v_dot(i32v sums, i16v a, i16v b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(b), "vm"(a));
    return sums;
}

LS_FN void v_transpose_pairs(i16v x[LS_LANES]) {
    __m512i a[16];
    __m512i b[16];
    LS_UNROLLED
    for (int i = 0; i < 16; i += 2) {
        a[i] = _mm512_unpacklo_epi32((__m512i)x[i], (__m512i)x[i + 1]);
        a[i + 1] = _mm512_unpackhi_epi32((__m512i)x[i], (__m512i)x[i + 1]);
    }
    LS_UNROLLED
    for (int i = 0; i < 16; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        b[i] = _mm512_unpacklo_epi64(a[from], a[from + 2]);
        b[i + 1] = _mm512_unpackhi_epi64(a[from], a[from + 2]);
    }
    LS_UNROLLED
    for (int i = 0; i < 16; i++) {
        a[i] = v_alternate_pieces(b[i & ~4], b[i | 4], i & 4);
    }
    LS_UNROLLED
    for (int i = 0; i < 16; i++) {
        x[i] = (i16v)v_alternate_pieces(a[i & ~8], a[i | 8], i & 8);
    }
}

LS_FN void v_transpose(f32v x[LS_LANES]) {
    v_transpose_pairs((i16v *)x);
}

LS_FN i16v v_pairs(i32v a, i32v b) {
    return (i16v)_mm512_mask_blend_epi16(0xAAAAAAAA, (__m512i)a, _mm512_slli_epi32((__m512i)b, 16));
}

LS_FN i32v v_dot_pair(i32v sums, i16v x, const int16_t *pair) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(_mm512_set1_epi32(ls_load_i32(pair))));
    return sums;
}

LS_FN u8v v_load_pieces(const uint8_t *at, const int offsets[LS_PIECES]) {
    const void *first = at + offsets[0];
    const void *third = at + offsets[2];
    if (offsets[1] == offsets[0] + 16 && offsets[3] == offsets[2] + 16) {
        if (offsets[2] == offsets[0] + 32) {
            return v_load(first);
        }
        const __m512i low = _mm512_broadcast_i64x4(_mm256_loadu_si256(first));
        return (u8v)(first == third ? low : _mm512_inserti64x4(low, _mm256_loadu_si256(third), 1));
    }
    __m512i x = _mm512_broadcast_i32x4(_mm_loadu_si128(first));
    LS_UNROLLED
    for (int i = 1; i < LS_PIECES; i++) {
        if (offsets[i] != offsets[i - 1]) {
            x = _mm512_mask_broadcast_i32x4(x, (__mmask16)(0xFFFF << 4 * i),
                                            _mm_loadu_si128((const void *)(at + offsets[i])));
        }
    }
    return (u8v)x;
}

LS_FN void v_transpose_pieces(const float *at, f32v x[4]) {
    __m512i in[4];
    LS_UNROLLED
    for (int64_t i = 0; i < 4; i++) {
        in[i] = (__m512i)v_load(at + i * LS_LANES);
    }
    LS_UNROLLED
    for (int64_t half = 0; half < 2; half++) {
        const __m512i a = half ? _mm512_unpackhi_epi32(in[0], in[1]) : _mm512_unpacklo_epi32(in[0], in[1]);
        const __m512i b = half ? _mm512_unpackhi_epi32(in[2], in[3]) : _mm512_unpacklo_epi32(in[2], in[3]);
        x[2 * half] = (f32v)_mm512_unpacklo_epi64(a, b);
        x[2 * half + 1] = (f32v)_mm512_unpackhi_epi64(a, b);
    }
}

LS_FN u8v v_spread(const void *at, int64_t pitch) {
    return (u8v)_mm512_mask_set1_epi32(_mm512_set1_epi32(ls_load_i32(at)), 0xFF00,
                                       ls_load_i32((const char *)at + pitch));
}

LS_FN u8v v_look_up(u8v table, u8v indices) {
    return (u8v)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

LS_FN i16v v_widen(u8v x, int half) {
    const __m512i zero = _mm512_setzero_si512();
    return (i16v)(half ? _mm512_unpackhi_epi8(zero, (__m512i)x) : _mm512_unpacklo_epi8(zero, (__m512i)x));
}

LS_FN void v_narrow(const i32v x[4], i16v halves[2]) {
    const __m512i a = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]);
    const __m512i b = _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]);
    halves[0] = (i16v)_mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 2, 1, 3, 8, 10, 9, 11), b);
    halves[1] = (i16v)_mm512_permutex2var_epi64(a, _mm512_setr_epi64(4, 6, 5, 7, 12, 14, 13, 15), b);
}

#endif
