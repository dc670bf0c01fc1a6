/* Chooses a matmul's kernel, tile and split-K, and lays out its scratch. */
#include "compat/tiles/tiles.h"
#include "kernels/cpu/matmul/scratch.h"

enum { SCRATCH_ALIGNMENT = 256, WIDEST = 128, MOST_SPLIT_SLICES = 3, FEWEST_SPLIT_BLOCKS = 2 };

#define ROW(table, kernel, rows, tokens, stages) {kernel, rows, tokens, stages},
#define OWN_ROWS(table, kib) {LS_TILES_##table(ROW, table)},
#define ALL_ROWS(table, kib) {LS_TILES_##table(ROW, table) LS_SPARE_TILES_##table(ROW, table)},
/* Each ends with a row of zeros. */
static const struct ls_tile own_rows[][LS_MOST_CANDIDATES + 1] = {LS_TILE_TABLES(OWN_ROWS)};
static const struct ls_tile candidates[][LS_MOST_CANDIDATES + 1] = {LS_TILE_TABLES(ALL_ROWS)};

const char *ls_tile_kernel_name(int kernel) {
    static const char *const names[] = {"gemv", "gemm_sm90", "gemm_mma", "gemm_int8"};
    return names[kernel];
}

const struct ls_tile *ls_matmul_candidates(int table) {
    return candidates[table];
}

/* With 32 tokens, splitting Q6_K's weights into bytes takes longer than int8 saves. */
static bool takes_type(int table, struct ls_tile tile, int type) {
    const bool is_wide = ls_is_wide_float(type);
    if (tile.kernel != LS_GEMV &&
        !ls_has_registers_for(ls_table_loader(table), ls_warp_tokens(tile.tokens, is_wide), is_wide)) {
        return false;
    }
    return tile.kernel == LS_GEMM_INT8 ? type == LS_Q4_K || (type == LS_Q6_K && tile.tokens > 32)
                                       : ls_tile_blocks(tile.kernel, tile.tokens) == 1 || !is_wide;
}

bool ls_is_candidate_for(int table, struct ls_tile tile, int type, int width) {
    const int tokens = 8 << width;
    const bool is_near =
        tile.kernel == LS_GEMV ? tile.tokens == tokens : tile.tokens >= tokens / 2 && tile.tokens <= 2 * tokens;
    return table < LS_TABLE_COUNT && is_near && takes_type(table, tile, type);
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

/* All the tokens, or in a sorted product the share that most experts get. */
static int64_t tokens_of_a_tile(const struct ls_matmul_args *args) {
    const int64_t mean = args->dispatch == LS_SORTED ? args->tokens / ls_expert_count(&args->experts) : 1;
    return args->dispatch == LS_DENSE ? args->tokens : mean + (args->experts.ids ? mean / 2 : 0);
}

/* A GEMM's smem tiles are swizzled by slot, so they cannot start at the slot of just any unsorted column. */
static bool serves(const struct ls_target *target, const struct ls_matmul_args *args, struct ls_tile tile) {
    const bool is_dense_gemv = tile.kernel == LS_GEMV && args->dispatch == LS_DENSE;
    bool can = is_dense_gemv ? args->tokens <= tile.tokens : tile.kernel == LS_GEMV || args->dispatch != LS_UNSORTED;
    for (const struct ls_matmul_part *part = args->parts; part < args->parts + args->part_count; part++) {
        can &= takes_type(target->table, tile, part->type) &&
               (part->row_bytes % LS_VEC16 == 0 || ls_tile_blocks(tile.kernel, tile.tokens) == 1) &&
               !(is_dense_gemv && part->type == LS_PTQ1_0 && args->tokens > target->ptq1_mmvq_max);
    }
    return can;
}

static struct ls_tile tile_for(const struct ls_target *target, const struct ls_matmul_args *args, int64_t tokens) {
    struct ls_tile chosen = {0};
    for (const struct ls_tile *row = own_rows[target->table]; row->tokens && chosen.tokens < ls_max(tokens, 1); row++) {
        if (row->tokens > chosen.tokens && serves(target, args, *row)) {
            chosen = *row;
        }
    }
    return chosen;
}

/* Has no tokens if the tuner made no choice that can serve. */
static struct ls_tile tuned_tile_for(const struct ls_target *target, const struct ls_matmul_args *args) {
    int width = 0;
    while (width < LS_MATMUL_WIDTHS - 1 && tokens_of_a_tile(args) > 8 << width) {
        width++;
    }
    const int choice = target->tuned[args->parts[0].type][width];
    const struct ls_tile tile =
        candidates[target->table][choice && choice <= LS_MOST_CANDIDATES ? choice - 1 : LS_MOST_CANDIDATES];
    return serves(target, args, tile) ? tile : (struct ls_tile){0};
}

/* Sets the tile, fitted to the weights, and its shared memory. */
static struct ls_tile_needs lay_out_shared(const struct ls_target *target, struct ls_matmul_args *args,
                                           struct ls_tile tile) {
    struct ls_tile_weights weights = {0, args->k, LS_CODEBOOK_NONE, false, ls_is_wide_float(args->parts[0].type)};
    for (int part = 0; part < args->part_count; part++) {
        const int type = args->parts[part].type;
        weights.pitch = (int)ls_max(weights.pitch, ls_row_pitch(type));
        weights.codebook = (int)ls_max(weights.codebook, ls_codebook_of(type));
        weights.has_minimums |= ls_has_minimums(type);
    }
    args->codebook = weights.codebook;
    if (tile.kernel == LS_GEMV) {
        args->tile = tile;
        args->memory = (struct ls_tile_memory){0};
        return (struct ls_tile_needs){0};
    }
    args->tile = ls_fitted_tile(tile, target->table, weights);
    const struct ls_tile_needs needs = ls_needs_of(args->tile, target->table, weights);
    args->memory = needs.memory;
    return needs;
}

/* The blocks of a GEMM that one SM holds. */
static int resident_blocks(const struct ls_matmul_args *args) {
    if (args->tile.kernel == LS_GEMM_SM90) {
        return ls_tile_blocks(args->tile.kernel, args->tile.tokens);
    }
    const bool is_wide = ls_is_wide_float(args->parts[0].type);
    const int warps = ls_mma_warps(args->tile, is_wide);
    const int bytes = args->memory.bytes + LS_STATIC_SHARED + LS_SHARED_PER_BLOCK;
    return (int)ls_min(ls_most_mma_warps(ls_warp_tokens(args->tile.tokens, is_wide), is_wide) / warps,
                       (ls_table_shared(args->table) + LS_SHARED_PER_BLOCK) / bytes);
}

/* Where the widest tiles would leave half the SMs idle, twice as many tiles of half the width are faster than split-K,
 * and where split-K would too, both are. So they are in the mma.sync GEMM if there are several waves and two fit on an
 * SM, since one then multiplies while the other starts or ends. The padding stays that of the wider tile, which a fused
 * product may keep within its nodes' scratch. */
static void shrink_tile_if_few(const struct ls_target *target, struct ls_matmul_args *args) {
    if (args->dispatch != LS_DENSE || args->tile.tokens != WIDEST) {
        return;
    }
    struct ls_matmul_args narrow = *args;
    lay_out_shared(target, &narrow, tile_for(target, args, WIDEST / 2));
    const int64_t tiles = ls_matmul_all_row_tiles(&narrow) * ls_ceil_div(args->tokens, narrow.tile.tokens);
    const int64_t resident = (int64_t)target->sm_count * resident_blocks(&narrow);
    const bool shares_sm = args->tile.kernel != LS_GEMM_SM90 && resident_blocks(&narrow) > resident_blocks(args) &&
                           ls_matmul_all_row_tiles(args) * ls_ceil_div(args->tokens, WIDEST) > target->sm_count;
    const int64_t slices = tiles * ls_matmul_k_slices(args->k);
    const bool is_few = (tiles <= resident && 2 * tiles > resident) || (slices <= resident && 4 * slices > resident);
    if (narrow.tile.rows == args->tile.rows && (shares_sm || is_few)) {
        *args = narrow;
    }
}

/* The narrowest tile of the sm_90 GEMM needs two blocks on an SM to keep it busy. If there are too few K slices for
 * that, and too many to split them, the next tile is faster. It loads no more tokens, so the padding stays. */
static void widen_tile_if_alone(const struct ls_target *target, struct ls_matmul_args *args) {
    if (args->dispatch != LS_DENSE || ls_tile_blocks(args->tile.kernel, args->tile.tokens) == 1) {
        return;
    }
    const int64_t slices = (int64_t)ls_matmul_all_row_tiles(args) * ls_matmul_k_slices(args->k);
    if (slices <= target->sm_count && 3 * slices > target->sm_count) {
        lay_out_shared(target, args, tile_for(target, args, 2 * (int64_t)args->tile.tokens));
    }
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
    const int64_t shares = ls_max(resident / ls_max(tiles, 1), 1); /* weights may have no rows */
    int blocks = (int)ls_ceil_div(k_slices, shares) * LS_SLICE_BLOCKS;
    const bool may_split_slices = args->tile.tokens <= LS_MOST_SLICE_SPLIT_TOKENS && k_slices <= MOST_SPLIT_SLICES &&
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

/* Lays out the scratch for the chosen tile, with split-K where that pays, and returns its bytes. */
static int64_t lay_out_scratch(const struct ls_target *target, struct ls_matmul_args *args,
                               struct ls_tile_needs needs) {
    count_slots(args, needs);
    args->gemv = (struct ls_gemv_plan){0};
    if (args->tile.kernel == LS_GEMV) {
        ls_tile_gemv(target, args);
    }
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
    const int resident = target->sm_count * resident_blocks(args);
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

int64_t ls_tile_matmul(const struct ls_target *target, struct ls_matmul_args *args) {
    args->table = target->table;
    args->dispatch = dispatch_for(target, args);
    const struct ls_tile_needs needs = lay_out_shared(target, args, tile_for(target, args, tokens_of_a_tile(args)));
    shrink_tile_if_few(target, args);
    widen_tile_if_alone(target, args);
    const int64_t bytes = lay_out_scratch(target, args, needs);
    const struct ls_tile tile = tuned_tile_for(target, args);
    if (!tile.tokens) {
        return bytes;
    }
    /* A context reserves scratch for its widest batch alone, so a tuned tile may not need more than the table's. */
    struct ls_matmul_args tuned = *args;
    const int64_t tuned_bytes = lay_out_scratch(target, &tuned, lay_out_shared(target, &tuned, tile));
    if (tuned_bytes > ls_max(bytes, LS_SPLIT_SCRATCH)) {
        return bytes;
    }
    *args = tuned;
    return ls_max(bytes, tuned_bytes);
}
