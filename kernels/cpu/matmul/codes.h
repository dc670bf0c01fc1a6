/* The codes q of each block format, a vector at a time. kernels/numerics/unpack_*.h describe the layouts.
 * Once this is inlined only the addresses vary, so all arithmetic on steps and lane numbers folds into constants.
 * No load goes past the K block. */
#ifndef LS_CPU_MATMUL_CODES_H
#define LS_CPU_MATMUL_CODES_H

#include "kernels/cpu/matmul/parts.h"

/* The number, within the K block, of the piece that each lane belongs to. */
LS_FN i32v ls_piece_numbers(int step) {
    return v_lane_numbers() / 4 + step * LS_PIECES;
}

/* Which 8 elements of its group each lane belongs to. */
LS_FN i32v ls_quarters(int step) {
    return (v_lane_numbers() / 2 + step * LS_PIECES * 2) % 4;
}

LS_FN u8v ls_translate(const void *table, u8v indices) {
    const int offsets[LS_PIECES] = {0};
    return v_look_up(v_load_pieces(table, offsets), indices);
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

/* Byte number `bytes` of each piece has a bit for each of 8 elements. Gives them as 0 or -1. */
LS_FN u8v ls_bits_of_bytes(u8v x, i32v bytes) {
    const u8v bits = (u8v)((u32v)v_splat_int(0x08040201) << (u32v)(v_lane_numbers() % 2 * 4));
    return (u8v)((v_look_up(x, (u8v)(bytes * 0x01010101)) & bits) == bits);
}

/* In these three, `at` belongs to the step's first group, and the next group's bytes are `pitch` further on. */
LS_FN u8v ls_flags(const uint8_t *at, int step, int pitch) {
    return ls_bits_of_bytes(v_spread(at, pitch), ls_quarters(step));
}

LS_FN u32v ls_word_of_piece(const uint8_t *at, int step, int pitch) {
    return (u32v)v_select(ls_piece_numbers(step) % 2 == 1, (i32v)v_spread(at + 4, pitch), (i32v)v_spread(at, pitch));
}

LS_FN u8v ls_ordered_pairs(const uint8_t *at, int step, int pitch) {
    static const int8_t values[16] = {-1, 0, 1, 2, [4] = 0, [8] = 1, [12] = 2};
    const u8v bytes = v_look_up((u8v)ls_word_of_piece(at, step, pitch), (u8v)(v_lane_numbers() % 4 * 0x01010101));
    const u32v pairs = (u32v)bytes & 0xC0300C03U;
    return ls_translate(values, (u8v)(pairs | pairs >> 4) & 15);
}

LS_FN u8v ls_nvfp4_nibbles(const uint8_t *at, int step) {
    int offsets[LS_PIECES];
    LS_UNROLLED
    for (int i = 0; i < LS_PIECES; i++) {
        const int piece = step * LS_PIECES + i;
        offsets[i] = piece / 4 * LS_NVFP4_BYTES + 4 + piece / 2 % 2 * 16;
    }
    const i32v bytes = (ls_piece_numbers(step) % 2 * 8 + v_lane_numbers() % 2 * 4) * 0x01010101 + 0x03020100;
    return (u8v)((u32v)v_look_up(v_load_pieces(at, offsets), (u8v)bytes) >> (u32v)(ls_quarters(step) % 2 * 4)) & 15;
}

/* Each piece takes its bytes from a window of 16, which for the short runs is the end of their block. */
LS_FN u8v ls_base_3(int type, const uint8_t *at, int step) {
    const int run = ls_block_elements(type) / 8;
    int offsets[LS_PIECES];
    u16v bytes = {0};
    u16v powers = {0};
    LS_UNROLLED
    for (int i = 0; i < 2 * LS_LANES; i++) {
        const int element = (step * LS_VECTOR_BYTES + 2 * i) % (8 * run);
        const int start = element < 5 * run ? 0 : element < 15 * run / 2 ? run : 3 * run / 2;
        const int length = start == 0 ? run : start == run ? run / 2 : run / 8;
        const int byte = start + (element - 5 * start) % length;
        const int window = length < 16 ? ls_block_bytes(type) - 16 : byte / 16 * 16;
        offsets[i / 8] = step * LS_VECTOR_BYTES / (8 * run) * ls_block_bytes(type) + window;
        bytes[i] = (uint16_t)((byte - window) * 0x0101 + 0x0100);
        powers[i] = (uint16_t)(0x511B090301 >> 8 * ((element - 5 * start) / length) & 255);
    }
    const u16v x = (u16v)v_look_up(v_load_pieces(at, offsets), (u8v)bytes);
    const i8v fraction = (i8v)(((x * powers & 0xFF) | (x & 0xFF00) * powers) ^ 0x8080);
    return (u8v)((fraction < 86 - 128) - (fraction > 170 - 128));
}

/* The index of the block's entry number n. */
LS_FN int ls_entry(int type, const uint8_t *at, int n) {
    switch (type) {
    case LS_IQ2_XXS: return at[2 + n / 4 * 8 + n % 4];
    case LS_IQ2_XS: return ls_u16_at(at, 2 + 2 * n) & 511;
    case LS_IQ2_S: return at[2 + n] | (at[66 + n / 4] >> n % 4 * 2 & 3) << 8;
    case LS_IQ3_XXS: return at[2 + n];
    case LS_IQ3_S: return at[2 + n] | (at[66 + n / 8] >> n % 8 & 1) << 8;
    case LS_IQ1_S: return at[2 + n] | (ls_u16_at(at, 34 + n / 4 * 2) >> n % 4 * 3 & 7) << 8;
    default: return at[n] | (at[32 + n / 2] >> n % 2 * 4 & 7) << 8;
    }
}

LS_FN u8v ls_entries(int type, const uint8_t *at, const int8_t *codebook, int step) {
    typedef uint64_t u64v LS_VECTOR;
    u64v x = {0};
    LS_UNROLLED
    for (int i = 0; i < LS_LANES / 2; i++) {
        const int n = step * LS_LANES / 2 + i;
        uint64_t eight = 0;
        if (type == LS_IQ3_XXS || type == LS_IQ3_S) {
            eight = (uint32_t)ls_load_i32(codebook + (int64_t)ls_entry(type, at, 2 * n) * 4) |
                    (uint64_t)ls_load_i32(codebook + (int64_t)ls_entry(type, at, 2 * n + 1) * 4) << 32;
        } else {
            memcpy(&eight, codebook + (int64_t)ls_entry(type, at, n) * 8, sizeof eight);
        }
        x[i] = eight;
    }
    return (u8v)x;
}

/* Takes seven signs from bit `first` of each lane, and adds the eighth. */
LS_FN u8v ls_even_signs(u32v words, i32v first) {
    static const uint8_t parities[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    const u32v seven = words >> (u32v)first & 127;
    return ls_bits_of_bytes((u8v)seven | ls_translate(parities, (u8v)((seven ^ seven >> 4) & 15)),
                            v_lane_numbers() % 4 * 4);
}

/* For each element of the grid formats, -1 if it is negative or, in IQ1, moved down. */
LS_FN u8v ls_signs(int type, const uint8_t *at, int step) {
    const int64_t group = step * LS_PIECES / 2;
    const i32v quarters = ls_quarters(step);
    switch (type) {
    case LS_IQ2_XXS: return ls_even_signs((u32v)v_spread(at + 6 + group * 8, 8), quarters * 7);
    case LS_IQ2_XS: return ls_even_signs(ls_word_of_piece(at + 2 + group * 8, step, 8), quarters % 2 * 16 + 9);
    case LS_IQ2_S: return ls_flags(at + 34 + group * 4, step, 4);
    case LS_IQ3_XXS: return ls_even_signs((u32v)v_spread(at + 66 + group * 4, 4), quarters * 7);
    case LS_IQ3_S: return ls_flags(at + 74 + group * 4, step, 4);
    case LS_IQ1_S: return (u8v)((i32v)v_spread(at + 32 + group * 2, 2) >> 31);
    default: return (u8v)((i32v)((u32v)v_spread(at + 32 + group * 2, 2) << (u32v)(28 - 4 * quarters)) >> 31);
    }
}

LS_FN u8v ls_grid_codes(int type, const uint8_t *at, const int8_t *codebook, int step) {
    const u8v entries = ls_entries(type, at, codebook, step);
    const u8v signs = ls_signs(type, at, step);
    return ls_codebook_of(type) == LS_CODEBOOK_IQ1 ? entries - 7 - (signs & 2) : (entries ^ signs) - signs;
}

LS_FN u8v ls_codes(int type, const uint8_t *at, const int8_t *codebook, int step) {
    const int size = ls_block_bytes(type);
    const int groups = ls_block_elements(type) / LS_GROUP;
    const int64_t group = step * LS_PIECES / 2;
    const uint8_t *block = at + group / groups * size;
    switch (type) {
    case LS_Q4_0: return ls_field(at + 2, step, 16, size, 4, 0) - 8;
    case LS_Q4_1: return ls_field(at + 4, step, 16, size, 4, 0);
    case LS_Q5_0: return ls_field(at + 6, step, 16, size, 4, 0) | (~ls_flags(block + 2, step, size) & 0xF0);
    case LS_Q5_1: return ls_field(at + 8, step, 16, size, 4, 0) | (ls_flags(block + 4, step, size) & 16);
    case LS_Q8_0: return ls_field(at + 2, step, 32, size, 8, 0);
    case LS_Q2_K: return ls_field(at + 16, step, 32, 32, 2, 0);
    case LS_Q3_K: return (ls_field(at + 32, step, 32, 32, 2, 0) | ls_field(at, step, 32, 32, 1, 2)) - 4;
    case LS_Q4_K: return ls_field(at + 16, step, 32, 32, 4, 0);
    case LS_Q5_K: return ls_field(at + 48, step, 32, 32, 4, 0) | ls_field(at + 16, step, 32, 32, 1, 4);
    case LS_Q6_K: return (ls_field(at, step, 64, 64, 4, 0) | ls_field(at + 128, step, 32, 32, 2, 4)) - 32;
    case LS_IQ4_NL: return ls_translate(codebook, ls_field(at + 2, step, 16, size, 4, 0));
    case LS_IQ4_XS: return ls_translate(codebook, ls_field(at + 8, step, 16, 16, 4, 0));
    case LS_MXFP4: return ls_translate(codebook, ls_field(at + 1, step, 16, size, 4, 0));
    case LS_NVFP4: return ls_translate(codebook, ls_nvfp4_nibbles(at, step));
    case LS_Q1_0: return ~ls_flags(block + 2 + group % groups * 4, step, 4) | 1;
    case LS_Q2_0:
    case LS_PQ2_0: return ls_ordered_pairs(block + 2 + group % groups * 8, step, 8);
    case LS_TQ2_0: return ls_field(at, step, 32, 32, 2, 0) - 1;
    case LS_TQ1_0:
    case LS_PTQ1_0: return ls_base_3(type, at, step);
    default: return ls_grid_codes(type, at, codebook, step);
    }
}

#endif
