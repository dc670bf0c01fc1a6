/* Products with weights. K is cut into K blocks of 256, which are dealt in turn to 8 K slices. A slice is one chain of
 * MMAs from zero, and the slices are then added in order in f32.
 * A vector lane is a weight row, and a task dequantizes 16 rows once for up to 128 columns that share an expert. */
#include "kernels/numerics1/operands.h"

#include <errno.h>
#include <stdlib.h>

enum { K_BLOCK = 256, K_SLICES = 8, TILE_COLUMNS = 128 };

struct column {
    int expert, number;
    float scale; /* on its results; 0 if its id is skipped */
    bool wild;
};

struct product {
    const struct ls_matmul_args *args;
    bool bf16, halves;
    int64_t padded_k, row_tiles;
    struct operand *operands; /* padded_k for each column, by its number */
    struct column *columns;   /* sorted by expert once they are converted */
    int *tile_starts;         /* among the columns, and then their count */
};

/* Where element k of a quantized row goes: 16 times the number of its MMA, plus its index within that. A K block is four
 * runs of 64, and MMA s takes elements 4s..4s+3 of each: those of run r as its indices 2r, 2r+8, 2r+1 and 2r+9. */
LS_FN int mma_order(int k) {
    return k / K_BLOCK * K_BLOCK + k % 64 / 4 * MMA_K + k % 2 * 8 + k % K_BLOCK / 64 * 2 + k % 4 / 2;
}

static int convert_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct product *product = opaque;
    const struct ls_matmul_args *args = product->args;
    const bool quantized = ls_is_quantized(args->parts[0].type);
    for (int64_t number = first; number < end; number++) {
        const struct ls_column at = ls_column_at(&args->experts, &args->activations.x, number);
        const float *x = (const float *)at.activations;
        const struct row_scale scale = at.id_kind == LS_ID_EXPERT
                                           ? scale_of_row(x, args->k, product->bf16)
                                           : (struct row_scale){0.0F, at.id_kind == LS_ID_SKIPPED ? 0.0F : ls_nan()};
        bool wild = false;
        for (int k = 0; k < product->padded_k; k++) {
            const struct operand operand = operand_of(k < args->k ? x[k] : 0.0F, scale, product->bf16);
            product->operands[number * product->padded_k + (quantized ? mma_order(k) : k)] = operand;
            wild |= is_wild(operand.exponent);
        }
        product->columns[number] = (struct column){ls_expert_of(&args->experts, at), (int)number, scale.out, wild};
        if (at.id_kind == LS_ID_OUT_OF_RANGE) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

LS_FN void read_halves(bool bf16, const char *const rows[LANES], int first, int count, struct lanes *restrict out) {
    for (int k = 0; k < count; k += 2) {
        uint32_t pairs[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            memcpy(&pairs[lane], (const uint16_t *)rows[lane] + first + k, sizeof pairs[lane]);
        }
        for (int i = 0; i < 2; i++) {
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                const uint32_t bits = pairs[lane] >> 16 * i & 0xFFFF;
                out[k + i].value[lane] = bf16 ? ls_from_bits(bits << 16) : ls_from_f16((uint16_t)bits);
            }
        }
    }
}

/* Dequantizes half a group of each row. Its first element is element k of the K block. */
LS_FN void read_half_group(const struct ls_group groups[LANES], int half, int k, struct lanes *restrict out) {
    float scales[LANES];
    float offsets[LANES];
    uint32_t any_offset = 0;
    for (int lane = 0; lane < LANES; lane++) {
        scales[lane] = groups[lane].scale[half];
        offsets[lane] = groups[lane].offset[half];
    }
#pragma omp simd reduction(| : any_offset)
    for (int lane = 0; lane < LANES; lane++) {
        scales[lane] = round_to_f16(scales[lane]);
        offsets[lane] = round_to_f16(offsets[lane]);
        any_offset |= ls_magnitude_bits(offsets[lane]);
    }
    for (int quad = 0; quad < 16; quad += 4) {
        struct lanes *to = out + mma_order(k + quad);
        uint32_t words[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            memcpy(&words[lane], &groups[lane].q[half * 16 + quad], sizeof words[lane]);
        }
        for (int i = 0; i < 4 && !any_offset; i++) { /* here f32 is exact */
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                const int32_t q = (int32_t)(words[lane] << (24 - 8 * i)) >> 24;
                to[mma_order(i)].value[lane] = round_to_f16(scales[lane] * (float)q);
            }
        }
        for (int i = 0; i < 4 && any_offset; i++) {
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                const int32_t q = (int32_t)(words[lane] << (24 - 8 * i)) >> 24;
                to[mma_order(i)].value[lane] = shifted_to_f16(scales[lane], q, offsets[lane]);
            }
        }
    }
}

/* Dequantizes the K block that starts at `first`, in the order of the MMAs. Returns whether any operand is wild. */
static bool read_k_block(const struct product *product, const char *const rows[LANES], int first, struct lanes *out) {
    const struct ls_matmul_args *args = product->args;
    const int type = args->parts[0].type;
    const int count = (int)ls_min(args->k - first, K_BLOCK);
    if (count < K_BLOCK) {
        memset(out, 0, K_BLOCK * sizeof *out);
    }
    if (!ls_is_quantized(type)) {
        read_halves(product->bf16, rows, first, count, out);
    }
    for (int k = 0; k < count && ls_is_quantized(type); k += LS_GROUP) {
        struct ls_group groups[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            ls_unpack(type, args->codebooks, rows[lane], (first + k) / LS_GROUP, &groups[lane]);
        }
        for (int half = 0; half < 2; half++) {
            read_half_group(groups, half, k + half * 16, out);
        }
    }
    return set_exponents(out, K_BLOCK, product->bf16);
}

static void sum_tile(const struct product *product, const char *const rows[LANES], const struct column *columns,
                     int count, float totals[TILE_COLUMNS][LANES]) {
    struct lanes weights[K_BLOCK];
    float sums[TILE_COLUMNS][LANES];
    memset(totals, 0, (size_t)count * sizeof *totals);
    for (int slice = 0; slice < K_SLICES && slice * K_BLOCK < product->args->k; slice++) {
        bool wild = false;
        memset(sums, 0, (size_t)count * sizeof *sums);
        for (int k = slice * K_BLOCK; k < product->args->k; k += K_SLICES * K_BLOCK) {
            wild |= read_k_block(product, rows, k, weights);
            for (int c = 0; c < count; c++) {
                chain(weights, product->operands + columns[c].number * product->padded_k + k, K_BLOCK, product->halves,
                      wild || columns[c].wild, sums[c]);
            }
        }
        for (int c = 0; c < count; c++) {
            for (int lane = 0; lane < LANES; lane++) {
                totals[c][lane] += sums[c][lane];
            }
        }
    }
}

static int tile_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct product *product = opaque;
    const struct ls_matmul_part *part = &product->args->parts[0];
    for (int64_t item = first; item < end; item++) {
        const int64_t first_row = item % product->row_tiles * LANES;
        const int *start = &product->tile_starts[item / product->row_tiles];
        const struct column *columns = product->columns + *start;
        const char *rows[LANES];
        float totals[TILE_COLUMNS][LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const int64_t row = (int64_t)columns->expert * part->rows + ls_min(first_row + lane, part->rows - 1);
            rows[lane] = part->weights + row * part->row_bytes;
        }
        sum_tile(product, rows, columns, start[1] - start[0], totals);
        for (int c = 0; c < start[1] - start[0]; c++) {
            float *dst = part->dst + (int64_t)columns[c].number * part->rows + first_row;
            for (int lane = 0; lane < LANES && first_row + lane < part->rows; lane++) {
                dst[lane] = columns[c].scale == 0.0F ? 0.0F : ls_canonical(totals[c][lane] * columns[c].scale);
            }
        }
    }
    return 0;
}

static int by_expert(const void *a, const void *b) {
    return ((const struct column *)a)->expert - ((const struct column *)b)->expert;
}

static int multiply(const struct product *product, const struct ls_launch_config *how) {
    const int count = product->args->tokens;
    const struct column *columns = product->columns;
    int *starts = product->tile_starts;
    int tiles = 0;
    ls_pool_run(convert_task, product, how, count, 2);
    qsort(product->columns, (size_t)count, sizeof *columns, by_expert);
    for (int c = 0; c < count; c++) {
        if (c == 0 || columns[c].expert != columns[c - 1].expert || c - starts[tiles - 1] == TILE_COLUMNS) {
            starts[tiles++] = c;
        }
    }
    starts[tiles] = count;
    return ls_pool_run(tile_task, product, how, tiles * product->row_tiles, 1);
}

int LS_NUMERICS1_MATMUL(const union ls_kernel_args *any, const struct ls_launch_config *how, enum ls_family family) {
    const struct ls_matmul_args *args = &any->matmul;
    const size_t count = (size_t)args->tokens + 1;
    struct product product = {.args = args,
                              .bf16 = args->parts[0].type == LS_BF16,
                              .padded_k = ls_round_up(args->k, K_BLOCK),
                              .row_tiles = ls_ceil_div(args->parts[0].rows, LANES)};
    product.halves = has_halves(family, product.bf16);
    product.operands = malloc(count * (size_t)product.padded_k * sizeof *product.operands);
    product.columns = malloc(count * sizeof *product.columns);
    product.tile_starts = malloc(count * sizeof *product.tile_starts);
    const int code = product.operands && product.columns && product.tile_starts ? multiply(&product, how) : ENOMEM;
    free(product.operands);
    free(product.columns);
    free(product.tile_starts);
    return code;
}
