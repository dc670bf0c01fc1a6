/* What the warps of a block of online-softmax attention share, and the constants of its tile. */
#ifndef LS_CUDA_ATTENTION_ONLINE_BLOCK_CUH
#define LS_CUDA_ATTENTION_ONLINE_BLOCK_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/config/online_tiles.h"

/* The reference of a row that has seen no key. It is finite, so that a masked score minus it is not NaN. */
constexpr float NO_REFERENCE = -0x1p100F;

/* What turns a row's numerators into results. A row with no visible key gives zeros. */
DEVICE float online_result_scale(const ls_attention_args &args, int head, float reference, float denominator) {
    const float total = denominator + fast_exp2(ls_sink_score(&args, head) - reference);
    return total == 0.0F ? 0.0F : __fdividef(1.0F, total);
}

template <int K_SIZE_, int V_SIZE_, int KEYS_, int WARP_ROWS_, bool WGMMA_> struct online_tile {
    static constexpr int K_SIZE = K_SIZE_, V_SIZE = V_SIZE_, KEYS = KEYS_, WARP_ROWS = WARP_ROWS_;
    static constexpr bool WGMMA = WGMMA_;
    static constexpr int SHARES = ls_online_shares(V_SIZE);
    static constexpr int STASHED = ls_online_stashed(K_SIZE, WARP_ROWS);
    static constexpr int SMEM_TILE_BYTES = KEYS * SMEM_TILE_ROW;
    static constexpr int KEY_BYTES = KEYS * K_SIZE * 2;
    static constexpr int STAGE_BYTES = KEY_BYTES + KEYS * V_SIZE * 2;
};

/* A block takes the tiles of keys split, split + splits, and so on. */
struct online_block {
    const ls_attention_args &args;
    const ls_online_layout &layout;
    char *memory;
    ls_query_tile at;
    int split;
    int rows = min(ls_attention_rows(&args) - at.first_row, layout.rows);
    int warp = warp_index();

    /* As in decode attention, whose mask_scanner makes the list. */
    struct {
        const uint16_t **masks;
        float *mask_factors;
        int &turns;
        uint16_t *listed;
    } shared = {reinterpret_cast<const uint16_t **>(memory + layout.masks_at),
                reinterpret_cast<float *>(memory + layout.factors_at),
                *reinterpret_cast<int *>(memory + layout.turns_at),
                reinterpret_cast<uint16_t *>(memory + layout.listed_at)};

    METHOD int warps() const {
        return args.online.warps;
    }

    METHOD int tile_at(int place) const {
        return split + place * args.splits;
    }

    /* A row past the last repeats that one, and is not stored. */
    METHOD ls_query query(int row) const {
        return ls_query_at(&args, at, min(row, rows - 1));
    }
};

#endif
