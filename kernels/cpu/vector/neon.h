/* kernels/cpu/vector.h for NEON, as every 64-bit Arm processor has it. */
#ifndef LS_CPU_VECTOR_NEON_H
#define LS_CPU_VECTOR_NEON_H

#include <arm_neon.h>

LS_FN i32v v_lane_numbers(void) {
    return (i32v){0, 1, 2, 3};
}

LS_FN f32v v_fma(f32v a, f32v b, f32v c) {
    return (f32v)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

LS_FN f32v v_floor(f32v x) {
    return (f32v)vrndmq_f32((float32x4_t)x);
}

LS_FN i32v v_max(i32v a, i32v b) {
    return (i32v)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

LS_FN i32v v_min(i32v a, i32v b) {
    return (i32v)vminq_s32((int32x4_t)a, (int32x4_t)b);
}

LS_FN i16v v_max_16(i16v a, i16v b) {
    return (i16v)vmaxq_s16((int16x8_t)a, (int16x8_t)b);
}

LS_FN i16v v_max_i16(i16v a, i16v b) {
    return (i16v)vmaxq_s16((int16x8_t)a, (int16x8_t)b);
}

LS_FN float v_float_sum(f32v x) {
    return vaddvq_f32((float32x4_t)x);
}

LS_FN int32_t v_sum(i32v x) {
    return vaddvq_s32((int32x4_t)x);
}

LS_FN int32_t v_largest(i32v x) {
    return vmaxvq_s32((int32x4_t)x);
}

LS_FN i32v v_sums(const i32v x[LS_LANES]) {
    return (i32v)vpaddq_s32(vpaddq_s32((int32x4_t)x[0], (int32x4_t)x[1]), vpaddq_s32((int32x4_t)x[2], (int32x4_t)x[3]));
}

LS_FN f32v v_load_f16(const void *at) {
    return (f32v)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at)));
}

LS_FN void v_store_f16(void *at, f32v x) {
    vst1_u8(at, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x)));
}

LS_FN i32v v_load_u16(const void *at) {
    return (i32v)vmovl_u16(vreinterpret_u16_u8(vld1_u8(at)));
}

LS_FN i32v v_load_i8(const void *at) {
    return (i32v)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(ls_load_i32(at))))));
}

LS_FN f32v v_from_f16(i32v x) {
    return (f32v)vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32((int32x4_t)x)));
}

LS_FN f32v v_round_to_f16(f32v x) {
    return (f32v)vcvt_f32_f16(vcvt_f16_f32((float32x4_t)x));
}

LS_FN i32v v_gather(const uint8_t *at, int64_t pitch) {
    return (i32v){ls_load_i32(at), ls_load_i32(at + pitch), ls_load_i32(at + 2 * pitch), ls_load_i32(at + 3 * pitch)};
}

LS_FN i16v v_scale(i16v a, i16v b) {
    return (i16v)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b);
}

LS_FN i32v v_dot(i32v sums, i16v a, i16v b) {
    const int32x4_t low = vmlal_s16((int32x4_t)sums, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return (i32v)vmlal_high_s16(low, (int16x8_t)a, (int16x8_t)b);
}

LS_FN void v_transpose(f32v x[LS_LANES]) {
    const float32x4x2_t even = vzipq_f32((float32x4_t)x[0], (float32x4_t)x[2]);
    const float32x4x2_t odd = vzipq_f32((float32x4_t)x[1], (float32x4_t)x[3]);
    LS_UNROLLED
    for (int64_t half = 0; half < 2; half++) {
        x[2 * half] = (f32v)vzip1q_f32(even.val[half], odd.val[half]);
        x[2 * half + 1] = (f32v)vzip2q_f32(even.val[half], odd.val[half]);
    }
}

/* The first elements of the pairs come first, and then the second ones. */
LS_FN void v_transpose_pairs(i16v x[LS_LANES]) {
    const int16x8x2_t a = vzipq_s16((int16x8_t)x[0], (int16x8_t)x[2]);
    const int16x8x2_t b = vzipq_s16((int16x8_t)x[1], (int16x8_t)x[3]);
    x[0] = (i16v)vzip1q_s16(a.val[0], b.val[0]);
    x[1] = (i16v)vzip2q_s16(a.val[0], b.val[0]);
    x[2] = (i16v)vzip1q_s16(a.val[1], b.val[1]);
    x[3] = (i16v)vzip2q_s16(a.val[1], b.val[1]);
}

LS_FN i16v v_pairs(i32v a, i32v b) {
    return (i16v)vuzp1q_s16((int16x8_t)a, (int16x8_t)b);
}

/* With intrinsics, GCC 12 copies the pair across a register that is only read by lane. */
LS_FN i32v v_dot_pair(i32v sums, i16v x, const int16_t *pair) {
    __asm__("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
            : "+&w"(sums)
            : "w"(x), "x"(ls_from_bits((uint32_t)ls_load_i32(pair))));
    return sums;
}

LS_FN u8v v_load_pieces(const uint8_t *at, const int offsets[LS_PIECES]) {
    return v_load(at + offsets[0]);
}

LS_FN void v_transpose_pieces(const float *at, f32v x[4]) {
    const float32x4x4_t dealt = vld4q_f32(at);
    LS_UNROLLED
    for (int i = 0; i < 4; i++) {
        x[i] = (f32v)dealt.val[i];
    }
}

LS_FN u8v v_spread(const void *at, int64_t pitch) {
    (void)pitch;
    return (u8v)vdupq_n_s32(ls_load_i32(at));
}

LS_FN u8v v_look_up(u8v table, u8v indices) {
    return (u8v)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

LS_FN i16v v_widen(u8v x, int half) {
    const uint8x16_t zero = vdupq_n_u8(0);
    return (i16v)(half ? vzip2q_u8(zero, (uint8x16_t)x) : vzip1q_u8(zero, (uint8x16_t)x));
}

LS_FN void v_narrow(const i32v x[4], i16v halves[2]) {
    halves[0] = (i16v)vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
    halves[1] = (i16v)vuzp1q_s16((int16x8_t)x[2], (int16x8_t)x[3]);
}

#endif
