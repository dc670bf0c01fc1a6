/* matmul on the CPU. A vector lane is a weight row, and a task dequantizes 16 rows once for up to 128 tokens. */
#include "kernels/cpu/rows.h"
#include "kernels/cpu/sorted_ids.h"
#include "kernels/cpu/weight_tile.h"

enum { TASK_TOKENS = 128 };

static struct ls_operand *operands_of(const struct ls_matmul_args *args, const struct ls_launch_config *how,
                                      int64_t token) {
    return (struct ls_operand *)how->scratch + token * ls_matmul_k_blocks(args->k) * LS_K_BLOCK;
}

/* A scale is a power of two, zero or NaN, which leaves its sign free to say that the token has wild operands. */
static float *scales_of(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    return (float *)(how->scratch + args->scales_at);
}

static int convert_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_matmul_args *args = opaque;
    const struct ls_normed_rows *rows = &args->activations;
    const bool bf16 = ls_matmul_is_bf16(args);
    for (int64_t token = first; token < end; token++) {
        const struct ls_column column = ls_column_at(&args->experts, &rows->x, token);
        const float *x = (const float *)column.activations;
        const float factor = ls_row_factor(rows, x);
        uint32_t largest = 0;
        for (int k = 0; k < args->k; k++) {
            largest = ls_larger_magnitude(largest, ls_row_value(rows, x, factor, k));
        }
        const struct ls_row_scale scale = ls_column_scale_for(column.id_kind, largest, bf16);
        bool wild = false;
        for (int k = 0; k < ls_matmul_k_blocks(args->k) * LS_K_BLOCK; k++) {
            const uint16_t bits = k < args->k ? ls_operand(ls_row_value(rows, x, factor, k), scale, bf16) : 0;
            const struct ls_operand operand = ls_operand_of(bits, bf16);
            operands_of(args, how,
                        token)[ls_matmul_has_fragments(args) ? k - k % LS_K_BLOCK + ls_mma_order(k % LS_K_BLOCK) : k] =
                operand;
            wild |= ls_is_wild(operand.exponent);
        }
        scales_of(args, how)[token] = wild ? -scale.out : scale.out;
        if (column.id_kind == LS_ID_OUT_OF_RANGE) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

struct tile {
    int first_row, expert, tokens;
    int columns[TASK_TOKENS];
};

/* Returns whether any operand is wild, as kernels/cpu/tensor_core.h defines it. */
static bool dequantize_tile(const struct ls_matmul_args *args, const struct ls_matmul_part *part,
                            const struct tile *tile, int k_block, struct ls_lanes operands[LS_K_BLOCK]) {
    const int count = (int)ls_min(args->k - k_block * LS_K_BLOCK, LS_K_BLOCK);
    const char *rows[LS_LANES];
    for (int lane = 0; lane < LS_LANES; lane++) {
        const int64_t row = (int64_t)tile->expert * part->rows + ls_min(tile->first_row + lane, part->rows - 1);
        rows[lane] = part->weights + row * part->row_bytes;
    }
    if (count < LS_K_BLOCK) {
        memset(operands, 0, LS_K_BLOCK * sizeof *operands);
    }
    if (ls_is_quantized(part->type)) {
        ls_dequantize_blocks(part->type, args->codebooks, rows, k_block * LS_K_BLOCK, count, operands);
    } else {
        ls_dequantize_halves(part->type == LS_BF16, rows, k_block * LS_K_BLOCK, count, operands);
    }
    return ls_set_exponents(operands, LS_K_BLOCK, part->type == LS_BF16);
}

static void sum_tile(const struct ls_matmul_args *args, const struct ls_launch_config *how,
                     const struct ls_matmul_part *part, const struct tile *tile, float totals[TASK_TOKENS][LS_LANES]) {
    const int k_blocks = ls_matmul_k_blocks(args->k);
    const struct ls_mma_kind kind = {how->arithmetic, ls_matmul_is_bf16(args)};
    struct ls_lanes operands[LS_K_BLOCK];
    float sums[TASK_TOKENS][LS_LANES];
    memset(totals, 0, (size_t)tile->tokens * sizeof *totals);
    for (int k_slice = 0; k_slice < ls_matmul_k_slices(args->k); k_slice++) {
        bool wild = false;
        memset(sums, 0, (size_t)tile->tokens * sizeof *sums);
        for (int k_block = k_slice; k_block < k_blocks; k_block += LS_K_SLICES) {
            wild |= dequantize_tile(args, part, tile, k_block, operands);
            for (int t = 0; t < tile->tokens; t++) {
                const int token = tile->columns[t];
                ls_chain(kind, operands, operands_of(args, how, token) + (int64_t)k_block * LS_K_BLOCK, LS_K_BLOCK,
                         wild || signbit(scales_of(args, how)[token]), sums[t]);
            }
        }
        for (int t = 0; t < tile->tokens; t++) {
            for (int lane = 0; lane < LS_LANES; lane++) {
                totals[t][lane] += sums[t][lane];
            }
        }
    }
}

static void finish_tile(const struct ls_matmul_args *args, const struct ls_launch_config *how,
                        const struct ls_matmul_part *part, const struct tile *tile) {
    float totals[2][TASK_TOKENS][LS_LANES];
    const bool gated = args->gate != LS_IDENTITY;
    for (int i = 0; i <= gated; i++) {
        sum_tile(args, how, part + i, tile, totals[i]);
    }
    for (int t = 0; t < tile->tokens; t++) {
        const int64_t token = tile->columns[t];
        const float scale = fabsf(scales_of(args, how)[token]);
        for (int lane = 0; lane < LS_LANES && tile->first_row + lane < part->rows; lane++) {
            const int row = tile->first_row + lane;
            const float addend = part->addend ? part->addend[token * part->addend_stride + row] : -0.0F;
            part->dst[token * part->rows + row] =
                ls_canonical(gated ? ls_matmul_gated(args->gate, totals[0][t][lane], totals[1][t][lane], scale)
                                   : ls_matmul_plain(totals[0][t][lane], scale, addend));
        }
    }
}

static int64_t tiles_of(const struct ls_matmul_args *args, int part) {
    return ls_ceil_div(args->parts[part].rows, LS_LANES) *
           (args->dispatch == LS_DENSE ? ls_ceil_div(args->tokens, TASK_TOKENS) : args->expert_tiles);
}

static void take_expert_tile(const struct ls_matmul_args *args, const struct ls_launch_config *how, int number,
                             struct tile *tile) {
    const int32_t *sorted_ids = (const int32_t *)(how->scratch + args->sorted_ids_at);
    struct ls_expert_tile expert_tile = {0};
    if (args->dispatch == LS_DENSE) {
        expert_tile.first = number * TASK_TOKENS;
        expert_tile.count = (int)ls_min(args->tokens - expert_tile.first, TASK_TOKENS);
    } else {
        expert_tile = ((const struct ls_expert_tile *)(how->scratch + args->expert_tiles_at))[number];
    }
    tile->expert = expert_tile.expert;
    tile->tokens = expert_tile.count;
    for (int t = 0; t < expert_tile.count; t++) {
        tile->columns[t] = args->dispatch == LS_SORTED ? sorted_ids[expert_tile.first + t] : expert_tile.first + t;
    }
}

static int tile_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_matmul_args *args = opaque;
    for (int64_t item = first; item < end; item++) {
        int64_t rest = item;
        int part = 0;
        for (; rest >= tiles_of(args, part); part++) {
            rest -= tiles_of(args, part);
        }
        struct tile tile;
        tile.first_row = (int)ls_peel(&rest, ls_ceil_div(args->parts[part].rows, LS_LANES)) * LS_LANES;
        take_expert_tile(args, how, (int)rest, &tile);
        if (tile.tokens) {
            finish_tile(args, how, &args->parts[part], &tile);
        }
    }
    return 0;
}

int LS_VARIANT(matmul)(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    int64_t tiles = 0;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        tiles += tiles_of(args, part);
    }
    ls_make_expert_tiles(args, how->scratch);
    ls_pool_run(convert_task, args, how, args->tokens, 2);
    return ls_pool_run(tile_task, args, how, tiles, 1);
}
