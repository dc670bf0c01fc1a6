#include "kernels/cpu/attention/cells.h"

#include "kernels/cpu/misc/floats.h"

void find_cells(const struct share *share, const struct ls_view *cache, int first_key, struct block_cells *found) {
    const struct ls_cell_lists *lists = &share->args->lists;
    const char *head = ls_row_at(cache, 0, share->at.kv_head, share->at.stream);
    const int last_key = (int)cache->ne[1] - 1;
    uint32_t out_of_range = 0;
    int64_t furthest = 0;
    for (int i = 0; i < BLOCK_KEYS; i++) {
        const int cell =
            ls_cell_of_key(lists, share->at.stream, (int)ls_min(first_key + i, last_key), &out_of_range, 1);
        found->cells[i] = head + cell * cache->nb[1];
        furthest = ls_max(furthest, cell);
    }
    const int64_t last_cell = lists->cells ? lists->cache_cells - 1 : last_key;
    found->ahead = ls_min((int64_t)share->splits * BLOCK_KEYS, last_cell - furthest) * cache->nb[1];
    if (out_of_range) {
        ls_report_bad_index(share->how);
    }
}

/* Returns the largest magnitude among the blocks' scales and minimums. */
LS_FN uint32_t dequantize(int type, const char *cell, int first, int count, float *to) {
    uint32_t largest = 0;
    for (int at = 0; at < count; at += LS_GROUP) {
        struct ls_group group;
        ls_unpack_inline(type, NULL, cell, (unsigned)(first + at) / LS_GROUP, &group);
        largest = ls_larger_magnitude(ls_larger_magnitude(largest, group.scale[0]), group.offset[0]);
#pragma omp simd
        for (int i = 0; i < LS_GROUP; i++) {
            to[at + i] = group.scale[0] * (float)group.q[i] - group.offset[0];
        }
    }
    return largest;
}

struct numbers convert_cell(const struct ls_view *cache, const char *cell, int first, int count, uint16_t *room) {
    _Alignas(64) float values[LS_ATTENTION_MAX_V_SIZE];
    const int padded = (int)ls_round_up(count, STRIP);
    uint32_t largest = 0;
    switch (cache->type) {
    case LS_Q4_0: largest = dequantize(LS_Q4_0, cell, first, count, values); break;
    case LS_Q4_1: largest = dequantize(LS_Q4_1, cell, first, count, values); break;
    case LS_Q5_0: largest = dequantize(LS_Q5_0, cell, first, count, values); break;
    case LS_Q5_1: largest = dequantize(LS_Q5_1, cell, first, count, values); break;
    case LS_Q8_0: largest = dequantize(LS_Q8_0, cell, first, count, values); break;
    default: {
        const float *floats = ls_read_floats(cache, NULL, cell, first, count, values);
        for (int i = 0; i < count; i++) {
            largest = ls_larger_magnitude(largest, floats[i]);
        }
        if (floats != values) {
            memcpy(values, floats, (size_t)count * sizeof *values);
        }
    }
    }
    for (int i = count; i < padded; i++) {
        values[i] = 0.0F;
    }
    const int shift = ls_cell_shift((int)cache->type, largest);
    for (int i = 0; i < padded; i += LS_LANES) {
        v_store_f16(room + i, (f32v)v_load(values + i) * ls_pow2(-shift));
    }
    return (struct numbers){room, shift};
}
