/* Chooses a matmul's kernel, tile and split-K, and lays out its scratch. */
#include "compat/tiles/tiles.h"
#include "kernels/cpu/matmul/scratch.h"

enum { SCRATCH_ALIGNMENT = 256, MOST_ROWS = 6, MOST_SPLIT_SLICES = 3, FEWEST_SPLIT_BLOCKS = 2 };

#define ROW(table, kernel, rows, tokens, stages) {kernel, rows, tokens, stages},
#define TABLE(table, kib) {(kib) << 10, {LS_TILES_##table(ROW, table)}},
static const struct table {
    int shared;
    struct ls_tile rows[MOST_ROWS + 1]; /* then one of zeros */
} tables[] = {LS_TILE_TABLES(TABLE)};

const struct ls_tile *ls_matmul_candidates(int table) {
    return tables[table].rows;
}

bool ls_is_candidate_for(int table, struct ls_tile tile, int type, int width) {
    const int tokens = 8 << width;
    const bool is_near =
        tile.kernel == LS_GEMV ? tile.tokens == tokens : tile.tokens >= tokens / 2 && tile.tokens <= 2 * tokens;
    return table < LS_TABLE_COUNT && type < LS_TYPE_UNKNOWN && is_near;
}

/* Unsorted, each column reads its expert's weights for itself. Sorting takes one more kernel, which pays once experts
 * repeat. */
static int dispatch_for(const struct ls_target *target, const struct ls_matmul_args *args) {
    const int64_t experts = ls_expert_count(&args->experts);
    if (experts <= 1 && !args->experts.ids) {
        return LS_DENSE;
    }
    if (experts > LS_MOST_EXPERTS) {
        return LS_UNSORTED;
    }
    if ((int64_t)args->tokens * args->parts[0].rows > LS_MOST_UNSORTED_RESULTS) {
        return LS_SORTED;
    }
    const bool repeats =
        args->experts.ids ? args->experts.ne[1] > 1 && args->tokens > experts / 2 : args->tokens > experts;
    return target->dispatch != LS_DENSE ? target->dispatch : repeats ? LS_SORTED : LS_UNSORTED;
}

/* Takes the first row of the table that holds all the tokens, or in a sorted product the share that most experts
 * get. */
static struct ls_tile tile_for(const struct ls_target *target, const struct ls_matmul_args *args) {
    const struct ls_tile *row = tables[target->table].rows;
    const int64_t mean = args->dispatch == LS_SORTED ? args->tokens / ls_expert_count(&args->experts) : 1;
    const int64_t tokens = args->dispatch == LS_DENSE ? args->tokens : mean + (args->experts.ids ? mean / 2 : 0);
    bool is_tiled = false;
    bool needs_whole_sm = false;
    for (int part = 0; part < args->part_count; part++) {
        is_tiled |= args->dispatch == LS_DENSE && args->parts[part].type == LS_PTQ1_0 && tokens > target->ptq1_mmvq_max;
        needs_whole_sm |= args->parts[part].row_bytes % LS_VEC16 != 0 || ls_is_wide_float(args->parts[part].type);
    }
    for (row += is_tiled; row[1].tokens && (row->tokens < tokens || (is_tiled && row->kernel == LS_GEMV) ||
                                            (needs_whole_sm && ls_tile_blocks(row->kernel, row->tokens) > 1));) {
        row++;
    }
    return *row;
}

/* Where the widest tiles would leave half the SMs idle, twice as many tiles of half the width are faster than
 * split-K. */
static void shrink_tile_if_few(const struct ls_target *target, struct ls_matmul_args *args) {
    const struct ls_tile *row = tables[target->table].rows;
    while (row[2].tokens) {
        row++;
    }
    const int64_t tiles = ls_matmul_all_row_tiles(args) * ls_ceil_div(args->tokens, row->tokens);
    if (args->dispatch == LS_DENSE && args->tile.tokens > row->tokens && args->tile.rows == row->rows &&
        tiles <= target->sm_count && 2 * tiles > target->sm_count) {
        args->tile = *row;
    }
}

static struct ls_tile_needs needs_for(const struct ls_target *target, struct ls_matmul_args *args) {
    struct ls_tile_weights weights = {0, args->k, LS_CODEBOOK_NONE, false, ls_is_wide_float(args->parts[0].type)};
    for (int part = 0; part < args->part_count; part++) {
        const int type = args->parts[part].type;
        weights.pitch = (int)ls_max(weights.pitch, ls_row_pitch(args->tile.kernel, type));
        weights.codebook = (int)ls_max(weights.codebook, ls_codebook_of(type));
        weights.has_minimums |= ls_has_minimums(type);
    }
    args->codebook = weights.codebook;
    args->tile.rows = ls_fitting_rows(args->tile, tables[target->table].shared, weights.pitch);
    return ls_needs_of(args->tile, target->table, weights);
}

static void count_slots(struct ls_matmul_args *args, struct ls_tile_needs needs) {
    const int used = (int)ls_min(ls_expert_count(&args->experts), args->tokens);
    args->sorted_ids = 0;
    if (args->dispatch == LS_DENSE) {
        args->expert_tiles = (int)ls_ceil_div(args->tokens, args->tile.tokens);
        args->padded_tokens = (int)ls_round_up(args->tokens, needs.activation_padding + 1);
    } else if (args->dispatch == LS_UNSORTED) {
        args->expert_tiles = args->tokens;
        args->padded_tokens = args->tokens + needs.activation_padding;
    } else {
        const int slots = args->tokens + (LS_EXPERT_ALIGNMENT - 1) * (int)ls_max(used - 1, 0);
        args->expert_tiles = used + (args->tokens - used) / args->tile.tokens;
        args->padded_tokens = slots + needs.activation_padding;
        args->sorted_ids = slots + needs.expert_id_padding;
    }
}

/* A few tiles would leave most SMs idle, so their K blocks are dealt out to several blocks. Splitting a K slice sends
 * eight times as much through scratch, which pays only for few tokens and short rows. Returns each block's share. */
static int split_blocks_for(const struct ls_matmul_args *args, int64_t resident, int64_t tiles) {
    const int k_slices = ls_matmul_k_slices(args->k);
    const int64_t shares = ls_max(resident / tiles, 1);
    int blocks = (int)ls_ceil_div(k_slices, shares) * LS_SLICE_BLOCKS;
    const bool may_split_slices = args->tile.kernel == LS_GEMM_SM90 &&
                                  args->tile.tokens <= LS_MOST_SLICE_SPLIT_TOKENS && k_slices <= MOST_SPLIT_SLICES &&
                                  ls_matmul_k_blocks(args->k) > FEWEST_SPLIT_BLOCKS;
    while (may_split_slices && blocks > FEWEST_SPLIT_BLOCKS && blocks <= LS_SLICE_BLOCKS &&
           ls_ceil_div(ls_matmul_k_blocks(args->k), blocks / 2) <= shares) {
        blocks /= 2;
    }
    return blocks;
}

/* Adds an array to the scratch and returns its offset. No padding follows the last array, so that a guard page can be
 * right behind it. */
static int64_t append(int64_t *end, int64_t items, size_t size) {
    const int64_t at = items ? ls_round_up(*end, SCRATCH_ALIGNMENT) : *end;
    *end = at + items * (int64_t)size;
    return at;
}

int64_t ls_tile_matmul(const struct ls_target *target, struct ls_matmul_args *args) {
    args->table = target->table;
    args->dispatch = dispatch_for(target, args);
    args->tile = tile_for(target, args);
    /* The padding stays that of the wider tile, which a fused product may keep within its nodes' scratch. */
    const int padding = needs_for(target, args).activation_padding;
    shrink_tile_if_few(target, args);
    struct ls_tile_needs needs = needs_for(target, args);
    needs.activation_padding = padding;
    args->memory = needs.memory;
    count_slots(args, needs);
    const int64_t k_blocks = (int64_t)ls_slot_pitch(args) * ls_matmul_k_blocks(args->k);
    int64_t end = k_blocks * (LS_OPERAND_BYTES + LS_GROUP_SUM_BYTES + (int64_t)sizeof(float));
    args->low_limbs_at = append(&end, k_blocks, LS_OPERAND_BYTES);
    args->unrounded_at = ls_has_float_weights(args) ? append(&end, k_blocks, LS_K_BLOCK * sizeof(float)) : 0;
    args->factors_at = append(&end, args->padded_tokens, sizeof(float));
    /* Room for an expert tile for each token, so that a wider batch, whose tiles may be fewer, never needs less. */
    args->expert_tiles_at = append(&end, args->dispatch == LS_DENSE ? 0 : args->tokens, sizeof(struct ls_expert_tile));
    args->sorted_ids_at = append(&end, args->sorted_ids, sizeof(int32_t));
    args->split_k = 1;
    args->split_blocks = ls_matmul_k_slices(args->k) * LS_SLICE_BLOCKS;
    args->split_k_at = 0;
    if (target->is_reference) {
        return ls_cpu_scratch_for(args).bytes;
    }
    if (args->tile.kernel == LS_GEMV || args->dispatch != LS_DENSE) {
        return end;
    }
    const int64_t tiles = (int64_t)ls_matmul_all_row_tiles(args) * args->expert_tiles;
    const int resident = target->sm_count * ls_tile_blocks(args->tile.kernel, args->tile.tokens);
    struct ls_matmul_args split = *args;
    split.split_blocks = split_blocks_for(args, resident, tiles);
    split.split_k = (int)ls_ceil_div(ls_matmul_k_blocks(args->k), split.split_blocks);
    int64_t split_end = end;
    split.split_k_at =
        append(&split_end, tiles * ls_split_k_terms(&split) * args->tile.rows * args->tile.tokens, sizeof(float));
    if (split.split_k == 1 || split_end > LS_SPLIT_SCRATCH) {
        return end;
    }
    *args = split;
    return split_end;
}
