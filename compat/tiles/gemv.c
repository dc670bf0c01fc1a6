/* Plans the GEMV: its blocks, its pipeline, and whether it converts the activations itself. */
#include "compat/tiles/tiles.h"

enum { WAVES = 3, FEWEST_STEPS = 4, COPYING_STAGES = 3, MOST_FLYING_KIB = 256 };

#define ROW(table, ...) [LS_TABLE_##table] = {__VA_ARGS__},
static const struct row { int converted, flying, filling, ahead, pace; } rows[] = {LS_GEMV_TABLES(ROW)};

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
    const bool has_expert = experts->ids || experts->stacks[0] == experts->ne[1]; /* or a matrix for each plane */
    const bool is_found = args->dispatch == LS_DENSE
                              ? args->tokens == 1
                              : args->dispatch == LS_UNSORTED && has_expert && experts->ne[2] == 1 &&
                                    (in->x.ne[1] == 1 || in->x.ne[1] == experts->ne[0]);
    const bool is_aligned =
        ((uintptr_t)in->x.data | (uintptr_t)in->gain | (uintptr_t)in->x.nb[1] | (uintptr_t)in->x.nb[2]) % LS_VEC16 == 0;
    const bool is_measured = !in->normalise || ls_matmul_k_blocks(args->k) <= LS_GEMV_NORM_BLOCKS;
    const int64_t x_bytes = (in->x.ne[1] - 1) * in->x.nb[1] + (in->x.ne[2] - 1) * in->x.nb[2] + row_bytes;
    const int64_t id_bytes =
        (experts->ne[0] - 1) * experts->id_nb[0] + (experts->ne[1] - 1) * experts->id_nb[1] + (int64_t)sizeof(int32_t);
    return !ls_has_prologue(args) && is_found && is_aligned && is_measured && args->gemv.folds &&
           !is_written(args, in->x.data, x_bytes) && !(in->gain && is_written(args, in->gain, row_bytes)) &&
           !(experts->ids && is_written(args, experts->ids, id_bytes));
}

static int instance_for(const struct ls_matmul_args *args) {
    bool is_ternary = args->gemv.is_lone && ls_type_group_of(args->parts[0].type) == LS_TYPE_GROUP_TERNARY;
    for (int part = 0; part < args->part_count; part++) {
        is_ternary &= ls_has_byte_product(args->parts[part].type);
    }
    return is_ternary ? 1 : args->tile.tokens > 8 && (args->dispatch != LS_DENSE || args->tokens > 8) ? 16 : 8;
}

/* A copy of the next activations pays only if it is small, and takes the place of few stages. cp.async holds up its warp,
 * and so does not pay for as many tokens. */
static struct ls_gemv_block block_for(const struct ls_target *target, const struct ls_matmul_args *args) {
    const struct ls_gemv_plan *plan = &args->gemv;
    const int tokens = args->dispatch == LS_DENSE ? args->tokens : args->tile.tokens;
    const int instance = instance_for(args);
    const int blocks = instance > 8 ? 1 : tuned_or(target->gemv.blocks, 2, 1);
    struct ls_gemv_demand demand = {.type_group = ls_type_group_of(args->parts[0].type),
                                    .instance = instance,
                                    .tokens = plan->is_lone ? 1 : tokens,
                                    .k_blocks = ls_matmul_k_blocks(args->k),
                                    .codebook_bytes = ls_codebook_bytes(args->codebook),
                                    .widest = ls_gemv_widest(instance) / blocks};
    for (int part = 0; part < args->part_count; part++) {
        demand.k_block_bytes = (int)ls_max(demand.k_block_bytes, ls_k_block_bytes(args->parts[part].type));
        demand.slack = (int)ls_max(demand.slack, ls_gemv_slack(args->parts[part].type));
    }
    const struct ls_gemv_block plain = ls_gemv_block_for(demand, target->table);
    const int most_copied = plan->loader == LS_TMA ? 8 : plan->loader == LS_CP_ASYNC ? 4 : 0;
    if (args->dispatch != LS_DENSE || plan->converts || tokens > most_copied || demand.k_blocks <= plain.consumers) {
        return plain;
    }
    demand.copies = true;
    const struct ls_gemv_block copying = ls_gemv_block_for(demand, target->table);
    const bool is_as_wide = copying.consumers == plain.consumers && copying.shares == plain.shares;
    return is_as_wide && copying.stages >= ls_min(plain.stages, COPYING_STAGES) ? copying : plain;
}

/* In proportion to the time that a tile takes. */
static int64_t cost_of_tile(const struct ls_matmul_args *args, int part) {
    const int type = args->parts[part].type;
    return args->gemv.is_lone && ls_has_byte_product(type) ? ls_k_block_bytes(type) / 2 : ls_k_block_bytes(type);
}

/* Gives each part the blocks that keep the cost of each within `most`, and returns their sum. */
static int64_t deal_within(struct ls_matmul_args *args, int64_t most) {
    int64_t used = 0;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        const int64_t tiles = ls_max(most / cost_of_tile(args, part), 1);
        args->gemv.part_blocks[part] = (int)ls_ceil_div(ls_matmul_row_tiles(args, part), tiles);
        used += args->gemv.part_blocks[part];
    }
    return used;
}

/* Finds the fewest blocks that end as soon as `blocks` would, since an SM without one is free for the next kernel. But
 * blocks that share an SM even each other out only if there are as many on each. */
static void deal_tiles(struct ls_matmul_args *args, int64_t blocks) {
    if (ls_matmul_outputs(args) == 1) {
        const int64_t tiles = ls_matmul_row_tiles(args, 0);
        const int64_t each = ls_max(ls_ceil_div(tiles, blocks), 1);
        args->gemv.part_blocks[0] =
            (int)(args->gemv.block.shares > 1 ? ls_min(tiles, blocks) : ls_ceil_div(tiles, each));
        return;
    }
    int64_t too_little = 0;
    int64_t enough = 1;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        enough = ls_max(enough, ls_matmul_row_tiles(args, part) * cost_of_tile(args, part));
    }
    while (too_little + 1 < enough) {
        const int64_t middle = (too_little + enough) / 2;
        if (deal_within(args, middle) <= blocks) {
            enough = middle;
        } else {
            too_little = middle;
        }
    }
    deal_within(args, enough);
}

/* With more than 8 tokens, and with ternary weights for one, filling at a pace measured slower. */
static void set_paces(const struct row *row, struct ls_gemv_plan *plan) {
    const struct ls_gemv_block *block = &plan->block;
    if (row->filling && block->instance == 8) {
        plan->row_cycles = block->shares * LS_GEMV_PACED_ROWS * block->pitch / row->filling;
    }
    if (row->pace) {
        plan->run_cycles = block->shares * LS_GEMV_AHEAD_RUN / row->pace;
        plan->ahead_runs = (row->ahead << 10) / (block->shares * LS_GEMV_AHEAD_RUN);
    }
}

void ls_tile_gemv(const struct ls_target *target, struct ls_matmul_args *args) {
    const struct row *row = &rows[target->table];
    const struct ls_gemv_tuning *tuned = &target->gemv;
    struct ls_gemv_plan *plan = &args->gemv;
    const int k_blocks = ls_matmul_k_blocks(args->k);
    const int loaders = ls_table_loader(target->table) + 1;
    plan->loader = tuned_or(tuned->loader, loaders, loaders) - 1;
    plan->is_lone = args->tile.tokens == 8 && (args->tokens == 1 || args->dispatch == LS_UNSORTED);
    plan->folds = !ls_has_float_weights(args);
    /* The instance for one token has more consumers to share the conversion. */
    const int converted = (int)ls_max(row->converted, instance_for(args) == 1 ? LS_GEMV_NORM_BLOCKS : 0);
    plan->converts = plan->is_lone && can_convert(args) && k_blocks <= tuned_or(tuned->converted, INT32_MAX, converted);
    plan->block = block_for(target, args);
    const struct ls_gemv_block *block = &plan->block;
    const int flying = tuned_or(tuned->flying_kib, MOST_FLYING_KIB, row->flying) << 10;
    plan->stages_in_flight = (int)ls_min(ls_ceil_div(flying, (int64_t)block->shares * block->values_at), block->stages);

    /* Where expert tiles are many, or some may be empty, the GPU evens out several waves of blocks. */
    const int64_t resident = (int64_t)block->shares * target->sm_count;
    const int64_t expert_tiles = ls_max(args->expert_tiles, 1);
    const int64_t steps = ls_matmul_all_row_tiles(args) * ls_ceil_div(k_blocks, block->consumers);
    const bool is_one_wave =
        args->dispatch == LS_DENSE || (args->dispatch == LS_UNSORTED && expert_tiles * 4 <= resident);
    const int64_t blocks = is_one_wave ? resident / expert_tiles
                                       : ls_min(ls_ceil_div(WAVES * resident, expert_tiles), steps / FEWEST_STEPS);
    deal_tiles(args, ls_max(blocks, 1));
    if (is_one_wave) {
        set_paces(row, plan);
    }
}
