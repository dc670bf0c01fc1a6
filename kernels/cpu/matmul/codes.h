/* The codes q of each block format, a vector at a time. kernels/numerics/unpack_*.h describe the layouts.
 * Every argument but the addresses is a constant once this is inlined, so each field is a load, a shift and a mask. */
#ifndef LS_CPU_MATMUL_CODES_H
#define LS_CPU_MATMUL_CODES_H

#include "kernels/cpu/matmul/parts.h"

/* The number, within the K block, of the piece that each lane belongs to. */
LS_FN i32v ls_piece_numbers(int step) {
    return v_lane_numbers() / 4 + step * LS_PIECES;
}

/* A field of `bits` bits for each element, moved to bit `to`. A run of `run` bytes holds its lowest fields first, then
 * the next higher ones, and so on. The next run is `pitch` bytes on. */
LS_FN u8v ls_field(const uint8_t *at, int step, int run, int pitch, int bits, int to) {
    int offsets[LS_PIECES];
    LS_UNROLLED
    for (int i = 0; i < LS_PIECES; i++) {
        const int element = (step * LS_PIECES + i) * 16;
        offsets[i] = element / (run * 8 / bits) * pitch + element % run;
    }
    const i32v shift = ls_piece_numbers(step) * 16 / run % (8 / bits) * bits - to;
    const u32v moved = (u32v)v_load_pieces(at, offsets) >> (u32v)(shift & (shift > 0)) << (u32v)(-shift & (shift < 0));
    return (u8v)moved & (uint8_t)(((1 << bits) - 1) << to);
}

/* A bit for each element in order, as 0 or -1. `at` has the step's first group, and the next is `pitch` bytes on. */
LS_FN u8v ls_flags(const uint8_t *at, int step, int pitch) {
    const i32v lanes = v_lane_numbers();
    const i32v bytes = (ls_piece_numbers(step) % 2 * 2 + lanes / 2 % 2) * 0x01010101;
    const u8v bits = (u8v)((u32v)v_splat_int(0x08040201) << (u32v)(lanes % 2 * 4));
    return (u8v)((v_look_up(v_spread(at, pitch), (u8v)bytes) & bits) == bits);
}

LS_FN u8v ls_coded_nibbles(const uint8_t *at, int step, int pitch, const int8_t *codebook) {
    const int offsets[LS_PIECES] = {0};
    return v_look_up(v_load_pieces((const uint8_t *)codebook, offsets), ls_field(at, step, 16, pitch, 4, 0));
}

/* The other types come as an array of struct ls_group. */
LS_FN bool ls_has_vector_codes(int type) {
    return ls_type_group_of(type) == LS_TYPE_GROUP_COMMON || type == LS_TQ2_0 || type == LS_Q1_0 ||
           (ls_type_group_of(type) == LS_TYPE_GROUP_SMALL && type != LS_NVFP4);
}

LS_FN u8v ls_codes(int type, const uint8_t *at, const int8_t *codebook, int step) {
    const int size = ls_block_bytes(type);
    const int64_t group = step * LS_PIECES / 2;
    switch (type) {
    case LS_Q4_0: return ls_field(at + 2, step, 16, size, 4, 0) - 8;
    case LS_Q4_1: return ls_field(at + 4, step, 16, size, 4, 0);
    case LS_Q5_0: return ls_field(at + 6, step, 16, size, 4, 0) | (~ls_flags(at + group * size + 2, step, size) & 0xF0);
    case LS_Q5_1: return ls_field(at + 8, step, 16, size, 4, 0) | (ls_flags(at + group * size + 4, step, size) & 16);
    case LS_Q8_0: return ls_field(at + 2, step, 32, size, 8, 0);
    case LS_Q2_K: return ls_field(at + 16, step, 32, 32, 2, 0);
    case LS_Q3_K: return (ls_field(at + 32, step, 32, 32, 2, 0) | ls_field(at, step, 32, 32, 1, 2)) - 4;
    case LS_Q4_K: return ls_field(at + 16, step, 32, 32, 4, 0);
    case LS_Q5_K: return ls_field(at + 48, step, 32, 32, 4, 0) | ls_field(at + 16, step, 32, 32, 1, 4);
    case LS_Q6_K: return (ls_field(at, step, 64, 64, 4, 0) | ls_field(at + 128, step, 32, 32, 2, 4)) - 32;
    case LS_IQ4_NL: return ls_coded_nibbles(at + 2, step, size, codebook);
    case LS_IQ4_XS: return ls_coded_nibbles(at + 8, step, 16, codebook);
    case LS_MXFP4: return ls_coded_nibbles(at + 1, step, size, codebook);
    case LS_TQ2_0: return ls_field(at, step, 32, 32, 2, 0) - 1;
    case LS_Q1_0: return ~ls_flags(at + group / 4 * size + 2 + group % 4 * 4, step, 4) | 1;
    default: return ls_field(at, step, 32, sizeof(struct ls_group), 8, 0);
    }
}

#endif
