/* What the warps of a decode attention block share, besides the smem tiles. */
#ifndef LS_CUDA_ATTENTION_DECODE_SHARED_CUH
#define LS_CUDA_ATTENTION_DECODE_SHARED_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/shared.cuh"

constexpr int THREADS = 2 * WARPGROUP;
constexpr int WARPS = THREADS / WARP;

template <int ROWS, int KEYS> struct decode_shared {
    alignas(VEC16) int exponents[KEYS]; /* the value_scale of each key of this turn */
    float value_factors[KEYS];
    ls_split_record records[ROWS];
    const uint16_t *masks[ROWS];
    float *results[ROWS];
    ls_result_scale result_scales[ROWS];
    float factors[ROWS], mask_factors[ROWS];
    uint8_t rises[ROWS]; /* by how many limbs the numerators move down before this turn's P.V */
    /* The visible tiles. Each is twice its place among the block's tiles, plus 1 if it is uneven (see block_mask). */
    uint16_t listed[LS_MOST_DECODE_TURNS];
    int turns;
};

/* A block takes the tiles split, split + splits, and so on, so that visible keys spread evenly over the splits. */
template <int ROWS, int KEYS> struct decode_block {
    const ls_attention_args &args;
    const ls_decode_layout &layout;
    decode_shared<ROWS, KEYS> &shared;
    char *memory;
    int rows, split;

    METHOD int tile_at(int place) const {
        return split + place * args.splits;
    }

    METHOD char *keys_in(int stage) const {
        return memory + stage * layout.stage_bytes;
    }

    METHOD uint32_t limbs() const {
        return shared_address(memory) + layout.limbs_at;
    }

    METHOD float *units() const {
        return reinterpret_cast<float *>(memory + layout.units_at);
    }
};

#endif
