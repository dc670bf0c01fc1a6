/* No code, only proofs: for every row of every tile table and every weight type, what ls_needs_of grants covers what
 * the kernel loads. It needs no CUDA header, so any C++17 compiler can check it. */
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

/* The last place whose activations a tile loads for a cohort of one token. The conversion fills each such place,
 * and reads its route to do so. */
constexpr int last_token(ls_tile tile) {
    int last = tile.kernel == LS_WIDE ? wide_loads::panel_bytes(tile.tokens) / LS_PANEL_ROW - 1 : 0;
    for (int group = 0; tile.kernel != LS_WIDE && group < tile.tokens / GROUP_TOKENS; group++) {
        for (int lane = 0; lane < LANES; lane++) {
            const int token = token_of_lane(group, lane);
            last = larger(last, tile.kernel != LS_NARROW || narrow_loads::is_wanted(token, 1) ? token : 0);
        }
    }
    return last;
}

/* The end of what is written to a row's place in a stage, or read there by a decoder. */
constexpr int row_end(int kernel, int type) {
    const int early = ls_most_early(type);
    const int bytes = (kernel == LS_NARROW ? LS_PIECES : 1) * ls_chunk_bytes(type);
    if (ls_stages_are_panels(kernel, type)) {
        return wide_loads::panel_bytes(1);
    }
    int end = early + bytes + (early ? LS_READ_ON : 0);
    if (kernel == LS_NARROW) {
        end = larger(end, narrow_loads::copy_size(early, bytes));
    }
    for (int turn = 0; kernel == LS_WIDE && turn < wide_loads::turns_end(type); turn += ROW_LANES) {
        for (int first = -1; first < ROW_LANES; first++) {
            end = larger(end, wide_loads::is_wanted(type, first, turn) ? wide_loads::place(first, turn) + LS_UNIT : 0);
        }
    }
    for (int at = 0; kernel == LS_PORTABLE && at < portable_loads::end(early, bytes); at += LS_UNIT) {
        end = larger(end, at + LS_UNIT);
    }
    return end;
}

struct verdict {
    bool activations = true, expert_ids = true, stages = true, fits = true;
};

constexpr verdict judge(ls_tile tile, int shared) {
    const int last = last_token(tile);
    verdict all;
    for (int i = 0; i < TYPE_COUNT * (tile.kernel == LS_NARROW ? LS_PIECES : 1); i++) {
        const int type = TYPES[i % TYPE_COUNT];
        const int pitch = ls_row_pitch(tile.kernel, type);
        const ls_tile_needs needs = ls_needs_of(tile, shared, pitch, ls_book_of(type), LS_PIECES - i / TYPE_COUNT);
        const ls_tile_memory memory = needs.memory;
        const bool wide = tile.kernel == LS_WIDE;
        const int stages_end = memory.panels * wide_loads::panel_bytes(tile.tokens) +
                               (memory.stages - 1) * memory.stage_bytes + tile.rows * pitch;
        all.activations &= last <= needs.activation_padding;
        all.expert_ids &= last <= needs.expert_id_padding;
        all.stages &=
            row_end(tile.kernel, type) <= pitch && stages_end <= memory.book_at && (!wide || memory.panels >= 2) &&
            (wide ? LS_PANEL_ALIGNMENT : 0) + memory.book_at + ls_book_bytes(ls_book_of(type)) <= memory.bytes;
        all.fits &= memory.bytes + (tile.kernel == LS_NARROW ? LS_NARROW_STATIC_SHARED : LS_STATIC_SHARED) <= shared;
    }
    return all;
}

template <int KERNEL, int ROWS, int TOKENS, int STAGES, int SHARED>
constexpr verdict VERDICT = judge({KERNEL, ROWS, TOKENS, STAGES}, SHARED);

#define HOLD(table, kernel, rows, tokens, stages, what, fault)                                                         \
    static_assert(VERDICT<kernel, rows, tokens, stages, table##_shared>.what,                                          \
                  "tile table " #table ", row " #rows "x" #tokens ": " fault);
#define GUARD_ROW(...)                                                                                                 \
    HOLD(__VA_ARGS__, activations, "the activation padding is short of the loads")                                     \
    HOLD(__VA_ARGS__, expert_ids, "the expert-id padding is short of the loads")                                       \
    HOLD(__VA_ARGS__, stages, "the shared memory is short of the loads")                                               \
    HOLD(__VA_ARGS__, fits, "the architecture has less shared memory")
#define GUARD_TABLE(table, kib)                                                                                        \
    constexpr int table##_shared = (kib) << 10;                                                                        \
    LS_TILES_##table(GUARD_ROW, table)
LS_TILE_TABLES(GUARD_TABLE)

} // namespace
