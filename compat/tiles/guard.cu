/* The compile-time padding guard. It emits no code. For every GEMM row of every tile table and every weight type, it asserts
 * that what ls_needs_of grants covers what the kernel loads. It needs no CUDA header, so any C++17 compiler can check
 * it. */
#include "compat/tiles/padding.h"
#include "kernels/cuda/config/tile_loads.h"

namespace {

struct weight_type {
    int type, offset, k_block_bytes;
    ls_tile_weights weights;
};

#define TYPE_OF(name, ...)                                                                                             \
    {LS_##name,                                                                                                        \
     ls_max_row_offset(LS_##name),                                                                                     \
     ls_k_block_bytes(LS_##name),                                                                                      \
     {ls_row_pitch(LS_##name), 0, ls_codebook_of(LS_##name), ls_has_minimums(LS_##name),                               \
      ls_is_wide_float(LS_##name)}},
constexpr weight_type TYPES[] = {LS_MATMUL_TYPES(TYPE_OF)};
constexpr int LANES = 32;

constexpr int larger(int a, int b) {
    return a > b ? a : b;
}

/* The last slot whose activations a tile loads when its expert tile has one token. The conversion kernel fills every
 * slot up to that one, and reads its sorted id to do so. */
constexpr int last_token(ls_tile tile, bool is_wide) {
    const int bytes = gemm_loads::smem_tile_bytes(tile.tokens);
    const int turn = tile.kernel == LS_GEMM_SM90 ? bytes
                                                 : gemm_mma_loads::turn_bytes(ls_mma_warps(tile, is_wide) * LANES,
                                                                              ls_warp_tokens(tile.tokens, is_wide));
    return (bytes + turn - 1) / turn * turn / LS_SMEM_TILE_ROW - 1;
}

/* The end of the bytes of one row of a stage that a loader writes or a dequantizer reads. */
constexpr int row_end(int kernel, const weight_type &of) {
    int end = of.offset + of.k_block_bytes + (of.offset ? LS_OVERREAD : 0);
    const int turns_end = kernel == LS_GEMM_SM90 && !of.weights.is_wide ? gemm_sm90_loads::turns_end(of.type) : 0;
    for (int turn = 0; turn < turns_end; turn += ROW_LANES) {
        for (int first = -1; first < ROW_LANES; first++) {
            end = larger(end, gemm_sm90_loads::is_wanted(of.type, first, turn)
                                  ? gemm_sm90_loads::vec16_at(first, turn) + LS_VEC16
                                  : 0);
        }
    }
    for (int at = 0; kernel != LS_GEMM_SM90 && at < gemm_mma_loads::end(of.offset, of.k_block_bytes); at += LS_VEC16) {
        end = larger(end, at + LS_VEC16);
    }
    return end;
}

constexpr bool holds_the_loads(ls_tile tile, const weight_type &of, ls_tile_memory memory) {
    const bool is_sm90 = tile.kernel == LS_GEMM_SM90;
    const int stages_end = memory.smem_tiles * gemm_loads::smem_tile_bytes(tile.tokens) +
                           (memory.stages - 1) * memory.stage_bytes +
                           (is_sm90 ? LS_SM90_STAGE_ROWS : tile.rows) * of.weights.pitch;
    const int headers = is_sm90 ? ls_header_stages(tile.tokens) : LS_MMA_HEADERS;
    const int copied = (gemm_mma_loads::end(of.offset, of.k_block_bytes) + LS_VEC16 - 1) / LS_VEC16 * LS_VEC16;
    return row_end(tile.kernel, of) <= of.weights.pitch &&
           (is_sm90 || copied <= of.k_block_bytes + gemm_mma_loads::overrun(of.offset)) &&
           stages_end <= memory.headers_at &&
           gemm_loads::header_bytes(tile.tokens, of.weights.has_minimums) <= memory.header_bytes &&
           memory.headers_at + headers * memory.header_bytes <= memory.total_at &&
           (memory.total_at == memory.codebook_at ||
            memory.codebook_at - memory.total_at == tile.rows * tile.tokens * 4) &&
           (is_sm90 ? memory.smem_tiles >= LS_FEWEST_SMEM_TILES
                    : memory.smem_tiles == 2 * ls_step_quarters(ls_warp_tokens(tile.tokens, of.weights.is_wide))) &&
           is_sm90 * LS_SMEM_TILE_ALIGNMENT + memory.codebook_at + ls_codebook_bytes(of.weights.codebook) <=
               memory.bytes;
}

/* In the mma.sync GEMM, a warp loads eight rows at a time for each of its warp tiles, all from one half of the stage.
 * A thread loads one vec16 of each array of a header. The tile's tokens go to one or two warps. */
constexpr bool suits_the_warps(ls_tile tile, ls_tile_weights weights) {
    const int warp_tokens = ls_warp_tokens(tile.tokens, weights.is_wide);
    const int warps = ls_mma_warps(tile, weights.is_wide);
    return tile.kernel == LS_GEMM_SM90 ||
           (warps <= ls_most_mma_warps(warp_tokens, weights.is_wide) && warps >= 2 &&
            tile.rows % (8 * ls_warp_tiles(warp_tokens, weights.is_wide) * warps) == 0 &&
            (tile.tokens == warp_tokens || tile.tokens == 2 * warp_tokens) && tile.most_stages <= 2 &&
            warps * LANES >= (weights.has_minimums ? tile.tokens : tile.tokens / 4));
}

struct verdict {
    bool activations = true, expert_ids = true, stages = true, fits = true, warps = true;
};

/* gemv_guard.cu has the GEMV's rows. Two blocks of the sm_90 GEMM are not given wide floats. */
constexpr verdict judge(ls_tile row, int table) {
    verdict all;
    for (const weight_type &of : TYPES) {
        const bool is_served =
            row.kernel != LS_GEMV && (ls_tile_blocks(row.kernel, row.tokens) == 1 || !of.weights.is_wide);
        for (int slices = 1; is_served && slices <= (row.kernel == LS_GEMM_SM90 ? 2 : 1); slices++) {
            ls_tile_weights weights = of.weights;
            weights.k = slices * LS_SLICE_BLOCKS * LS_K_BLOCK;
            const ls_tile tile = ls_fitted_tile(row, table, weights);
            const ls_tile_needs needs = ls_needs_of(tile, table, weights);
            all.activations &= last_token(tile, weights.is_wide) <= needs.activation_padding;
            all.expert_ids &= last_token(tile, weights.is_wide) <= needs.expert_id_padding;
            all.stages &= holds_the_loads(tile, of, needs.memory);
            all.fits &= needs.memory.bytes + LS_STATIC_SHARED <= ls_table_shared(table);
            all.warps &= suits_the_warps(tile, weights);
        }
    }
    return all;
}

template <int KERNEL, int ROWS, int TOKENS, int STAGES, int TABLE>
constexpr verdict VERDICT = judge({KERNEL, ROWS, TOKENS, STAGES}, TABLE);

#define HOLD(table, kernel, rows, tokens, stages, what, fault)                                                         \
    static_assert(VERDICT<kernel, rows, tokens, stages, LS_TABLE_##table>.what,                                        \
                  "tile table " #table ", row " #rows "x" #tokens ": " fault);
#define GUARD_ROW(...)                                                                                                 \
    HOLD(__VA_ARGS__, activations, "the activation padding is short of the loads")                                     \
    HOLD(__VA_ARGS__, expert_ids, "the expert-id padding is short of the loads")                                       \
    HOLD(__VA_ARGS__, stages, "the shared memory is short of the loads")                                               \
    HOLD(__VA_ARGS__, fits, "the architecture has less shared memory")                                                 \
    HOLD(__VA_ARGS__, warps, "the warps cannot share its loads")
#define GUARD_TABLE(table, kib) LS_TILES_##table(GUARD_ROW, table) LS_SPARE_TILES_##table(GUARD_ROW, table)
LS_TILE_TABLES(GUARD_TABLE)

} // namespace
