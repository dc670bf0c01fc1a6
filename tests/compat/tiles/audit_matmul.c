/* What a matmul launch would touch, worked out apart from the planner and held against its plan. */
#include "tests/compat/tiles/audit.h"

#define ROW(table, kernel, rows, tokens, stages) {kernel, rows, tokens, stages},
#define TABLE(table, kib) {#table, (kib) << 10, {LS_TILES_##table(ROW, table)}, {LS_SPARE_TILES_##table(ROW, table)}},
const struct matmul_table matmul_tables[] = {LS_TILE_TABLES(TABLE)};

static int64_t plan(const struct ls_target *target, struct matmul_shape shape, struct ls_matmul_args *args) {
    static const char ids;
    const int top_k = shape.used ? shape.used : shape.experts ? shape.experts : 1;
    args->experts = (struct ls_experts){.ids = shape.used ? &ids : NULL,
                                        .ne = {shape.used ? top_k : shape.tokens, shape.used ? shape.tokens : top_k, 1},
                                        .stacks = {shape.experts ? shape.experts : 1, 1}};
    args->part_count = shape.parts;
    args->gate = shape.gated ? LS_SILU : LS_IDENTITY;
    args->k = shape.k;
    args->tokens = shape.tokens * top_k;
    for (int part = 0; part < shape.parts; part++) {
        args->parts[part] = (struct ls_matmul_part){.row_bytes = (int64_t)shape.k / ls_block_elements(shape.type) *
                                                                 ls_block_bytes(shape.type),
                                                    .rows = shape.rows,
                                                    .type = (int)shape.type};
    }
    return ls_tile_matmul(target, args);
}

/* The padding faults are a rule that pads for the table's smallest tile, whichever is launched. */
static void spoil(enum audit_check plant, struct ls_matmul_args *args, int64_t *scratch) {
    const int excess = args->dispatch == LS_SORTED && args->tile.kernel != LS_GEMV ? args->tile.tokens - 8 : 0;
    switch (plant) {
    case AUDIT_TOKENS: args->expert_tiles -= args->dispatch == LS_DENSE; break;
    case AUDIT_ACTIVATION_PADDING: args->padded_tokens -= excess; break;
    case AUDIT_EXPERT_ID_PADDING: args->sorted_ids -= excess; break;
    case AUDIT_EXPERT_TILES: args->expert_tiles -= args->dispatch == LS_SORTED; break;
    case AUDIT_STAGES:
        args->memory.stage_bytes -= LS_VEC16 * args->tile.rows;
        args->gemv.block.pitch -= 2 * LS_VEC16;
        break;
    case AUDIT_K_SLICES: args->split_k += args->split_k > 1; break;
    case AUDIT_MATMUL_SCRATCH: *scratch -= 1; break;
    case AUDIT_RESERVED: *scratch += args->split_k > 1 ? LS_SPLIT_SCRATCH : 0; break;
    default: break;
    }
}

struct reach {
    int64_t slots, expert_tiles;
};

/* The end of the slots that are loaded for a last expert tile. Only the GEMV stops at its last token. The sm_90
 * GEMM's tile of 64 stops halfway if the tokens do. */
static int64_t end_of_loads(struct ls_tile tile, int64_t first, int64_t count) {
    const bool is_half = tile.kernel == LS_GEMM_SM90 && tile.tokens == 64 && count <= 32;
    return first + (tile.kernel == LS_GEMV ? count : is_half ? 32 : tile.tokens);
}

/* The first expert takes what is left once as many others as can have `share` columns each. */
static struct reach sorted_reach(const struct ls_matmul_args *args, int64_t share) {
    const int64_t width = args->tile.tokens;
    const int64_t others = ls_min(ls_expert_count(&args->experts) - 1, (args->tokens - 1) / share);
    const int64_t rest = args->tokens - others * share;
    const int64_t last = others ? share : rest;
    const int64_t start =
        others ? ls_round_up(rest, LS_EXPERT_ALIGNMENT) + (others - 1) * ls_round_up(share, LS_EXPERT_ALIGNMENT) : 0;
    return (struct reach){end_of_loads(args->tile, start + (last - 1) / width * width, (last - 1) % width + 1),
                          ls_ceil_div(rest, width) + others * ls_ceil_div(share, width)};
}

static struct reach worst_reach(const struct ls_matmul_args *args) {
    const int64_t width = args->dispatch == LS_UNSORTED ? 1 : args->tile.tokens;
    const int64_t last = (args->tokens - 1) / width;
    struct reach worst = {end_of_loads(args->tile, last * width, args->tokens - last * width), last + 1};
    const int64_t shares[] = {1, width + 1};
    for (int i = 0; i < 2 && args->dispatch == LS_SORTED; i++) {
        const struct reach reach = sorted_reach(args, shares[i]);
        worst = (struct reach){ls_max(worst.slots, reach.slots), ls_max(worst.expert_tiles, reach.expert_tiles)};
    }
    return worst;
}

static bool is_gemv_staged(const struct ls_matmul_args *args, int shared) {
    const int type = args->parts[0].type;
    const struct ls_gemv_block block = args->gemv.block;
    const int64_t row = ls_round_up(ls_max_row_offset(type) + block.consumers * ls_k_block_bytes(type), LS_VEC16);
    const int64_t tokens = args->dispatch == LS_UNSORTED ? 1 : ls_min(args->tokens, args->tile.tokens);
    const int64_t operands = ls_round_up(tokens, 2) * LS_OPERAND_BYTES;
    const int64_t header = ls_slot_pitch(args) * (LS_GROUP_SUM_BYTES + 4LL);
    const bool holds_copy = args->dispatch == LS_DENSE && block.copied_operands == operands &&
                            operands + header + (tokens == 1 ? LS_GEMV_LONE_BYTES : 0) <= block.own_bytes;
    return block.stages >= 2 && block.stages <= args->tile.most_stages && row <= block.pitch &&
           args->tile.rows * block.pitch <= block.values_at && tokens <= block.instance &&
           ls_min(tokens, 8) <= (int64_t)block.adders * LS_GEMV_ADDER_TOKENS &&
           block.values_at + ls_ceil_div(tokens, 2) * block.pair_bytes <= block.stage_bytes &&
           block.stages * block.stage_bytes <= block.codebook_at &&
           block.codebook_at + ls_codebook_bytes(ls_codebook_of(type)) <= block.own_at &&
           (!block.copied_operands || holds_copy) &&
           block.own_at + block.consumers * block.own_bytes <= block.totals_at &&
           block.totals_at + block.run_tiles * block.tile_bytes <= block.bytes &&
           block.bytes + LS_GEMV_STATIC_SHARED <= shared;
}

static bool is_staged(const struct ls_matmul_args *args, int shared) {
    if (args->tile.kernel == LS_GEMV) {
        return is_gemv_staged(args, shared);
    }
    const int type = args->parts[0].type;
    const struct ls_tile_memory memory = args->memory;
    const int bytes = ls_k_block_bytes(type);
    const int64_t row = ls_round_up(ls_max_row_offset(type) + bytes, LS_VEC16);
    const int headers = args->tile.kernel == LS_GEMM_SM90 ? ls_header_stages(args->tile.tokens) : LS_MMA_HEADERS;
    const int rows = args->tile.kernel == LS_GEMM_SM90 ? LS_SM90_STAGE_ROWS : args->tile.rows;
    return memory.stages * rows >= args->tile.rows && memory.stages <= args->tile.most_stages &&
           row * rows <= memory.stage_bytes &&
           memory.stages * memory.stage_bytes + memory.smem_tiles * args->tile.tokens * LS_SMEM_TILE_ROW <=
               memory.headers_at &&
           memory.headers_at + headers * memory.header_bytes <= memory.codebook_at &&
           memory.codebook_at + ls_codebook_bytes(ls_codebook_of(type)) <= memory.bytes &&
           memory.bytes + LS_STATIC_SHARED <= shared;
}

static bool lies_apart(const struct ls_matmul_args *args, int64_t scratch) {
    const int64_t slots = args->padded_tokens;
    const int64_t tiles = (int64_t)args->expert_tiles * ls_matmul_all_row_tiles(args);
    const int64_t sums = args->split_k > 1 ? tiles * args->tile.tokens * args->tile.rows : 0;
    const int64_t expert_tiles = args->dispatch == LS_DENSE ? 0 : args->expert_tiles;
    const int64_t sorted_ids_end = args->sorted_ids_at + args->sorted_ids * (int64_t)sizeof(int32_t);
    const int terms = args->split_blocks % LS_SLICE_BLOCKS ? ls_matmul_k_blocks(args->k) : ls_matmul_k_slices(args->k);
    const int64_t limbs = ls_round_up(slots, 4) * ls_matmul_k_blocks(args->k) * LS_OPERAND_BYTES;
    const int64_t headers = ls_round_up(slots, 4) * ls_matmul_k_blocks(args->k) * (LS_GROUP_SUM_BYTES + 4);
    const bool has_floats = !ls_is_quantized(args->parts[0].type);
    return limbs + headers <= args->low_limbs_at && args->low_limbs_at + limbs <= args->factors_at &&
           (!has_floats ||
            (args->low_limbs_at + limbs <= args->unrounded_at && args->unrounded_at + 2 * limbs <= args->factors_at)) &&
           args->factors_at + slots * (int64_t)sizeof(float) <= args->expert_tiles_at &&
           args->expert_tiles_at + expert_tiles * (int64_t)sizeof(struct ls_expert_tile) <= args->sorted_ids_at &&
           sorted_ids_end <= (sums ? args->split_k_at : scratch) &&
           (!sums || args->split_k_at + sums * terms * (int64_t)sizeof(float) <= scratch);
}

static unsigned faults_of(const struct ls_matmul_args *args, int shared, int64_t scratch, int64_t reserved) {
    const struct reach reach = worst_reach(args);
    const bool gemv = args->tile.kernel == LS_GEMV;
    const bool dense = args->dispatch == LS_DENSE;
    const bool covered = !dense || (args->expert_tiles == reach.expert_tiles && (!gemv || args->expert_tiles == 1));
    const bool cuts_slices = args->split_blocks % LS_SLICE_BLOCKS != 0;
    const bool may_cut = args->split_k > 1 && args->tile.tokens <= LS_MOST_SLICE_SPLIT_TOKENS;
    const bool dealt = args->split_k == ls_ceil_div(ls_matmul_k_blocks(args->k), args->split_blocks) &&
                       (args->split_k == 1 || (dense && !gemv)) && (!cuts_slices || may_cut) &&
                       args->split_blocks % 2 == 0;
    const bool routed = args->dispatch != LS_SORTED || args->sorted_ids >= ls_max(reach.slots, args->padded_tokens);
    /* An smem tile is swizzled by slot, so it cannot hold an expert tile that starts at just any slot. */
    const bool launches =
        (args->dispatch != LS_UNSORTED || gemv) &&
        (args->tile.kernel != LS_GEMM_INT8 || args->parts[0].type == LS_Q4_K ||
         (args->parts[0].type == LS_Q6_K && args->tile.tokens > 32)) &&
        (args->parts[0].row_bytes % LS_VEC16 == 0 || ls_tile_blocks(args->tile.kernel, args->tile.tokens) == 1);
    return (unsigned)!covered << AUDIT_TOKENS |
           (unsigned)(reach.slots > args->padded_tokens) << AUDIT_ACTIVATION_PADDING |
           (unsigned)!routed << AUDIT_EXPERT_ID_PADDING |
           (unsigned)(!dense && reach.expert_tiles > args->expert_tiles) << AUDIT_EXPERT_TILES |
           (unsigned)!is_staged(args, shared) << AUDIT_STAGES | (unsigned)!dealt << AUDIT_K_SLICES |
           (unsigned)!launches << AUDIT_LAUNCHES | (unsigned)!lies_apart(args, scratch) << AUDIT_MATMUL_SCRATCH |
           (unsigned)(scratch > reserved) << AUDIT_RESERVED;
}

/* A context reserves for its widest batch with each node planned alone, and never less than the splits' share.
 * No narrower batch, fused or not, may then need more. */
static int64_t least_reserved(const struct ls_target *target, struct matmul_shape shape) {
    int64_t least = INT64_MAX;
    shape.parts = 1;
    shape.gated = false;
    for (int wider = 0; wider < 2; wider++, shape.tokens++) {
        struct ls_matmul_args args;
        least = ls_min(least, plan(target, shape, &args));
    }
    return ls_max(least, LS_SPLIT_SCRATCH);
}

/* The mma.sync GEMM may take fewer weight rows than its table has. */
static bool is_row(struct ls_tile row, struct ls_tile tile) {
    const bool is_halved = tile.kernel >= LS_GEMM_MMA && tile.rows >= LS_WARP_TILE_ROWS && row.rows % tile.rows == 0;
    return tile.kernel == row.kernel && (tile.rows == row.rows || is_halved) && tile.tokens == row.tokens &&
           tile.most_stages == row.most_stages;
}

/* Gives the row of zeros if there is none. */
static int find_row(const struct ls_tile *rows, struct ls_tile tile) {
    int row = 0;
    while (rows[row].tokens && !is_row(rows[row], tile)) {
        row++;
    }
    return row;
}

void audit_matmul(struct audit *audit, struct usage *usage, struct ls_target target, struct matmul_shape shape) {
    const struct matmul_table *table = &matmul_tables[target.table];
    struct ls_matmul_args args;
    int64_t scratch = plan(&target, shape, &args);
    if (!shape.rows) { /* such a product is planned, and never launched */
        return;
    }
    const int64_t reserved = scratch <= LS_SPLIT_SCRATCH ? LS_SPLIT_SCRATCH : least_reserved(&target, shape);
    spoil(audit->plant, &args, &scratch);
    const int row = find_row(table->rows, args.tile);
    const bool is_listed = table->rows[row].tokens || table->spares[find_row(table->spares, args.tile)].tokens;
    const unsigned faults = is_listed ? faults_of(&args, table->shared, scratch, reserved) : 1U << AUDIT_LAUNCHES;
    for (int check = 0; faults >> check; check++) {
        if (faults >> check & 1) {
            audit_fail(audit, check,
                       "%s/m%d/k%d/n%d/parts%d%s/%d of %d experts, table %s on %d SMs: tile %dx%d, %d "
                       "slots, "
                       "split-K %d, %lld bytes of scratch",
                       type_names[shape.type], shape.rows, shape.k, shape.tokens, shape.parts,
                       shape.gated ? "/gated" : "", shape.used, shape.experts, table->name, target.sm_count,
                       args.tile.rows, args.tile.tokens, args.padded_tokens, args.split_k, (long long)scratch);
        }
    }
    usage->matmul_plans++;
    if (table->rows[row].tokens) {
        usage->matmul_rows[target.table][row][args.split_k > 1]++;
    }
}
