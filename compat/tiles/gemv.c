/* Plans the GEMV: its blocks, its pipeline, and whether it converts the activations itself. */
#include "compat/tiles/tiles.h"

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
    return is_found && is_aligned && is_measured && args->gemv.folds && !is_written(args, in->x.data, x_bytes) &&
           !(in->gain && is_written(args, in->gain, row_bytes)) &&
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
}
