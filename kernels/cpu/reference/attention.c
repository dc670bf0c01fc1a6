/* Attention in the closed form, one query row at a time: find the row's tops, then sum under them.
 * A GPU takes one pass and moves its sums as the tops rise, so equal bits check that algebra too. */
#include "kernels/cpu/reference/reference.h"
#include "kernels/numerics/unpack.h"

#include <errno.h>
#include <stdlib.h>

struct row {
    const struct ls_attention_args *args;
    const struct ls_launch_config *how;
    struct ls_query_tile at;
    struct ls_query query;
    int32_t q[LS_ATTENTION_MAX_K_SIZE];
    float factor;
};

struct values {
    int exponent; /* with the shift */
    bool finite;
    int32_t high[LS_ATTENTION_MAX_V_SIZE], low[LS_ATTENTION_MAX_V_SIZE];
};

static const char *cell_of(const struct row *row, const struct ls_view *cache, int key) {
    uint32_t out_of_range = 0;
    const int cell = ls_cell_of_key(&row->args->lists, row->at.stream, key, &out_of_range, 1);
    if (out_of_range) {
        ls_report_bad_index(row->how);
    }
    return ls_row_at(cache, cell, row->at.kv_head, row->at.stream);
}

/* Reads `count` elements from `first` as f16 numbers, and returns their shift. */
static int read_cell(int type, const char *cell, int first, int count, float *numbers) {
    uint32_t largest = 0;
    struct ls_group group = {0};
    for (int i = 0; i < count; i++) {
        if (ls_is_float(type)) {
            numbers[i] = ls_load_float(type, cell + (int64_t)(first + i) * ls_block_bytes(type));
            largest = ls_larger_magnitude(largest, numbers[i]);
            continue;
        }
        if (i % LS_GROUP == 0) {
            ls_unpack(type, NULL, cell, (first + i) / LS_GROUP, &group);
            largest = ls_larger_magnitude(ls_larger_magnitude(largest, group.scale[0]), group.offset[0]);
        }
        numbers[i] = ls_group_value(&group, i % LS_GROUP);
    }
    const int shift = ls_cell_shift(type, largest);
    for (int i = 0; i < count && type != LS_F16; i++) {
        numbers[i] = ls_from_f16(ls_to_f16(numbers[i] * ls_pow2(-shift)));
    }
    return shift;
}

static void read_query(struct row *row) {
    const int size = (int)row->args->k.ne[0];
    uint32_t largest = 0;
    uint32_t squares = 0;
    for (int i = 0; i < size; i++) {
        largest = ls_larger_magnitude(largest, row->query.q[i]);
    }
    const float prescale = ls_query_prescale(largest);
    for (int i = 0; i < size; i++) {
        squares += ls_query_square(row->query.q[i], prescale);
    }
    const struct ls_query_scale scale = ls_query_scale_for(prescale, squares, row->args->score_scale);
    for (int i = 0; i < size; i++) {
        row->q[i] = prescale == 0.0F ? 0 : (int32_t)ls_query_integer(row->query.q[i], scale.in);
    }
    row->factor = scale.factor;
}

static float sum_of_squares(const float *numbers, int count) {
    float lanes[LS_KEY_LANES] = {0};
    for (int i = 0; i < count; i++) {
        lanes[ls_key_lane(i)] += numbers[i] * numbers[i];
    }
    for (int distance = 1; distance < LS_KEY_LANES; distance *= 2) {
        for (int lane = 0; lane < LS_KEY_LANES; lane += 2 * distance) {
            lanes[lane] += lanes[lane + distance];
        }
    }
    return lanes[0];
}

static float product_with_key(const struct row *row, int key) {
    const struct ls_view *keys = &row->args->k;
    float product = 0.0F;
    for (int first = 0; first < keys->ne[0]; first += LS_HEAD_PART) {
        const int count = (int)ls_min(keys->ne[0] - first, LS_HEAD_PART);
        float numbers[LS_HEAD_PART];
        const int shift = read_cell((int)keys->type, cell_of(row, keys, key), first, count, numbers);
        const float squares = sum_of_squares(numbers, count);
        if (!isfinite(squares)) {
            return NAN;
        }
        const float in = ls_pow2(-ls_key_exponent(squares));
        int32_t sum = 0;
        for (int i = 0; i < count; i++) {
            sum += (int32_t)(numbers[i] * in + LS_ROUNDER - LS_ROUNDER) * row->q[first + i];
        }
        product = ls_add_part(product, (float)sum, ls_key_unit(squares, shift));
    }
    return product;
}

static void read_values(const struct row *row, int key, struct values *values) {
    const struct ls_view *cache = &row->args->v;
    const int size = (int)cache->ne[0];
    float numbers[LS_ATTENTION_MAX_V_SIZE];
    const int shift = read_cell((int)cache->type, cell_of(row, cache, key), 0, size, numbers);
    uint32_t largest = 0;
    for (int i = 0; i < size; i++) {
        largest = ls_larger_magnitude(largest, numbers[i]);
    }
    const int exponent = ls_values_exponent(ls_to_f16(ls_from_bits(largest)));
    for (int i = 0; i < size; i++) {
        const uint32_t bytes = ls_value_bytes(numbers[i], ls_values_factor(exponent));
        values->high[i] = (int32_t)(bytes >> 8 & 127) - (int32_t)(bytes >> 8 & 128);
        values->low[i] = (int32_t)(bytes & 255) - 128;
    }
    values->exponent = exponent + shift;
    values->finite = exponent != LS_VALUES_NOT_FINITE;
}

/* Scores the keys, with minus infinity for one that does not count, and finds the row's tops. */
static struct ls_row_sums score_keys(const struct row *row, float *scores) {
    const struct ls_attention_args *args = row->args;
    const uint16_t *mask = row->query.mask;
    const float mask_factor = ls_mask_factor(args, row->query.head);
    struct ls_row_sums sums = {.weight_top = LS_NO_TOP, .value_top = LS_NO_TOP};
    ls_sink_raise(&sums, ls_sink_score(args, row->query.head));
    for (int key = 0; key < args->k.ne[1]; key++) {
        scores[key] = -INFINITY;
        if (mask && mask[key] == LS_F16_MINUS_INFINITY) {
            continue;
        }
        const float bias = mask ? ls_from_f16(mask[key]) * mask_factor : 0.0F;
        const float score = ls_score(product_with_key(row, key), row->factor, args->cap, bias);
        struct values values;
        read_values(row, key, &values);
        if (!ls_score_is_usable(score) || !values.finite) {
            sums.spoiled = true;
            continue;
        }
        scores[key] = score;
        sums.weight_top = (int)ls_max(sums.weight_top, ls_top(ls_score_exponent(score)));
        sums.value_top = (int)ls_max(sums.value_top, ls_top(ls_score_exponent(score) + values.exponent));
    }
    return sums;
}

static void attend(const struct row *row, float *scores) {
    const struct ls_attention_args *args = row->args;
    struct ls_row_sums sums = score_keys(row, scores);
    int64_t numerators[LS_ATTENTION_MAX_V_SIZE] = {0};
    sums.weight = ls_sink_weight(&sums, ls_sink_score(args, row->query.head));
    for (int key = 0; key < args->k.ne[1]; key++) {
        if (scores[key] == -INFINITY) {
            continue;
        }
        struct values values;
        read_values(row, key, &values);
        const uint32_t mantissa = ls_mantissa(scores[key]);
        const int exponent = ls_score_exponent(scores[key]);
        const int64_t weight = ls_weight(mantissa, exponent + values.exponent, sums.value_top);
        sums.weight += ls_weight(mantissa, exponent, sums.weight_top);
        for (int i = 0; i < args->v.ne[0]; i++) {
            numerators[i] += weight * values.high[i] + (weight >> 8) * values.low[i];
        }
    }
    const struct ls_result_scale scale = ls_result_scale_for(&sums);
    for (int i = 0; i < args->v.ne[0]; i++) {
        row->query.dst[i] = ls_attention_result(numerators[i], scale);
    }
}

static int attend_rows(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    struct row row = {.args = opaque, .how = how};
    float *scores = malloc((size_t)(row.args->k.ne[1] + 1) * sizeof *scores);
    if (!scores) {
        return ENOMEM;
    }
    for (int64_t number = first; number < end; number++) {
        row.at = ls_query_tile_at(row.args, 1, number);
        row.query = ls_query_at(row.args, row.at, 0);
        read_query(&row);
        attend(&row, scores);
    }
    free(scores);
    return 0;
}

int ls_reference_attention(const struct ls_attention_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(attend_rows, args, how, ls_attention_tiles(args, 1), 1);
}
