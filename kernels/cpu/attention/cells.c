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

/* Returns the largest magnitude among the blocks' scales and minimums. Q8_0, the usual type, is unpacked inline. */
LS_FN uint32_t dequantize(int type, const char *cell, int first, int count, float *to) {
    uint32_t largest = 0;
    for (int at = 0; at < count; at += LS_GROUP) {
        struct ls_group group;
        if (type == LS_Q8_0) {
            ls_unpack_inline(LS_Q8_0, NULL, cell, (unsigned)(first + at) / LS_GROUP, &group);
        } else {
            ls_unpack(type, NULL, cell, (first + at) / LS_GROUP, &group);
        }
        largest = ls_larger_magnitude(ls_larger_magnitude(largest, group.scale[0]), group.offset[0]);
        group_values(&group, to + at);
    }
    return largest;
}

struct numbers convert_cell(const struct ls_view *cache, const char *cell, int first, int count, uint16_t *room) {
    _Alignas(64) float values[LS_ATTENTION_MAX_V_SIZE];
    const int padded = (int)ls_round_up(count, STRIP);
    uint32_t largest = 0;
    if (cache->type == LS_Q8_0) {
        largest = dequantize(LS_Q8_0, cell, first, count, values);
    } else if (ls_is_quantized((int)cache->type)) {
        largest = dequantize((int)cache->type, cell, first, count, values);
    } else {
        const float *floats = ls_read_floats(cache, NULL, cell, first, count, values);
#pragma omp simd reduction(max : largest)
        for (int i = 0; i < count; i++) {
            values[i] = floats[i];
            largest = ls_larger_magnitude(largest, values[i]);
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
