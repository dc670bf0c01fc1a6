/* Attention on the CPU, in the closed form: find each row's tops, then sum under them.
 * A GPU takes one pass and moves its sums as the tops rise, so equal bits check that algebra too. */
#include "kernels/cpu/operands.h"
#include "kernels/cpu/tensor_core.h"

#include <errno.h>
#include <stdlib.h>

enum { TASK_ROWS = 16, MOST_TASK_SCORES = 1 << 21 };

struct row {
    struct ls_query query;
    struct ls_operand q[LS_ATTENTION_MAX_K_SIZE];
    float factor, mask_factor;
    struct ls_row_sums sums;
    int64_t numerators[LS_ATTENTION_MAX_V_SIZE];
    float *scores; /* -infinity for a key that does not count */
};

struct workspace {
    struct ls_lanes operands[LS_ATTENTION_MAX_K_SIZE];
    struct row rows[TASK_ROWS];
    struct ls_query_tile tile;
    const struct ls_launch_config *how;
    struct ls_mma_kind mma;
    int count;
    float scores[];
};

static int task_rows(const struct ls_attention_args *args) {
    return (int)ls_min(ls_max(MOST_TASK_SCORES / ls_max(args->k.ne[1], 1), 1), TASK_ROWS);
}

/* One cell of the cache, rounded to f16. */
static void read_cell(const struct ls_attention_args *args, const struct workspace *work, const struct ls_view *cache,
                      int64_t key, float *restrict out) {
    const struct ls_query_tile tile = work->tile;
    uint32_t out_of_range = 0;
    const int number = ls_cell_of_key(&args->lists, tile.stream, (int)key, &out_of_range, 1);
    if (out_of_range) {
        ls_report_bad_index(work->how);
    }
    const char *cell = ls_row_at(cache, number, tile.kv_head, tile.stream);
    const int type = (int)cache->type;
    const int64_t size = cache->ne[0];
    if (type == LS_F16) {
        for (int64_t i = 0; i < size; i++) {
            out[i] = ls_from_f16(((const uint16_t *)cell)[i]);
        }
        return;
    }
    for (int64_t i = 0; i < size && ls_is_float(type); i++) {
        out[i] = ls_round_to_f16(ls_load_float(type, cell + i * cache->nb[0]));
    }
    for (int64_t g = 0; g < size / LS_GROUP && ls_is_quantized(type); g++) {
        struct ls_group group;
        ls_unpack(type, NULL, cell, g, &group);
        ls_group_to_f16(&group, out + g * LS_GROUP);
    }
}

/* Returns the exponent of the key's values. */
static int read_values(const struct ls_attention_args *args, const struct workspace *work, int64_t key, float *values) {
    read_cell(args, work, &args->v, key, values);
    uint32_t largest = 0;
    for (int64_t i = 0; i < args->v.ne[0]; i++) {
        largest = ls_larger_magnitude(largest, values[i]); // NOLINT(clang-analyzer-core.CallAndMessage): whole blocks
    }
    return ls_values_exponent(ls_to_f16(ls_from_bits(largest)));
}

static void start_row(const struct ls_attention_args *args, struct row *row) {
    const int size = (int)args->k.ne[0];
    uint32_t largest = 0;
    for (int i = 0; i < size; i++) {
        largest = ls_larger_magnitude(largest, row->query.q[i]);
    }
    const struct ls_row_scale scale = ls_row_scale_for(largest, false);
    for (int i = 0; i < ls_round_up(size, LS_MMA_K); i++) {
        row->q[i] = ls_operand_of(i < size ? ls_operand(row->query.q[i], scale, false) : 0, false);
    }
    row->factor = scale.out * args->score_scale;
    row->mask_factor = ls_mask_factor(args, row->query.head);
    row->sums = (struct ls_row_sums){.weight_top = LS_NO_TOP, .value_top = LS_NO_TOP};
    ls_sink_raise(&row->sums, ls_sink_score(args, row->query.head));
    memset(row->numerators, 0, (size_t)args->v.ne[0] * sizeof *row->numerators);
}

static bool sees(const struct row *row, int64_t key) {
    return !row->query.mask || row->query.mask[key] != LS_F16_MINUS_INFINITY;
}

static bool any_row_sees(const struct workspace *work, int64_t key) {
    for (int r = 0; r < work->count; r++) {
        if (sees(&work->rows[r], key)) {
            return true;
        }
    }
    return false;
}

static void take_score(const struct ls_attention_args *args, struct row *row, int64_t key, float product,
                       int exponent) {
    const float bias = row->query.mask ? ls_from_f16(row->query.mask[key]) * row->mask_factor : 0.0F;
    const float score = ls_score(product, row->factor, args->cap, bias);
    if (!ls_score_is_usable(score) || exponent == LS_VALUES_NOT_FINITE) {
        row->sums.spoiled = true;
        return;
    }
    row->scores[key] = score;
    row->sums.weight_top = (int)ls_max(row->sums.weight_top, ls_top(ls_score_exponent(score)));
    row->sums.value_top = (int)ls_max(row->sums.value_top, ls_top(ls_score_exponent(score) + exponent));
}

static void score_keys(const struct ls_attention_args *args, struct workspace *work, int64_t first, int count) {
    const int size = (int)ls_round_up(args->k.ne[0], LS_MMA_K);
    int exponents[LS_LANES];
    bool any = false;
    for (int lane = 0; lane < LS_LANES; lane++) {
        float cell[LS_ATTENTION_MAX_K_SIZE];
        const bool wanted = lane < count && any_row_sees(work, first + lane);
        if (wanted && !any) {
            memset(work->operands, 0, (size_t)size * sizeof *work->operands);
            any = true;
        }
        if (wanted) {
            exponents[lane] = read_values(args, work, first + lane, cell);
            read_cell(args, work, &args->k, first + lane, cell);
            for (int64_t i = 0; i < args->k.ne[0]; i++) {
                work->operands[i].value[lane] = cell[i];
            }
        }
    }
    const bool wild = any && ls_set_exponents(work->operands, size, false);
    for (struct row *row = work->rows; row < work->rows + work->count; row++) {
        float products[LS_LANES] = {0};
        ls_chain(work->mma, work->operands, row->q, any ? size : 0, wild, products);
        for (int lane = 0; lane < count; lane++) {
            row->scores[first + lane] = -INFINITY;
            if (any && sees(row, first + lane)) {
                take_score(args, row, first + lane, products[lane], exponents[lane]);
            }
        }
    }
}

static void add_key(const struct ls_attention_args *args, struct workspace *work, int64_t key) {
    const int64_t size = args->v.ne[0];
    float values[LS_ATTENTION_MAX_V_SIZE];
    int32_t high[LS_ATTENTION_MAX_V_SIZE];
    int32_t low[LS_ATTENTION_MAX_V_SIZE];
    const int exponent = read_values(args, work, key, values);
    for (int64_t i = 0; i < size; i++) {
        const uint32_t bytes = ls_value_bytes(values[i], ls_values_factor(exponent));
        high[i] = (int32_t)(bytes >> 8 & 127) - (int32_t)(bytes >> 8 & 128);
        low[i] = (int32_t)(bytes & 255) - 128;
    }
    for (struct row *row = work->rows; row < work->rows + work->count; row++) {
        const float score = row->scores[key];
        if (score == -INFINITY) {
            continue;
        }
        const int64_t weight = ls_weight(ls_mantissa(score), ls_score_exponent(score) + exponent, row->sums.value_top);
        row->sums.weight += ls_weight(ls_mantissa(score), ls_score_exponent(score), row->sums.weight_top);
        for (int64_t i = 0; i < size; i++) {
            row->numerators[i] += weight * high[i] + (weight >> 8) * low[i];
        }
    }
}

static void attend(const struct ls_attention_args *args, struct workspace *work) {
    const int64_t keys = args->k.ne[1];
    for (int r = 0; r < work->count; r++) {
        work->rows[r].query = ls_query_at(args, work->tile, r);
        work->rows[r].scores = work->scores + r * keys;
        start_row(args, &work->rows[r]);
    }
    for (int64_t key = 0; key < keys; key += LS_LANES) {
        score_keys(args, work, key, (int)ls_min(keys - key, LS_LANES));
    }
    for (int64_t key = 0; key < keys; key++) {
        if (any_row_sees(work, key)) {
            add_key(args, work, key);
        }
    }
    for (struct row *row = work->rows; row < work->rows + work->count; row++) {
        row->sums.weight += ls_sink_weight(&row->sums, ls_sink_score(args, row->query.head));
        const float factor = ls_result_factor(&row->sums);
        for (int64_t i = 0; i < args->v.ne[0]; i++) {
            row->query.dst[i] = ls_attention_result(row->numerators[i], factor);
        }
    }
}

static int attention_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_attention_args *args = opaque;
    const int rows = task_rows(args);
    struct workspace *work = NULL;
    if (posix_memalign((void **)&work, _Alignof(struct workspace),
                       sizeof *work + (size_t)(rows * args->k.ne[1]) * sizeof(float))) {
        return ENOMEM;
    }
    work->how = how;
    work->mma = (struct ls_mma_kind){how->arithmetic, false};
    for (int64_t tile = first; tile < end; tile++) {
        work->tile = ls_query_tile_at(args, rows, tile);
        work->count = (int)ls_min(ls_attention_rows(args) - work->tile.first_row, rows);
        attend(args, work);
    }
    free(work);
    return 0;
}

int LS_VARIANT(attention)(const struct ls_attention_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(attention_task, args, how, ls_attention_tiles(args, task_rows(args)), 1);
}
