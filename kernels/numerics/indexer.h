/* The two ends of sparse attention's choice of cells. kernels/numerics/top_cells.h has the choice itself.
 *
 * indexer     score[cell, token] = mask + sum over heads of weight * max(q . k, 0). Each q . k is one chain of fused
 *             multiply-adds from zero, by rising element, and the sum is another, by rising head. A masked cell scores
 *             -infinity, and its key is not read. One item is a score.
 * top_k_mask  a mask that hides all but the chosen cells. A team hides all of a row's cells and then restores the
 *             chosen ones. A pick or a cell that is out of range is skipped. */
#ifndef LS_NUMERICS_INDEXER_H
#define LS_NUMERICS_INDEXER_H

#include "kernels/numerics/team.h"
#include "kernels/numerics/unpack.h"
#include "kernels/numerics/view.h"

enum { LS_INDEXER_HEADS = 16 }; /* for which a key is dequantized once */

struct ls_indexer_args {
    struct ls_view dst;     /* f32 [cells, tokens, 1, streams] */
    struct ls_view q;       /* f32 [size, heads, tokens, streams] */
    struct ls_view k;       /* [size, 1, cells, streams] */
    struct ls_view weights; /* f32 [heads, tokens, 1, streams] */
    struct ls_view mask;    /* f16 [cells, tokens, 1, streams or fewer] */
};

LS_FN int64_t ls_indexer_items(const struct ls_indexer_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

/* 32 elements from `first`, with zeros past the key's end. */
LS_FN void ls_read_key_group(const struct ls_view *keys, const char *key, int first, float x[LS_GROUP]) {
    const int type = (int)keys->type;
    if (ls_is_quantized(type)) {
        struct ls_group group;
        ls_unpack(type, NULL, key, first / LS_GROUP, &group);
        LS_UNROLL(32)
        for (int i = 0; i < LS_GROUP; i++) {
            x[i] = ls_group_value(&group, i);
        }
        return;
    }
    LS_UNROLL(32)
    for (int i = 0; i < LS_GROUP; i++) {
        x[i] = first + i < keys->ne[0] ? ls_load_float(type, key + (first + i) * keys->nb[0]) : 0.0F;
    }
}

/* Goes on with the sum over up to LS_INDEXER_HEADS heads from `first_head`. */
LS_FN float ls_add_indexer_heads(const struct ls_indexer_args *args, struct ls_index at, int first_head, float sum) {
    const int size = (int)args->k.ne[0];
    const int heads = (int)ls_min(args->q.ne[1] - first_head, LS_INDEXER_HEADS);
    const char *key = ls_row_at(&args->k, 0, at.i[0], at.i[3]);
    float products[LS_INDEXER_HEADS] = {0};
    for (int first = 0; first < size; first += LS_GROUP) {
        float x[LS_GROUP];
        ls_read_key_group(&args->k, key, first, x);
        for (int head = 0; head < heads; head++) {
            const float *q = (const float *)ls_row_at(&args->q, first_head + head, at.i[1], at.i[3]) + first;
            float product = products[head];
            LS_UNROLL(32)
            for (int i = 0; i < LS_GROUP; i++) {
                product = first + i < size ? fmaf(q[i], x[i], product) : product;
            }
            products[head] = product;
        }
    }
    const float *weights = (const float *)ls_row_at(&args->weights, at.i[1], 0, at.i[3]) + first_head;
    for (int head = 0; head < heads; head++) {
        sum = fmaf(products[head] <= 0.0F ? 0.0F : products[head], weights[head], sum);
    }
    return sum;
}

LS_FN bool ls_indexer_item(const struct ls_indexer_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const char *mask_row = ls_row_at(&args->mask, at.i[1], 0, ls_wrap(at.i[3], args->mask.ne[3]));
    const float mask = ls_from_f16(((const uint16_t *)mask_row)[at.i[0]]);
    float sum = 0.0F;
    for (int head = 0; head < args->q.ne[1] && mask != -INFINITY; head += LS_INDEXER_HEADS) {
        sum = ls_add_indexer_heads(args, at, head, sum);
    }
    *(float *)ls_element(&args->dst, at) = ls_canonical(sum + mask);
    return true;
}

struct ls_top_k_mask_args {
    struct ls_view dst, mask; /* f16 or f32 [cells, ...]; the mask's rows repeat to cover the result's */
    struct ls_view picks;     /* i32, a row for each of the result's */
    struct ls_view scores;    /* absent, or f32 likewise: a pick counts only if its score is above -infinity */
    struct ls_view members;   /* absent, and a pick is a cell; or i32 [cells of a pick, picks] */
    struct ls_view extra;     /* absent, or i32 likewise: cells that need no pick */
};

LS_FN int64_t ls_cells_of_a_pick(const struct ls_top_k_mask_args *args) {
    return args->members.data ? args->members.ne[0] : 1;
}

LS_FN int32_t ls_i32_at(const struct ls_view *view, struct ls_index row, int64_t i0) {
    row.i[0] = i0;
    return *(const int32_t *)ls_element(view, row);
}

/* A row's chosen cells are numbered through, the extra ones first. Gives -1 for one whose pick does not count. */
LS_FN int64_t ls_chosen_cell(const struct ls_top_k_mask_args *args, struct ls_index at, int64_t number) {
    if (number < args->extra.ne[0]) {
        return ls_i32_at(&args->extra, at, number);
    }
    number -= args->extra.ne[0];
    const int64_t member = ls_peel(&number, ls_cells_of_a_pick(args));
    const int64_t pick = ls_i32_at(&args->picks, at, number);
    at.i[0] = pick;
    if (pick < 0 || (args->members.data && pick >= args->members.ne[1]) ||
        (args->scores.data &&
         !(pick < args->scores.ne[0] && *(const float *)ls_element(&args->scores, at) > -INFINITY))) {
        return -1;
    }
    const struct ls_index of_pick = {{0, pick, 0, 0}};
    return args->members.data ? ls_i32_at(&args->members, of_pick, member) : pick;
}

LS_FN void ls_top_k_mask_row(const struct ls_top_k_mask_args *args, int64_t row, struct ls_team team) {
    const struct ls_view *mask = &args->mask;
    const int type = (int)args->dst.type;
    const struct ls_index at = ls_unravel(&args->dst, 1, row);
    const char *from =
        ls_row_at(mask, ls_wrap(at.i[1], mask->ne[1]), ls_wrap(at.i[2], mask->ne[2]), ls_wrap(at.i[3], mask->ne[3]));
    char *to = ls_element(&args->dst, at);
    for (int64_t cell = team.member; cell < args->dst.ne[0]; cell += team.size) {
        ls_store_float(type, to + cell * args->dst.nb[0], -INFINITY);
    }
    ls_team_meet();
    const int64_t chosen = args->extra.ne[0] + args->picks.ne[0] * ls_cells_of_a_pick(args);
    for (int64_t number = team.member; number < chosen; number += team.size) {
        const int64_t cell = ls_chosen_cell(args, at, number);
        if (cell >= 0 && cell < args->dst.ne[0]) {
            ls_store_float(type, to + cell * args->dst.nb[0], ls_load_float(type, from + cell * mask->nb[0]));
        }
    }
}

#endif
