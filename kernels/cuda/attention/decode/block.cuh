/* What the warps of a block of decode attention share. */
#ifndef LS_CUDA_ATTENTION_DECODE_BLOCK_CUH
#define LS_CUDA_ATTENTION_DECODE_BLOCK_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/decode/divisor.cuh"
#include "kernels/cuda/attention/shared.cuh"
#include "kernels/cuda/config/decode_tiles.h"

#include <type_traits>

/* What one kernel is compiled for: a row of config/decode_tiles.h, and an enum ls_decode_caches. */
template <int ROWS_, int VALUES_, int KEYS_, int WARPS_, bool WGMMA_, int CACHES_> struct decode_shape {
    static constexpr int ROWS = ROWS_, VALUES = VALUES_, KEYS = KEYS_, CACHES = CACHES_, WARPS = WARPS_,
                         THREADS = WARPS * WARP;
    static constexpr bool WGMMA = WGMMA_;
    /* With wgmma the warps that score are further ones, after those WARPS. */
    static constexpr int FIRST_SCORING_WARP = WGMMA ? WARPS : 0, SCORING_WARPS = WGMMA ? (ROWS + 31) / 32 * 4 : WARPS;
    static constexpr int BLOCK_THREADS = (FIRST_SCORING_WARP + SCORING_WARPS) * WARP;
    static constexpr int RESIDENT = ls_decode_resident({ROWS, VALUES, KEYS, WARPS, WGMMA});
    static constexpr bool IS_USUAL = CACHES != LS_CACHES_ANY;
    static constexpr bool HOLDS_QUERIES = ls_holds_queries({ROWS, VALUES, KEYS, WARPS, WGMMA}, CACHES);
    static constexpr int BUFFERS = WGMMA ? 2 : 1; /* of limbs and of notes */
    static constexpr int TYPE = CACHES == LS_CACHES_Q8_0 ? LS_Q8_0 : CACHES == LS_CACHES_Q4_0 ? LS_Q4_0 : LS_F16;
    /* The heads of a usual cache have these sizes. Of any other, the values are no longer than this. */
    static constexpr int V_SIZE = CACHES == LS_CACHES_SHORT ? 64 : VALUES;
    static constexpr int K_SIZE = CACHES == LS_CACHES_LATENT ? 576 : V_SIZE;
    static constexpr bool IS_CROWDED =
        ROWS * V_SIZE * RESIDENT >= 1024 * WARPS || WARPS == 4 || ROWS == 48 || (RESIDENT == 2 && !IS_USUAL);
};

/* What the launcher has worked out. */
struct decode_launch {
    divisor splits, heads, kv_heads;
    divisor group; /* query heads for each KV head */
    divisor mask_heads, mask_streams;
    int first_tile;
    int rows, last_first_row; /* of a KV head, and where its last tile of rows starts */
    bool prefetches_first;    /* tile of keys, to L2, as the block starts */
    bool prefetches;          /* the later ones go to L2 too, before they are copied */
    bool scans_early;         /* the mask, before pdl_wait */
};

/* What a turn's conversion finds out about each key's values. The usual caches have the factors as f16. */
template <typename Shape> struct alignas(VEC16) value_notes {
    int exponents[Shape::KEYS];
    std::conditional_t<Shape::IS_USUAL, uint16_t, float> factors[Shape::KEYS];
};

template <typename Shape> struct decode_shared {
    static constexpr int ROWS = Shape::ROWS;

    value_notes<Shape> notes[Shape::BUFFERS];
    alignas(VEC16) ls_split_record records[ROWS];
    const char *heads[2]; /* cell 0 of the keys and of the values */
    const uint16_t *masks[ROWS];
    float *results[ROWS];
    ls_result_scale result_scales[ROWS];
    float factors[ROWS], mask_factors[ROWS], sinks[ROWS];
    uint8_t rises[Shape::BUFFERS][ROWS]; /* by how many limbs the numerators move down before a turn's P.V */
    /* The visible tiles. Each is twice its place among the block's tiles, plus 1 if it is uneven (see block_mask). */
    uint16_t listed[LS_MOST_DECODE_TURNS];
    int turns;
    ls_query_tile at;
};

/* A block takes the tiles split, split + splits, and so on, so that visible keys spread evenly over the splits. */
template <typename Shape> struct decode_block {
    const ls_attention_args &args;
    const decode_launch &launch;
    decode_shared<Shape> &shared;
    char *memory;
    int rows, split;
    unsigned thread = threadIdx.x;

    METHOD int lane() const {
        return static_cast<int>(thread % WARP);
    }

    /* This adds zero. Otherwise every address that follows from the lane would keep a register through the main loop,
     * and a large tile has none to spare. */
    METHOD void forget_addresses() {
        if constexpr (Shape::IS_CROWDED) {
            thread += args.splits >> 31;
        }
    }

    METHOD int k_size() const {
        return Shape::IS_USUAL ? Shape::K_SIZE : static_cast<int>(args.k.ne[0]);
    }

    METHOD int v_size() const {
        return Shape::IS_USUAL ? Shape::V_SIZE : static_cast<int>(args.v.ne[0]);
    }

    METHOD int key_count() const {
        return static_cast<int>(args.k.ne[1]);
    }

    METHOD int tile_at(int place) const {
        return split + place * args.splits;
    }

    METHOD bool has_tile(int place) const {
        return tile_at(place) * Shape::KEYS < key_count();
    }

    METHOD ls_decode_memory layout() const {
        return ls_decode_memory_for({Shape::ROWS, Shape::VALUES, Shape::KEYS, Shape::WARPS, Shape::WGMMA},
                                    Shape::CACHES, k_size(), v_size(), args.stages);
    }

    METHOD char *keys_in(int stage) const {
        return memory + layout().stages_at + stage * layout().stage_bytes;
    }

    METHOD int key_bytes() const {
        return ls_smem_tiles_of(k_size()) * Shape::KEYS * SMEM_TILE_ROW;
    }

    static METHOD int buffer_of(int turn) {
        return turn & (Shape::BUFFERS - 1);
    }

    METHOD uint32_t limbs(int buffer) const {
        return shared_address(memory) + layout().limbs_at + buffer * LS_LIMBS * Shape::ROWS * Shape::KEYS;
    }

    /* As [part][key]. */
    METHOD float *units(int buffer) const {
        return reinterpret_cast<float *>(memory + layout().units_at) + buffer * parts_of(k_size()) * Shape::KEYS;
    }
};

#endif
