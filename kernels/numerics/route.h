/* The two ends of a layer of experts, each one launch with the bits of the nodes that it stands for.
 *
 * route:  scores = gating(logits + offsets);  ids = the highest of scores + preferences;
 *         with groups, only among those groups whose two highest have the highest sums;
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

#include "kernels/numerics/dot.h"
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
    int groups, used_groups; /* of neighbouring experts; at most LS_ROUTE_MOST_USED, or 0 */
    int gating;
    int softens, normalises, scales;
    float lowest, highest; /* of the sum */
    float scale, bias;
};

/* A member of a token's team has every so many of its experts and its places, in slots. The CPU has a team of one. */
#ifdef __CUDA_ARCH__
enum { LS_ROUTE_TEAM = LS_WARP_MEMBERS };
#else
enum { LS_ROUTE_TEAM = 1 };
#endif

struct ls_route_share {
    float scores[LS_ROUTE_MOST_EXPERTS / LS_ROUTE_TEAM];
    float preferences[LS_ROUTE_MOST_EXPERTS / LS_ROUTE_TEAM];
    uint32_t ranks[LS_ROUTE_MOST_EXPERTS / LS_ROUTE_TEAM];
};

enum { LS_ROUTE_PLACES = LS_ROUTE_MOST_USED / LS_ROUTE_TEAM };

struct ls_route_choice {
    int32_t ids[LS_ROUTE_PLACES];
    float scores[LS_ROUTE_PLACES];
};

/* Only if all tokens share a block may the results overlap the logits. */
LS_FN bool ls_route_is_one_block(const struct ls_route_args *args) {
    return args->tokens <= LS_ROUTE_ONE_BLOCK;
}

LS_FN int ls_route_block_tokens(const struct ls_route_args *args) {
    return ls_route_is_one_block(args) ? (int)args->tokens : 4;
}

/* In place. A kernel passes a literal for `slots`, here and below, which keeps the arrays in registers. */
LS_FN void ls_route_softmax(float *x, int slots, int count, int member) {
    float peak = -INFINITY;
    for (int slot = 0; slot < slots; slot++) {
        x[slot] = slot * LS_ROUTE_TEAM + member < count ? x[slot] : -INFINITY;
        peak = ls_softmax_peak(peak, x[slot]);
    }
    peak = ls_warp_highest(peak);
    int64_t units = 0;
    for (int slot = 0; slot < slots; slot++) {
        units += ls_softmax_units(x[slot], peak);
    }
    units = ls_warp_total(units);
    for (int slot = 0; slot < slots; slot++) {
        x[slot] = ls_softmax_result(x[slot], peak, units);
    }
}

/* The value that has this rank, but for the sign of a zero. */
LS_FN float ls_value_of_rank(uint32_t rank) {
    return rank == UINT32_MAX ? ls_nan() : ls_from_bits(rank <= 0x80000000U ? 0x80000000U - rank : rank);
}

/* The sum of the two highest values among `count` experts from `first`. */
LS_FN float ls_group_score(int first, int count, int slots, int member, const struct ls_route_share *own) {
    uint32_t best = UINT32_MAX;
    uint32_t next = UINT32_MAX;
    for (int slot = 0; slot < slots; slot++) {
        const bool belongs = (unsigned)(slot * LS_ROUTE_TEAM + member - first) < (unsigned)count;
        const uint32_t rank = belongs ? own->ranks[slot] : UINT32_MAX;
        next = rank < best ? best : rank < next ? rank : next;
        best = rank < best ? rank : best;
    }
    const uint64_t key = (uint64_t)best << 32 | (uint32_t)member;
    const uint64_t highest = ls_warp_least(key);
    const uint64_t second = ls_warp_least((uint64_t)(key == highest ? next : best) << 32);
    return ls_value_of_rank((uint32_t)(highest >> 32)) + ls_value_of_rank((uint32_t)(second >> 32));
}

/* Ranks the experts of the groups that are not chosen as minus infinity. A member has groups as it has places. */
LS_FN void ls_route_keep_groups(const struct ls_route_args *args, int slots, int member, struct ls_route_share *own) {
    const int size = args->experts / args->groups;
    uint64_t keys[LS_ROUTE_PLACES];
    for (int slot = 0; slot < LS_ROUTE_PLACES; slot++) {
        keys[slot] = UINT64_MAX;
    }
    LS_UNROLL(1)
    for (int group = 0; group < args->groups; group++) {
        const uint64_t key = ls_sort_key(ls_group_score(group * size, size, slots, member, own), true, group);
        keys[group % LS_ROUTE_PLACES] = group % LS_ROUTE_TEAM == member ? key : keys[group % LS_ROUTE_PLACES];
    }
    uint64_t from = 0; /* the groups with lower keys have had their turn */
    LS_UNROLL(1)
    for (int place = 0; place < args->groups; place++) {
        uint64_t least = UINT64_MAX;
        for (int slot = 0; slot < LS_ROUTE_PLACES; slot++) {
            least = keys[slot] >= from && keys[slot] < least ? keys[slot] : least;
        }
        least = ls_warp_least(least);
        from = least + 1;
        const int first = (int)(uint32_t)least * size;
        const int dropped = place < args->used_groups ? 0 : size;
        for (int slot = 0; slot < slots; slot++) {
            const bool is_dropped = (unsigned)(slot * LS_ROUTE_TEAM + member - first) < (unsigned)dropped;
            own->ranks[slot] = is_dropped ? ls_sort_rank(-INFINITY, true) : own->ranks[slot];
        }
    }
}

/* All that reads the operands. Without `logits` it reads nothing. */
LS_FN void ls_route_read(const struct ls_route_args *args, const float *logits, int slots, int member,
                         struct ls_route_share *own) {
    for (int slot = 0; slot < slots; slot++) {
        const int i = slot * LS_ROUTE_TEAM + member;
        const bool exists = logits && i < args->experts;
        const float logit = exists ? logits[i] : 0.0F;
        const float offset = exists && args->offsets ? args->offsets[i] : -0.0F;
        own->preferences[slot] = exists && args->preferences ? args->preferences[i] : -0.0F;
        own->scores[slot] = args->offsets ? ls_canonical(logit + offset) : logit;
    }
}

LS_FN void ls_route_gate(const struct ls_route_args *args, int slots, int member, struct ls_route_share *own) {
    if (args->gating == LS_SIGMOID_GATING) {
        for (int slot = 0; slot < slots; slot++) {
            own->scores[slot] = ls_canonical(ls_sigmoid(own->scores[slot]));
        }
    } else if (args->gating == LS_SOFTMAX_GATING) {
        ls_route_softmax(own->scores, slots, args->experts, member);
    }
}

LS_FN void ls_route_rank(const struct ls_route_args *args, int slots, int member, struct ls_route_share *own) {
    for (int slot = 0; slot < slots; slot++) { /* no rank is later than NaN's, and ties go by index */
        const bool exists = slot * LS_ROUTE_TEAM + member < args->experts;
        own->ranks[slot] = exists ? ls_sort_rank(own->scores[slot] + own->preferences[slot], true) : UINT32_MAX;
    }
    if (args->groups) {
        ls_route_keep_groups(args, slots, member, own);
    }
}

LS_FN void ls_route_score(const struct ls_route_args *args, const float *logits, int slots, int member,
                          struct ls_route_share *own) {
    ls_route_read(args, logits, slots, member, own);
    ls_route_gate(args, slots, member, own);
    ls_route_rank(args, slots, member, own);
}

/* Gives the member's places their experts, and those experts' scores. */
LS_FN struct ls_route_choice ls_route_choose(int places, int slots, int member, const struct ls_route_share *own) {
    struct ls_route_choice choice = {{0}, {0}};
    uint32_t taken[(LS_ROUTE_MOST_EXPERTS / LS_ROUTE_TEAM + 31) / 32] = {0}; /* a bit for each slot */
    LS_UNROLL(1)
    for (int place = 0; place < places; place++) {
        uint32_t rank = UINT32_MAX;
        uint32_t index = UINT32_MAX;
        float score = 0.0F;
        for (int slot = slots - 1; slot >= 0; slot--) {
            const bool is_first = !(taken[slot / 32] >> slot % 32 & 1) && own->ranks[slot] <= rank;
            rank = is_first ? own->ranks[slot] : rank;
            index = is_first ? (uint32_t)(slot * LS_ROUTE_TEAM + member) : index;
            score = is_first ? own->scores[slot] : score;
        }
        const uint32_t first = (uint32_t)ls_warp_least((uint64_t)rank << 32 | index);
        taken[LS_ROUTE_TEAM == 1 ? first / 32 : 0] |= (uint32_t)(first == index) << first / LS_ROUTE_TEAM % 32;
        score = ls_warp_take(score, (int)(first % LS_ROUTE_TEAM));
        if (place % LS_ROUTE_TEAM == member) {
            choice.ids[place % LS_ROUTE_PLACES] = (int32_t)first;
            choice.scores[place % LS_ROUTE_PLACES] = score;
        }
    }
    return choice;
}

/* Turns the scores into weights, and writes the results. For a token below 0, it writes none. */
LS_FN void ls_route_weigh(const struct ls_route_args *args, int64_t token, int member, bool writes_ids,
                          struct ls_route_choice choice) {
    enum { PLACES = LS_ROUTE_PLACES };
    float *weights = choice.scores;
    if (args->softens) {
        ls_route_softmax(weights, PLACES, args->used, member);
    }
    float terms[PLACES];
    for (int slot = 0; slot < PLACES; slot++) {
        terms[slot] = 0.0F + (slot * LS_ROUTE_TEAM + member < args->used ? weights[slot] : 0.0F);
    }
    float sum = ls_sum_in_pairs(terms, PLACES);
    LS_ACROSS_WARP(sum, sum + other)
    sum = ls_clamp(sum, args->lowest, args->highest);
    for (int slot = 0; slot < PLACES && slot * LS_ROUTE_TEAM < args->used; slot++) {
        const int place = slot * LS_ROUTE_TEAM + member;
        const bool exists = token >= 0 && place < args->used;
        const float x = args->normalises ? ls_canonical(weights[slot] / sum) : weights[slot];
        if (exists && writes_ids) {
            args->ids[token * args->id_stride + place] = choice.ids[slot];
        }
        if (exists) {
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
