/* The two ends of a layer of experts, each one launch with the bits of the nodes that it stands for.
 *
 * route:  scores = gating(logits + offsets);  ids = the highest of scores + preferences;
 *         weights = their scores, then perhaps their softmax, over their clamped sum, and scaled.
 * Split   a warp for each token. The tokens of a block all read their operands before any of them writes.
 *
 * moe_combine:  dst = experts[0] * weights[0] + experts[1] * weights[1] + ... + addends, from left to right.
 *               Each expert's bias may be added to its outputs first.
 * Split   one item is an element.
 *
 * late_moe_combine serves a result that overlaps the weights, and late_route a route of several blocks whose results
 * overlap the logits. Each first copies that operand to scratch. */
#ifndef LS_NUMERICS_ROUTE_H
#define LS_NUMERICS_ROUTE_H

#include "kernels/numerics/elementary.h"
#include "kernels/numerics/expert_bias.h"
#include "kernels/numerics/linear.h"
#include "kernels/numerics/place.h"
#include "kernels/numerics/softmax.h"
#include "kernels/numerics/sort.h"

enum ls_gating { LS_UNGATED, LS_SOFTMAX_GATING, LS_SIGMOID_GATING };
enum {
    LS_ROUTE_MOST_EXPERTS = 512,
    LS_ROUTE_MOST_USED = LS_WARP_MEMBERS,
    LS_ROUTE_ONE_BLOCK = 32, /* the most tokens of a block */
};

struct ls_route_args {
    const float *logits;                /* contiguous */
    const float *offsets, *preferences; /* each NULL, or one for each expert */
    int32_t *ids;
    float *weights; /* contiguous */
    int64_t id_stride, tokens;
    int experts, used;
    int gating;
    int shared; /* the bytes that a block may have */
    int softens, normalises, scales;
    float lowest, highest; /* of the sum */
    float scale, bias;
};

/* A token's share of its block's memory. */
struct ls_route_room {
    float *scores, *weights;
    uint32_t *ranks;
    int32_t *ids;
};

LS_FN int ls_route_words(const struct ls_route_args *args) {
    return 2 * (args->experts + LS_ROUTE_MOST_USED);
}

/* Only if all tokens share a block may the results overlap the logits. */
LS_FN bool ls_route_is_one_block(const struct ls_route_args *args) {
    return args->tokens <= LS_ROUTE_ONE_BLOCK &&
           (int)args->tokens * ls_route_words(args) * (int)sizeof(float) <= args->shared;
}

LS_FN int ls_route_block_tokens(const struct ls_route_args *args) {
    return ls_route_is_one_block(args) ? (int)args->tokens : 4;
}

LS_FN struct ls_route_room ls_route_room_at(const struct ls_route_args *args, void *block, int token) {
    struct ls_route_room room;
    room.scores = (float *)block + (int64_t)token * ls_route_words(args);
    room.weights = room.scores + args->experts;
    room.ranks = (uint32_t *)(room.weights + LS_ROUTE_MOST_USED);
    room.ids = (int32_t *)(room.ranks + args->experts);
    return room;
}

/* In place. A member reads and writes only its own elements. */
LS_FN void ls_route_softmax(float *x, int count, struct ls_team warp) {
    float peak = -INFINITY;
    LS_UNROLL(4)
    for (int i = warp.member; i < count; i += warp.size) {
        peak = ls_softmax_peak(peak, x[i]);
    }
    peak = ls_warp_highest(peak);
    int64_t units = 0;
    LS_UNROLL(4)
    for (int i = warp.member; i < count; i += warp.size) {
        units += ls_softmax_units(x[i], peak);
    }
    units = ls_warp_total(units);
    LS_UNROLL(4)
    for (int i = warp.member; i < count; i += warp.size) {
        x[i] = ls_softmax_result(x[i], peak, units);
    }
}

LS_FN void ls_route_fetch(const struct ls_route_args *args, int64_t token, struct ls_route_room room,
                          struct ls_team warp) {
    const float *logits = args->logits + token * args->experts;
    for (int i = warp.member; i < args->experts; i += warp.size) {
        ls_team_fetch(&room.scores[i], &logits[i]);
    }
    ls_team_await_fetches();
}

/* The rest of what reads the operands. */
LS_FN void ls_route_score(const struct ls_route_args *args, struct ls_route_room room, struct ls_team warp) {
    LS_UNROLL(1)
    for (int i = warp.member; (args->offsets || args->gating == LS_SIGMOID_GATING) && i < args->experts;
         i += warp.size) {
        const float x = args->offsets ? room.scores[i] + args->offsets[i] : room.scores[i];
        room.scores[i] = ls_canonical(args->gating == LS_SIGMOID_GATING ? ls_sigmoid(x) : x);
    }
    if (args->gating == LS_SOFTMAX_GATING) {
        ls_route_softmax(room.scores, args->experts, warp);
    }
    LS_UNROLL(1)
    for (int i = warp.member; i < args->experts; i += warp.size) {
        room.ranks[i] = ls_sort_rank(args->preferences ? room.scores[i] + args->preferences[i] : room.scores[i], true);
    }
}

/* All that writes the results. For a token below 0, it writes none. */
LS_FN void ls_route_choose(const struct ls_route_args *args, int64_t token, struct ls_route_room room,
                           struct ls_team warp) {
    uint64_t floor = 0; /* the keys below it are taken */
    LS_UNROLL(1)
    for (int place = 0; place < args->used; place++) {
        uint64_t first = UINT64_MAX;
        LS_UNROLL(4)
        for (int i = warp.member; i < args->experts; i += warp.size) {
            const uint64_t key = (uint64_t)room.ranks[i] << 32 | (uint32_t)i;
            first = key >= floor && key < first ? key : first;
        }
        first = ls_warp_least(first);
        floor = first + 1;
        if (place % warp.size == warp.member) {
            room.ids[place] = (int32_t)(first & INT32_MAX);
        }
    }
    for (int place = warp.member; place < args->used; place += warp.size) {
        room.weights[place] = room.scores[room.ids[place]];
    }
    if (args->softens) {
        ls_route_softmax(room.weights, args->used, warp);
    }
    const float sum = ls_clamp(ls_warp_sum_in_pairs(room.weights, args->used, warp), args->lowest, args->highest);
    for (int place = warp.member; place < args->used; place += warp.size) {
        const float x = args->normalises ? ls_canonical(room.weights[place] / sum) : room.weights[place];
        if (token >= 0) {
            args->ids[token * args->id_stride + place] = room.ids[place];
            args->weights[token * args->used + place] =
                args->scales ? ls_canonical(fmaf(x, args->scale, args->bias)) : x;
        }
    }
}

enum { LS_MOE_COMBINE_ADDENDS = 2 };

struct ls_moe_combine_args {
    struct ls_view dst, experts, weights;           /* element, token; element, expert, token; 1, expert, token */
    struct ls_view addends[LS_MOE_COMBINE_ADDENDS]; /* a shared expert's outputs and the residual; each may be absent */
    struct ls_expert_bias bias;
};

LS_FN int64_t ls_moe_combine_items(const struct ls_moe_combine_args *args) {
    return args->dst.ne[0] * args->dst.ne[1];
}

LS_FN bool ls_moe_combine_item(const struct ls_moe_combine_args *args, int64_t item) {
    const int64_t i = ls_peel(&item, args->dst.ne[0]);
    float sum = -0.0F; /* adding to it changes nothing, not even a zero's sign */
    bool valid = true;
    for (int expert = 0; expert < (int)args->experts.ne[1]; expert++) {
        const struct ls_bias_row bias = ls_bias_row_at(&args->bias, expert, item, args->dst.ne[0]);
        sum += ls_biased(*ls_float_at(&args->experts, i, expert, item, 0), bias, i) *
               *ls_float_at(&args->weights, 0, expert, item, 0);
        valid &= bias.valid;
    }
    for (int n = 0; n < LS_MOE_COMBINE_ADDENDS && args->addends[n].data; n++) {
        sum += *ls_float_at(&args->addends[n], i, item, 0, 0);
    }
    *ls_float_at(&args->dst, i, item, 0, 0) = ls_canonical(sum);
    return valid;
}

/* Gives the copy of a view of floats to scratch, and moves the view there. */
LS_FN struct ls_place_args ls_set_aside(struct ls_view *view, char *scratch) {
    struct ls_place_args copy;
    memset(&copy, 0, sizeof copy);
    copy.a = *view;
    view->data = scratch;
    for (int d = 0; d < 4; d++) {
        view->nb[d] = d ? view->nb[d - 1] * view->ne[d - 1] : (int64_t)sizeof(float);
    }
    copy.dst = *view;
    copy.mode = LS_PLACE_WRAP;
    copy.element_bytes = sizeof(float);
    return copy;
}

LS_FN struct ls_place_args ls_set_logits_aside(struct ls_route_args *args, char *scratch) {
    struct ls_view logits;
    memset(&logits, 0, sizeof logits);
    logits.data = (char *)args->logits;
    logits.ne[0] = args->tokens * args->experts;
    logits.ne[1] = logits.ne[2] = logits.ne[3] = 1;
    logits.nb[0] = sizeof(float);
    args->logits = (const float *)scratch;
    return ls_set_aside(&logits, scratch);
}

#endif
