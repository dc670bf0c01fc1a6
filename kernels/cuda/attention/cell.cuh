/* A cell of the KV cache as f16 numbers in registers, in blocks of 32 elements. A warp takes eight cells, and the four
 * lanes that are 8 apart take every fourth block of one. So they hold one part of a key together. */
#ifndef LS_CUDA_ATTENTION_CELL_CUH
#define LS_CUDA_ATTENTION_CELL_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/dequant/legacy.cuh"
#include "kernels/numerics/attention.h"

constexpr int VEC16_ELEMENTS = VEC16 / 2;
constexpr int SMEM_TILE_VEC16S = SMEM_TILE_ROW / VEC16;
constexpr int BLOCK_VEC16S = LS_GROUP / VEC16_ELEMENTS;
constexpr int PART_VEC16S = LS_HEAD_PART / VEC16_ELEMENTS;
constexpr int PART_SMEM_TILES = PART_VEC16S / SMEM_TILE_VEC16S;
constexpr int PART_BLOCKS = LS_HEAD_PART / LS_GROUP;
constexpr int WARP_CELLS = WARP / PART_BLOCKS;

/* The vec16s of a cell or a query, which is padded with zeros to whole smem tiles. */
DEVICE int vec16s_of(int size) {
    return (static_cast<unsigned>(size) + SMEM_TILE_ROW / 2 - 1) / (SMEM_TILE_ROW / 2) * SMEM_TILE_VEC16S;
}

DEVICE int parts_of(int size) {
    return (static_cast<unsigned>(size) + LS_HEAD_PART - 1) / LS_HEAD_PART;
}

DEVICE uint4 pack_vec16(const float (&x)[VEC16_ELEMENTS]) {
    return {pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7])};
}

DEVICE float f16_of_pair(uint32_t pair, int half) {
    return ls_from_f16(static_cast<uint16_t>(pair >> half * 16));
}

DEVICE int block_of_lane(int part) {
    return part * PART_BLOCKS + lane_index() / WARP_CELLS;
}

/* Combines the four lanes of a cell, neighbouring blocks first. */
template <typename T, typename Combine> DEVICE T across_cell(T mine, Combine combine) {
    mine = combine(mine, __shfl_xor_sync(ALL_LANES, mine, WARP_CELLS));
    return combine(mine, __shfl_xor_sync(ALL_LANES, mine, 2 * WARP_CELLS));
}

DEVICE uint32_t largest_of_cell(uint32_t mine) {
    return across_cell(mine, [](uint32_t a, uint32_t b) { return max(a, b); });
}

/* A block past the end of a cell holds zeros or repeats an earlier one. Neither changes the largest magnitude, or the
 * product with a query that is padded with zeros. */
struct cell_block {
    uint32_t pairs[LS_GROUP / 2] = {};

    METHOD void set(int vec16, uint4 x) {
        pairs[vec16 * 4] = x.x, pairs[vec16 * 4 + 1] = x.y, pairs[vec16 * 4 + 2] = x.z, pairs[vec16 * 4 + 3] = x.w;
    }

    /* Stores it as block number `block` of a row of the smem tiles. */
    template <int KEYS> METHOD void store(char *smem_tiles, int row, int block) const {
        const int first = smem_tile_offset(KEYS, row, block * BLOCK_VEC16S);
#pragma unroll
        for (int i = 0; i < BLOCK_VEC16S; i++) {
            *reinterpret_cast<uint4 *>(smem_tiles + (first ^ i * VEC16)) = {pairs[i * 4], pairs[i * 4 + 1],
                                                                            pairs[i * 4 + 2], pairs[i * 4 + 3]};
        }
    }

    /* The f16 bits of the largest magnitude. */
    METHOD uint32_t largest() const {
        uint32_t halves[2] = {};
#pragma unroll
        for (int i = 0; i < LS_GROUP / 2; i++) {
            halves[i % 2] = raise_pair<false>(halves[i % 2], pairs[i]);
        }
        const uint32_t pair = raise_pair<false>(halves[0], halves[1]);
        return max(pair & 0xFFFF, pair >> 16);
    }

    METHOD void scale(int exponent) {
        const uint32_t factor = pack_f16(ls_pow2(exponent), ls_pow2(exponent));
#pragma unroll
        for (uint32_t &pair : pairs) {
            pair = multiply_pairs(pair, factor);
        }
    }

    /* The sum of the part's squares, in the order of ls_key_lane. */
    METHOD float squares(bool exists) const {
        float sums[4];
#pragma unroll
        for (int word = 0; word < 4; word++) {
            float lanes[2] = {};
#pragma unroll
            for (int i = 0; i < 2 * BLOCK_VEC16S; i++) {
                const float x = f16_of_pair(pairs[i / 2 * 4 + word], i % 2);
                lanes[i % 2] = fmaf(x, x, lanes[i % 2]);
            }
            sums[word] = lanes[0] + lanes[1];
        }
        return across_cell(exists ? (sums[0] + sums[1]) + (sums[2] + sums[3]) : 0.0F,
                           [](float a, float b) { return a + b; });
    }

    /* Rounds a part of a key to its integers times 2^-24, which is the step of f16's subnormals, so multiplying is all
     * it takes. `sum` is that of its squares. Returns the part's unit times 2^24. */
    METHOD float round_key(float sum, int shift) {
        int exponent = ls_key_exponent(sum);
        if (__builtin_expect(exponent > 0, 0)) { /* no f16 is so small; this step rounds only what ends as zero */
            scale(-8);
            exponent -= 8;
        }
        scale(-24 - exponent);
        return ls_key_unit(sum, shift) * 0x1p24F;
    }
};

/* What scoring and P.V must know of a key's values. */
struct value_scale {
    int exponent; /* with the shift, or LS_VALUES_NOT_FINITE */
    float factor; /* on their f16 numbers */

    METHOD value_scale(uint32_t largest, int shift) {
        const int own = ls_values_exponent(largest);
        exponent = own == LS_VALUES_NOT_FINITE ? own : own + shift;
        factor = ls_values_factor(own);
    }
};

#endif
