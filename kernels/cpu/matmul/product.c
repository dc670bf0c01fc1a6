/* matmul with vectors, and with the bits of kernels/cpu/reference/matmul.c. The columns are sorted into runs that share
 * an expert, and their activations are converted. An item of work is then some rows of one part, for one run. */
#include "kernels/cpu/matmul/parts.h"
#include "kernels/cpu/rows.h"

#include <errno.h>
#include <stdlib.h>

enum {
    SHORT_ITEM = 16, /* rows, if every run has few columns */
    TALL_ITEM = 64,
    LEAST_TASK_BLOCKS = 256, /* of weights for one column, which is some microseconds of work */
    LEAST_CONVERSION = 32,   /* blocks of activations that are worth a task */
};

struct job {
    const struct ls_matmul_args *args;
    struct ls_limbs *highs;
    struct ls_limbs *lows;
    ls_unrounded_block *unrounded;
    struct ls_sorted_column *columns;
    struct ls_run *runs;
    int64_t token_slots, slots, run_count, run_items;
    int widest, height;
};

static void add_runs(struct job *job, int32_t expert, int32_t first, int32_t count) {
    for (int64_t runs = ls_ceil_div(count, LS_MOST_RUN_COLUMNS); runs; runs--) {
        const int32_t width = (int32_t)ls_ceil_div(count, runs);
        job->runs[job->run_count++] = (struct ls_run){expert, first, width};
        job->widest = (int)ls_max(job->widest, width);
        first += width;
        count -= width;
    }
}

/* `next` holds each expert's count, and then its next place. */
static void sort_columns(struct job *job, const struct ls_launch_config *how, int32_t *next) {
    const struct ls_matmul_args *args = job->args;
    const struct ls_experts *experts = &args->experts;
    const int64_t expert_count = ls_max(ls_expert_count(experts), 1);
    memset(next, 0, (size_t)expert_count * sizeof *next);
    for (int32_t number = 0; number < args->tokens; number++) {
        next[ls_expert_of(experts, ls_column_at(experts, &args->activations.x, number))]++;
    }
    for (int32_t expert = 0, first = 0; expert < expert_count; expert++) {
        const int32_t count = next[expert];
        add_runs(job, expert, first, count);
        next[expert] = first;
        first += count;
    }
    for (int32_t number = 0; number < args->tokens; number++) {
        const struct ls_column column = ls_column_at(experts, &args->activations.x, number);
        int64_t token = number;
        const int64_t choice = ls_wrap(ls_peel(&token, experts->ne[0]), job->token_slots);
        job->columns[next[ls_expert_of(experts, column)]++] = (struct ls_sorted_column){
            number, (int32_t)(token * job->token_slots + choice), ls_column_factor(column.id_kind)};
        if (column.id_kind == LS_ID_OUT_OF_RANGE) {
            ls_report_bad_index(how);
        }
    }
}

static int convert_slots(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct job *job = opaque;
    const struct ls_matmul_args *args = job->args;
    const struct ls_normed_rows rows = args->activations;
    for (int64_t slot = first; slot < end; slot++) {
        const int64_t number = slot / job->token_slots * args->experts.ne[0] + slot % job->token_slots;
        const float *x = (const float *)ls_column_at(&args->experts, &rows.x, number).activations;
        const float factor = ls_row_factor(&rows, x);
        for (int64_t k = 0, at = slot; k < args->k; k += LS_K_BLOCK, at += job->slots) {
            const int64_t count = ls_min(args->k - k, LS_K_BLOCK);
            float block[LS_K_BLOCK];
            for (int64_t i = 0; i < count; i++) {
                block[i] = ls_row_value(&rows, x, factor, k + i);
            }
            for (int64_t i = count; i < LS_K_BLOCK; i++) {
                block[i] = 0.0F;
            }
            ls_apply_gelu(args->gelu, block, LS_K_BLOCK);
            LS_VARIANT(convert_activations)
            (block, args->refining_peak, &job->highs[at], &job->lows[at], job->unrounded ? job->unrounded[at] : NULL);
        }
    }
    return 0;
}

LS_FN void store_gated(int gate, float *dst, int rows, const float *sums, const float *up_sums, float factor) {
#pragma omp simd
    for (int row = 0; row < rows; row++) {
        dst[row] = ls_canonical(ls_matmul_gated(gate, sums[row], up_sums[row], factor));
    }
}

/* Only a loop with a constant gate vectorises. */
static void store_column(int gate, const struct ls_matmul_part *part, struct ls_sorted_column column, int64_t first,
                         int rows, const float *sums, const float *up_sums) {
    float *dst = part->dst + (int64_t)column.number * part->rows + first;
    const float *addend = part->addend ? part->addend + column.number * part->addend_stride + first : NULL;
    switch (gate) {
    case LS_IDENTITY:
        for (int row = 0; row < rows; row++) {
            dst[row] = ls_canonical(ls_matmul_plain(sums[row], column.factor, addend ? addend[row] : -0.0F));
        }
        break;
    case LS_GELU: store_gated(LS_GELU, dst, rows, sums, up_sums, column.factor); break;
    case LS_RELU: store_gated(LS_RELU, dst, rows, sums, up_sums, column.factor); break;
    default: store_gated(LS_SILU, dst, rows, sums, up_sums, column.factor);
    }
}

/* `sums` has room for the item's results three times: for a gate matrix, an up matrix and a K slice. */
static void do_item(const struct job *job, int64_t item, float *sums) {
    const struct ls_matmul_args *args = job->args;
    const struct ls_matmul_part *part = args->parts;
    int64_t first = ls_peel(&item, job->run_items) * job->height;
    for (; first >= part->rows; part++) {
        first -= ls_round_up(part->rows, job->height);
    }
    const struct ls_run run = job->runs[item];
    const int64_t results = (int64_t)run.count * job->height;
    struct ls_product product = {.type = part->type,
                                 .rows = (int)ls_min(part->rows - first, job->height),
                                 .k = args->k,
                                 .codebooks = args->codebooks,
                                 .highs = job->highs,
                                 .lows = job->lows,
                                 .unrounded = job->unrounded,
                                 .slots = job->slots,
                                 .columns = job->columns + run.first,
                                 .count = run.count};
    for (int m = 0; m < (args->gate == LS_IDENTITY ? 1 : 2); m++) {
        product.row_bytes = part[m].row_bytes;
        product.weights =
            (const uint8_t *)part[m].weights + ((int64_t)run.expert * part->rows + first) * product.row_bytes;
        if (run.count <= LS_FEW_COLUMNS) {
            LS_VARIANT(sum_few_columns)(&product, job->height, sums + m * results);
        } else {
            LS_VARIANT(sum_many_columns)(&product, job->height, sums + m * results, sums + 2 * results);
        }
    }
    for (int64_t column = 0; column < run.count; column++) {
        const float *own = sums + column * job->height;
        store_column(args->gate, part, product.columns[column], first, product.rows, own, own + results);
    }
}

static int do_items(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct job *job = opaque;
    _Alignas(LS_CACHE_LINE) float few[2 * LS_FEW_COLUMNS * SHORT_ITEM];
    void *sums = few;
    if (job->height == TALL_ITEM &&
        posix_memalign(&sums, LS_CACHE_LINE, (size_t)job->widest * 3 * TALL_ITEM * sizeof *few)) {
        return ENOMEM;
    }
    for (int64_t item = first; item < end; item++) {
        do_item(job, item, sums);
    }
    if (sums != few) {
        free(sums);
    }
    return 0;
}

int LS_VARIANT(matmul)(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    if (!args->tokens) {
        return 0;
    }
    if (ls_has_prologue(args)) {
        return LS_VARIANT(matmul_with_prologue)(args, how);
    }
    const struct ls_cpu_scratch at = ls_cpu_scratch_for(args);
    const int64_t blocks = ls_matmul_k_blocks(args->k);
    struct job job = {.args = args,
                      .highs = (struct ls_limbs *)how->scratch,
                      .lows = (struct ls_limbs *)(how->scratch + at.lows_at),
                      .unrounded = ls_unrounded_in(args, how->scratch),
                      .columns = (struct ls_sorted_column *)(how->scratch + at.columns_at),
                      .runs = (struct ls_run *)(how->scratch + at.runs_at),
                      .token_slots = ls_min(args->activations.x.ne[1], args->experts.ne[0])};
    job.slots = args->tokens / args->experts.ne[0] * job.token_slots;
    sort_columns(&job, how, (int32_t *)(how->scratch + at.counts_at));
    ls_pool_run(convert_slots, &job, how, job.slots, ls_ceil_div(LEAST_CONVERSION, blocks));
    job.height = job.widest <= LS_FEW_COLUMNS ? SHORT_ITEM : TALL_ITEM;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        job.run_items += ls_ceil_div(args->parts[part].rows, job.height);
    }
    return ls_pool_run(do_items, &job, how, job.run_count * job.run_items, LEAST_TASK_BLOCKS / (blocks * job.height));
}
