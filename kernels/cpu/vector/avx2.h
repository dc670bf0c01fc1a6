/* kernels/cpu/vector.h for AVX2, with FMA and F16C. */
#ifndef LS_CPU_VECTOR_AVX2_H
#define LS_CPU_VECTOR_AVX2_H

#include <immintrin.h>

LS_FN i32v v_lane_numbers(void) {
    return (i32v){0, 1, 2, 3, 4, 5, 6, 7};
}

LS_FN f32v v_fma(f32v a, f32v b, f32v c) {
    return _mm256_fmadd_ps(a, b, c);
}

LS_FN f32v v_floor(f32v x) {
    return _mm256_floor_ps(x);
}

LS_FN i32v v_max(i32v a, i32v b) {
    return (i32v)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

LS_FN i32v v_min(i32v a, i32v b) {
    return (i32v)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

LS_FN i16v v_max_16(i16v a, i16v b) {
    return (i16v)_mm256_max_epi16((__m256i)a, (__m256i)b);
}

LS_FN i16v v_max_i16(i16v a, i16v b) {
    return (i16v)_mm256_max_epi16((__m256i)a, (__m256i)b);
}

LS_FN float v_float_sum(f32v x) {
    __m128 sums = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    sums += _mm_movehl_ps(sums, sums);
    return sums[0] + sums[1];
}

LS_FN int32_t v_sum(i32v x) {
    x += (i32v)_mm256_permute4x64_epi64((__m256i)x, 0x4E);
    x += (i32v)_mm256_shuffle_epi32((__m256i)x, 0x4E);
    return x[0] + x[1];
}

LS_FN int32_t v_largest(i32v x) {
    x = v_max(x, (i32v)_mm256_permute4x64_epi64((__m256i)x, 0x4E));
    x = v_max(x, (i32v)_mm256_shuffle_epi32((__m256i)x, 0x4E));
    return x[0] > x[1] ? x[0] : x[1];
}

/* A blend runs on more ports than a shuffle, so each step takes one of each. */
LS_FN i32v v_sums(const i32v x[LS_LANES]) {
    __m256i twos[4];
    __m256i fours[2];
    LS_UNROLLED
    for (int64_t i = 0; i < 4; i++) {
        const __m256i a = (__m256i)x[2 * i];
        const __m256i b = (__m256i)x[2 * i + 1];
        twos[i] = _mm256_add_epi32(_mm256_blend_epi32(a, b, 0xAA),
                                   _mm256_shuffle_epi32(_mm256_blend_epi32(b, a, 0xAA), 0xB1));
    }
    LS_UNROLLED
    for (int64_t i = 0; i < 2; i++) {
        fours[i] = _mm256_add_epi32(_mm256_blend_epi32(twos[2 * i], twos[2 * i + 1], 0xCC),
                                    _mm256_alignr_epi8(twos[2 * i + 1], twos[2 * i], 8));
    }
    return (i32v)_mm256_add_epi32(_mm256_blend_epi32(fours[0], fours[1], 0xF0),
                                  _mm256_permute2x128_si256(fours[0], fours[1], 0x21));
}

LS_FN f32v v_load_f16(const void *at) {
    return _mm256_cvtph_ps(_mm_loadu_si128(at));
}

LS_FN void v_store_f16(void *at, f32v x) {
    _mm_storeu_si128(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LS_FN i32v v_load_u16(const void *at) {
    return (i32v)_mm256_cvtepu16_epi32(_mm_loadu_si128(at));
}

LS_FN i32v v_load_i8(const void *at) {
    return (i32v)_mm256_cvtepi8_epi32(_mm_loadl_epi64(at));
}

LS_FN f32v v_from_f16(i32v x) {
    const __m256i low = (__m256i)(x & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

LS_FN f32v v_round_to_f16(f32v x) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

/* The gather instruction is slower than this on AMD's processors, and on Intel's with their microcode updates. */
LS_FN i32v v_gather(const uint8_t *at, int64_t pitch) {
    __m256i x[LS_LANES];
    LS_UNROLLED
    for (int i = 0; i < LS_LANES; i++) {
        x[i] = _mm256_set1_epi32(ls_load_i32(at + i * pitch));
    }
    const __m256i low = _mm256_blend_epi32(_mm256_blend_epi32(x[0], x[1], 2), _mm256_blend_epi32(x[2], x[3], 8), 12);
    const __m256i high =
        _mm256_blend_epi32(_mm256_blend_epi32(x[4], x[5], 32), _mm256_blend_epi32(x[6], x[7], 128), 192);
    return (i32v)_mm256_blend_epi32(low, high, 0xF0);
}

LS_FN i16v v_scale(i16v a, i16v b) {
    return (i16v)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
}

LS_FN i32v v_dot(i32v sums, i16v a, i16v b) {
    sums = (i32v)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)a, (__m256i)b));
    __asm__("" : "+x"(sums)); /* or GCC reorders a run of these, and spills the products */
    return sums;
}

LS_FN void v_transpose_pairs(i16v x[LS_LANES]) {
    __m256i twos[8];
    __m256i fours[8];
    LS_UNROLLED
    for (int i = 0; i < 8; i += 2) {
        twos[i] = _mm256_unpacklo_epi32((__m256i)x[i], (__m256i)x[i + 1]);
        twos[i + 1] = _mm256_unpackhi_epi32((__m256i)x[i], (__m256i)x[i + 1]);
    }
    LS_UNROLLED
    for (int i = 0; i < 8; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_unpacklo_epi64(twos[from], twos[from + 2]);
        fours[i + 1] = _mm256_unpackhi_epi64(twos[from], twos[from + 2]);
    }
    LS_UNROLLED
    for (int i = 0; i < 4; i++) {
        x[i] = (i16v)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
        x[i + 4] = (i16v)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
    }
}

LS_FN void v_transpose(f32v x[LS_LANES]) {
    v_transpose_pairs((i16v *)x);
}

LS_FN i16v v_pairs(i32v a, i32v b) {
    return (i16v)_mm256_blend_epi16((__m256i)a, _mm256_slli_epi32((__m256i)b, 16), 0xAA);
}

LS_FN i32v v_dot_pair(i32v sums, i16v x, const int16_t *pair) {
    return v_dot(sums, x, (i16v)_mm256_set1_epi32(ls_load_i32(pair)));
}

LS_FN u8v v_load_pieces(const uint8_t *at, const int offsets[LS_PIECES]) {
    const void *first = at + offsets[0];
    if (offsets[1] == offsets[0]) {
        return (u8v)_mm256_broadcastsi128_si256(_mm_loadu_si128(first));
    }
    return offsets[1] == offsets[0] + 16 ? v_load(first)
                                         : (u8v)_mm256_loadu2_m128i((const void *)(at + offsets[1]), first);
}

LS_FN void v_transpose_pieces(const float *at, f32v x[4]) {
    __m256i in[4];
    LS_UNROLLED
    for (int64_t i = 0; i < 4; i++) {
        in[i] = (__m256i)v_load(at + i * LS_LANES);
    }
    LS_UNROLLED
    for (int64_t half = 0; half < 2; half++) {
        const __m256i a = half ? _mm256_unpackhi_epi32(in[0], in[1]) : _mm256_unpacklo_epi32(in[0], in[1]);
        const __m256i b = half ? _mm256_unpackhi_epi32(in[2], in[3]) : _mm256_unpacklo_epi32(in[2], in[3]);
        x[2 * half] = (f32v)_mm256_unpacklo_epi64(a, b);
        x[2 * half + 1] = (f32v)_mm256_unpackhi_epi64(a, b);
    }
}

LS_FN u8v v_spread(const void *at, int64_t pitch) {
    (void)pitch;
    return (u8v)_mm256_set1_epi32(ls_load_i32(at));
}

LS_FN u8v v_look_up(u8v table, u8v indices) {
    return (u8v)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

LS_FN i16v v_widen(u8v x, int half) {
    const __m256i zero = _mm256_setzero_si256();
    return (i16v)(half ? _mm256_unpackhi_epi8(zero, (__m256i)x) : _mm256_unpacklo_epi8(zero, (__m256i)x));
}

LS_FN void v_narrow(const i32v x[4], i16v halves[2]) {
    halves[0] = (i16v)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[2]), 0xD8);
    halves[1] = (i16v)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)x[1], (__m256i)x[3]), 0xD8);
}

#endif
