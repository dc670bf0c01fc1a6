/* Plans the GEMV: its blocks, its pipeline, and whether it converts the activations itself. */
#include "compat/tiles/tiles.h"

#include <stdlib.h>

enum { USUAL_BLOCKS = 2, MOST_FLYING_KIB = 256 };

#define ROW(table, ...) [LS_TABLE_##table] = {__VA_ARGS__},
static const struct row { int converted, flying, ahead, pace; } rows[] = {LS_GEMV_TABLES(ROW)};

/* A tuned figure comes from a user's file, and may be anything. */
static int tuned_or(int tuned, int most, int usual) {
    return tuned >= 1 && tuned <= most ? tuned : usual;
}

static bool is_written(const struct ls_matmul_args *args, const void *data, int64_t size) {
    bool written = false;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        const uintptr_t dst = (uintptr_t)args->parts[part].dst;
        written |= dst < (uintptr_t)data + (uintptr_t)size &&
                   (uintptr_t)data < dst + (size_t)args->tokens * (size_t)args->parts[part].rows * sizeof(float);
    }
    return written;
}

/* Every block then reads the activations and the ids while others store, so no result may lie over them. */
static bool can_convert(const struct ls_matmul_args *args) {
    const struct ls_normed_rows *in = &args->activations;
    const struct ls_experts *experts = &args->experts;
    const int64_t row_bytes = args->k * (int64_t)sizeof(float);
    const bool is_found = args->dispatch == LS_DENSE
                              ? args->tokens == 1
                              : args->dispatch == LS_UNSORTED && experts->ids && experts->ne[2] == 1 &&
                                    (in->x.ne[1] == 1 || in->x.ne[1] == experts->ne[0]);
    const bool is_aligned =
        ((uintptr_t)in->x.data | (uintptr_t)in->gain | (uintptr_t)in->x.nb[1] | (uintptr_t)in->x.nb[2]) % LS_VEC16 == 0;
    const bool is_measured =
        !in->normalise || ls_matmul_k_blocks(args->k) <= LS_GEMV_NORM_TURNS * args->gemv.memory.consumers;
    const int64_t x_bytes = (in->x.ne[1] - 1) * in->x.nb[1] + (in->x.ne[2] - 1) * in->x.nb[2] + row_bytes;
    const int64_t id_bytes =
        (experts->ne[0] - 1) * experts->id_nb[0] + (experts->ne[1] - 1) * experts->id_nb[1] + (int64_t)sizeof(int32_t);
    return !ls_has_prologue(args) && is_found && is_aligned && is_measured && args->gemv.folds &&
           !is_written(args, in->x.data, x_bytes) && !(in->gain && is_written(args, in->gain, row_bytes)) &&
           !(experts->ids && is_written(args, experts->ids, id_bytes));
}

static bool is_lone(const struct ls_matmul_args *args) {
    return args->tile.tokens == 8 && (args->tokens == 1 || args->dispatch == LS_UNSORTED);
}

static bool multiplies_bytes(const struct ls_matmul_args *args) {
    bool can = is_lone(args) && ls_has_byte_product(args->parts[0].type);
    for (int part = 1; part < args->part_count; part++) {
        can &= args->parts[part].type == args->parts[0].type;
    }
    return can;
}

static struct ls_gemv_demand demand_of(const struct ls_target *target, const struct ls_matmul_args *args) {
    struct ls_gemv_demand demand = {.tokens = multiplies_bytes(args) ? 1 : args->tile.tokens,
                                    .k_blocks = ls_matmul_k_blocks(args->k),
                                    .codebook_bytes = ls_codebook_bytes(args->codebook),
                                    .is_lone = is_lone(args)};
    for (int part = 0; part < args->part_count; part++) {
        demand.k_block_bytes = (int)ls_max(demand.k_block_bytes, ls_k_block_bytes(args->parts[part].type));
        demand.slack = (int)ls_max(demand.slack, ls_gemv_slack(args->parts[part].type));
    }
    const int registers = ls_gemv_registers(demand.tokens, ls_table_loader(target->table) == LS_TMA);
    const int fitting = ls_gemv_fitting_blocks(registers, (int)ls_min(demand.k_blocks, LS_SLICE_BLOCKS));
    /* Short rows have few consumers in a block, so an SM takes all the blocks that it can. */
    const int wanted =
        demand.k_blocks <= LS_SLICE_BLOCKS / 2 ? fitting : tuned_or(target->gemv.blocks, fitting, USUAL_BLOCKS);
    demand.shares = (int)ls_min(wanted, fitting);
    return demand;
}

static int lsx(const char *name, int usual) {
    const char *value = getenv(name); // NOLINT(concurrency-mt-unsafe)
    return value ? (int)strtol(value, NULL, 10) : usual;
}

static struct ls_gemv_block lay_out_block(struct ls_gemv_demand demand, int table, int most, int shares) {
    const int passes = (int)ls_ceil_div(demand.k_blocks, most);
    struct ls_gemv_block block = {.consumers = (int)ls_ceil_div(demand.k_blocks, passes), .shares = shares};
    block.adders = (demand.tokens + 3) / 4;
    block.producers = block.consumers > 8 && demand.tokens <= 8 ? lsx("LSX_PRODUCERS", 2) : 1;
    block.warps = block.consumers + block.producers + block.adders;
    block.shares = (int)ls_min(shares, (demand.tokens > 8 ? 16 : lsx("LSX_WARPS", 20)) / block.warps);
    const int sm = ls_table_shared(table) + LS_SHARED_PER_BLOCK;
    block.pitch = ((block.consumers * demand.k_block_bytes + demand.slack + LS_VEC16 - 1) / LS_VEC16 | 1) * LS_VEC16;
    block.pair_bytes = (int)ls_round_up((int64_t)block.consumers * LS_GEMV_VALUE_BYTES, 128) + 32;
    block.values_at = 16 * block.pitch;
    block.stage_bytes = block.values_at + (demand.tokens + 1) / 2 * block.pair_bytes;
    block.tile_bytes = passes > 1 ? demand.tokens * 128 : 0;
    const int lone_bytes = demand.is_lone ? block.consumers * 576 : 0;
    const int slack = 0;
    const int room = (sm - lsx("LSX_SPARE", 3) * 1024) / block.shares / 128 * 128 - LS_SHARED_PER_BLOCK - 512 -
                     demand.codebook_bytes - lone_bytes - slack;
    block.stages = (int)ls_min((room - LS_GEMV_SHORT_RUN * block.tile_bytes) / block.stage_bytes, lsx("LSX_STAGES", 6));
    block.codebook_at = block.stages * block.stage_bytes + slack;
    block.run_tiles = passes > 1 ? (int)ls_min((room + slack - block.codebook_at) / block.tile_bytes, 32) : 1 << 24;
    block.lone_at = block.codebook_at + demand.codebook_bytes;
    block.totals_at = block.lone_at + lone_bytes;
    block.bytes = (int)ls_max(block.totals_at + block.run_tiles * block.tile_bytes, sm / (block.shares + 1));
    return block;
}

static void deal_blocks(struct ls_matmul_args *args, int blocks) {
    const int outputs = ls_matmul_outputs(args);
    int most = (int)ls_max(ls_ceil_div(ls_matmul_all_row_tiles(args), blocks), 1);
    for (;; most++) {
        int used = 0;
        for (int part = 0; part < outputs; part++) {
            args->gemv.part_blocks[part] = (int)ls_ceil_div(ls_matmul_row_tiles(args, part), most);
            used += args->gemv.part_blocks[part];
        }
        if (used <= ls_max(blocks, outputs)) {
            break;
        }
    }
}

static void plan_anew(const struct ls_target *target, struct ls_matmul_args *args, struct ls_gemv_demand demand) {
    const struct row *row = &rows[target->table];
    struct ls_gemv_plan *plan = &args->gemv;
    demand.tokens = args->dispatch == LS_DENSE ? args->tokens : demand.is_lone ? 1 : args->tile.tokens;
    int most = demand.tokens > 8 ? lsx("LSX_WIDE16", 8) : lsx("LSX_WIDE", 16);
    int shares = 4;
    struct ls_gemv_block block = lay_out_block(demand, target->table, most, shares);
    while (block.stages < lsx("LSX_LEAST", 2) && most > 1) {
        most = block.shares > 1 ? most : block.consumers > 8 ? 8 : block.consumers - 1;
        shares = (int)ls_max(block.shares - 1, 1);
        block = lay_out_block(demand, target->table, most, shares);
    }
    plan->block = block;
    plan->is_lone = demand.is_lone;
    const int resident = (int)ls_min(block.shares, lsx("LSX_PER", 4)) * target->sm_count;
    const int experts = args->expert_tiles;
    const int64_t steps = ls_matmul_all_row_tiles(args) * ls_ceil_div(demand.k_blocks, block.consumers);
    const bool is_one_wave = args->dispatch != LS_SORTED && experts * 4LL <= resident;
    deal_blocks(args, is_one_wave ? resident / (int)ls_max(experts, 1)
                                  : (int)ls_min(ls_ceil_div(3LL * resident, experts), ls_max(steps / 4, 1)));
    const int stage_bytes = 16 * block.consumers * demand.k_block_bytes;
    const int sharing = resident / target->sm_count;
    plan->stages_in_flight =
        (int)ls_min(ls_ceil_div(lsx("LSX_FLY", 100) << 10, (int64_t)sharing * stage_bytes), block.stages);
    plan->experiment = lsx("LSX_ONE", 0);
    plan->lead = lsx("LSX_LEAD", 1);
    const int pace = row->pace && is_one_wave ? lsx("LSX_PACE", row->pace) : 0;
    plan->tail_runs = pace ? (lsx("LSX_TAIL", 48) << 10) / (sharing * LS_GEMV_AHEAD_RUN) : 0;
    plan->ahead_runs = pace ? (lsx("LSX_IDLE", 200) << 10) / (sharing * LS_GEMV_AHEAD_RUN) : 0;
    plan->run_cycles = pace ? sharing * LS_GEMV_AHEAD_RUN / pace : 0;
    plan->converts = demand.is_lone && can_convert(args) && demand.k_blocks <= lsx("LSX_CONV", row->converted);
}

void ls_tile_gemv(const struct ls_target *target, struct ls_matmul_args *args) {
    const struct row *row = &rows[target->table];
    const struct ls_gemv_tuning *tuned = &target->gemv;
    const struct ls_gemv_demand demand = demand_of(target, args);
    struct ls_gemv_plan *plan = &args->gemv;
    plan->tokens = demand.tokens;
    plan->memory = ls_gemv_memory_for(demand, target->table);
    const int resident = plan->memory.shares;
    const int64_t tiles = (int64_t)ls_matmul_all_row_tiles(args) * args->expert_tiles;
    plan->blocks = (int)ls_min(tiles, (int64_t)resident * target->sm_count);
    const int loaders = ls_table_loader(target->table) + 1;
    plan->loader = tuned_or(tuned->loader, loaders, loaders) - 1;
    const int flying = tuned_or(tuned->flying_kib, MOST_FLYING_KIB, row->flying) << 10;
    const int stage_bytes = args->tile.rows * plan->memory.consumers * demand.k_block_bytes;
    plan->stages_in_flight = args->dispatch == LS_DENSE
                                 ? (int)ls_ceil_div(flying, ls_max((int64_t)resident * stage_bytes, 1))
                                 : plan->memory.stages;
    plan->ahead_runs = (row->ahead << 10) / (resident * LS_GEMV_AHEAD_RUN);
    plan->run_cycles = row->pace ? resident * LS_GEMV_AHEAD_RUN / row->pace : 0;
    plan->folds = !ls_has_float_weights(args);
    plan->converts =
        demand.is_lone && can_convert(args) && demand.k_blocks <= tuned_or(tuned->converted, INT32_MAX, row->converted);
    if (lsx("LSX_GEMV", 0)) {
        plan_anew(target, args, demand);
    }
}
