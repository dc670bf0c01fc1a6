/* Attention. A score is a chain of MMAs, in log2 units. For each visible key j, let e_j be its score rounded, m_j the
 * mantissa of 2^score, and x_j the exponent of its values, so that 256 * high_ji + low_ji = round(v_ji * 2^(14 - x_j)).
 * Then, with a sink counted as a key in the first two lines only,
 *
 *   weight_top  = max over j of e_j | 7
 *   weight      = sum over j of m_j >> (weight_top - e_j)
 *   value_top   = max over j of (e_j + x_j) | 7
 *   numerator_i = sum over j of u_j * high_ji + (u_j >> 8) * low_ji            u_j = m_j >> (value_top - e_j - x_j)
 *   result_i    = numerator_i * 2^(value_top - weight_top - 6) / weight
 *
 * A row is spoiled, and its results are NaN, if a visible score is beyond 2^21 or a visible value is not finite. */
#include "kernels/numerics1/operands.h"

#include <errno.h>
#include <stdlib.h>

enum { TASK_ROWS = 16, MOST_TASK_SCORES = 1 << 21, MOST_SIZE = 576, NO_TOP = -(1 << 22) - 1, NOT_FINITE = 1 << 10 };

struct row {
    const uint16_t *mask;
    float *dst;
    struct operand q[MOST_SIZE];
    float factor, mask_factor, sink;
    int64_t weight, numerators[MOST_SIZE];
    int weight_top, value_top;
    bool spoiled;
    float *scores; /* -infinity for a key that does not count */
};

/* The query rows that share one KV head of one stream are numbered token by token, head by head. */
struct attention {
    const struct ls_attention_args *args;
    bool halves;
    int64_t group, rows, task_rows;
};

struct task {
    struct lanes keys[MOST_SIZE];
    struct row rows[TASK_ROWS];
    const struct ls_attention_args *args;
    const struct ls_launch_config *how;
    int64_t kv_head, stream, count;
    float scores[];
};

static bool is_usable(float score) {
    return fabsf(score) <= 0x1p21F;
}

static int rounded(float score) {
    return (int)(ls_bits(score + LS_ROUNDER) - LS_ROUNDER_BITS);
}

/* The cubic is 2^(f + 1/2) within 2e-4. The extra half cancels in the quotient. */
static uint32_t weight_under(int top, float score, int exponent) {
    const float f = score - ((score + LS_ROUNDER) - LS_ROUNDER);
    const uint32_t mantissa = ls_bits(fmaf(fmaf(fmaf(0.078564F, f, 0.34363F), f, 0.980259F), f, 1.414062F)) << 8;
    const int below = top - rounded(score) - exponent;
    return below < 32 ? mantissa >> below : 0;
}

/* One cell of the cache, rounded to f16. In a list of cells, padding stands for the last cell. */
static void read_cell(const struct task *task, const struct ls_view *cache, int64_t key, float *restrict out) {
    const struct ls_cell_lists *lists = &task->args->lists;
    if (lists->cells) {
        key = lists->cells[task->stream * lists->pitch + key];
        if (key >= lists->cache_cells) {
            ls_report_bad_index(task->how);
        }
        key = key < 0 || key >= lists->cache_cells ? lists->cache_cells - 1 : key;
    }
    const char *cell = ls_row_at(cache, key, task->kv_head, task->stream);
    const int type = (int)cache->type;
    const int64_t size = cache->ne[0];
    if (type == LS_F16) {
        for (int64_t i = 0; i < size; i++) {
            out[i] = ls_from_f16(((const uint16_t *)cell)[i]);
        }
        return;
    }
    for (int64_t i = 0; i < size && ls_is_float(type); i++) {
        out[i] = round_to_f16(ls_load_float(type, cell + i * cache->nb[0]));
    }
    for (int64_t first = 0; first < size && ls_is_quantized(type); first += LS_GROUP) {
        struct ls_group group; /* a cache type has one scale and one offset for all 32 */
        ls_unpack(type, NULL, cell, first / LS_GROUP, &group);
        const float scale = round_to_f16(group.scale[0]);
        const float offset = round_to_f16(group.offset[0]);
#pragma omp simd
        for (int i = 0; i < LS_GROUP; i++) {
            out[first + i] = shifted_to_f16(scale, group.q[i], offset);
        }
    }
}

/* Returns their exponent. The last 8 codes of a binade count toward the next, so that a high byte stays below 128. */
static int read_values(const struct task *task, int64_t key, float *values) {
    read_cell(task, &task->args->v, key, values);
    uint32_t largest = 0;
    for (int64_t i = 0; i < task->args->v.ne[0]; i++) {
        largest = ls_larger_magnitude(largest, values[i]); // NOLINT(clang-analyzer-core.CallAndMessage): whole blocks
    }
    const int bits = ls_to_f16(ls_from_bits(largest));
    return bits >= 0x7C00 ? NOT_FINITE : (int)ls_max((bits + 8) >> 10, 1) - 15;
}

static void start_row(const struct task *task, int64_t token, int64_t head, struct row *row) {
    const struct ls_attention_args *args = task->args;
    const struct ls_view *mask = &args->mask;
    const float *q = (const float *)ls_row_at(&args->q, token, head, task->stream);
    const int size = (int)args->k.ne[0];
    const struct row_scale scale = scale_of_row(q, size, false);
    for (int i = 0; i < ls_round_up(size, MMA_K); i++) {
        row->q[i] = operand_of(i < size ? q[i] : 0.0F, scale, false);
    }
    row->mask =
        mask->data ? (const uint16_t *)ls_row_at(mask, token, head % mask->ne[2], task->stream % mask->ne[3]) : NULL;
    row->dst = args->dst + ((task->stream * args->q.ne[1] + token) * args->q.ne[2] + head) * args->v.ne[0];
    row->factor = scale.out * args->score_scale;
    row->mask_factor = ls_alibi_slope(args->max_bias, head, args->q.ne[2]) * LS_LOG2E;
    row->sink = args->sinks ? args->sinks[head] * LS_LOG2E : -INFINITY;
    row->weight = 0;
    row->weight_top = is_usable(row->sink) ? rounded(row->sink) | 7 : NO_TOP;
    row->value_top = NO_TOP;
    row->spoiled = !is_usable(row->sink) && !(row->sink < 0.0F);
    memset(row->numerators, 0, (size_t)args->v.ne[0] * sizeof *row->numerators);
}

static bool sees(const struct row *row, int64_t key) {
    return !row->mask || row->mask[key] != LS_F16_MINUS_INFINITY;
}

static bool any_row_sees(const struct task *task, int64_t key) {
    for (int r = 0; r < task->count; r++) {
        if (sees(&task->rows[r], key)) {
            return true;
        }
    }
    return false;
}

static void take_score(float cap, struct row *row, int64_t key, float product, int exponent) {
    const float bias = row->mask ? ls_from_f16(row->mask[key]) * row->mask_factor : 0.0F;
    const float score =
        cap == 0.0F ? fmaf(product, row->factor, bias) : fmaf(ls_tanh(product * row->factor), cap, bias);
    if (!is_usable(score) || exponent == NOT_FINITE) {
        row->spoiled = true;
        return;
    }
    row->scores[key] = score;
    row->weight_top = (int)ls_max(row->weight_top, rounded(score) | 7);
    row->value_top = (int)ls_max(row->value_top, (rounded(score) + exponent) | 7);
}

static void score_keys(struct task *task, bool halves, int64_t first, int count) {
    const struct ls_attention_args *args = task->args;
    const int size = (int)ls_round_up(args->k.ne[0], MMA_K);
    int exponents[LANES];
    bool any = false;
    for (int lane = 0; lane < count; lane++) {
        float cell[MOST_SIZE];
        if (!any_row_sees(task, first + lane)) {
            continue;
        }
        if (!any) {
            memset(task->keys, 0, (size_t)size * sizeof *task->keys);
            any = true;
        }
        exponents[lane] = read_values(task, first + lane, cell);
        read_cell(task, &args->k, first + lane, cell);
        for (int64_t i = 0; i < args->k.ne[0]; i++) {
            task->keys[i].value[lane] = cell[i];
        }
    }
    const bool wild = any && set_exponents(task->keys, size, false);
    for (struct row *row = task->rows; row < task->rows + task->count; row++) {
        float products[LANES] = {0};
        chain(task->keys, row->q, any ? size : 0, halves, wild, products);
        for (int lane = 0; lane < count; lane++) {
            row->scores[first + lane] = -INFINITY;
            if (any && sees(row, first + lane)) {
                take_score(args->cap, row, first + lane, products[lane], exponents[lane]);
            }
        }
    }
}

static void add_key(struct task *task, int64_t key) {
    const int64_t size = task->args->v.ne[0];
    float values[MOST_SIZE];
    int32_t high[MOST_SIZE];
    int32_t low[MOST_SIZE];
    const int exponent = read_values(task, key, values);
    const float factor = exponent == NOT_FINITE ? 0.0F : ls_pow2(14 - exponent);
    for (int64_t i = 0; i < size; i++) {
        const uint32_t bytes = ls_bits(fmaf(values[i], factor, LS_ROUNDER + 128.0F));
        high[i] = (int32_t)(bytes >> 8 & 127) - (int32_t)(bytes >> 8 & 128);
        low[i] = (int32_t)(bytes & 255) - 128;
    }
    for (struct row *row = task->rows; row < task->rows + task->count; row++) {
        if (row->scores[key] == -INFINITY) {
            continue;
        }
        const int64_t weight = weight_under(row->value_top, row->scores[key], exponent);
        row->weight += weight_under(row->weight_top, row->scores[key], 0);
        for (int64_t i = 0; i < size; i++) {
            row->numerators[i] += weight * high[i] + (weight >> 8) * low[i];
        }
    }
}

static void finish_row(const struct row *row, int64_t size) {
    const int64_t weight = row->weight + (is_usable(row->sink) ? weight_under(row->weight_top, row->sink, 0) : 0);
    const int exponent = row->value_top - row->weight_top - 6;
    const float factor = weight == 0 || exponent < -64 ? 0.0F : ls_pow2(exponent) / (float)weight;
    for (int64_t i = 0; i < size; i++) {
        row->dst[i] = row->spoiled ? ls_nan() : ls_canonical((float)row->numerators[i] * factor);
    }
}

/* Later tokens come first: under a causal mask they have the most keys. */
static void attend(const struct attention *attention, struct task *task, int64_t item) {
    const struct ls_attention_args *args = attention->args;
    const int64_t keys = args->k.ne[1];
    task->kv_head = ls_peel(&item, args->k.ne[2]);
    task->stream = ls_peel(&item, args->q.ne[3]);
    const int64_t end = attention->rows - item * attention->task_rows;
    task->count = ls_min(end, attention->task_rows);
    for (int r = 0; r < task->count; r++) {
        const int64_t number = end - 1 - r;
        task->rows[r].scores = task->scores + r * keys;
        start_row(task, number / attention->group, task->kv_head * attention->group + number % attention->group,
                  &task->rows[r]);
    }
    for (int64_t key = 0; key < keys; key += LANES) {
        score_keys(task, attention->halves, key, (int)ls_min(keys - key, LANES));
    }
    for (int64_t key = 0; key < keys; key++) {
        if (any_row_sees(task, key)) {
            add_key(task, key);
        }
    }
    for (int r = 0; r < task->count; r++) {
        finish_row(&task->rows[r], args->v.ne[0]);
    }
}

static int attention_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct attention *attention = opaque;
    const size_t scores = (size_t)(attention->task_rows * attention->args->k.ne[1]);
    struct task *task = NULL;
    if (posix_memalign((void **)&task, _Alignof(struct task), sizeof *task + scores * sizeof(float))) {
        return ENOMEM;
    }
    task->args = attention->args;
    task->how = how;
    for (int64_t item = first; item < end; item++) {
        attend(attention, task, item);
    }
    free(task);
    return 0;
}

int LS_NUMERICS1_ATTENTION(const union ls_kernel_args *any, const struct ls_launch_config *how, enum ls_family family) {
    const struct ls_attention_args *args = &any->attention;
    const int64_t group = args->q.ne[2] / args->k.ne[2];
    const struct attention attention = {.args = args,
                                        .halves = has_halves(family, false),
                                        .group = group,
                                        .rows = args->q.ne[1] * group,
                                        .task_rows =
                                            ls_min(ls_max(MOST_TASK_SCORES / (args->k.ne[1] + 1), 1), TASK_ROWS)};
    const int64_t tiles = ls_ceil_div(attention.rows, attention.task_rows);
    return ls_pool_run(attention_task, &attention, how, tiles * args->k.ne[2] * args->q.ne[3], 1);
}
