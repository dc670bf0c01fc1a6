/* Sums the products of expanded weights and converted activations, whatever the weights' type. A lane is a row, so the
 * chain of fused multiply-adds over the K blocks is the definition's. */
#include "kernels/cpu/matmul/parts.h"

enum {
    LIMB_VECTORS = 2 * LS_BLOCK_STEPS,
    /* The GEMM keeps the sums of this many tiles and columns in registers. */
    PANEL_TILES = LS_VECTOR_BYTES == 16 ? 4 : 2,
    PANEL_ROWS = PANEL_TILES * LS_LANES,
    PANEL_COLUMNS = LS_VECTOR_BYTES == 16   ? 4
                    : LS_VECTOR_BYTES == 32 ? 6
                                            : 8,
    BATCH_COLUMNS = 48, /* whose sums wait in L1 for their low limbs */
    BLOCKS_AHEAD = 3,
    PAGE = 4096,
};

/* What follows from the type, which takes too long to look up for each tile. */
struct format {
    ls_expander *expand;
    int64_t block_bytes; /* of a whole K block */
    bool has_low, has_minimums;
};

static struct format format_of(int type) {
#define EXPANDER(name, ...) [LS_##name] = LS_VARIANT(expand_##name),
    static ls_expander *const expanders[LS_TYPE_UNKNOWN] = {LS_MATMUL_TYPES(EXPANDER)};
    return (struct format){expanders[type], ls_k_block_bytes(type), ls_rule_of(type) == LS_FLOAT_RULE,
                           ls_has_minimums(type)};
}

/* A tile that overhangs the last row or the end of K is expanded from a copy that is padded with zeros. */
static __attribute__((noinline)) void expand_edge(const struct ls_product *product, const struct format *format,
                                                  struct ls_tile_source source, int rows, int64_t bytes,
                                                  struct ls_weight_tile *tile) {
    uint32_t copy[LS_LANES * LS_K_BLOCK];
    memset(copy, 0, (size_t)(LS_LANES * format->block_bytes));
    for (int row = 0; row < rows && row < LS_LANES; row++) {
        memcpy((char *)copy + row * format->block_bytes, source.bytes + row * product->row_bytes, (size_t)bytes);
    }
    source.bytes = (const uint8_t *)copy;
    source.pitch = format->block_bytes;
    format->expand(&source, tile);
}

/* `source` says what to prefetch. */
LS_FN void expand(const struct ls_product *product, const struct format *format, int row, int block,
                  struct ls_tile_source *source, struct ls_weight_tile *tile) {
    const int64_t at = block * format->block_bytes;
    const int64_t bytes = ls_min(product->row_bytes - at, format->block_bytes);
    source->bytes = product->weights + ls_min(row, product->rows - 1) * product->row_bytes + at;
    source->pitch = product->row_bytes;
    source->codebooks = product->codebooks;
    if (row + LS_LANES <= product->rows && bytes == format->block_bytes) {
        format->expand(source, tile);
    } else {
        expand_edge(product, format, *source, product->rows - row, bytes, tile);
    }
}

LS_FN bool wants_low(const struct ls_product *product, const struct format *format, int block) {
    bool any = false;
    for (int column = 0; format->has_low && column < product->count; column++) {
        any |= product->highs[block * product->slots + product->columns[column].slot].refined;
    }
    return any;
}

/* Adds the sums over the low limbs of the activations and of the weights, rounded as by ls_round_low_sum. */
LS_FN i32v refine(i32v high, i32v of_activations, i32v of_weights) {
    const u32v low = (u32v)of_activations + (u32v)of_weights;
    return v_wrapping_add(high, (i32v)(low + (LS_LOW_LIMB / 2 - 1) + (low >> 6 & 1)) >> 6);
}

/* The sum over the minimums stays within 2^24, so floats hold it exactly. */
LS_FN f32v add_block(bool has_minimums, const struct ls_weight_tile *tile, const struct ls_limbs *activations, i32v sum,
                     f32v slice) {
    if (!has_minimums) {
        return v_fma(v_to_float(sum) * tile->unit, v_splat(activations->scale), slice);
    }
    f32v minimums[2] = {{0}, {0}};
    LS_UNROLLED
    for (int group = 0; group < LS_BLOCK_GROUPS; group++) {
        minimums[group % 2] =
            v_fma(tile->minimums[group], v_splat(activations->group_sums[group]), minimums[group % 2]);
    }
    const f32v value = v_fma(v_to_float(sum), tile->unit, -((minimums[0] + minimums[1]) * tile->minimum_unit));
    return v_fma(value, v_splat(activations->scale), slice);
}

/* Adds the uneven rows of a tile to the slices of all columns, which are `pitch` vectors apart. */
static __attribute__((noinline)) void add_uneven(const struct ls_product *product, const struct format *format,
                                                 uint32_t uneven, int first_row, int block, f32v *slices, int pitch) {
    const int count = (int)ls_min(product->k - block * LS_K_BLOCK, LS_K_BLOCK);
    for (; uneven; uneven &= uneven - 1) {
        const int row = __builtin_ctz(uneven);
        const uint8_t *bytes = product->weights + (first_row + row) * product->row_bytes + block * format->block_bytes;
        float weights[LS_K_BLOCK] = {0};
        for (int i = 0; i < count; i++) {
            weights[i] = ls_float_weight(product->type, (const char *)bytes, i);
        }
        for (int64_t column = 0; column < product->count; column++) {
            const int64_t at = block * product->slots + product->columns[column].slot;
            slices[column * pitch][row] = fmaf(ls_uneven_product(weights, product->unrounded[at]),
                                               product->highs[at].scale, slices[column * pitch][row]);
        }
    }
}

LS_FN bool ends_slice(int block, int blocks) {
    return block % LS_SLICE_BLOCKS == LS_SLICE_BLOCKS - 1 || block == blocks - 1;
}

static __attribute__((noinline)) i32v dot_rows(const i16v rows[LS_LANES][LIMB_VECTORS], const int16_t *limbs) {
    i32v sums[LS_LANES] = {{0}};
    LS_UNROLLED
    for (int i = 0; i < LIMB_VECTORS; i++) {
        const i16v activations = ((const i16v *)limbs)[i];
        LS_UNROLLED
        for (int row = 0; row < LS_LANES; row++) {
            sums[row] = v_dot(sums[row], rows[row][i], activations);
        }
    }
    return v_sums(sums);
}

/* The weights come from memory. Rows that share pages are prefetched a tile ahead, in the order in which they lie.
 * Longer ones are each a stream of their own, which goes on in the next tile. */
LS_FN void aim_ahead(const struct ls_product *product, const struct format *format, int64_t row, int64_t block,
                     struct ls_tile_source *source) {
    const int64_t tile = row * product->row_bytes;
    const int64_t next = tile + LS_LANES * product->row_bytes;
    const int64_t later = (block + BLOCKS_AHEAD) * format->block_bytes;
    const bool shares = product->row_bytes < PAGE;
    const int64_t at = shares                       ? next + block * LS_LANES * format->block_bytes
                       : later < product->row_bytes ? tile + later
                                                    : next + later - product->row_bytes;
    source->ahead = (uintptr_t)product->weights + (uintptr_t)at;
    source->ahead_pitch = shares ? format->block_bytes : product->row_bytes;
}

void LS_VARIANT(sum_few_columns)(const struct ls_product *product, int height, float *sums) {
    const struct format format = format_of(product->type);
    const int blocks = ls_matmul_k_blocks(product->k);
    struct ls_weight_tile tile;
    const struct ls_weight_tile *weights = &tile;
    memset(sums, 0, (size_t)product->count * (size_t)height * sizeof *sums);
    for (int row = 0; row < product->rows; row += LS_LANES) {
        f32v slices[LS_FEW_COLUMNS];
        for (int block = 0; block < blocks; block++) {
            struct ls_tile_source source;
            const struct ls_limbs *first = &product->highs[block * product->slots + product->columns->slot];
            source.limbs =
                product->count == 1 && !format.has_low && !first->refined ? (const i16v *)first->limbs : NULL;
            source.wants_low = wants_low(product, &format, block);
            aim_ahead(product, &format, row, block, &source);
            expand(product, &format, row, block, &source, &tile);
            for (int64_t column = 0; column < product->count; column++) {
                const int64_t at = block * product->slots + product->columns[column].slot;
                const struct ls_limbs *high = &product->highs[at];
                i32v sum = source.limbs ? tile.sums : dot_rows(weights->high, high->limbs);
                if (high->refined) {
                    sum = refine(sum, dot_rows(weights->high, product->lows[at].limbs),
                                 format.has_low ? dot_rows(weights->low, high->limbs) : (i32v){0});
                }
                const f32v before = block % LS_SLICE_BLOCKS ? slices[column] : (f32v){0};
                slices[column] = add_block(format.has_minimums, &tile, high, sum, before);
            }
            if (format.has_low && tile.uneven) {
                add_uneven(product, &format, tile.uneven, row, block, slices, 1);
            }
            for (int64_t column = 0; ends_slice(block, blocks) && column < product->count; column++) {
                *(f32v *)&sums[column * height + row] += slices[column];
            }
        }
    }
}

static void transpose(i16v rows[LS_LANES][LIMB_VECTORS]) {
    for (int i = 0; i < LIMB_VECTORS; i++) {
        i16v x[LS_LANES];
        LS_UNROLLED
        for (int row = 0; row < LS_LANES; row++) {
            x[row] = rows[row][i];
        }
        v_transpose_pairs(x);
        LS_UNROLLED
        for (int pair = 0; pair < LS_LANES; pair++) {
            rows[pair][i] = x[pair];
        }
    }
}

/* `pairs` is the high or the low limbs of a panel's first tile, transposed. Each column's next K block, which lies
 * `ahead` bytes on, is prefetched. */
LS_FN void dot_columns(const i16v *pairs, const int16_t *const *limbs, int count, uintptr_t ahead,
                       i32v (*out)[PANEL_TILES]) {
    enum { TILE_VECTORS = sizeof(struct ls_weight_tile) / LS_VECTOR_BYTES };
    i32v sums[PANEL_COLUMNS][PANEL_TILES] = {{{0}}};
    for (int64_t i = 0; i < LIMB_VECTORS; i++) {
        LS_UNROLLED
        for (int column = 0; column < count; column++) {
            ls_prefetch((uintptr_t)limbs[column] + ahead + (uintptr_t)i * sizeof(struct ls_limbs) / LIMB_VECTORS);
        }
        LS_UNROLLED
        for (int64_t pair = 0; pair < LS_LANES; pair++) {
            LS_UNROLLED
            for (int column = 0; column < count; column++) {
                LS_UNROLLED
                for (int64_t tile = 0; tile < PANEL_TILES; tile++) {
                    sums[column][tile] =
                        v_dot_pair(sums[column][tile], pairs[tile * TILE_VECTORS + pair * LIMB_VECTORS + i],
                                   limbs[column] + 2 * (i * LS_LANES + pair));
                }
            }
        }
    }
    LS_UNROLLED
    for (int i = 0; i < count * PANEL_TILES; i++) {
        out[i / PANEL_TILES][i % PANEL_TILES] = sums[i / PANEL_TILES][i % PANEL_TILES];
    }
}

static __attribute__((noinline)) void dot_panel(const i16v *pairs, const int16_t *const *limbs, int count,
                                                uintptr_t ahead, i32v (*out)[PANEL_TILES]) {
    int done = 0;
    for (; count - done >= PANEL_COLUMNS; done += PANEL_COLUMNS) {
        dot_columns(pairs, limbs + done, PANEL_COLUMNS, ahead, out + done);
    }
    for (; count - done >= PANEL_COLUMNS / 2; done += PANEL_COLUMNS / 2) {
        dot_columns(pairs, limbs + done, PANEL_COLUMNS / 2, ahead, out + done);
    }
    for (; done < count; done++) {
        dot_columns(pairs, limbs + done, 1, ahead, out + done);
    }
}

/* The low limbs of a refined block go through the panel as one more column. */
static void add_batch(const struct ls_product *product, const struct format *format, const struct ls_weight_tile *panel,
                      int block, int first, f32v (*restrict slices)[PANEL_TILES]) {
    const int count = (int)ls_min(product->count - first, BATCH_COLUMNS);
    const struct ls_limbs *highs[BATCH_COLUMNS];
    const int16_t *limbs[2 * BATCH_COLUMNS];
    const int16_t *refined_highs[BATCH_COLUMNS];
    int refined_columns[BATCH_COLUMNS];
    int refined = 0;
    for (int column = 0; column < count; column++) {
        const int64_t at = block * product->slots + product->columns[first + column].slot;
        highs[column] = &product->highs[at];
        limbs[column] = highs[column]->limbs;
        if (highs[column]->refined) {
            refined_columns[refined] = column;
            refined_highs[refined] = limbs[column];
            limbs[count + refined++] = product->lows[at].limbs;
        }
    }
    const uintptr_t ahead = (uintptr_t)product->slots * sizeof *product->highs;
    i32v sums[3 * BATCH_COLUMNS][PANEL_TILES];
    dot_panel(panel->high[0], limbs, count + refined, ahead, sums);
    if (format->has_low && refined) {
        dot_panel(panel->low[0], refined_highs, refined, ahead, sums + count + refined);
    }
    for (int tile = 0; tile < PANEL_TILES; tile++) {
        for (int i = 0; i < refined; i++) {
            i32v *sum = &sums[refined_columns[i]][tile];
            *sum = refine(*sum, sums[count + i][tile], format->has_low ? sums[count + refined + i][tile] : (i32v){0});
        }
        for (int column = 0; column < count; column++) {
            f32v *slice = &slices[first + column][tile];
            *slice = add_block(format->has_minimums, &panel[tile], highs[column], sums[column][tile], *slice);
        }
    }
}

/* `slices` is by panel and then by column, as they are worked on. */
static void end_slice(int count, int height, float *sums, f32v *slices) {
    for (int row = 0; row < height; row += PANEL_ROWS) {
        for (int64_t column = 0; column < count; column++) {
            for (int tile = 0; tile < PANEL_TILES; tile++) {
                ((f32v *)&sums[column * height + row])[tile] += *slices;
                *slices++ = (f32v){0};
            }
        }
    }
}

/* A panel of weights stays in L1 while the columns pass. A K block of the columns stays in L2 for all the panels. */
void LS_VARIANT(sum_many_columns)(const struct ls_product *product, int height, float *sums, float *slices) {
    const struct format format = format_of(product->type);
    const int blocks = ls_matmul_k_blocks(product->k);
    const size_t results = (size_t)product->count * (size_t)height;
    struct ls_weight_tile panel[PANEL_TILES];
    memset(sums, 0, results * sizeof *sums);
    memset(slices, 0, results * sizeof *slices);
    for (int block = 0; block < blocks; block++) {
        struct ls_tile_source source = {.ahead =
                                            (uintptr_t)product->weights + (uintptr_t)((block + 1) * format.block_bytes),
                                        .ahead_pitch = product->row_bytes,
                                        .wants_low = wants_low(product, &format, block)};
        for (int row = 0; row < product->rows; row += PANEL_ROWS) {
            for (int tile = 0; tile < PANEL_TILES; tile++) {
                expand(product, &format, row + tile * LS_LANES, block, &source, &panel[tile]);
                source.ahead += (uintptr_t)(LS_LANES * product->row_bytes);
                transpose(panel[tile].high);
                if (source.wants_low) {
                    transpose(panel[tile].low);
                }
            }
            f32v *own = (f32v *)&slices[(int64_t)row * product->count];
            for (int first = 0; first < product->count; first += BATCH_COLUMNS) {
                add_batch(product, &format, panel, block, first, (void *)own);
            }
            for (int tile = 0; format.has_low && tile < PANEL_TILES; tile++) {
                add_uneven(product, &format, panel[tile].uneven, row + tile * LS_LANES, block, own + tile, PANEL_TILES);
            }
        }
        if (ends_slice(block, blocks)) {
            end_slice(product->count, height, sums, (f32v *)slices);
        }
    }
}
