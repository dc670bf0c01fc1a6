/* attention: softmax(q . k * scale + mask) . v as a function of the set of visible keys.
 * docs/reference/numerics-attention.md gives the arithmetic in full. attention_operands.h has that of q . k, and
 * ls_row_sums below has the formulas of the sums.
 *
 * A key's weight is a 32-bit mantissa times a power of two, taken from its score alone: no maximum is subtracted.
 * Its values are 16-bit integers times a power of two of their own. Weights are cut into bytes, the limbs, at absolute
 * bit positions, and a row keeps the four highest limbs that any of its keys reaches. The row's top is the position
 * of the highest bit of those.
 *
 *                  top
 *                   | limb 3 | limb 2 | limb 1 | limb 0 |   dropped
 *   heaviest key    |   1xxxx|xxxxxxxx|xxxxxxxx|xxxxxxxx|xxx
 *   a lighter key   |        |      1x|xxxxxxxx|xxxxxxxx|xxxxxxxx xxxxxx
 *
 * Each limb is summed over the keys in an integer of its own, with no carries, so any order, tile or split gives the
 * same bits. When a heavier key raises the top by 8, the sums move down one limb and the lowest is dropped. That is
 * exactly what summing under the new top would have given, so one pass over the cache is enough. */
#ifndef LS_NUMERICS_ATTENTION_H
#define LS_NUMERICS_ATTENTION_H

#include "kernels/numerics/attention_operands.h"
#include "kernels/numerics/view.h"

enum {
    LS_ATTENTION_MAX_K_SIZE = 576,
    LS_ATTENTION_MAX_V_SIZE = 512,
    LS_ATTENTION_MAX_KEYS = 1 << 22,   /* the combined sums fit 64 bits */
    LS_ATTENTION_SPLIT_KEYS = 1 << 15, /* one limb's sum fits 32 bits */
    LS_LIMBS = 4,
    LS_NO_TOP = -(1 << 22) - 1, /* a top that is below the exponent of every visible key */
};

/* Beyond this a score has almost no fraction left. Such a score, or NaN, makes its row NaN. */
#define LS_SCORE_LIMIT 0x1p21F
/* Stands for a masked score. Its exponent is so far below LS_NO_TOP that it weighs nothing, whatever its values. */
#define LS_HIDDEN_SCORE (-0x1.002p22F)

#define LS_CACHE_TYPES(X) X(F32) X(F16) X(BF16) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0)

/* Where the streams share one cache, each may list the cell of each of its keys. A negative entry is padding, which the
 * mask hides. */
struct ls_cell_lists {
    const int32_t *cells; /* NULL if key i lies in cell i */
    int64_t pitch;        /* entries from one stream's list to the next */
    int64_t cache_cells;
};

/* A tile of attention with an online softmax, which a GPU may run instead with BATCH_INVARIANT=0. */
struct ls_online_tile {
    int keys, warp_rows;
    int warps; /* of a block, or 0 for the exact kernels */
    bool uses_wgmma;
    bool is_staggered; /* every second warpgroup leaves its P.V to the next turn */
};

struct ls_attention_args {
    struct ls_view q;    /* f32 [k size, tokens, heads, streams] */
    struct ls_view k, v; /* [size, keys, kv heads, streams] */
    struct ls_view mask; /* f16 [keys, tokens, heads or fewer, streams or fewer], or absent */
    float *dst;          /* [v size, heads, tokens, streams], contiguous */
    const float *sinks;  /* NULL, or one per head */
    float score_scale;   /* on q . k: to log2 units, or with a cap to the argument of tanh */
    float cap;           /* 0, or the factor on that tanh, in log2 units */
    float max_bias;
    int mask_is_constant;  /* no kernel of the graph writes it, so it may be read before pdl_wait */
    int tile;              /* row of the tile table */
    int table;             /* enum ls_tile_table, which gives the loader and the MMA */
    int stages;            /* of the pipeline in shared memory */
    int splits;            /* split-KV: above 1, that many blocks share a tile's keys */
    int splits_in_cluster; /* whether they are a cluster, which needs no scratch */
    int tiles_per_launch;  /* bounds the scratch that the splits leave their sums in */
    /* The KV heads of all streams are numbered in one sequence, and a pass takes `heads` of them from `first_head`. */
    int first_head, heads;
    int64_t packed_at; /* where in scratch prefill finds their packed caches */
    struct ls_cell_lists lists;
    struct ls_online_tile online;
};

/* Padding stands for the last cell. So does an entry past the cache, which also sets *is_bad. */
LS_FN int ls_listed_cell(const struct ls_cell_lists *lists, int stream, int key, uint32_t *is_bad) {
    const int last = (int)lists->cache_cells - 1;
    const int cell = lists->cells[stream * lists->pitch + key];
    *is_bad |= cell > last;
    return (unsigned)cell > (unsigned)last ? last : cell;
}

/* The same with or without a list. An entry past the cache sets *out_of_range to `tag`. */
LS_FN int ls_cell_of_key(const struct ls_cell_lists *lists, int stream, int key, volatile uint32_t *out_of_range,
                         uint32_t tag) {
    uint32_t is_bad = 0;
    const int cell = lists->cells ? ls_listed_cell(lists, stream, key, &is_bad) : key;
    if (is_bad) {
        *out_of_range = tag;
    }
    return cell;
}

/* The query rows that share one KV head of one stream are numbered token by token, head by head. */
struct ls_query {
    const float *q;
    const uint16_t *mask;
    float *dst;
    int head;
};

LS_FN int ls_attention_group(const struct ls_attention_args *args) {
    return (int)args->q.ne[2] / (int)args->k.ne[2];
}

LS_FN int ls_attention_rows(const struct ls_attention_args *args) {
    return (int)args->q.ne[1] * ls_attention_group(args);
}

/* Tiles of `rows` query rows, over the KV heads of a pass. */
LS_FN int64_t ls_attention_tiles(const struct ls_attention_args *args, int rows) {
    return (ls_attention_rows(args) + rows - 1) / rows * (int64_t)args->heads;
}

struct ls_query_tile {
    int first_row, kv_head, stream;
};

/* Later tokens come first: under a causal mask they have the most keys. */
LS_FN struct ls_query_tile ls_query_tile_at(const struct ls_attention_args *args, int rows, int64_t tile) {
    const unsigned later = (unsigned)tile / (unsigned)args->heads;
    const unsigned head = (unsigned)(args->first_head + (int)tile - (int)later * args->heads);
    struct ls_query_tile at;
    at.first_row = ((ls_attention_rows(args) + rows - 1) / rows - 1 - (int)later) * rows;
    at.stream = (int)(head / (unsigned)args->k.ne[2]);
    at.kv_head = (int)head - at.stream * (int)args->k.ne[2];
    return at;
}

/* The last two are the head and the stream of the mask, which may have fewer. */
LS_FN struct ls_query ls_query_of(const struct ls_attention_args *args, int token, int head, int stream,
                                  int64_t mask_head, int64_t mask_stream) {
    const struct ls_view *mask = &args->mask;
    struct ls_query query;
    query.head = head;
    query.q = (const float *)ls_row_at(&args->q, token, head, stream);
    query.mask = mask->data ? (const uint16_t *)ls_row_at(mask, token, mask_head, mask_stream) : NULL;
    query.dst = args->dst + ((stream * args->q.ne[1] + token) * args->q.ne[2] + head) * args->v.ne[0];
    return query;
}

LS_FN struct ls_query ls_query_at(const struct ls_attention_args *args, struct ls_query_tile tile, int row) {
    const struct ls_view *mask = &args->mask;
    const int group = ls_attention_group(args);
    const int head = tile.kv_head * group + (tile.first_row + row) % group;
    return ls_query_of(args, (tile.first_row + row) / group, head, tile.stream,
                       mask->data ? ls_wrap(head, mask->ne[2]) : 0, mask->data ? ls_wrap(tile.stream, mask->ne[3]) : 0);
}

LS_FN float ls_mask_factor(const struct ls_attention_args *args, int head) {
    return ls_alibi_slope(args->max_bias, head, args->q.ne[2]) * LS_LOG2E;
}

/* A score in log2 units. `factor` is that of the query's ls_query_scale; `bias` is the scaled mask. */
LS_FN float ls_score(float product, float factor, float cap, float bias) {
    return cap == 0.0F ? fmaf(product, factor, bias) : fmaf(ls_tanh(product * factor), cap, bias);
}

LS_FN bool ls_score_is_usable(float score) {
    return fabsf(score) <= LS_SCORE_LIMIT;
}

LS_FN int ls_score_exponent(float score) {
    return (int)(ls_bits(score + LS_ROUNDER) - LS_ROUNDER_BITS);
}

/* 2^(score - exponent + 1/2) within 2e-4, as a fraction with its top bit set: the cubic stays inside [1, 2). The extra
 * half cancels in the quotient. */
LS_FN uint32_t ls_mantissa(float score) {
    const float f = score - ((score + LS_ROUNDER) - LS_ROUNDER);
    return ls_bits(fmaf(fmaf(fmaf(0.078564F, f, 0.34363F), f, 0.980259F), f, 1.414062F)) << 8;
}

/* The position of the highest bit of the limb that holds this exponent. */
LS_FN int ls_top(int score_exponent) {
    return score_exponent | 7;
}

/* A key's weight, cut to the four limbs under `top`. */
LS_FN uint32_t ls_weight(uint32_t mantissa, int score_exponent, int top) {
#ifdef __CUDA_ARCH__
    return __funnelshift_rc(mantissa, 0, top - score_exponent);
#else
    return top - score_exponent < 32 ? mantissa >> (top - score_exponent) : 0;
#endif
}

/* What a row's softmax state holds besides its numerators. For each visible key j, let
 *
 *   e_j = ls_score_exponent(score_j)     m_j = ls_mantissa(score_j)     x_j = ls_values_exponent + ls_cell_shift
 *   256 * high_ji + low_ji = round(v_ji * 2^(14 - x_j))               v_ji is the f16 number times 2^ls_cell_shift
 *
 * Then, with a sink counted as a key in the first two lines only,
 *
 *   weight_top  = max over j of ls_top(e_j)
 *   weight      = sum over j of m_j >> (weight_top - e_j)                      the denominator
 *   value_top   = max over j of ls_top(e_j + x_j)
 *   numerator_i = sum over j of u_j * high_ji + (u_j >> 8) * low_ji            u_j = m_j >> (value_top - e_j - x_j)
 *   result_i    = numerator_i * 2^(value_top - weight_top - 6) / weight
 *
 * The row is spoiled, and its results are NaN, if a visible score is not usable or a visible value is not finite. */
struct ls_row_sums {
    int64_t weight;
    int weight_top, value_top;
    bool spoiled;
};

/* A sink is a key without values. It may raise the top, so it must be taken before any weight is summed. */
LS_FN float ls_sink_score(const struct ls_attention_args *args, int head) {
    return args->sinks ? args->sinks[head] * LS_LOG2E : -INFINITY;
}

LS_FN void ls_sink_raise(struct ls_row_sums *sums, float sink) {
    if (ls_score_is_usable(sink)) {
        sums->weight_top = (int)ls_max(sums->weight_top, ls_top(ls_score_exponent(sink)));
    } else {
        sums->spoiled |= !(sink < 0.0F);
    }
}

LS_FN uint32_t ls_sink_weight(const struct ls_row_sums *sums, float sink) {
    return ls_score_is_usable(sink) ? ls_weight(ls_mantissa(sink), ls_score_exponent(sink), sums->weight_top) : 0;
}

/* Joins limbs that were summed under `top` into one number, once the top has risen to `final_top`. */
LS_FN int64_t ls_join_limbs(const int32_t limbs[LS_LIMBS], int top, int final_top) {
    const int dropped = (final_top - top) >> 3;
    int64_t sum = 0;
    for (int i = LS_LIMBS - 1; i >= 0; i--) {
        sum = i >= dropped ? sum * 256 + limbs[i] : sum;
    }
    return sum;
}

/* What turns a row's numerators into results. One f32 could not span the range of values. */
struct ls_result_scale {
    float ratio, power;
};

LS_FN struct ls_result_scale ls_result_scale_for(const struct ls_row_sums *sums) {
    const int exponent = sums->value_top - sums->weight_top - 6;
    const bool is_zero = sums->weight == 0 || exponent < -144;
    struct ls_result_scale scale;
    scale.ratio = sums->spoiled ? ls_nan() : is_zero ? 0.0F : ls_pow2(exponent / 2) / (float)sums->weight;
    scale.power = sums->spoiled || is_zero ? 1.0F : ls_pow2(exponent - exponent / 2);
    return scale;
}

LS_FN float ls_attention_result(int64_t numerator, struct ls_result_scale scale) {
    return ls_canonical((float)numerator * scale.ratio * scale.power);
}

/* What one split leaves in scratch for one row: this record, then LS_LIMBS sums for each value. */
struct ls_split_record {
    int32_t weight[LS_LIMBS];
    int32_t weight_top, value_top, spoiled, head;
};

LS_FN int64_t ls_split_bytes(const struct ls_attention_args *args) {
    return (int64_t)sizeof(struct ls_split_record) + args->v.ne[0] * LS_LIMBS * (int64_t)sizeof(int32_t);
}

#endif
