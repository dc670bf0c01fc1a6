/* The GEMV's compile-time guard. It emits no code. For every table, weight type, length of row and share of an SM, it
 * asserts that the shared memory covers what the kernel loads and fits the card. */
#include "kernels/cuda/config/gemv_tiles.h"

namespace {

struct verdict {
    bool stages = true, totals = true, fits = true;
};

constexpr void judge_layout(verdict &all, ls_gemv_demand demand, int table, int offset) {
    const ls_gemv_memory memory = ls_gemv_memory_for(demand, table);
    const int bytes = memory.consumers * demand.k_block_bytes;
    all.stages &= gemv_loads::copy_size(offset, bytes) <= memory.pitch &&
                  offset + bytes + (offset ? LS_OVERREAD : 0) <= memory.pitch &&
                  memory.stages * 16 * memory.pitch <= memory.codebook_at &&
                  memory.codebook_at + demand.codebook_bytes <= memory.lone_at && memory.lone_at % LS_VEC16 == 0 &&
                  memory.lone_at + demand.is_lone * LS_GEMV_LONE_BYTES <= memory.totals_at;
    /* Between passes over K, a tile keeps its total, and its K slice's sum if a pass ends within one. */
    const bool is_one_pass = demand.k_blocks <= memory.consumers;
    const int sums = is_one_pass ? 0 : memory.consumers < LS_SLICE_BLOCKS ? 2 : 1;
    all.totals &= (is_one_pass || LS_SLICE_BLOCKS % memory.consumers == 0) && memory.run_tiles >= 1 &&
                  sums * 16 * ((demand.tokens + 7) & -8) * 4 <= memory.tile_bytes &&
                  memory.totals_at + memory.run_tiles * memory.tile_bytes <= memory.bytes;
    all.fits &= memory.stages >= 2 &&
                memory.shares * (memory.bytes + ls_gemv_static_shared(demand.tokens) + LS_SHARED_PER_BLOCK) <=
                    ls_table_shared(table) + LS_SHARED_PER_BLOCK;
}

struct weights {
    int k_block_bytes, offset, slack, codebook_bytes;
};

#define WEIGHTS_OF(name, ...)                                                                                          \
    {ls_k_block_bytes(LS_##name), ls_max_row_offset(LS_##name), ls_gemv_slack(LS_##name),                              \
     ls_codebook_bytes(ls_codebook_of(LS_##name))},
constexpr weights TYPES[] = {LS_MATMUL_TYPES(WEIGHTS_OF)};

constexpr verdict judge(int table, int tokens) {
    verdict all;
    for (const weights &type : TYPES) {
        for (int k_blocks = 1; k_blocks <= LS_SLICE_BLOCKS + 1; k_blocks++) {
            for (int shares = 1; shares <= LS_GEMV_MOST_BLOCKS; shares++) {
                for (int is_lone = tokens == 1; is_lone <= (tokens <= 8); is_lone++) {
                    judge_layout(
                        all,
                        {tokens, k_blocks, type.k_block_bytes, type.slack, type.codebook_bytes, is_lone == 1, shares},
                        table, type.offset);
                }
            }
        }
    }
    return all;
}

template <int TABLE, int TOKENS> constexpr verdict VERDICT = judge(TABLE, TOKENS);

#define HOLD(table, tokens, what, fault) static_assert(what, "tile table " #table ", row 16x" #tokens ": " fault);
#define GUARD_ROW(table, tokens)                                                                                       \
    HOLD(table, tokens, !gemv_loads::is_wanted(tokens - 1, tokens - 1),                                                \
         "the activation padding is short of the loads")                                                               \
    HOLD(table, tokens, (VERDICT<LS_TABLE_##table, tokens>.stages), "the shared memory is short of the loads")         \
    HOLD(table, tokens, (VERDICT<LS_TABLE_##table, tokens>.totals), "the shared memory is short of the totals")        \
    HOLD(table, tokens, (VERDICT<LS_TABLE_##table, tokens>.fits), "the architecture has less shared memory")
#define GUARD_TABLE(table, kib) GUARD_ROW(table, 1) GUARD_ROW(table, 8) GUARD_ROW(table, 16)
LS_TILE_TABLES(GUARD_TABLE)

} // namespace
