/* top_cells: the cells with an indexer's highest scores, chosen without regard to where their keys lie.
 * Scores do tie, most often at zero, and a plain top-k would then prefer the earlier cell. Here, when only some of the
 * cells that tie for the last place can be taken, those are taken whose keys come first as strings of bytes.
 * Split   a sort leaves one cell more than is wanted in scratch, which shows whether the last place is tied. A warp
 *         for each row settles that. Only then are the cells copied to the result, which the host may have put where
 *         the keys are. */
#ifndef LS_NUMERICS_TOP_CELLS_H
#define LS_NUMERICS_TOP_CELLS_H

#include "kernels/numerics/copy.h"
#include "kernels/numerics/sort.h"

struct ls_top_cells_args {
    struct ls_view dst;    /* i32 [wanted, tokens, 1, streams] */
    struct ls_view scores; /* f32 [cells, tokens, 1, streams], with more cells than are wanted */
    struct ls_view keys;   /* [size, 1, cells, streams] */
    int64_t key_bytes;
};

/* The arguments of the first kernel, the sort. In scratch, its result follows what it needs for itself. */
LS_FN struct ls_sort_args ls_top_cells_sort(const struct ls_top_cells_args *args, char *scratch) {
    struct ls_sort_args sort = {args->dst, args->scores, 1};
    sort.dst.ne[0]++;
    for (int d = 0; d < 4; d++) {
        sort.dst.nb[d] = d ? sort.dst.nb[d - 1] * sort.dst.ne[d - 1] : (int64_t)sizeof(int32_t);
    }
    sort.dst.data = scratch ? scratch + ls_sort_scratch(&sort) : NULL;
    return sort;
}

LS_FN int64_t ls_top_cells_scratch(const struct ls_top_cells_args *args) {
    const struct ls_sort_args sort = ls_top_cells_sort(args, NULL);
    return ls_sort_scratch(&sort) + sort.dst.ne[3] * sort.dst.nb[3];
}

/* The arguments of the last kernel, the copy. */
LS_FN struct ls_copy_args ls_top_cells_copy(const struct ls_top_cells_args *args, char *scratch) {
    struct ls_copy_args copy;
    memset(&copy, 0, sizeof copy);
    copy.dst = args->dst;
    copy.src = ls_top_cells_sort(args, scratch).dst;
    copy.src.ne[0]--;
    copy.mode = LS_COPY_IN_ORDER;
    return copy;
}

/* The cells of one row that tie for the last place. A member of the warp looks at those from `first` to `end`. */
struct ls_tie {
    const struct ls_top_cells_args *args;
    const char *scores, *keys;
    uint32_t rank;
    int64_t first, end;
};

LS_FN uint32_t ls_rank_of_cell(const struct ls_tie *tie, int64_t cell) {
    return ls_sort_rank(*(const float *)(tie->scores + cell * tie->args->scores.nb[0]), true);
}

LS_FN bool ls_is_tied(const struct ls_tie *tie, int64_t cell) {
    return ls_rank_of_cell(tie, cell) == tie->rank;
}

/* Only between equal keys does the place count. */
LS_FN bool ls_key_precedes(const struct ls_tie *tie, int64_t cell, int64_t other) {
    const uint8_t *mine = (const uint8_t *)tie->keys + cell * tie->args->keys.nb[2];
    const uint8_t *theirs = (const uint8_t *)tie->keys + other * tie->args->keys.nb[2];
    for (int64_t i = 0; i < tie->args->key_bytes; i++) {
        if (mine[i] != theirs[i]) {
            return mine[i] < theirs[i];
        }
    }
    return cell < other;
}

LS_FN bool ls_is_tied_up_to(const struct ls_tie *tie, int64_t cell, int64_t last) {
    return ls_is_tied(tie, cell) && !ls_key_precedes(tie, last, cell);
}

/* Of this member's cells. */
LS_FN int64_t ls_count_tied_up_to(const struct ls_tie *tie, int64_t last) {
    int64_t count = 0;
    for (int64_t cell = tie->first; cell < tie->end; cell++) {
        count += ls_is_tied_up_to(tie, cell, last);
    }
    return count;
}

/* Some tied cell whose key lies between two others', or -1 for an open end. The multiplication scatters the choice,
 * so that keys in any order take few rounds. */
LS_FN int64_t ls_pivot_between(const struct ls_tie *tie, int64_t low, int64_t high) {
    uint64_t least = UINT64_MAX;
    for (int64_t cell = tie->first; cell < tie->end; cell++) {
        const uint64_t lot = (uint64_t)((uint32_t)cell * 0x9E3779B1U) << 32 | (uint64_t)cell;
        if (lot < least && ls_is_tied(tie, cell) && (low < 0 || ls_key_precedes(tie, low, cell)) &&
            (high < 0 || ls_key_precedes(tie, cell, high))) {
            least = lot;
        }
    }
    return (int64_t)(ls_warp_least(least) & UINT32_MAX);
}

/* Quickselect: the tied cell whose key is number `wanted` in order, from 1. */
LS_FN int64_t ls_last_taken(const struct ls_tie *tie, int64_t wanted) {
    for (int64_t low = -1, high = -1;;) {
        const int64_t pivot = ls_pivot_between(tie, low, high);
        const int64_t count = ls_warp_total(ls_count_tied_up_to(tie, pivot));
        if (count == wanted) {
            return pivot;
        }
        low = count < wanted ? pivot : low;
        high = count < wanted ? high : pivot;
    }
}

/* The second kernel. Which masked cells fill a row that has too few others makes no difference. */
LS_FN void ls_settle_tie(const struct ls_top_cells_args *args, const struct ls_view *sorted, int64_t row,
                         struct ls_team warp) {
    const int64_t wanted = args->dst.ne[0];
    const int64_t share = ls_ceil_div(args->scores.ne[0], warp.size);
    int32_t *cells = (int32_t *)ls_row(sorted, row);
    struct ls_tie tie = {args, ls_row(&args->scores, row), ls_row_at(&args->keys, 0, 0, row / args->dst.ne[1]),
                         0,    warp.member * share,        ls_min((warp.member + 1) * share, args->scores.ne[0])};
    tie.rank = ls_rank_of_cell(&tie, cells[wanted]);
    if (!ls_is_tied(&tie, cells[wanted - 1]) || tie.rank >= ls_sort_rank(-INFINITY, true)) {
        return;
    }
    int64_t places = 0;
    for (int64_t i = warp.member; i < wanted; i += warp.size) {
        places += ls_is_tied(&tie, cells[i]);
    }
    places = ls_warp_total(places);
    const int64_t last = ls_last_taken(&tie, places);
    const int64_t mine = ls_count_tied_up_to(&tie, last);
    int64_t next = wanted - places;
    for (int member = 0; member < warp.size; member++) {
        const int64_t theirs = ls_warp_total(member == warp.member ? mine : 0);
        next += member < warp.member ? theirs : 0;
    }
    for (int64_t cell = tie.first; cell < tie.end; cell++) {
        if (ls_is_tied_up_to(&tie, cell, last)) {
            cells[next++] = (int32_t)cell;
        }
    }
}

#endif
