/* The compile-time padding guard. It emits no code. For every row of every tile table and every weight type, it asserts
 * that what ls_needs_of grants covers what the kernel loads. It needs no CUDA header, so any C++17 compiler can check
 * it. */
#include "compat/tiles/padding.h"
#include "kernels/cuda/config/tile_loads.h"

namespace {

#define TYPE_OF(name, ...) LS_##name,
constexpr int TYPES[] = {LS_MATMUL_TYPES(TYPE_OF)};
constexpr int TYPE_COUNT = sizeof TYPES / sizeof TYPES[0];
constexpr int LANES = 32;

constexpr int larger(int a, int b) {
    return a > b ? a : b;
}

/* The last slot whose activations a tile loads when its expert tile has one token. The conversion kernel fills every
 * slot up to that one, and reads its sorted id to do so. */
constexpr int last_token(ls_tile tile) {
    int last = tile.kernel == LS_GEMM_SM90 ? gemm_sm90_loads::smem_tile_bytes(tile.tokens) / LS_SMEM_TILE_ROW - 1 : 0;
    for (int group = 0; tile.kernel != LS_GEMM_SM90 && group < tile.tokens / GROUP_TOKENS; group++) {
        for (int lane = 0; lane < LANES; lane++) {
            const int token = token_of_lane(group, lane);
            last = larger(last, tile.kernel != LS_GEMV || gemv_loads::is_wanted(token, 1) ? token : 0);
        }
    }
    return last;
}

/* The end of the bytes of one row of a stage that a producer writes or a dequantizer reads. */
constexpr int row_end(int kernel, int type) {
    const int offset = ls_max_row_offset(type);
    const int bytes = (kernel == LS_GEMV ? LS_GEMV_BLOCKS : 1) * ls_k_block_bytes(type);
    int end = offset + bytes + (offset ? LS_OVERREAD : 0);
    if (kernel == LS_GEMV) {
        end = larger(end, gemv_loads::copy_size(offset, bytes));
    }
    for (int turn = 0; kernel == LS_GEMM_SM90 && !ls_is_wide_float(type) && turn < gemm_sm90_loads::turns_end(type);
         turn += ROW_LANES) {
        for (int first = -1; first < ROW_LANES; first++) {
            end = larger(end, gemm_sm90_loads::is_wanted(type, first, turn)
                                  ? gemm_sm90_loads::vec16_at(first, turn) + LS_VEC16
                                  : 0);
        }
    }
    for (int at = 0; kernel == LS_GEMM_SM80 && at < gemm_sm80_loads::end(offset, bytes); at += LS_VEC16) {
        end = larger(end, at + LS_VEC16);
    }
    return end;
}

struct verdict {
    bool activations = true, expert_ids = true, stages = true, fits = true;
};

constexpr verdict judge(ls_tile row, int table) {
    const int shared = ls_table_shared(table);
    const int last = last_token(row);
    verdict all;
    for (int i = 0; i < TYPE_COUNT * (row.kernel == LS_GEMV ? LS_SLICE_BLOCKS + 1 : 2); i++) {
        const int type = TYPES[i % TYPE_COUNT];
        if (ls_tile_blocks(row.kernel, row.tokens) > 1 && ls_is_wide_float(type)) {
            continue;
        }
        const int pitch = ls_row_pitch(row.kernel, type);
        const ls_tile tile = {row.kernel, ls_fitting_rows(row, shared, pitch), row.tokens, row.most_stages};
        const ls_tile_needs needs = ls_needs_of(tile, table,
                                                {pitch, (LS_SLICE_BLOCKS + 1 - i / TYPE_COUNT) * LS_K_BLOCK,
                                                 ls_codebook_of(type), ls_has_minimums(type), ls_is_wide_float(type)});
        const ls_tile_memory memory = needs.memory;
        const bool is_wgmma = tile.kernel == LS_GEMM_SM90;
        const int stages_end = memory.smem_tiles * gemm_sm90_loads::smem_tile_bytes(tile.tokens) +
                               (memory.stages - 1) * memory.stage_bytes + tile.rows * pitch;
        all.activations &= last <= needs.activation_padding;
        all.expert_ids &= last <= needs.expert_id_padding;
        all.stages &=
            row_end(tile.kernel, type) <= pitch && stages_end <= memory.headers_at &&
            (!is_wgmma || gemm_sm90_loads::header_bytes(tile.tokens, ls_has_minimums(type)) <= memory.header_bytes) &&
            memory.headers_at + ls_header_stages(tile.tokens) * memory.header_bytes <= memory.total_at &&
            (memory.total_at == memory.codebook_at ||
             memory.codebook_at - memory.total_at == tile.rows * tile.tokens * 4) &&
            (!is_wgmma || memory.smem_tiles >= LS_FEWEST_SMEM_TILES) &&
            (is_wgmma ? LS_SMEM_TILE_ALIGNMENT : 0) + memory.codebook_at + ls_codebook_bytes(ls_codebook_of(type)) <=
                memory.bytes;
        all.fits &= memory.bytes + (tile.kernel == LS_GEMV ? +LS_GEMV_STATIC_SHARED : +LS_STATIC_SHARED) <= shared;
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
    HOLD(__VA_ARGS__, fits, "the architecture has less shared memory")
#define GUARD_TABLE(table, kib) LS_TILES_##table(GUARD_ROW, table)
LS_TILE_TABLES(GUARD_TABLE)

} // namespace
