/* sort: the indices of each row's first elements in order, as many as a row of dst holds.
 * Takes   f32 with any strides.
 * Orders  equal values by rising index, with -0 equal to +0 and NaN last in either direction. Value and index make
 *         one integer key, and no two are equal, so every method of sorting gives the same result.
 * Split   a team sorts a tile. If a row has several, passes through scratch merge four runs into one, and each
 *         key is an item that finds its own rank. A run drops the keys that cannot reach the result. */
#ifndef LS_NUMERICS_SORT_H
#define LS_NUMERICS_SORT_H

#include "kernels/numerics/team.h"
#include "kernels/numerics/view.h"

enum { LS_SORT_TILE = 2048, LS_SORT_WAYS = 4, LS_SORT_SCRATCH = 8 << 20 };

struct ls_sort_args {
    struct ls_view dst, x;
    int64_t descending;
};

/* One launch, for some of the rows. */
struct ls_sort_pass {
    int64_t first_row, rows;
    int64_t width;        /* of the runs that it makes */
    const uint64_t *from; /* NULL for the pass that sorts tiles */
    uint64_t *to;         /* NULL for the pass that writes the result */
};

LS_FN uint32_t ls_sort_rank(float x, bool descending) {
    const uint32_t magnitude = ls_magnitude_bits(x);
    const bool early = (ls_bits(x) >> 31) != descending;
    return magnitude > LS_INFINITY_BITS ? UINT32_MAX : early ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}

LS_FN uint64_t ls_sort_key(float x, bool descending, int64_t index) {
    return (uint64_t)ls_sort_rank(x, descending) << 32 | (uint64_t)index;
}

/* Rows that go through scratch together: what fits LS_SORT_SCRATCH, and at least one. */
LS_FN int64_t ls_sort_batch(const struct ls_sort_args *args) {
    const int64_t fitting = ls_max(LS_SORT_SCRATCH / (2 * (int64_t)sizeof(uint64_t) * args->x.ne[0]), 1);
    return args->x.ne[0] <= LS_SORT_TILE ? ls_rows(&args->x) : ls_min(ls_rows(&args->x), fitting);
}

LS_FN int64_t ls_sort_scratch(const struct ls_sort_args *args) {
    return args->x.ne[0] <= LS_SORT_TILE ? 0 : ls_sort_batch(args) * args->x.ne[0] * 2 * (int64_t)sizeof(uint64_t);
}

/* Steps from a zeroed pass through all of them. Returns false after the last. */
LS_FN bool ls_sort_advance(const struct ls_sort_args *args, char *scratch, struct ls_sort_pass *pass) {
    const int64_t length = args->x.ne[0];
    pass->from = pass->to;
    if (pass->from) {
        pass->width *= LS_SORT_WAYS;
    } else {
        pass->first_row += pass->rows;
        pass->rows = ls_min(ls_sort_batch(args), ls_rows(&args->x) - pass->first_row);
        for (pass->width = 2; pass->width < ls_min(length, LS_SORT_TILE);) {
            pass->width *= 2;
        }
    }
    uint64_t *halves = (uint64_t *)scratch;
    pass->to = pass->width >= length ? NULL : halves + (pass->from == halves ? pass->rows * length : 0);
    return pass->rows > 0;
}

/* How many keys the run of `width` at `start` has kept. */
LS_FN int64_t ls_sort_kept(const struct ls_sort_args *args, int64_t start, int64_t width) {
    return ls_max(ls_min(ls_min(width, args->x.ne[0] - start), args->dst.ne[0]), 0);
}

LS_FN void ls_sort_emit(const struct ls_sort_args *args, const struct ls_sort_pass *pass, int64_t row, int64_t start,
                        int64_t rank, uint64_t key) {
    if (rank >= ls_sort_kept(args, start, pass->width)) {
        return;
    }
    if (pass->to) {
        pass->to[row * args->x.ne[0] + start + rank] = key;
    } else {
        *(int32_t *)(ls_row(&args->dst, pass->first_row + row) + rank * args->dst.nb[0]) = (int32_t)(key & INT32_MAX);
    }
}

LS_FN int64_t ls_sort_tiles(const struct ls_sort_args *args, const struct ls_sort_pass *pass) {
    return pass->rows * ls_ceil_div(args->x.ne[0], pass->width);
}

/* A bitonic network on `keys`, which the team shares. */
LS_FN void ls_sort_tile(const struct ls_sort_args *args, const struct ls_sort_pass *pass, int64_t tile, uint64_t *keys,
                        struct ls_team team) {
    const int width = (int)pass->width;
    const int64_t start = ls_peel(&tile, ls_ceil_div(args->x.ne[0], width)) * width;
    const char *x = ls_row(&args->x, pass->first_row + tile);
    for (int i = team.member; i < width; i += team.size) {
        const int64_t at = start + i;
        keys[i] = at < args->x.ne[0] ? ls_sort_key(*(const float *)(x + at * args->x.nb[0]), args->descending != 0, at)
                                     : UINT64_MAX;
    }
    ls_team_meet();
    for (int span = 2; span <= width; span *= 2) {
        for (int distance = span / 2; distance; distance /= 2) {
            LS_UNROLL(1)
            for (int pair = team.member; pair < width / 2; pair += team.size) {
                const int i = 2 * pair - (pair & (distance - 1));
                const uint64_t first = keys[i];
                const uint64_t second = keys[i + distance];
                const bool stays = (first < second) == !(i & span);
                keys[i] = stays ? first : second;
                keys[i + distance] = stays ? second : first;
            }
            ls_team_meet();
        }
    }
    for (int i = team.member; i < width; i += team.size) {
        ls_sort_emit(args, pass, tile, start, i, keys[i]);
    }
    ls_team_meet();
}

LS_FN int64_t ls_merge_items(const struct ls_sort_args *args, const struct ls_sort_pass *pass) {
    const int64_t width = pass->width / LS_SORT_WAYS;
    return pass->rows * ls_ceil_div(args->x.ne[0], width) * ls_min(width, args->dst.ne[0]);
}

LS_FN int64_t ls_keys_below(const uint64_t *run, int64_t count, uint64_t key) {
    int64_t below = 0;
    while (count) {
        const int64_t half = count / 2;
        const bool beyond = run[below + half] < key;
        below += beyond ? half + 1 : 0;
        count = beyond ? count - half - 1 : half;
    }
    return below;
}

LS_FN void ls_merge_item(const struct ls_sort_args *args, const struct ls_sort_pass *pass, int64_t item) {
    const int64_t width = pass->width / LS_SORT_WAYS;
    int64_t rank = ls_peel(&item, ls_min(width, args->dst.ne[0]));
    const int64_t run = ls_peel(&item, ls_ceil_div(args->x.ne[0], width));
    if (rank >= ls_sort_kept(args, run * width, width)) {
        return;
    }
    const uint64_t *keys = pass->from + item * args->x.ne[0];
    const uint64_t key = keys[run * width + rank];
    const int64_t start = run / LS_SORT_WAYS * pass->width;
    for (int64_t other = start; other < ls_min(start + pass->width, args->x.ne[0]); other += width) {
        rank += other == run * width ? 0 : ls_keys_below(keys + other, ls_sort_kept(args, other, width), key);
    }
    ls_sort_emit(args, pass, item, start, rank, key);
}

#endif
