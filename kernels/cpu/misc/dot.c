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

enum { ROUND_VECTORS = ROUND / LS_LANES, LANE_VECTORS = LS_DOT_LANES / LS_LANES };
_Static_assert(LS_DOT_RUN * sizeof(float) == 16, "a lane's run is a piece of a vector");

/* Orders a chunk so that a vector has the same term of several lanes, and pads it with zeros. */
static void deal_to_lanes(const float *from, int64_t count, f32v *to) {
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
                deal_to_lanes((const float *)tile.first[c].b + k, count, b[c]);
            }
            for (int r = 0; r < tile.rows; r++) {
                deal_to_lanes((const float *)matrix_row(args, &tile, r) + k, count, a);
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

static uint32_t largest_term(const float *a, const float *b, int64_t count, uint32_t largest) {
    for (int64_t k = 0; k < count; k++) {
        largest = ls_larger_magnitude(largest, a[k] * b[k]);
    }
    return largest;
}

static int64_t add_terms(const float *a, const float *b, int64_t count, uint32_t largest) {
    const float scale = ls_pow2(-ls_dot_grid(largest) - LOW_BITS);
    int32_t high = 0;
    int32_t low = 0;
    for (int64_t k = 0; k < count; k++) {
        const float term = a[k] * b[k] * scale;
        const int32_t whole = (int32_t)term;
        high += whole;
        low += (int32_t)((term - (float)whole) * (1 << LOW_BITS));
    }
    return (int64_t)high * (1 << LOW_BITS) + low;
}

/* Leaves out the zeros at the end, which a causal mask makes, in steps that are whole vectors. */
static int64_t count_present(const float *b, int64_t count) {
    enum { STEP = 32 };
    for (; count; count = (count - 1) / STEP * STEP) {
        uint32_t any = 0;
        for (int64_t k = (count - 1) / STEP * STEP; k < count; k++) {
            any |= ls_magnitude_bits(b[k]);
        }
        if (any) {
            break;
        }
    }
    return count;
}

struct exact_chunk {
    const float *a[ROWS], *b[COLUMNS];
    int64_t present[COLUMNS];
    _Alignas(64) float room[ROWS + COLUMNS][CHUNK + 16]; /* padded, so that rows share no set of the cache */
};

static void read_chunk(const struct ls_dot_args *args, const struct tile *tile, int64_t k, struct exact_chunk *chunk) {
    const int64_t count = ls_min(args->a.ne[0] - k, CHUNK);
    int64_t most = 0;
    for (int c = 0; c < tile->columns; c++) {
        chunk->b[c] = ls_read_floats(&args->b, NULL, tile->first[c].b, k, count, chunk->room[ROWS + c]);
        chunk->present[c] = count_present(chunk->b[c], count);
        most = ls_max(most, chunk->present[c]);
    }
    for (int r = 0; r < tile->rows; r++) {
        chunk->a[r] = ls_read_floats(&args->a, args->codebooks, matrix_row(args, tile, r), k, most, chunk->room[r]);
    }
}

static void tally_chunk(const struct tile *tile, const struct exact_chunk *chunk, bool adds,
                        struct ls_dot_tally tallies[COLUMNS][ROWS]) {
    for (int c = 0; c < tile->columns; c++) {
        for (int r = 0; r < tile->rows && chunk->present[c]; r++) {
            struct ls_dot_tally *tally = &tallies[c][r];
            if (!adds) {
                tally->largest = largest_term(chunk->a[r], chunk->b[c], chunk->present[c], tally->largest);
            } else if (is_ordinary(tally->largest)) {
                tally->units += add_terms(chunk->a[r], chunk->b[c], chunk->present[c], tally->largest);
            }
        }
    }
}

static int exact_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_dot_args *args = opaque;
    struct exact_chunk chunk;
    struct ls_dot_tally tallies[COLUMNS][ROWS];
    for (int64_t number = first; number < end; number++) {
        struct tile tile;
        locate(args, number, &tile);
        memset(tallies, 0, (size_t)tile.columns * sizeof *tallies);
        for (int pass = 0; pass < 2; pass++) {
            for (int64_t k = 0; k < args->a.ne[0]; k += CHUNK) {
                if (pass == 0 || args->a.ne[0] > CHUNK) {
                    read_chunk(args, &tile, k, &chunk);
                }
                tally_chunk(&tile, &chunk, pass == 1, tallies);
            }
        }
        for (int c = 0; c < tile.columns; c++) {
            for (int r = 0; r < tile.rows; r++) {
                const struct ls_dot_tally tally = tallies[c][r];
                store(args, how, &tile, r, c,
                      is_ordinary(tally.largest) || !tally.largest
                          ? ls_dot_result(tally.units, tally.largest)
                          : ls_dot_exact(args, matrix_row(args, &tile, r), tile.first[c].b));
            }
        }
    }
    return 0;
}

int LS_VARIANT(dot_exact)(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run(exact_task, args, how);
}
