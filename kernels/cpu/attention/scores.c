/* Attention's first pass. A lane of a vector is a key. */
#include "kernels/cpu/attention/cells.h"
#include "kernels/cpu/rows.h"

enum { ROWS_AT_ONCE = 4, VECTORS_AT_ONCE = 2 };

/* One part of a block's keys. */
struct key_integers {
    i16v pairs[BLOCK_VECTORS][LS_HEAD_PART / 2];
    _Alignas(64) float units[BLOCK_KEYS];
};

/* The low 16 bits of each sum with the rounder are the integer. */
LS_FN i16v round_strip(f32v first, f32v second, float in) {
    const f32v rounder = v_splat(LS_ROUNDER);
    return v_pairs((i32v)v_fma(first, v_splat(in), rounder), (i32v)v_fma(second, v_splat(in), rounder));
}

static void read_query(const struct ls_attention_args *args, struct share_row *row) {
    _Alignas(64) float q[LS_ATTENTION_MAX_K_SIZE];
    const int size = (int)args->k.ne[0];
    uint32_t largest = 0;
    uint32_t squares = 0;
    memset(q + ls_round_up(size, STRIP) - STRIP, 0, STRIP * sizeof *q);
    for (int i = 0; i < size; i++) {
        q[i] = row->query.q[i];
        largest = ls_larger_magnitude(largest, q[i]);
    }
    const float prescale = ls_query_prescale(largest);
    for (int i = 0; i < size; i++) {
        squares += ls_query_square(q[i], prescale);
    }
    const struct ls_query_scale scale = ls_query_scale_for(prescale, squares, args->score_scale);
    for (int i = 0; i < size; i += STRIP) {
        v_store(row->q + i, (u8v)round_strip((f32v)v_load(q + i), (f32v)v_load(q + i + LS_LANES), scale.in));
    }
    row->factor = scale.factor;
}

/* A row's mask for a block. It hides the keys past the last. */
LS_FN const uint16_t *mask_of(const struct share *share, int row, int first_key, uint16_t room[BLOCK_KEYS]) {
    const uint16_t *mask = share->rows[row].query.mask;
    const int count = (int)share->args->k.ne[1] - first_key;
    if (mask && count >= BLOCK_KEYS) {
        return mask + first_key;
    }
    for (int i = 0; i < BLOCK_KEYS; i++) {
        room[i] = i >= count ? LS_F16_MINUS_INFINITY : 0;
    }
    return mask ? memcpy(room, mask + first_key, (size_t)count * sizeof *mask) : room;
}

static uint64_t find_seeing_rows(const struct share *share, int first_key) {
    uint64_t seeing = 0;
    bool sees = false;
    for (int row = 0; row < share->row_count; row++) {
        if (row == 0 || share->rows[row].query.mask != share->rows[row - 1].query.mask) {
            uint16_t room[BLOCK_KEYS];
            const uint16_t *mask = mask_of(share, row, first_key, room);
            uint16_t difference = 0;
            for (int i = 0; i < BLOCK_KEYS; i++) {
                difference |= mask[i] ^ LS_F16_MINUS_INFINITY;
            }
            sees = difference != 0;
        }
        seeing |= (uint64_t)sees << row;
    }
    return seeing;
}

static void find_value_exponents(const struct share *share, int first_key, struct scored_block *block,
                                 bool finite[BLOCK_KEYS]) {
    const struct ls_view *cache = &share->args->v;
    const int size = (int)cache->ne[0];
    const int bytes = cell_bytes(cache);
    _Alignas(64) uint16_t room[LS_ATTENTION_MAX_V_SIZE];
    struct block_cells found;
    find_cells(share, cache, first_key, &found);
    for (int key = 0; key < BLOCK_KEYS; key++) {
        const struct numbers numbers = read_cell(cache, found.cells[key], 0, size, room);
        i16v largest = {0};
        prefetch_cell(&found, key, bytes);
        for (int i = 0; i < size; i += STRIP) {
            largest = v_max_i16(largest, (i16v)v_load(numbers.f16 + i) & INT16_MAX);
        }
        const int exponent =
            ls_values_exponent((uint32_t)v_largest((i32v)v_max_i16(largest, (i16v)((u32v)largest << 16))) >> 16);
        block->exponents[key] = exponent + numbers.shift;
        finite[key] = exponent != LS_VALUES_NOT_FINITE;
    }
}

static float squares_in_order(const uint16_t *numbers, int count) {
    float lanes[LS_KEY_LANES] = {0};
    for (int i = 0; i < count; i++) {
        lanes[ls_key_lane(i)] += ls_from_f16(numbers[i]) * ls_from_f16(numbers[i]);
    }
    return ls_sum_in_pairs(lanes, LS_KEY_LANES);
}

/* Only the sum's exponent matters. Two orders of 128 terms that are not negative differ by less than 256 in the last
 * place, so the definition's order is needed only that near a power of two. */
LS_FN float sum_of_squares(const uint16_t *numbers, int count) {
    enum { MARGIN = 2 * LS_HEAD_PART, FRACTION = (1 << 23) - 1 };
    f32v sums[2] = {{0}, {0}};
    for (int i = 0; i < count; i += STRIP) {
        const f32v first = v_load_f16(numbers + i);
        const f32v second = v_load_f16(numbers + i + LS_LANES);
        sums[0] = v_fma(first, first, sums[0]);
        sums[1] = v_fma(second, second, sums[1]);
    }
    const float sum = v_float_sum(sums[0] + sums[1]);
    const bool is_near = ((ls_bits(sum) + MARGIN) & FRACTION) < 2 * MARGIN && sum != 0.0F;
    return is_near ? squares_in_order(numbers, count) : sum;
}

static void read_keys(const struct ls_view *cache, const struct block_cells *found, int first, int count,
                      struct key_integers *keys) {
    _Alignas(64) uint16_t room[LS_LANES][LS_HEAD_PART];
    const int bytes = cell_bytes(cache);
    for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
        const uint16_t *f16[LS_LANES];
        int shifts[LS_LANES];
        float squares[LS_LANES];
        float in[LS_LANES];
        for (int lane = 0; lane < LS_LANES; lane++) {
            const int key = vector * LS_LANES + lane;
            const struct numbers numbers = read_cell(cache, found->cells[key], first, count, room[lane]);
            if (first == 0) {
                prefetch_cell(found, key, bytes);
            }
            f16[lane] = numbers.f16;
            shifts[lane] = numbers.shift;
            squares[lane] = sum_of_squares(numbers.f16, count);
        }
#pragma omp simd
        for (int lane = 0; lane < LS_LANES; lane++) {
            in[lane] = ls_pow2(-ls_key_exponent(squares[lane]));
            keys->units[vector * LS_LANES + lane] = ls_key_unit(squares[lane], shifts[lane]);
        }
        for (int i = 0; i < count; i += STRIP) {
            i16v strips[LS_LANES];
            LS_UNROLLED
            for (int lane = 0; lane < LS_LANES; lane++) {
                strips[lane] = round_strip(v_load_f16(f16[lane] + i), v_load_f16(f16[lane] + i + LS_LANES), in[lane]);
            }
            v_transpose_pairs(strips);
            LS_UNROLLED
            for (int pair = 0; pair < LS_LANES; pair++) {
                keys->pairs[vector][i / 2 + pair] = strips[pair];
            }
        }
    }
}

/* Adds a part to the products of `row_count` rows, which is a constant. */
LS_FN void multiply(const struct share *share, const int *rows, int row_count, const struct key_integers *keys,
                    int first, int count, struct scored_block *block) {
    const int64_t pairs = ls_round_up(count, STRIP) / 2;
    const int16_t *q[ROWS_AT_ONCE];
    LS_UNROLLED
    for (int r = 0; r < row_count; r++) {
        q[r] = share->rows[rows[r]].q + first;
    }
    for (int64_t vector = 0; vector < BLOCK_VECTORS; vector += VECTORS_AT_ONCE) {
        i32v sums[ROWS_AT_ONCE][VECTORS_AT_ONCE] = {{{0}}};
#pragma GCC unroll 2
        for (int64_t pair = 0; pair < pairs; pair++) {
            LS_UNROLLED
            for (int r = 0; r < row_count; r++) {
                LS_UNROLLED
                for (int v = 0; v < VECTORS_AT_ONCE; v++) {
                    sums[r][v] = v_dot_pair(sums[r][v], keys->pairs[vector + v][pair], q[r] + 2 * pair);
                }
            }
        }
        LS_UNROLLED
        for (int i = 0; i < row_count * VECTORS_AT_ONCE; i++) {
            const int r = i / VECTORS_AT_ONCE;
            const int v = i % VECTORS_AT_ONCE;
            f32v *product = (f32v *)block->scores[rows[r]] + vector + v;
            *product =
                v_fma(v_to_float(sums[r][v]), ((const f32v *)keys->units)[vector + v], first ? *product : (f32v){0});
        }
    }
}

/* Turns a row's products into scores, with LS_HIDDEN_SCORE for a key that does not count. */
static void score_row(const struct share *share, int number, int first_key, struct scored_block *block) {
    struct share_row *row = &share->rows[number];
    uint16_t room[BLOCK_KEYS];
    const uint16_t *mask = mask_of(share, number, first_key, room);
    float *scores = block->scores[number];
    float factor = row->factor;
    if (share->args->cap != 0.0F) {
#pragma omp simd
        for (int i = 0; i < BLOCK_KEYS; i++) {
            scores[i] = ls_tanh(scores[i] * factor);
        }
        factor = share->args->cap;
    }
    const float mask_factor = row->mask_factor;
    i32v weight_exponents = row->weight_exponents;
    i32v value_exponents = row->value_exponents;
    i32v spoiled = row->spoiled;
    for (int i = 0; i < BLOCK_KEYS; i += LS_LANES) {
        const f32v masks = v_load_f16(mask + i);
        const f32v score = v_fma((f32v)v_load(scores + i), v_splat(factor), masks * mask_factor);
        const i32v visible = masks != -INFINITY;
        const i32v usable = (f32v)v_magnitude_bits(score) <= LS_SCORE_LIMIT;
        const f32v kept = (f32v)v_select(visible & usable, (i32v)score, (i32v)v_splat(LS_HIDDEN_SCORE));
        const i32v exponent = (i32v)(kept + LS_ROUNDER) - LS_ROUNDER_BITS;
        v_store(scores + i, (u8v)kept);
        spoiled |= visible & ~usable;
        weight_exponents = v_max(weight_exponents, exponent);
        value_exponents = v_max(value_exponents, exponent + (i32v)v_load(block->exponents + i));
    }
    row->weight_exponents = weight_exponents;
    row->value_exponents = value_exponents;
    row->spoiled = spoiled;
}

static void score_block(const struct share *share, int first_key, struct scored_block *block) {
    const struct ls_view *cache = &share->args->k;
    int rows[MOST_ROWS];
    const int row_count = list_seeing_rows(block, rows);
    bool finite[BLOCK_KEYS];
    struct block_cells found;
    struct key_integers keys;
    find_value_exponents(share, first_key, block, finite);
    find_cells(share, cache, first_key, &found);
    for (int first = 0; first < cache->ne[0]; first += LS_HEAD_PART) {
        const int count = (int)ls_min(cache->ne[0] - first, LS_HEAD_PART);
        read_keys(cache, &found, first, count, &keys);
        for (int key = 0; key < BLOCK_KEYS; key++) { /* such values spoil a row just as a score of NaN does */
            keys.units[key] = finite[key] ? keys.units[key] : ls_nan();
        }
        int r = 0;
        for (; r + ROWS_AT_ONCE <= row_count; r += ROWS_AT_ONCE) {
            multiply(share, rows + r, ROWS_AT_ONCE, &keys, first, count, block);
        }
        for (; r < row_count; r++) {
            multiply(share, rows + r, 1, &keys, first, count, block);
        }
    }
    for (int r = 0; r < row_count; r++) {
        score_row(share, rows[r], first_key, block);
    }
}

void score_keys(const struct share *share) {
    const struct ls_attention_args *args = share->args;
    for (int r = 0; r < share->row_count; r++) {
        struct share_row *row = &share->rows[r];
        row->query = ls_query_at(args, share->at, r);
        row->mask_factor = ls_mask_factor(args, row->query.head);
        row->weight_exponents = row->value_exponents = v_splat_int(LS_NO_TOP);
        row->spoiled = (i32v){0};
        read_query(args, row);
    }
    for (int key = share->split * BLOCK_KEYS; key < args->k.ne[1]; key += share->splits * BLOCK_KEYS) {
        struct scored_block *block = scored_block_at(share, key);
        block->seeing = find_seeing_rows(share, key);
        if (block->seeing) {
            score_block(share, key, block);
        }
    }
    for (int r = 0; r < share->row_count; r++) {
        struct share_row *row = &share->rows[r];
        row->sums = (struct ls_row_sums){.weight_top = ls_top(v_largest(row->weight_exponents)),
                                         .value_top = ls_top(v_largest(row->value_exponents)),
                                         .spoiled = v_sum(row->spoiled) != 0};
        ls_sink_raise(&row->sums, ls_sink_score(args, row->query.head));
    }
}
