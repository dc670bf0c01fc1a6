/* matmul as kernels/numerics/matmul.h defines it. Scratch holds each column's converted K blocks. */
#include "kernels/cpu/matmul/scratch.h"
#include "kernels/cpu/reference/reference.h"
#include "kernels/cpu/rows.h"

#include <errno.h>
#include <stdlib.h>

/* The columns are looked up first, because a result may lie over the ids. */
struct product {
    const struct ls_matmul_args *args;
    struct ls_column *columns;
    ls_unrounded_block *unrounded; /* NULL without float weights */
};

static struct ls_activation_block *blocks_of(const struct ls_launch_config *how) {
    return (struct ls_activation_block *)how->scratch;
}

static int convert_columns(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct product *product = opaque;
    const struct ls_matmul_args *args = product->args;
    const struct ls_normed_rows *rows = &args->activations;
    for (int64_t number = first; number < end; number++) {
        const struct ls_column column = product->columns[number] = ls_column_at(&args->experts, &rows->x, number);
        const float *x = (const float *)column.activations;
        const float factor = ls_row_factor(rows, x);
        for (int k = 0; k < args->k; k += LS_K_BLOCK) {
            float block[LS_K_BLOCK];
            for (int i = 0; i < LS_K_BLOCK; i++) {
                block[i] = k + i < args->k ? ls_row_value(rows, x, factor, k + i) : 0.0F;
            }
            ls_apply_gelu(args->gelu, block, LS_K_BLOCK);
            ls_unrounded_block unused;
            const int64_t at = number * ls_matmul_k_blocks(args->k) + k / LS_K_BLOCK;
            ls_convert_activations(block, args->refining_peak, blocks_of(how) + at,
                                   product->unrounded ? product->unrounded[at] : unused);
        }
        if (column.id_kind == LS_ID_OUT_OF_RANGE) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

static float sum_of(const struct product *product, const struct ls_launch_config *how,
                    const struct ls_weight_block *weights, int64_t column) {
    const int blocks = ls_matmul_k_blocks(product->args->k);
    const struct ls_activation_block *activations = blocks_of(how) + column * blocks;
    float total = 0.0F;
    for (int first = 0; first < blocks; first += LS_SLICE_BLOCKS) {
        float slice = 0.0F;
        for (int b = first; b < blocks && b < first + LS_SLICE_BLOCKS; b++) {
            const float value = product->unrounded && weights[b].is_uneven
                                    ? ls_uneven_product(weights[b].floats, product->unrounded[column * blocks + b])
                                    : ls_block_product(&weights[b], &activations[b]);
            slice = fmaf(value, activations[b].scale, slice);
        }
        total += slice;
    }
    return total;
}

/* One row of results, for every column. `weights` has room for the row of a gate matrix and that of an up matrix. */
static void multiply_row(const struct product *product, const struct ls_launch_config *how,
                         const struct ls_matmul_part *part, int64_t row, struct ls_weight_block *weights) {
    const struct ls_matmul_args *args = product->args;
    const int blocks = ls_matmul_k_blocks(args->k);
    const int matrices = args->gate == LS_IDENTITY ? 1 : 2;
    int64_t converted = -1;
    for (int64_t number = 0; number < args->tokens; number++) {
        const struct ls_column column = product->columns[number];
        const int64_t expert = ls_expert_of(&args->experts, column);
        float sums[2] = {0};
        for (int64_t m = 0; m < matrices; m++) {
            const char *bytes = part[m].weights + (expert * part->rows + row) * part->row_bytes;
            for (int b = 0; b < blocks && (number == 0 || expert != converted); b++) {
                ls_convert_weights(part->type, args->codebooks, bytes, args->k, b, &weights[m * blocks + b]);
            }
            sums[m] = sum_of(product, how, &weights[m * blocks], number);
        }
        converted = expert;
        const float factor = ls_column_factor(column.id_kind);
        const float addend = part->addend ? part->addend[number * part->addend_stride + row] : -0.0F;
        part->dst[number * part->rows + row] =
            ls_canonical(matrices == 2 ? ls_matmul_gated(args->gate, sums[0], sums[1], factor)
                                       : ls_matmul_plain(sums[0], factor, addend));
    }
}

/* The rows of all parts are numbered in one sequence. */
static int multiply_rows(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct product *product = opaque;
    const struct ls_matmul_args *args = product->args;
    struct ls_weight_block *weights = malloc(2 * (size_t)ls_matmul_k_blocks(args->k) * sizeof *weights);
    if (!weights) {
        return ENOMEM;
    }
    for (int64_t item = first; item < end; item++) {
        const struct ls_matmul_part *part = args->parts;
        int64_t row = item;
        for (; row >= part->rows; part++) {
            row -= part->rows;
        }
        multiply_row(product, how, part, row, weights);
    }
    free(weights);
    return 0;
}

int ls_reference_matmul(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    int64_t rows = 0;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        rows += args->parts[part].rows;
    }
    const struct product product = {args, malloc((size_t)args->tokens * sizeof *product.columns),
                                    ls_unrounded_in(args, how->scratch)};
    if (!product.columns) {
        return ENOMEM;
    }
    ls_pool_run(convert_columns, &product, how, args->tokens, 2);
    const int code = ls_pool_run(multiply_rows, &product, how, rows, 16);
    free(product.columns);
    return code;
}
