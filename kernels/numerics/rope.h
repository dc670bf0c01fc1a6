/* rope: rotates pairs of a head's elements by an angle proportional to the token's position.
 * Takes   up to four jobs of shape [size, heads, tokens, streams] that share the angles. A job may skip the
 *         rotation, may normalise its heads before and scale them after, and may scatter its tokens to cache rows,
 *         so queries, keys and values are one launch.
 * Angles  are formed in f64, so position 262,144 is as accurate as position 1.
 * Split   one item is one pair in each of up to four heads. */
#ifndef LS_NUMERICS_ROPE_H
#define LS_NUMERICS_ROPE_H

#include "kernels/numerics/norm.h"

enum { LS_ROPE_JOBS = 4, LS_ROPE_HEADS = 4, LS_ROPE_POWERS = 10, LS_ROPE_SECTIONS = 4 };
enum { LS_LONGEST_NORMED_HEAD = 64 * LS_NORM_RUN };

struct ls_rope_job {
    struct ls_view dst, src;
    const char *cells; /* NULL, or for each token its index along dst's third dimension */
    int cell_type;
    int rotated;       /* elements of a head that turn; the rest are copied */
    int64_t hadamard;  /* for kernels/numerics/hadamard.h: 0, or the length of each transform in a head */
    const float *gain; /* may be NULL */
    int normalises, scales;
    float eps, scale, bias;
};

struct ls_rope_angles {
    const int32_t *positions;
    const float *divisors;        /* NULL, or one per pair for its frequency */
    double decay[LS_ROPE_POWERS]; /* the ratio of neighbouring frequencies, to the powers 1, 2, 4, ... */
    float interpolation;          /* YaRN: factor on the low frequencies, */
    float extrapolation;          /* how far the high ones are spared it, */
    float ramp_start, ramp_slope; /* and the pairs over which one gives way to the other */
    float magnitude;
    int backwards;
    int offset;       /* the first element that turns */
    int split_halves; /* a pair is (i, i + rotated / 2), not (2i, 2i + 1) */
    /* A token may have a position for each section. Then the sections share out each `period` of pairs. */
    int64_t section_stride;
    int sections[LS_ROPE_SECTIONS]; /* pairs in each */
    int period;                     /* 0 for one position */
    int interleaved;
    int restarts; /* the frequencies start again in each section */
};

struct ls_rope_args {
    struct ls_rope_job jobs[LS_ROPE_JOBS];
    int64_t job_end[LS_ROPE_JOBS]; /* running item count */
    struct ls_rope_angles angles;
    int is_prefetchable; /* no kernel of the graph writes the positions, the divisors, the cells or the gains */
};

LS_FN int64_t ls_rope_job_items(const struct ls_rope_job *job) {
    const int64_t *ne = job->src.ne;
    return ne[0] / 2 * ls_ceil_div(ne[1], LS_ROPE_HEADS) * ne[2] * ne[3];
}

LS_FN int64_t ls_rope_items(const struct ls_rope_args *args) {
    return args->job_end[LS_ROPE_JOBS - 1];
}

/* All of an item that follows from the shapes alone. */
struct ls_rope_place {
    const struct ls_rope_job *job;
    const char *head; /* the first of the heads */
    int members[2];   /* where the pair lies in a head */
    char *to[2];      /* the pair in the first head of cell 0 */
    int64_t token;
    double frequency; /* turns for each position, before the divisor */
    int pair, heads;
    bool turns;
};

/* The pair's number within its section. */
LS_FN int ls_rope_rank(const struct ls_rope_angles *angles, int pair) {
    int rank = pair % angles->period;
    for (int i = 0; i < LS_ROPE_SECTIONS - 1 && rank >= angles->sections[i]; i++) {
        rank -= angles->sections[i];
    }
    return rank;
}

LS_FN double ls_rope_frequency(const struct ls_rope_args *args, int pair) {
    const int power = args->angles.restarts ? ls_rope_rank(&args->angles, pair) : pair;
    double turns = 0.15915494309189535; /* per radian */
    for (int bit = 0; bit < LS_ROPE_POWERS; bit++) {
        turns *= power >> bit & 1 ? args->angles.decay[bit] : 1.0;
    }
    const float ramp = ((float)pair - args->angles.ramp_start) * args->angles.ramp_slope;
    const double mix = (1.0F - (ramp < 0.0F ? 0.0F : ramp > 1.0F ? 1.0F : ramp)) * args->angles.extrapolation;
    return turns * (args->angles.interpolation * (1 - mix) + mix);
}

/* Also makes *item count from the job's first. */
LS_FN const struct ls_rope_job *ls_rope_job_of(const struct ls_rope_args *args, int64_t *item) {
    const int which = (*item >= args->job_end[0]) + (*item >= args->job_end[1]) + (*item >= args->job_end[2]);
    *item -= which ? args->job_end[which - 1] : 0;
    return &args->jobs[which];
}

/* Where in its head member 0 or 1 of a pair lies. The pairs that turn are numbered first. */
LS_FN int ls_rope_member(const struct ls_rope_args *args, const struct ls_rope_job *job, int pair, int member) {
    const int offset = args->angles.offset;
    const int adjacent = 2 * pair + member;
    if (2 * pair < job->rotated) {
        return offset + (args->angles.split_halves ? pair + member * job->rotated / 2 : adjacent);
    }
    return adjacent < job->rotated + offset ? adjacent - job->rotated : adjacent;
}

LS_FN int64_t ls_rope_cell(const struct ls_rope_job *job, int64_t token) {
    return job->cells ? ls_load_index(job->cell_type, job->cells + token * (job->cell_type == LS_I64 ? 8 : 4)) : token;
}

/* Sections follow one another, or the first three take turns and the fourth has the turns that they have no use for. */
LS_FN int ls_rope_section(const struct ls_rope_angles *angles, int pair) {
    const int *sizes = angles->sections;
    const int place = pair % angles->period;
    if (angles->interleaved) {
        return place / 3 < sizes[place % 3] ? place % 3 : 3;
    }
    return (place >= sizes[0]) + (place >= sizes[0] + sizes[1]) + (place >= angles->period - sizes[3]);
}

struct ls_angle {
    float sine, cosine; /* times the magnitude */
};

LS_FN struct ls_angle ls_rope_angle(const struct ls_rope_args *args, double frequency, int pair, int64_t token) {
    if (args->angles.period) {
        token += ls_rope_section(&args->angles, pair) * args->angles.section_stride;
    }
    const double turns = frequency * args->angles.positions[token];
    struct ls_angle angle;
    ls_sincos_turns(args->angles.divisors ? turns / args->angles.divisors[pair] : turns, &angle.sine, &angle.cosine);
    angle.sine *= args->angles.backwards ? -args->angles.magnitude : args->angles.magnitude;
    angle.cosine *= args->angles.magnitude;
    return angle;
}

LS_FN void ls_rope_rotate(struct ls_angle angle, float pair[2]) {
    const float first = pair[0];
    pair[0] = fmaf(first, angle.cosine, -(pair[1] * angle.sine));
    pair[1] = fmaf(first, angle.sine, pair[1] * angle.cosine);
}

LS_FN struct ls_rope_place ls_rope_locate(const struct ls_rope_args *args, int64_t item) {
    const struct ls_rope_job *job = ls_rope_job_of(args, &item);
    const struct ls_view *src = &job->src;
    struct ls_rope_place place;
    place.job = job;
    place.pair = (int)ls_peel(&item, src->ne[0] / 2);
    const int64_t head = ls_peel(&item, ls_ceil_div(src->ne[1], LS_ROPE_HEADS)) * LS_ROPE_HEADS;
    place.heads = (int)ls_min(src->ne[1] - head, LS_ROPE_HEADS);
    place.token = ls_peel(&item, src->ne[2]);
    place.turns = 2 * place.pair < job->rotated;
    place.frequency = ls_rope_frequency(args, place.pair);
    place.head = ls_row_at(src, head, place.token, item);
    for (int i = 0; i < 2; i++) {
        place.members[i] = ls_rope_member(args, job, place.pair, i);
        place.to[i] = ls_row_at(&job->dst, head, 0, item) + place.members[i] * job->dst.nb[0];
    }
    return place;
}

LS_FN float ls_rope_gain(const struct ls_rope_job *job, int at) {
    return job->gain ? job->gain[at] : 1.0F;
}

LS_FN float ls_rope_scaled(const struct ls_rope_job *job, float x) {
    return job->scales ? fmaf(x, job->scale, job->bias) : x;
}

/* For jobs that do not normalise. */
LS_FN bool ls_rope_item(const struct ls_rope_args *args, int64_t item) {
    const struct ls_rope_place place = ls_rope_locate(args, item);
    const struct ls_rope_job *job = place.job;
    const int64_t cell = ls_rope_cell(job, place.token);
    if (cell < 0 || cell >= job->dst.ne[2]) {
        return false;
    }
    struct ls_angle angle = {0.0F, 0.0F};
    if (place.turns) {
        angle = ls_rope_angle(args, place.frequency, place.pair, place.token);
    }
    for (int64_t h = 0; h < place.heads; h++) {
        float pair[2];
        for (int i = 0; i < 2; i++) {
            pair[i] =
                ls_load_float((int)job->src.type, place.head + h * job->src.nb[1] + place.members[i] * job->src.nb[0]);
        }
        if (place.turns) {
            ls_rope_rotate(angle, pair);
        }
        for (int i = 0; i < 2; i++) {
            ls_store_float((int)job->dst.type, place.to[i] + cell * job->dst.nb[2] + h * job->dst.nb[1],
                           ls_rope_scaled(job, pair[i]));
        }
    }
    return true;
}

#endif
