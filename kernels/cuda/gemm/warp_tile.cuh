/* A warp tile is the 16 weight rows of one MMA, in every matmul kernel. It has two halves of 8 rows. In a gated product
 * those are the same rows of the gate and of the up matrix, so that one thread holds both accumulators of a result. */
#ifndef LS_CUDA_GEMM_WARP_TILE_CUH
#define LS_CUDA_GEMM_WARP_TILE_CUH

#include "kernels/cuda/config/tile_loads.h"
#include "kernels/cuda/dequant/floats.cuh"
#include "kernels/cuda/dequant/grid.cuh"
#include "kernels/cuda/dequant/legacy.cuh"
#include "kernels/cuda/dequant/nibble.cuh"
#include "kernels/cuda/dequant/ternary.cuh"
#include "kernels/cuda/gemm/matmul.cuh"

constexpr int WARP_TILE_ROWS = LS_WARP_TILE_ROWS;
constexpr int HALF_ROWS = 8;

template <int TYPE> struct type_tag { static constexpr int value = TYPE; };

/* Calls visit(type_tag<type>()), if the type is in the type group. */
template <int TYPE_GROUP, typename Visitor> DEVICE void with_weight_type(int type, Visitor visit) {
#define LS_VISIT(name, ...)                                                                                            \
    case LS_##name:                                                                                                    \
        if constexpr (TYPE_GROUP == ls_type_group_of(LS_##name)) {                                                     \
            visit(type_tag<LS_##name>());                                                                              \
        }                                                                                                              \
        break;
    switch (type) { LS_MATMUL_TYPES(LS_VISIT) }
#undef LS_VISIT
}

template <int TYPE> struct k_block_format {
    static constexpr int ELEMENTS = ls_block_elements(TYPE); /* of a block */
    static constexpr int BYTES = ls_k_block_bytes(TYPE);
    static constexpr bool IS_ALIGNED = ls_max_row_offset(TYPE) == 0;
};

LS_CONSTANT_FN bool has_codebooks(int type_group) {
#define LS_HAS_CODEBOOK(name, ...)                                                                                     \
    (ls_type_group_of(LS_##name) == type_group && ls_codebook_of(LS_##name) != LS_CODEBOOK_NONE) ||
    return LS_MATMUL_TYPES(LS_HAS_CODEBOOK) false;
#undef LS_HAS_CODEBOOK
}

/* Copies the codebook to shared memory. Every thread calls it, and a barrier must follow. No kernel writes the
 * codebooks, so it may run before pdl_wait. */
template <int TYPE_GROUP> DEVICE void load_codebook(const ls_matmul_args &args, char *codebook) {
    if constexpr (has_codebooks(TYPE_GROUP)) {
        const uint4 *from = reinterpret_cast<const uint4 *>(args.codebooks + ls_codebook_at(args.codebook));
        for (int vec16 = threadIdx.x; vec16 < ls_codebook_bytes(args.codebook) / LS_VEC16; vec16 += blockDim.x) {
            reinterpret_cast<uint4 *>(codebook)[vec16] = from[vec16];
        }
    }
}

/* Loads an expert tile from scratch. It is empty if `number` is past the last, or unless `wanted`. */
DEVICE ls_expert_tile routed_expert_tile(const ls_matmul_args &args, const kernel_context &ctx, int number,
                                         bool wanted = true) {
    uint4 words = {};
    load_if(wanted && number < args.expert_tiles,
            reinterpret_cast<const ls_expert_tile *>(ctx.scratch + args.expert_tiles_at) + number, words);
    return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z), 0};
}

/* The row tiles of all the parts are numbered in one sequence. */
struct tile_numbers {
    int first[LS_MATMUL_PARTS]; /* of each part; INT32_MAX for one without results */
    int count;
};

static inline tile_numbers number_tiles(const ls_matmul_args &args) {
    tile_numbers tiles = {};
    for (int part = 0; part < LS_MATMUL_PARTS; part++) {
        const bool exists = part < ls_matmul_outputs(&args);
        tiles.first[part] = exists ? tiles.count : INT32_MAX;
        tiles.count += exists ? ls_matmul_row_tiles(&args, part) : 0;
    }
    return tiles;
}

struct warp_tile {
    const ls_matmul_part *part;
    int first_row;
    bool gated;

    /* Warp tile `index` of a tile. A tile past the last has no rows. */
    METHOD warp_tile(const ls_matmul_args &args, const tile_numbers &tiles, int tile, int tile_rows, int index)
        : gated(args.gate != LS_IDENTITY) {
        static_assert(LS_MATMUL_PARTS == 3, "two comparisons find the part");
        const int number = (tile >= tiles.first[1]) + (tile >= tiles.first[2]);
        part = &args.parts[number];
        first_row = ((tile - tiles.first[number]) * (tile_rows / WARP_TILE_ROWS) + index) *
                    (gated ? HALF_ROWS : WARP_TILE_ROWS);
    }

    /* A row past the last reads the last one again, and its results are dropped. */
    METHOD const char *weights_of(int expert, int half, int row) const {
        const int number = min(first_row + (gated ? 0 : half * HALF_ROWS) + row, part->rows - 1);
        return part[gated ? half : 0].weights + (static_cast<int64_t>(expert) * part->rows + number) * part->row_bytes;
    }
};

template <typename Dequantizer> DEVICE void fetch_quarter(Dequantizer (&halves)[2], int quarter) {
    halves[0].fetch(quarter);
    halves[1].fetch(quarter);
}

/* With LOW, it gives the low limbs of float weights. */
template <bool LOW = false, typename Dequantizer>
DEVICE void dequantize_quarter(Dequantizer (&halves)[2], int quarter, uint32_t (&operands)[QUARTER_MMAS][4]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        mma_pairs mmas[QUARTER_MMAS];
        if constexpr (LOW) {
            halves[half].low_quarter(quarter, mmas);
        } else {
            halves[half].quarter(quarter, mmas);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            operands[s][half] = mmas[s].even;
            operands[s][half + 2] = mmas[s].odd;
        }
    }
}

/* What turns the sums of a K block into its values, for a thread's row in each half. */
template <bool MINIMUMS> struct k_block_units {
    float units[2], minimum_units[2];
    uint32_t minimums[4]; /* the operand that multiplies the group sums of a header */

    k_block_units() = default;

    template <typename Dequantizer> METHOD k_block_units(const Dequantizer (&halves)[2]) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            units[half] = halves[half].unit;
            if constexpr (MINIMUMS) {
                minimum_units[half] = halves[half].minimum_unit;
                minimums[half] = multiply_pairs(halves[half].minimums, f16_pair(256));
                /* A plain copy would share a register with the dequantizer, which moves on while a wgmma reads this. */
                minimums[half + 2] = multiply_pairs(minimums[half], f16_pair(1, 256));
            }
        }
    }

    /* Takes accumulator i of an MMA over the weights, and that of the MMA over the minimums. */
    METHOD float value(int i, float sum, float minimums_sum) const {
        return MINIMUMS ? ls_block_value(sum, units[i / 2 % 2], minimums_sum, minimum_units[i / 2 % 2])
                        : sum * units[i / 2 % 2];
    }
};

/* Rounds a sum of low limbs to the unit of the high ones, whose MMAs then start from it. Where the token's block is not
 * refined, the sum is of no use and may be anything. */
DEVICE float carry_of(float low_sum, float scale) {
    constexpr float ROUNDER = LS_ROUNDER / OPERAND_STEPS;
    return is_refined(scale) ? fmaf(low_sum, 1.0F / LS_LOW_LIMB, ROUNDER) - ROUNDER : 0.0F;
}

/* With mma.sync, a lane loads the header of token lane / 4, but accumulator i belongs to another token. */
DEVICE float scale_of_accumulator(float loaded, int i) {
    return __shfl_sync(ALL_LANES, loaded, (lane_index() % 4 * 2 + i % 2) * ROW_LANES);
}

#endif
