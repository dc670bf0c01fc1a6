/* The barriers and records that the warpgroups of Hopper's decode attention share. */
#ifndef LS_CUDA_ATTENTION_SM90_DECODE_SHARED_CUH
#define LS_CUDA_ATTENTION_SM90_DECODE_SHARED_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"
#include "kernels/cuda/attention/shared.cuh"
#include "kernels/cuda/common/pipeline.cuh"

constexpr int CONSUMERS = 2 * WARPGROUP; /* these threads come first */
constexpr int PRODUCERS = 2 * WARPGROUP;
constexpr int NO_TILE = -1;

enum named_barrier {
    AMONG_CONSUMERS = 1,
    AMONG_EVEN_SCORERS,
    AMONG_ODD_SCORERS,
    AMONG_KEY_PRODUCERS,
    AMONG_VALUE_PRODUCERS
};

/* The value_scale of each key of a tile. */
template <int KEYS> struct turn_notes {
    alignas(8) int exponents[KEYS];
    alignas(8) float value_factors[KEYS];
    /* Twice the tile's number, plus 1 if it is uneven (see block_mask). After the last tile it is NO_TILE. */
    int tile;
};

template <int ROWS, int KEYS> struct sm90_shared {
    /* Keys are released before values, but `tiles` has the full barriers of both. */
    pipeline_barriers<LS_MOST_VALUE_STAGES> tiles, keys;
    pipeline_barriers<LS_LIMB_STAGES> limbs;
    pipeline_barriers<2> tops;    /* a warpgroup has raised the tops for its tile */
    pipeline_barriers<1> scanned; /* the producers have scanned a stretch of the mask */
    turn_notes<KEYS> notes[LS_MOST_VALUE_STAGES];
    int limb_tops[LS_LIMB_STAGES][ROWS]; /* the value tops of each stage's weights */
    uint2 scans[2][PRODUCERS / WARP];
    ls_split_record records[ROWS];
    const uint16_t *masks[ROWS];
    float *results[ROWS];
    float factors[ROWS], mask_factors[ROWS];
};

#endif
