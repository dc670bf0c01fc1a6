/* rope: rotates pairs of a head's elements by an angle proportional to the token's position.
 * Takes   up to three jobs of shape [size, heads, tokens, streams] that share the angles. A job may skip the
 *         rotation and may scatter its tokens to cache rows, so a layer's queries, keys and values are one
 * launch. Angles  are formed in f64, so position 262,144 is as accurate as position 1. Split   one item is
 * one pair in each of up to four heads. */
#ifndef LS_NUMERICS_ROPE_H
#define LS_NUMERICS_ROPE_H

#include "kernels/numerics/view.h"

enum { LS_ROPE_JOBS = 3, LS_ROPE_HEADS = 4, LS_ROPE_POWERS = 10 };

struct ls_rope_job {
    struct ls_view dst, src;
    const char *cells; /* NULL, or for each token its index along dst's third dimension */
    int cell_type;
    int rotated; /* leading elements of a head that turn; the rest are copied */
};

struct ls_rope_args {
    struct ls_rope_job jobs[LS_ROPE_JOBS];
    int64_t job_end[LS_ROPE_JOBS]; /* running item count */
    const int32_t *positions;
    const float *divisors;        /* NULL, or one per pair for its frequency */
    double decay[LS_ROPE_POWERS]; /* the ratio of neighbouring frequencies, to the powers 1, 2, 4, ... */
    float interpolation;          /* YaRN: factor on the low frequencies, */
    float extrapolation;          /* how far the high ones are spared it, */
    float ramp_start, ramp_slope; /* and the pairs over which one gives way to the other */
    float magnitude;
    int split_halves; /* a pair is (i, i + rotated / 2), not (2i, 2i + 1) */
};

LS_FN int64_t ls_rope_job_items(const struct ls_rope_job *job) {
    const int64_t *ne = job->src.ne;
    return ne[0] / 2 * ls_ceil_div(ne[1], LS_ROPE_HEADS) * ne[2] * ne[3];
}

LS_FN int64_t ls_rope_items(const struct ls_rope_args *args) {
    return args->job_end[LS_ROPE_JOBS - 1];
}

LS_FN void ls_rope_rotation(const struct ls_rope_args *args, int pair, int32_t position, float *sine,
                            float *cosine) {
    double turns = 0.15915494309189535; /* per radian */
    for (int bit = 0; bit < LS_ROPE_POWERS; bit++) {
        turns *= pair >> bit & 1 ? args->decay[bit] : 1.0;
    }
    if (args->divisors) {
        turns /= args->divisors[pair];
    }
    const float ramp = ((float)pair - args->ramp_start) * args->ramp_slope;
    const double mix = (1.0F - (ramp < 0.0F ? 0.0F : ramp > 1.0F ? 1.0F : ramp)) * args->extrapolation;
    ls_sincos_turns(turns * (args->interpolation * (1 - mix) + mix) * position, sine, cosine);
    *sine *= args->magnitude;
    *cosine *= args->magnitude;
}

LS_FN bool ls_rope_item(const struct ls_rope_args *args, int64_t item) {
    const int which = (item >= args->job_end[0]) + (item >= args->job_end[1]);
    const struct ls_rope_job *job = &args->jobs[which];
    const struct ls_view *src = &job->src;
    const struct ls_view *dst = &job->dst;
    item -= which ? args->job_end[which - 1] : 0;
    const int pair = (int)ls_peel(&item, src->ne[0] / 2);
    const int64_t head = ls_peel(&item, ls_ceil_div(src->ne[1], LS_ROPE_HEADS)) * LS_ROPE_HEADS;
    const int64_t token = ls_peel(&item, src->ne[2]);
    const bool turns = 2 * pair < job->rotated;
    const int first = turns && args->split_halves ? pair : 2 * pair;
    const int second = first + (turns && args->split_halves ? job->rotated / 2 : 1);

    float x[LS_ROPE_HEADS];
    float y[LS_ROPE_HEADS];
    for (int h = 0; h < LS_ROPE_HEADS; h++) {
        const char *row = ls_row_at(src, ls_min(head + h, src->ne[1] - 1), token, item);
        x[h] = ls_load_float((int)src->type, row + first * src->nb[0]);
        y[h] = ls_load_float((int)src->type, row + second * src->nb[0]);
    }
    const int64_t cell =
        job->cells ? ls_load_index(job->cell_type, job->cells + token * ls_block_bytes(job->cell_type))
                   : token;
    float sine = 0.0F;
    float cosine = 1.0F;
    if (turns) {
        ls_rope_rotation(args, pair, args->positions[token], &sine, &cosine);
    }
    if (cell < 0 || cell >= dst->ne[2]) {
        return false;
    }
    for (int h = 0; h < LS_ROPE_HEADS; h++) {
        if (head + h < src->ne[1]) {
            char *row = ls_row_at(dst, head + h, cell, item);
            ls_store_float((int)dst->type, row + first * dst->nb[0],
                           turns ? fmaf(x[h], cosine, -(y[h] * sine)) : x[h]);
            ls_store_float((int)dst->type, row + second * dst->nb[0],
                           turns ? fmaf(x[h], sine, y[h] * cosine) : y[h]);
        }
    }
    return true;
}

#endif
