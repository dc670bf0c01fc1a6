/* Dequantizers of the 16-bit floats, and of the formats with one scale for 32 integers. */
#ifndef LS_CUDA_DEQUANT_LEGACY_CUH
#define LS_CUDA_DEQUANT_LEGACY_CUH

#include "kernels/cuda/dequant/dequantizer.cuh"

/* 16-bit weights have no K fragments. An MMA takes 16 neighbours, which ldmatrix loads for eight rows at once. */
struct halves_quarter {
    uint32_t pairs[2][4];

    METHOD void quarter(int, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = {pairs[s / 2][s % 2 * 2], pairs[s / 2][s % 2 * 2 + 1]};
        }
    }
};

template <> struct dequantizer<LS_F16> : halves_quarter {
    uint32_t vec16;

    METHOD dequantizer(fragment_source from)
        : vec16(__shfl_sync(ALL_LANES, shared_address(from.k_block), lane_index() % 8 * 4) + lane_index() / 8 * 16) {}

    METHOD void fetch(int q) {
        ldmatrix(pairs[0], vec16 + q * 128);
        ldmatrix(pairs[1], vec16 + q * 128 + 64);
    }
};

/* Reads one quarter from an smem tile. A lane's `vec16` is the address of vec16 number lane / 8 of row lane % 8. */
struct smem_tile_dequantizer : halves_quarter {
    uint32_t vec16;

    METHOD smem_tile_dequantizer(fragment_source from) : vec16(shared_address(from.k_block)) {}

    METHOD void fetch(int) {
        ldmatrix(pairs[0], vec16);
        ldmatrix(pairs[1], vec16 ^ 64);
    }
};

template <> struct dequantizer<LS_BF16> : dequantizer<LS_F16> { using dequantizer<LS_F16>::dequantizer; };

/* A K fragment is two blocks, each with a scale first. A load of WORDS words serves two quarters, or one if
 * IN_HALVES. */
template <int BYTES, int WORDS, bool IN_HALVES> struct block_pair {
    const char *blocks;
    loose_words<WORDS> bytes;
    uint32_t scale;

    METHOD block_pair(fragment_source from) : blocks(from.k_block + from.fragment * 2 * BYTES) {}

    METHOD void fetch(int q) {
        if (q % 2 == 0) {
            scale = half_at(blocks + q / 2 * BYTES);
        }
        if (q % 2 == 0 || IN_HALVES) {
            bytes.load(blocks + q / 2 * BYTES + 2, q % 2 * WORDS * 4);
        }
    }
};

template <> struct dequantizer<LS_Q4_0> : block_pair<LS_Q4_0_BYTES, 4, false> {
    using block_pair::block_pair;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(from_nibbles(bytes.word(s), q % 2, 8), both(scale, 0));
        }
    }
};

/* Moves 4 bits to bit 4 of each of 4 bytes. */
DEVICE uint32_t spread_fifth_bits(uint32_t bits) {
    return (bits & 15) * 0x02040810U & 0x10101010U;
}

template <> struct dequantizer<LS_Q5_0> : block_pair<LS_Q5_0_BYTES, 5, false> {
    using block_pair::block_pair;

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t high = spread_fifth_bits(bytes.word(0) >> (q % 2 * 16 + s * 4));
            out[s] =
                scaled(from_bytes(mask_and_set(bytes.word(1 + s, q % 2 * 4), 0x0F0F0F0F, high), 16), both(scale, 0));
        }
    }
};

template <> struct dequantizer<LS_Q8_0> : block_pair<LS_Q8_0_BYTES, 4, true> {
    using block_pair::block_pair;

    METHOD void quarter(int, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            out[s] = scaled(from_bytes(bytes.word(s) ^ 0x80808080U, 128), both(scale, 0));
        }
    }
};

/* Q4_1 and Q5_1, whose blocks are whole words: a scale and a minimum, perhaps fifth bits, then nibbles. */
template <int WORDS> struct blocks_with_minimum {
    const char *blocks;
    loose_words<WORDS, 4> block;

    METHOD blocks_with_minimum(fragment_source from) : blocks(from.k_block + from.fragment * 2 * WORDS * 4) {}

    METHOD void fetch(int q) {
        if (q % 2 == 0) {
            block.load(blocks, q / 2 * WORDS * 4);
        }
    }

    METHOD void quarter(int q, mma_pairs (&out)[QUARTER_MMAS]) {
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint32_t nibbles = block.word(WORDS - 4 + s);
            const uint32_t high = spread_fifth_bits(block.word(1) >> (q % 2 * 16 + s * 4));
            const mma_pairs values = WORDS == 5 ? from_nibbles(nibbles, q % 2, 0)
                                                : from_bytes(mask_and_set(nibbles >> q % 2 * 4, 0x0F0F0F0F, high), 0);
            out[s] = scaled(values, both(block.word(0), 0), both(block.word(0), 1));
        }
    }
};

template <> struct dequantizer<LS_Q4_1> : blocks_with_minimum<5> { using blocks_with_minimum::blocks_with_minimum; };

template <> struct dequantizer<LS_Q5_1> : blocks_with_minimum<6> { using blocks_with_minimum::blocks_with_minimum; };

#endif
