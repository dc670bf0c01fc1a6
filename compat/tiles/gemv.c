/* Plans the GEMV: its blocks, its pipeline, and whether it converts the activations itself. */
#include "compat/tiles/tiles.h"

#include <stdlib.h>

enum { FEWEST_STAGES_BESIDE_STAGING = 3, MOST_FLYING_KIB = 256 };

#define ROW(table, ...) [LS_TABLE_##table] = {__VA_ARGS__},
static const struct row { int shares, flying, ahead, burst, pace; } rows[] = {LS_GEMV_TABLES(ROW)};

static int lsx(const char *name, int usual) {
    const char *text = getenv(name);
    return text ? atoi(text) : usual;
}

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
    const bool is_lone = args->dispatch == LS_DENSE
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
    return is_lone && is_aligned && is_measured && args->gemv.folds && args->tile.tokens == 8 &&
           !is_written(args, in->x.data, x_bytes) && !(in->gain && is_written(args, in->gain, row_bytes)) &&
           !(experts->ids && is_written(args, experts->ids, id_bytes));
}

static struct ls_gemv_demand demand_of(const struct ls_matmul_args *args) {
    struct ls_gemv_demand demand = {.tokens = args->tile.tokens,
                                    .k_blocks = ls_matmul_k_blocks(args->k),
                                    .codebook_bytes = ls_codebook_bytes(args->codebook)};
    for (int part = 0; part < args->part_count; part++) {
        demand.k_block_bytes = (int)ls_max(demand.k_block_bytes, ls_k_block_bytes(args->parts[part].type));
        demand.slack = (int)ls_max(demand.slack, ls_gemv_slack(args->parts[part].type));
    }
    return demand;
}

/* A block for 16 tokens has its SM to itself, so nothing would hide its wait for the activations of each pass. */
static void stage_activations(const struct ls_target *target, struct ls_gemv_demand demand, struct ls_gemv_plan *plan) {
    if (demand.tokens <= 8 || demand.k_blocks <= LS_SLICE_BLOCKS || !lsx("LSX_STAGING", 1)) {
        return;
    }
    demand.codebook_bytes += LS_GEMV_STAGING;
    const struct ls_gemv_memory memory = ls_gemv_layout(demand, target->table, LS_SLICE_BLOCKS, 1);
    if (memory.stages >= FEWEST_STAGES_BESIDE_STAGING) {
        plan->memory = memory;
        plan->staging_at = memory.totals_at - LS_GEMV_STAGING;
    }
}

void ls_tile_gemv(const struct ls_target *target, struct ls_matmul_args *args) {
    const struct row *row = &rows[target->table];
    const struct ls_gemv_tuning *tuned = &target->gemv;
    struct ls_gemv_plan *plan = &args->gemv;
    struct ls_gemv_demand demand = demand_of(args);
    /* Short rows have few consumers in a block, so an SM takes all the blocks that it can. */
    const int fitting = ls_gemv_fitting_blocks(demand.tokens, (int)ls_min(demand.k_blocks, LS_SLICE_BLOCKS));
    const int wanted = demand.k_blocks <= LS_SLICE_BLOCKS / 2 ? lsx("LSX_SHORT", fitting)
                                                              : tuned_or(tuned->blocks, 2, lsx("LSX_BLOCKS", 2));
    int blocks = (int)ls_min(wanted, fitting);
    const bool pair = lsx("LSX_PAIR", 0) && args->tokens == 1 && demand.k_blocks >= 8 && ls_matmul_all_row_tiles(args) < 20 * target->sm_count;
    blocks = pair ? 1 : blocks;
    demand.shares = (int)ls_max(blocks, ls_min(lsx("LSX_SHARES", row->shares), fitting));
    plan->memory = ls_gemv_memory_for(demand, target->table);
    stage_activations(target, demand, plan);
    if (pair && !args->activations.normalise) {
        plan->memory.bytes = (98 << 10) + 512;
    } else if (pair && plan->memory.bytes > 97 << 10) {
        plan->memory.run_tiles -= 2;
        plan->memory.bytes -= 1024;
    }
    const int resident = (int)ls_min(blocks, plan->memory.shares);
    const int64_t tiles = (int64_t)ls_matmul_all_row_tiles(args) * args->expert_tiles;
    plan->blocks = (int)ls_min(tiles, (int64_t)resident * target->sm_count);
    const int own_loader = ls_table_loader(target->table);
    plan->loader = lsx("LSX_LOADER", tuned_or(tuned->loader, own_loader + 1, own_loader + 1) - 1);
    const int flying = tuned_or(tuned->flying_kib, MOST_FLYING_KIB, lsx("LSX_FLYING", row->flying)) << 10;
    const int stage_bytes = args->tile.rows * plan->memory.consumers * demand.k_block_bytes;
    plan->stages_in_flight =
        args->dispatch == LS_DENSE ? (int)ls_ceil_div(flying, (int64_t)resident * stage_bytes) : plan->memory.stages;
    plan->ahead_runs = (lsx("LSX_AHEAD", row->ahead) << 10) / (resident * LS_GEMV_AHEAD_RUN);
    plan->burst_runs = (lsx("LSX_BURST", row->burst) << 10) / (resident * LS_GEMV_AHEAD_RUN);
    plan->run_cycles = resident * LS_GEMV_AHEAD_RUN / lsx("LSX_PACE", row->pace);
    plan->late = lsx("LSX_LATE", 0);
    plan->warms = lsx("LSX_WARMS", -1);
    plan->folds = true;
    for (int part = 0; part < args->part_count; part++) {
        plan->folds &= ls_rule_of(args->parts[part].type) != LS_FLOAT_RULE;
    }
    plan->converts =
        can_convert(args) && demand.k_blocks <= tuned_or(tuned->converted, INT32_MAX, lsx("LSX_LONGEST", INT32_MAX));
    plan->in_bytes = (args->tokens == 1 || args->dispatch == LS_UNSORTED) && args->tile.tokens == 8 && ls_has_byte_product(args->parts[0].type) && lsx("LSX_BYTES", 1);
    for (int part = 1; part < args->part_count; part++) {
        plan->in_bytes &= args->parts[part].type == args->parts[0].type;
    }
}
