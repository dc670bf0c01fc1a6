/* Attention's second pass. A lane of a vector is an element of the values, and holds that of two keys.
 *
 * With v = 256 * high + low, a numerator's term u * high + (u >> 8) * low is (u >> 8) * v + (u & 255) * high. Cut as
 * u >> 8 = 2^11 * coarse + fine, that is three products of 16-bit integers. Those of `fine` and of the last byte fit one
 * 32-bit sum for a whole block. So do those of `coarse`, unless many keys of the block are near the top. */
#include "kernels/cpu/attention/cells.h"

enum {
    FINE_BITS = 11,
    LARGEST_VALUE = 32624, /* 8 codes below a binade's end, as ls_values_exponent has it */
    MOST_COARSE = 1 << 16, /* in one 32-bit sum */
    PAIRS = BLOCK_KEYS / 2,
    FEWEST_PAIRS = (MOST_COARSE >> (24 - FINE_BITS)) / 2, /* that can reach it */
    ROWS_AT_ONCE = LS_VECTOR_BYTES == 32 ? 2 : 4,         /* AVX2 has 16 registers, and the others 32 */
    MOST_STRIPS = LS_ATTENTION_MAX_V_SIZE / STRIP,
};
_Static_assert((int64_t)MOST_COARSE *LARGEST_VALUE <= INT32_MAX, "the coarse sum fits");
_Static_assert((((int64_t)LARGEST_VALUE << (FINE_BITS - 1)) + INT8_MAX * (int64_t)UINT8_MAX) * BLOCK_KEYS <= INT32_MAX,
               "the fine sum fits");

typedef int64_t i64v __attribute__((vector_size(2 * LS_VECTOR_BYTES), aligned(8), may_alias));

/* A pair is two keys that have the same lane in neighbouring vectors. */
LS_FN int first_key_of(int pair) {
    return pair / LS_LANES * STRIP + pair % LS_LANES;
}

struct value_pair {
    i16v whole[2], high[2];
};

/* The extra pair keeps strips out of each other's sets of the cache. */
typedef struct value_pair value_strip[PAIRS + 1];

struct row_weights {
    _Alignas(64) int16_t coarse[PAIRS][2];
    int16_t fine[PAIRS][2], last[PAIRS][2];
    int64_t *numerators;
};

static void read_values(const struct share *share, int first_key, const struct scored_block *block,
                        value_strip *strips) {
    const struct ls_view *cache = &share->args->v;
    const int size = (int)cache->ne[0];
    const int bytes = cell_bytes(cache);
    _Alignas(64) uint16_t room[2][LS_ATTENTION_MAX_V_SIZE];
    struct block_cells found;
    find_cells(share, cache, first_key, &found);
    for (int pair = 0; pair < PAIRS; pair++) {
        const uint16_t *f16[2];
        f32v factors[2];
        LS_UNROLLED
        for (int i = 0; i < 2; i++) {
            const int key = first_key_of(pair) + i * LS_LANES;
            const struct numbers numbers = read_cell(cache, found.cells[key], 0, size, room[i]);
            prefetch_cell(&found, key, bytes);
            f16[i] = numbers.f16;
            factors[i] = v_splat(ls_values_factor(block->exponents[key] - numbers.shift));
        }
        for (int64_t strip = 0; strip * STRIP < size; strip++) {
            LS_UNROLLED
            for (int64_t v = 0; v < 2; v++) {
                const int64_t at = strip * STRIP + v * LS_LANES;
                const i16v whole = v_pairs((i32v)v_fma(v_load_f16(f16[0] + at), factors[0], v_splat(LS_ROUNDER)),
                                           (i32v)v_fma(v_load_f16(f16[1] + at), factors[1], v_splat(LS_ROUNDER)));
                strips[strip][pair].whole[v] = whole;
                strips[strip][pair].high[v] = v_scale(whole, (i16v){0} + (1 << 7));
            }
        }
    }
}

/* As ls_weight. */
LS_FN u32v cut_weights(u32v mantissas, i32v below_top) {
    return mantissas >> (u32v)(below_top & 31) & (u32v)(below_top < 32);
}

LS_FN void store_pairs(int16_t *to, const u32v halves[2]) {
    v_store(to, (u8v)((halves[0] & UINT16_MAX) | halves[1] << 16));
}

/* Adds a block's weights to the row's denominator, and cuts those of the numerators. Returns the sum of `coarse`. */
static int32_t weigh(struct share_row *row, const float *scores, const int32_t *exponents,
                     struct row_weights *weights) {
    const int weight_top = row->sums.weight_top;
    const int value_top = row->sums.value_top;
    u32v wrapped = {0};
    u32v high = {0};
    u32v all_coarse = {0};
    for (int pair = 0; pair < PAIRS; pair += LS_LANES) {
        u32v coarse[2];
        u32v fine[2];
        u32v last[2];
        LS_UNROLLED
        for (int i = 0; i < 2; i++) {
            const int key = 2 * pair + i * LS_LANES;
            const f32v score = (f32v)v_load(scores + key);
            const i32v exponent = (i32v)(score + LS_ROUNDER) - LS_ROUNDER_BITS;
            u32v mantissas;
#pragma omp simd
            for (int lane = 0; lane < LS_LANES; lane++) {
                mantissas[lane] = ls_mantissa(scores[key + lane]);
            }
            const u32v weight = cut_weights(mantissas, weight_top - exponent);
            const u32v u = cut_weights(mantissas, value_top - exponent - (i32v)v_load(exponents + key));
            wrapped += weight;
            high += weight >> 16;
            coarse[i] = ((u >> 8) + (1 << (FINE_BITS - 1))) >> FINE_BITS;
            fine[i] = (u >> 8) - (coarse[i] << FINE_BITS);
            last[i] = u & UINT8_MAX;
            all_coarse += coarse[i];
        }
        store_pairs(weights->coarse[pair], coarse);
        store_pairs(weights->fine[pair], fine);
        store_pairs(weights->last[pair], last);
    }
    row->sums.weight += ((int64_t)v_sum((i32v)high) << 16) + v_sum((i32v)(wrapped - (high << 16)));
    weights->numerators = row->numerators;
    return v_sum((i32v)all_coarse);
}

/* Adds `count` pairs from `first` to one strip of `row_count` rows, which is a constant. */
LS_FN void add_pairs(const struct row_weights *weights, int row_count, const struct value_pair *values, int64_t strip,
                     int64_t first, int64_t count) {
    i32v coarse[ROWS_AT_ONCE][2] = {{{0}}};
    i32v fine[ROWS_AT_ONCE][2] = {{{0}}};
    for (int64_t pair = first; pair < first + count; pair++) {
        LS_UNROLLED
        for (int r = 0; r < row_count; r++) {
            LS_UNROLLED
            for (int v = 0; v < 2; v++) {
                fine[r][v] = v_dot_pair(fine[r][v], values[pair].high[v], weights[r].last[pair]);
            }
            LS_UNROLLED
            for (int v = 0; v < 2; v++) {
                coarse[r][v] = v_dot_pair(coarse[r][v], values[pair].whole[v], weights[r].coarse[pair]);
            }
            LS_UNROLLED
            for (int v = 0; v < 2; v++) {
                fine[r][v] = v_dot_pair(fine[r][v], values[pair].whole[v], weights[r].fine[pair]);
            }
        }
    }
    LS_UNROLLED
    for (int i = 0; i < 2 * row_count; i++) {
        ((i64v *)weights[i / 2].numerators)[2 * strip + i % 2] +=
            __builtin_convertvector(coarse[i / 2][i % 2], i64v) * (1 << FINE_BITS) +
            __builtin_convertvector(fine[i / 2][i % 2], i64v);
    }
}

LS_FN void add_rows(const struct share *share, const struct scored_block *block, const int *rows, int row_count,
                    value_strip *strips) {
    struct row_weights weights[ROWS_AT_ONCE];
    int64_t pairs = PAIRS;
    for (int r = 0; r < row_count; r++) {
        const int32_t coarse = weigh(&share->rows[rows[r]], block->scores[rows[r]], block->exponents, &weights[r]);
        pairs = coarse > MOST_COARSE ? FEWEST_PAIRS : pairs;
    }
    for (int64_t strip = 0; strip * STRIP < share->args->v.ne[0]; strip++) {
        for (int64_t first = 0; first < PAIRS; first += pairs) {
            add_pairs(weights, row_count, strips[strip], strip, first, pairs);
        }
    }
}

void sum_values(const struct share *share) {
    value_strip strips[MOST_STRIPS];
    for (int r = 0; r < share->row_count; r++) {
        memset(share->rows[r].numerators, 0, (size_t)ls_round_up(share->args->v.ne[0], STRIP) * sizeof(int64_t));
    }
    for (int key = share->split * BLOCK_KEYS; key < share->args->k.ne[1]; key += share->splits * BLOCK_KEYS) {
        const struct scored_block *block = scored_block_at(share, key);
        int rows[MOST_ROWS];
        const int row_count = list_seeing_rows(block, rows);
        if (row_count) {
            read_values(share, key, block, strips);
        }
        int r = 0;
        for (; r + ROWS_AT_ONCE <= row_count; r += ROWS_AT_ONCE) {
            add_rows(share, block, rows + r, ROWS_AT_ONCE, strips);
        }
        for (; r < row_count; r++) {
            add_rows(share, block, rows + r, 1, strips);
        }
    }
}
