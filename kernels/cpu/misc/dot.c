/* dot_f32 and dot_exact. A task takes tiles of rows by columns that share a matrix, a chunk of their terms at a time.
 * A vector holds neighbouring terms of one result. */
#include "kernels/cpu/misc/floats.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/vector.h"

enum { GRAIN_TERMS = 1 << 16, ROWS = 16, COLUMNS = 16, CHUNK = 512 };

struct tile {
    int rows, columns;
    struct ls_dot_operands first[COLUMNS]; /* of each column's first row */
};

static int64_t row_tiles(const struct ls_dot_args *args) {
    return ls_ceil_div(args->dst.ne[0], ROWS);
}

static int64_t column_tiles(const struct ls_dot_args *args) {
    return ls_ceil_div(ls_dot_sharing(args), COLUMNS);
}

static int run(ls_task *task, const struct ls_dot_args *args, const struct ls_launch_config *how) {
    const int64_t sharing = ls_dot_sharing(args);
    const int64_t tiles = row_tiles(args) * column_tiles(args) * (ls_rows(&args->dst) / sharing);
    return ls_pool_run(task, args, how, tiles, GRAIN_TERMS / (ROWS * ls_min(sharing, COLUMNS) * (args->a.ne[0] + 1)));
}

static void locate(const struct ls_dot_args *args, int64_t number, struct tile *tile) {
    const int64_t sharing = ls_dot_sharing(args);
    const int64_t row = ls_peel(&number, row_tiles(args)) * ROWS;
    const int64_t column = ls_peel(&number, column_tiles(args)) * COLUMNS;
    tile->rows = (int)ls_min(args->dst.ne[0] - row, ROWS);
    tile->columns = (int)ls_min(sharing - column, COLUMNS);
    tile->first[0] = ls_dot_operands_at(args, (number * sharing + column) * args->dst.ne[0] + row);
    for (int c = 1; c < tile->columns; c++) {
        tile->first[c] = ls_dot_operands_at(args, (number * sharing + column + c) * args->dst.ne[0] + row);
    }
}

static const char *matrix_row(const struct ls_dot_args *args, const struct tile *tile, int r) {
    return tile->first[0].a + r * args->a.nb[1];
}

static void store(const struct ls_dot_args *args, const struct ls_launch_config *how, const struct tile *tile, int r,
                  int c, float result) {
    struct ls_dot_operands operands = tile->first[c];
    operands.dst = (float *)((char *)operands.dst + r * args->dst.nb[0]);
    if (!ls_dot_store(operands, result)) {
        ls_report_bad_index(how);
    }
}

enum { ROUND = LS_DOT_LANES * LS_DOT_RUN };

enum { ROUND_VECTORS = ROUND / LS_LANES, LANE_VECTORS = LS_DOT_LANES / LS_LANES, LINE_FLOATS = 16 };
_Static_assert(LS_DOT_RUN * sizeof(float) == 16, "a lane's run is a piece of a vector");

/* Orders a chunk so that a vector has the same term of several lanes, and pads it with zeros. Prefetches the chunk at `next`. */
static void deal_to_lanes(const float *from, const float *next, int64_t count, f32v *to) {
    float last[ROUND];
    for (int64_t k = 0; k < count; k += ROUND, to += ROUND_VECTORS) {
        const float *round = from + k;
        if (count - k < ROUND) {
            memset(last, 0, sizeof last);
            round = memcpy(last, round, (size_t)(count - k) * sizeof(float));
        }
        LS_UNROLLED
        for (int64_t first = 0; first < ROUND_VECTORS; first += LS_DOT_RUN) {
            v_transpose_pieces(round + first * LS_LANES, to + first);
        }
        LS_UNROLLED
        for (int64_t at = 0; at < ROUND; at += LINE_FLOATS) {
            __builtin_prefetch(next + k + at);
        }
    }
}

static void add_to_lanes(const f32v *a, const f32v *b, int64_t count, f32v *restrict lanes) {
    for (int64_t k = 0; k < count; k += ROUND, a += ROUND_VECTORS, b += ROUND_VECTORS) {
        LS_UNROLLED
        for (int i = 0; i < ROUND_VECTORS; i++) {
            lanes[i / LS_DOT_RUN] = v_fma(a[i], b[i], lanes[i / LS_DOT_RUN]);
        }
    }
}

static float add_lanes(const f32v *dealt) {
    float lanes[LS_DOT_LANES];
    LS_UNROLLED
    for (int lane = 0; lane < LS_DOT_LANES; lane++) {
        lanes[lane] = dealt[lane / LS_LANES][lane % LS_PIECES * LS_DOT_RUN + lane % LS_LANES / LS_PIECES];
    }
    return ls_sum_in_pairs(lanes, LS_DOT_LANES) + 0.0F;
}

static int f32_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_dot_args *args = opaque;
    f32v a[CHUNK / LS_LANES];
    f32v b[COLUMNS][CHUNK / LS_LANES];
    f32v lanes[COLUMNS][ROWS][LANE_VECTORS];
    for (int64_t number = first; number < end; number++) {
        struct tile tile;
        locate(args, number, &tile);
        memset(lanes, 0, (size_t)tile.columns * sizeof *lanes);
        for (int64_t k = 0; k < args->a.ne[0]; k += CHUNK) {
            const int64_t count = ls_min(args->a.ne[0] - k, CHUNK);
            for (int c = 0; c < tile.columns; c++) {
                const float *column = (const float *)tile.first[c].b + k;
                deal_to_lanes(column, column + CHUNK, count, b[c]);
            }
            for (int r = 0; r < tile.rows; r++) {
                deal_to_lanes((const float *)matrix_row(args, &tile, r) + k,
                              (const float *)matrix_row(args, &tile, r + 1) + k, count, a);
                for (int c = 0; c < tile.columns; c++) {
                    add_to_lanes(a, b[c], count, lanes[c][r]);
                }
            }
        }
        for (int c = 0; c < tile.columns; c++) {
            for (int r = 0; r < tile.rows; r++) {
                store(args, how, &tile, r, c, add_lanes(lanes[c][r]));
            }
        }
    }
    return 0;
}

int LS_VARIANT(dot_f32)(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run(f32_task, args, how);
}

/* A term is cut into two 32-bit integers, the lower of which has LOW_BITS. */
enum { LOW_BITS = 20, HIGH_BITS = LS_DOT_GRID_BITS + 1 - LOW_BITS };
_Static_assert(CHUNK <= 1 << (31 - LOW_BITS) && HIGH_BITS <= LOW_BITS, "a chunk's sums fit 32 bits");

/* The other results are 0, have terms so small that no f32 scales them, or have a factor that is not finite. */
static bool is_ordinary(uint32_t largest) {
    return largest >> 23 >= HIGH_BITS && largest < LS_INFINITY_BITS;
}

/* These two take LS_LANES rows, and `count` is whole vectors. */
static i32v largest_terms(const float *const *a, const float *b, int64_t count, i32v largest) {
    i32v rows[LS_LANES] = {{0}};
    for (int64_t k = 0; k < count; k += LS_LANES) {
        LS_UNROLLED
        for (int r = 0; r < LS_LANES; r++) {
            rows[r] = v_max(rows[r], v_magnitude_bits((f32v)v_load(a[r] + k) * (f32v)v_load(b + k)));
        }
    }
    v_transpose((f32v *)rows);
    LS_UNROLLED
    for (int lane = 0; lane < LS_LANES; lane++) {
        largest = v_max(largest, rows[lane]);
    }
    return largest;
}

static void add_terms(const float *const *a, const float *b, int64_t count, const uint32_t *largest, int64_t *units) {
    i32v highs[LS_LANES];
    i32v lows[LS_LANES];
    for (int r = 0; r < LS_LANES; r++) {
        const float scale = ls_pow2(-ls_dot_grid(largest[r]) - LOW_BITS);
        const int64_t end = is_ordinary(largest[r]) ? count : 0;
        i32v high = {0};
        i32v low = {0};
        for (int64_t k = 0; k < end; k += LS_LANES) {
            const f32v terms = (f32v)v_load(a[r] + k) * (f32v)v_load(b + k) * scale;
            const i32v whole = v_truncate(terms);
            high += whole;
            low += v_truncate((terms - v_to_float(whole)) * (1 << LOW_BITS));
        }
        highs[r] = high;
        lows[r] = low;
    }
    const i32v high = v_sums(highs);
    const i32v low = v_sums(lows);
    for (int r = 0; r < LS_LANES; r++) {
        units[r] += (int64_t)high[r] * (1 << LOW_BITS) + low[r];
    }
}

/* Leaves out the zeros at the end, which a causal mask makes, in whole vectors. */
static int64_t count_present(const float *b, int64_t count) {
    count = ls_round_up(count, LS_LANES);
    while (count && !v_largest(v_magnitude_bits((f32v)v_load(b + count - LS_LANES)))) {
        count -= LS_LANES;
    }
    return count;
}

struct exact_chunk {
    const float *a[ROWS], *b[COLUMNS];
    int64_t present[COLUMNS];
    _Alignas(64) float room[ROWS + COLUMNS][CHUNK + 16]; /* padded, so that rows share no set of the cache */
};

struct column_sums {
    _Alignas(64) uint32_t largest[ROWS];
    int64_t units[ROWS];
};

/* As ls_read_floats, with zeros up to a whole vector. */
static const float *read_padded(const struct ls_view *view, const int8_t *codebooks, const char *row, int64_t first,
                                int64_t count, float *room) {
    const float *floats = ls_read_floats(view, codebooks, row, first, count, room);
    if (count % LS_LANES == 0) {
        return floats;
    }
    v_store(room + count, (u8v){0});
    return memmove(room, floats, (size_t)count * sizeof *room);
}

/* Rows past the tile's last are that one again. */
static void read_chunk(const struct ls_dot_args *args, const struct tile *tile, int64_t k, struct exact_chunk *chunk) {
    const int64_t count = ls_min(args->a.ne[0] - k, CHUNK);
    int64_t most = 0;
    for (int c = 0; c < tile->columns; c++) {
        chunk->b[c] = read_padded(&args->b, NULL, tile->first[c].b, k, count, chunk->room[ROWS + c]);
        chunk->present[c] = count_present(chunk->b[c], count);
        most = ls_max(most, ls_min(ls_round_up(chunk->present[c], LS_GROUP), count));
    }
    for (int r = 0; r < ROWS; r++) {
        chunk->a[r] = r < tile->rows
                          ? read_padded(&args->a, args->codebooks, matrix_row(args, tile, r), k, most, chunk->room[r])
                          : chunk->a[r - 1];
    }
}

static void take_chunk(const struct tile *tile, const struct exact_chunk *chunk, bool adds, struct column_sums *sums) {
    for (int r = 0; r < tile->rows; r += LS_LANES) {
        for (int c = 0; c < tile->columns; c++) {
            i32v *largest = (i32v *)&sums[c].largest[r];
            if (chunk->present[c] && adds) {
                add_terms(chunk->a + r, chunk->b[c], chunk->present[c], &sums[c].largest[r], &sums[c].units[r]);
            } else if (chunk->present[c]) {
                *largest = largest_terms(chunk->a + r, chunk->b[c], chunk->present[c], *largest);
            }
        }
    }
}

static int exact_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_dot_args *args = opaque;
    struct exact_chunk chunk;
    struct column_sums sums[COLUMNS];
    for (int64_t number = first; number < end; number++) {
        struct tile tile;
        locate(args, number, &tile);
        memset(sums, 0, (size_t)tile.columns * sizeof *sums);
        for (int pass = 0; pass < 2; pass++) {
            for (int64_t k = 0; k < args->a.ne[0]; k += CHUNK) {
                if (pass == 0 || args->a.ne[0] > CHUNK) {
                    read_chunk(args, &tile, k, &chunk);
                }
                take_chunk(&tile, &chunk, pass == 1, sums);
            }
        }
        for (int c = 0; c < tile.columns; c++) {
            for (int r = 0; r < tile.rows; r++) {
                const uint32_t largest = sums[c].largest[r];
                store(args, how, &tile, r, c,
                      is_ordinary(largest) || !largest
                          ? ls_dot_result(sums[c].units[r], largest)
                          : ls_dot_exact(args, matrix_row(args, &tile, r), tile.first[c].b));
            }
        }
    }
    return 0;
}

int LS_VARIANT(dot_exact)(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run(exact_task, args, how);
}
