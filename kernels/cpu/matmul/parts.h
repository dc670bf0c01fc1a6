/* The parts of a product with weights: converting activations, expanding weights, and summing their products. */
#ifndef LS_CPU_MATMUL_PARTS_H
#define LS_CPU_MATMUL_PARTS_H

#include "kernels/cpu/matmul/scratch.h"
#include "kernels/cpu/runtime.h"
#include "kernels/cpu/vector.h"

enum {
    LS_BLOCK_GROUPS = LS_K_BLOCK / LS_GROUP,
    LS_BLOCK_STEPS = LS_K_BLOCK / LS_VECTOR_BYTES, /* a step is a vector of codes, or two of 16-bit integers */
    LS_FEW_COLUMNS = LS_LANES == 16 ? 16 : 11,     /* up to here, transposing the weights does not pay */
};

/* `low` is written only if the block is refined. `unrounded` may be NULL. */
void LS_VARIANT(convert_activations)(const float x[LS_K_BLOCK], float refining_peak, struct ls_limbs *high,
                                     struct ls_limbs *low, float *unrounded);

/* One K block of a row for each lane, in the order of v_widen. Only float weights have low limbs. */
struct ls_weight_tile {
    i16v high[LS_LANES][2 * LS_BLOCK_STEPS], low[LS_LANES][2 * LS_BLOCK_STEPS];
    f32v minimums[LS_BLOCK_GROUPS];
    f32v unit, minimum_unit;
    i32v sums;       /* in place of `high`, if the source has limbs */
    uint32_t uneven; /* of float weights: a bit for each uneven row, whose unit is 0 */
};

/* The bytes of a tile. Those of a later one are prefetched as its rows are expanded. */
struct ls_tile_source {
    const uint8_t *bytes;
    int64_t pitch;
    uintptr_t ahead; /* may be past the weights */
    int64_t ahead_pitch;
    const int8_t *codebooks;
    const i16v *limbs; /* NULL, or the one column by which to multiply a block format in registers */
    bool wants_low;
};

typedef void ls_expander(const struct ls_tile_source *, struct ls_weight_tile *);
#define LS_EXPANDER_DECLARE(name, ...) ls_expander LS_VARIANT(expand_##name);
LS_MATMUL_TYPES(LS_EXPANDER_DECLARE)

LS_FN int ls_k_block_bytes(int type) {
    return LS_K_BLOCK / ls_block_elements(type) * ls_block_bytes(type);
}

/* Into L2. The address is a number because it may lie outside every array. */
LS_FN void ls_prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

LS_FN void ls_prefetch_row(int type, const struct ls_tile_source *source, int64_t row) {
    const int bytes = ls_k_block_bytes(type);
    LS_UNROLLED
    for (int at = 0; at < bytes; at += LS_CACHE_LINE) {
        ls_prefetch(source->ahead + (uintptr_t)(row * source->ahead_pitch + at));
    }
}

LS_FN f32v v_weights_top(i32v largest) {
    return (f32v)(v_max(largest, v_splat_int(0x0D800000)) | ((largest >= 0x75800000) & 0x7FFFFFFF));
}

/* Where the unit is NaN the integers mean nothing, and their sums may overflow. */
LS_FN i32v v_wrapping_add(i32v a, i32v b) {
    return (i32v)((u32v)a + (u32v)b);
}

/* Some rows of one matrix, and the columns of a run. */
struct ls_product {
    const uint8_t *weights;
    int64_t row_bytes;
    int type, rows, k;
    const int8_t *codebooks;
    const struct ls_limbs *highs;
    const struct ls_limbs *lows;
    ls_unrounded_block *unrounded;
    int64_t slots;
    const struct ls_sorted_column *columns;
    int count;
};

/* Each sets sums[column * height + row]. `height` is a multiple of 16 for the first, and of 32 for the second, which
 * needs as much room again in `slices`. Sums beyond the last row are meaningless. */
void LS_VARIANT(sum_few_columns)(const struct ls_product *, int height, float *sums);
void LS_VARIANT(sum_many_columns)(const struct ls_product *, int height, float *sums, float *slices);

#endif
