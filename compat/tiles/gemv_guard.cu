/* The GEMV's compile-time guard. It emits no code. For every table, weight type and kind of row, it
 * asserts that the shared memory covers what the kernel loads and fits the card. */
#include "kernels/cuda/config/gemv_tiles.h"

#include <initializer_list>

namespace {

struct verdict {
    bool stages = true, totals = true, fits = true;
};

constexpr void judge_layout(verdict &all, ls_gemv_demand demand, int table, int offset) {
    const ls_gemv_block block = ls_gemv_block_for(demand, table);
    const int bytes = block.consumers * demand.k_block_bytes;
    all.stages &= gemv_loads::copy_size(offset, bytes) <= block.pitch &&
                  offset + bytes + (offset ? LS_OVERREAD : 0) <= block.pitch && 16 * block.pitch <= block.values_at &&
                  block.stages * block.stage_bytes <= block.codebook_at &&
                  block.codebook_at + demand.codebook_bytes <= block.own_at &&
                  (block.own_at | block.own_bytes | block.stage_bytes) % LS_VEC16 == 0 &&
                  block.own_bytes >= (demand.tokens == 1 ? LS_GEMV_LONE_BYTES : 0) &&
                  block.own_at + block.consumers * block.own_bytes <= block.totals_at;
    const bool is_one_pass = demand.k_blocks <= block.consumers;
    all.totals &= block.consumers * LS_GEMV_VALUE_BYTES <= block.pair_bytes &&
                  block.values_at + (demand.tokens + 1) / 2 * block.pair_bytes <= block.stage_bytes &&
                  (is_one_pass || demand.tokens * 16 * 2 * 4 <= block.tile_bytes) && block.run_tiles >= 1 &&
                  block.totals_at + block.run_tiles * block.tile_bytes <= block.bytes;
    all.fits &= block.stages >= 2 && block.shares >= 1 &&
                block.shares * block.warps <= ls_gemv_resident_warps(demand.type_group, demand.instance, table) &&
                block.shares * (block.bytes + LS_GEMV_STATIC_SHARED + LS_SHARED_PER_BLOCK) <=
                    ls_table_shared(table) + LS_SHARED_PER_BLOCK;
}

struct weights {
    int type_group, k_block_bytes, offset, slack, codebook_bytes;
};

#define WEIGHTS_OF(name, ...)                                                                                          \
    {ls_type_group_of(LS_##name), ls_k_block_bytes(LS_##name), ls_max_row_offset(LS_##name), ls_gemv_slack(LS_##name), \
     ls_codebook_bytes(ls_codebook_of(LS_##name))},
constexpr weights TYPES[] = {LS_MATMUL_TYPES(WEIGHTS_OF)};

constexpr verdict judge(int table, int tokens) {
    verdict all;
    for (const weights &type : TYPES) {
        const int instance = tokens == 1 && type.type_group != LS_TYPE_GROUP_TERNARY ? 8 : tokens;
        for (const int k_blocks : {1, 3, 8, 9, 16, 17, 20, 32}) {
            judge_layout(all,
                         {type.type_group, instance, tokens, k_blocks, type.k_block_bytes, type.slack,
                          type.codebook_bytes, ls_gemv_widest(instance), false},
                         table, type.offset);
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
