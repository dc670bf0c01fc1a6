/* What the warps of a block of online-softmax attention share, and the constants of its tile. */
#ifndef LS_CUDA_ATTENTION_ONLINE_BLOCK_CUH
#define LS_CUDA_ATTENTION_ONLINE_BLOCK_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/config/online_tiles.h"

/* The reference of a row that has seen no key. It is finite, so that a masked score minus it is not NaN. */
constexpr float NO_REFERENCE = -0x1p100F;

/* What turns the numerators of a row of the result into its values. A row with no visible key gives zeros. */
DEVICE float online_result_scale(const ls_attention_args &args, int row, float reference, float denominator) {
    const int head = args.sinks ? row % static_cast<int>(args.q.ne[2]) : 0;
    const float total = denominator + fast_exp2(ls_sink_score(&args, head) - reference);
    return total == 0.0F ? 0.0F : __fdividef(1.0F, total);
}

template <int K_SIZE_, int V_SIZE_, int KEYS_, int WARP_ROWS_, int WARPS_, bool WGMMA_> struct online_tile {
    static constexpr int K_SIZE = K_SIZE_, V_SIZE = V_SIZE_, KEYS = KEYS_, WARP_ROWS = WARP_ROWS_, WARPS = WARPS_;
    static constexpr bool WGMMA = WGMMA_;
    static constexpr bool CAN_STAGGER = ls_online_can_stagger(V_SIZE, WARPS);
    static constexpr int SHARES = ls_online_shares(V_SIZE);
    static constexpr int ROWS = WARPS / SHARES * WARP_ROWS;
    static constexpr int STASHED = ls_online_stashed(K_SIZE, WARP_ROWS);
    static constexpr int SMEM_TILE_BYTES = KEYS * SMEM_TILE_ROW;
    static constexpr int KEY_BYTES = KEYS * K_SIZE * 2;
    static constexpr int STAGE_BYTES = KEY_BYTES + KEYS * V_SIZE * 2;
    static constexpr bool FITS_TURING = 2 * STAGE_BYTES + ROWS * STASHED * 2 < LS_LEAST_SHARED;
};

/* A block takes the tiles of keys split, split + splits, and so on. A tile's place is its number among those. */
template <typename Tile> struct online_block {
    const ls_attention_args &args;
    const ls_online_layout &layout;
    char *memory;
    ls_query_tile at;
    int split;
    int rows = min(ls_attention_rows(&args) - at.first_row, Tile::ROWS);
    int warp = warp_index();

    METHOD int tile_at(int place) const {
        return split + place * args.splits;
    }

    METHOD bool has_tile(int place) const {
        return tile_at(place) * Tile::KEYS < static_cast<int>(args.k.ne[1]);
    }

    /* A row past the last repeats that one, and is not stored. */
    METHOD ls_query query(int row) const {
        return ls_query_at(&args, at, min(row, rows - 1));
    }

    METHOD ls_online_row &row(int number) const {
        return reinterpret_cast<ls_online_row *>(memory + layout.rows_at)[number];
    }

    METHOD const char *mask_of(int number, int key) const {
        return args.mask.data + (row(number).mask_at + static_cast<uint32_t>(key) * 2);
    }

    /* It reads no tensor, so it may run before pdl_wait. A barrier must follow. */
    METHOD void describe_rows() const {
        const int number = static_cast<int>(threadIdx.x);
        if (number < Tile::ROWS) {
            const ls_query own = query(number);
            row(number) = {static_cast<uint32_t>(reinterpret_cast<const char *>(own.mask) - args.mask.data),
                           fmaxf(ls_mask_factor(&args, own.head), 0x1p-126F), /* so that minus infinity stays that */
                           number < rows ? static_cast<int>((own.dst - args.dst) / Tile::V_SIZE) : -1};
        }
    }

    /* In a turn whose tile is uneven, a bit for each key whose values were not finite. */
    METHOD uint32_t *spoiled(int turn) const {
        return reinterpret_cast<uint32_t *>(memory + layout.spoiled_at) + (turn & 1) * ((Tile::KEYS + 31) / 32);
    }

    METHOD int &turns() const {
        return *reinterpret_cast<int *>(memory + layout.turns_at);
    }

    /* The visible tiles. Each is twice its place, plus 1 if it is uneven (see block_mask). */
    METHOD uint16_t *listed() const {
        return reinterpret_cast<uint16_t *>(memory + layout.listed_at);
    }
};

#endif
