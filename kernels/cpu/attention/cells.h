/* Finds the cells of a block of keys, and reads them as f16 numbers. */
#ifndef LS_CPU_ATTENTION_CELLS_H
#define LS_CPU_ATTENTION_CELLS_H

#include "kernels/cpu/attention/share.h"

/* Elements of a cell as f16 numbers times 2^shift, padded to whole strips. */
struct numbers {
    const uint16_t *f16;
    int shift;
};

/* One cache's cells for a block. A key past the last has the last one's cell. */
struct block_cells {
    const char *cells[BLOCK_KEYS];
    int64_t ahead; /* bytes from each to the cell that the share will probably want in its next block */
};

#define find_cells LS_VARIANT(find_cells)
#define convert_cell LS_VARIANT(convert_cell)

void find_cells(const struct share *share, const struct ls_view *cache, int first_key, struct block_cells *found);
struct numbers convert_cell(const struct ls_view *cache, const char *cell, int first, int count, uint16_t *room);

LS_FN struct numbers read_cell(const struct ls_view *cache, const char *cell, int first, int count, uint16_t *room) {
    if (cache->type == LS_F16 && count % STRIP == 0) {
        return (struct numbers){(const uint16_t *)cell + first, 0};
    }
    return convert_cell(cache, cell, first, count, room);
}

LS_FN int cell_bytes(const struct ls_view *cache) {
    return (int)(cache->ne[0] / ls_block_elements((int)cache->type) * cache->nb[0]);
}

/* A head's cells lie too far apart for the processor to fetch them ahead by itself. */
LS_FN void prefetch_cell(const struct block_cells *found, int key, int bytes) {
    enum { LINE = 64, TO_L2 = 2 };
    const char *cell = found->cells[key] + found->ahead;
    for (int at = 0; at < bytes - 1; at += LINE) {
        __builtin_prefetch(cell + at, 0, TO_L2);
    }
    __builtin_prefetch(cell + bytes - 1, 0, TO_L2);
}

#endif
